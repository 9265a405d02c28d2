// Token by token, for decoding, where the time goes into reading and writing the state once. A
// block takes a slab of 64 value columns of one head of one sequence. Each thread keeps 4 columns
// of an eighth of the keys in registers, placed so that neighbouring threads move neighbouring
// bytes. The block gates each token into shared memory while the next one is on its way.
#include "math/reductions.cuh"
#include "ops/kda/gpu/schedule.cuh"

namespace polykern::kda {
namespace {

constexpr int kLanes = 32, kGroups = 8, kColumns = 64, kThreads = kGroups * kColumns / 4;

/// The axis of the states along which four elements can move together.
enum class Packing { none, values, keys };

bool packs_along(int axis, int size, const Strided<4>& states) {
  const int64_t others = states.strides[0] | states.strides[1] | states.strides[5 - axis] | size;
  const uintptr_t address = reinterpret_cast<uintptr_t>(states.data) / sizeof(float);
  return !states || (states.strides[axis] == 1 && (address | others) % 4 == 0);
}

struct alignas(16) Four {
  float x[4];
};

template <int Keys>
struct alignas(16) BlockMemory {
  struct alignas(16) Token {
    float q[Keys], k[Keys], decay[Keys], v[kColumns];  // q and k are not yet normalised.
    float4 dots[kThreads / kLanes];                    // Terms of q . q, k . k and q . k.
    float beta;
  } tokens[2];
  /// What each group's keys give when q, and k, read the decayed state.
  float by_query[kGroups][kColumns + 4], by_key[kGroups][kColumns + 4];
};

template <int Keys, Packing How>
class Recurrence {
  static constexpr int kBlocks = Keys / kLanes, kChannels = ceil_div(Keys, kThreads);
  using Token = typename BlockMemory<Keys>::Token;
  using Block = float[4][4];  // [key, column]

  struct RawToken {
    AnyFloat q[kChannels], k[kChannels], g[kChannels], v, beta;
  };

 public:
  __device__ __forceinline__ Recurrence(const Forward& pass, int64_t sequence, int head, int slab)
      : pass_(pass),
        sequence_(sequence),
        steps_(pass.span(sequence)),
        row_(pass.sequences.row_of(sequence)),
        state_row_(pass.state_row(sequence)),
        head_(head),
        first_column_(slab * kColumns),
        own_column_((How == Packing::keys ? threadIdx.x / kGroups : threadIdx.x % (kColumns / 4)) *
                    4),
        own_key_((How == Packing::keys ? threadIdx.x % kGroups : threadIdx.x / (kColumns / 4)) *
                 4) {}

  __device__ __forceinline__ void run(BlockMemory<Keys>& memory) {
    if (state_row_ < 0 || (pass_.in_place && steps_.begin == steps_.end)) return;
    const GateParameters<kChannels> gate(pass_, head_, threadIdx.x, kThreads);
    RawToken raw = fetch(steps_.begin);
    if (pass_.initial_state) move<false>(pass_.initial_state, state_row_);
    float bias[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) bias[i] = gate.bias(pass_, i);
    const float rate = gate.rate(pass_);
#pragma unroll 1
    for (int64_t step = steps_.begin; step < steps_.end; ++step) {
      Token& token = memory.tokens[step & 1];
      activate(raw, bias, rate, step - steps_.begin, token);
      raw = fetch(step + 1);
      __syncthreads();
      advance(step, token, memory);
      if (const int64_t row = pass_.draft_row(sequence_, step - steps_.begin); row >= 0)
        move<true>(pass_.final_state, row);
    }
    if (pass_.final_state) move<true>(pass_.final_state, state_row_);
  }

 private:
  __device__ __forceinline__ static int channel(int i) { return i * kThreads + threadIdx.x; }

  template <bool Store>
  __device__ __forceinline__ void move(const Strided<4>& states, int64_t row) {
    constexpr int kRows = How == Packing::keys ? 1 : 4, kAcross = How == Packing::values ? 1 : 4;
    constexpr int kWidth = How == Packing::none ? 1 : 4;
    const int column = first_column_ + own_column_;
    const int keys = pass_.key_size - own_key_, columns = pass_.value_size - column;
    const int64_t key_pitch = How == Packing::keys ? 1 : states.strides[2];
    float* corner = states.at<float>(row, head_, own_key_, column);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block, corner += kLanes * key_pitch) {
      if (block * kLanes >= keys || columns <= 0) break;
#pragma unroll
      for (int i = 0; i < kRows * kAcross; ++i) {
        const int r = i / kAcross, c = i % kAcross;
        if ((r && block * kLanes + r >= keys) || (c && c >= columns)) continue;
        float* address = corner + r * key_pitch + c * states.strides[3];
        float moved[kWidth];
        if constexpr (!Store) Pack<float, kWidth>::load(address).unpack(moved);
#pragma unroll
        for (int n = 0; n < kWidth; ++n) {
          float& element = How == Packing::keys ? state_[block][n][c] : state_[block][r][c + n];
          (Store ? moved[n] : element) = Store ? element : moved[n];
        }
        if constexpr (Store) {
          const auto word = Pack<float, kWidth>::of(moved).word;
          store_streaming(reinterpret_cast<typename Pack<float, kWidth>::Word*>(address), word);
        }
      }
    }
  }

  __device__ __forceinline__ RawToken fetch(int64_t step) const {
    RawToken raw;
    if (step >= steps_.end) return raw;
    const auto start = [&](const Strided<4>& tensor, int head, int channel) {
      return AnyFloat(tensor, tensor.offset(row_, step, head, channel));
    };
    const int query_head = pass_.group == 1 ? head_ : head_ / pass_.group;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (channel(i) >= pass_.key_size) break;
      raw.q[i] = start(pass_.q, query_head, channel(i));
      raw.k[i] = start(pass_.k, query_head, channel(i));
      raw.g[i] = start(pass_.g, head_, channel(i));
    }
    if (threadIdx.x < lesser(kColumns, pass_.value_size - first_column_)) {
      raw.v = start(pass_.v, head_, first_column_ + threadIdx.x);
    }
    raw.beta = AnyFloat(pass_.beta, pass_.beta.offset(row_, step, head_));
    return raw;
  }

  __device__ __forceinline__ void activate(const RawToken& raw, const float (&bias)[kChannels],
                                           float rate, uint32_t turn, Token& token) const {
    float4 dots = {};
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (channel(i) >= Keys) break;
      const float q = token.q[channel(i)] = raw.q[i].value(pass_.q.dtype);
      const float k = token.k[channel(i)] = raw.k[i].value(pass_.q.dtype);
      dots.x += q * q, dots.y += k * k, dots.z += q * k;
      with_gate(pass_.gate, [&](auto gate) {
        const float z = raw.g[i].value(pass_.g.dtype) + bias[i];
        if constexpr (gate() == kKdaGateLog) check_log_decay(pass_, z);
        token.decay[channel(i)] =
            Math::lasting_decay(Math::gate<gate()>(z, rate, pass_.lower_bound).log_decay, turn);
      });
    }
    dots = {wave_sum(dots.x, kLanes), wave_sum(dots.y, kLanes), wave_sum(dots.z, kLanes), 0};
    if (threadIdx.x % kLanes == 0) token.dots[threadIdx.x / kLanes] = dots;
    if (threadIdx.x < kColumns) token.v[threadIdx.x] = raw.v.value(pass_.q.dtype);
    if (threadIdx.x == 0) token.beta = activate_beta(pass_, raw.beta.value(pass_.beta.dtype)).value;
  }

  /// Calls `body(element, column, then each row's entry for the element's key)` on the state.
  template <class Body, class... Rows>
  __device__ __forceinline__ void for_each_element(const Body& body, const Rows*... rows) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      [&](const auto... fours) {
#pragma unroll
        for (int i = 0; i < 16; ++i) body(state_[block][i / 4][i % 4], i % 4, fours.x[i / 4]...);
      }(*reinterpret_cast<const Four*>(rows + block * kLanes + own_key_)...);
    }
  }

  __device__ __forceinline__ Four total(const float (&terms)[kGroups][kColumns + 4]) const {
    Four sum = {};
#pragma unroll
    for (const auto& of_group : terms) {
      const Four term = *reinterpret_cast<const Four*>(of_group + own_column_);
#pragma unroll
      for (int c = 0; c < 4; ++c) sum.x[c] += term.x[c];
    }
    return sum;
  }

  /// The output is read before the write, which then adds its own share. So one sum serves both.
  __device__ __forceinline__ void advance(int64_t step, const Token& token,
                                          BlockMemory<Keys>& memory) {
    Four by_query = {}, by_key = {};
    for_each_element(
        [&](float& element, int c, float decay, float q, float k) {
          element *= decay;
          by_query.x[c] += element * q, by_key.x[c] += element * k;
        },
        token.decay, token.q, token.k);
    *reinterpret_cast<Four*>(&memory.by_query[own_key_ / 4][own_column_]) = by_query;
    *reinterpret_cast<Four*>(&memory.by_key[own_key_ / 4][own_column_]) = by_key;
    float4 dots = {};
#pragma unroll
    for (const float4 term : token.dots) dots.x += term.x, dots.y += term.y, dots.z += term.z;
    const float k_norm = norm_factor(pass_, dots.y);
    __syncthreads();

    Four change = total(memory.by_key);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      change.x[c] = (token.v[own_column_ + c] - change.x[c] * k_norm) * (token.beta * k_norm);
    }
    for_each_element([&](float& element, int c, float k) { element += k * change.x[c]; }, token.k);

    const int c = own_key_ / 4, column = first_column_ + own_column_ + c;
    if (c >= 4 || column >= pass_.value_size) return;
    float out =
        dots.z * (c < 2 ? (c ? change.x[1] : change.x[0]) : (c == 2 ? change.x[2] : change.x[3]));
#pragma unroll
    for (const auto& of_group : memory.by_query) out += of_group[own_column_ + c];
    store_any(pass_.out, pass_.out.offset(row_, step, head_, column),
              out * (norm_factor(pass_, dots.x) * float(pass_.scale)));
  }

  const Forward& pass_;
  const int64_t sequence_;
  const Span steps_;
  const int64_t row_, state_row_;
  const int head_, first_column_, own_column_, own_key_;
  Block state_[kBlocks] = {};
};

struct Job : Forward {
  Schedule schedule;
};

POLYKERN_INLINE uint32_t slabs_of(const Inputs& in) { return ceil_div(in.value_size, kColumns); }

template <int Keys, Packing How>
__global__ void __launch_bounds__(kThreads, Keys <= 128 ? 4 : 2)
    recur(const POLYKERN_GRID_CONSTANT Job job) {
  __shared__ BlockMemory<Keys> memory;
  const uint32_t items = job.schedule.count(Schedule::kRecurrent) * job.value_heads * slabs_of(job);
#pragma unroll 1
  for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
    uint32_t number = item;
    const int slab = split_off(number, slabs_of(job)), head = split_off(number, job.value_heads);
    const int64_t sequence = job.schedule.sequence(Schedule::kRecurrent, number);
    if (job.recurrent_steps >= 0 && job.is_chunked(sequence)) continue;
    Recurrence<Keys, How>(job, sequence, head, slab).run(memory);
    __syncthreads();
  }
}

template <int Keys>
void launch_recurrence(const Context& context, const Job& pass) {
  const auto both = [&](int axis, int size) {
    return packs_along(axis, size, pass.initial_state) && packs_along(axis, size, pass.final_state);
  };
  auto kernel = recur<Keys, Packing::none>;
  if (both(2, pass.key_size)) kernel = recur<Keys, Packing::keys>;
  if (both(3, pass.value_size)) kernel = recur<Keys, Packing::values>;
  const int64_t blocks =
      pass.schedule.blocks_for(Schedule::kRecurrent, pass.value_heads * slabs_of(pass), 16);
  launch(context, kernel, {blocks, kThreads}, pass);
}

}  // namespace

void run_recurrent(const Context& context, const Forward& pass, const Schedule& schedule) {
  with_key_size(Round(pass),
                [&](auto keys) { launch_recurrence<keys()>(context, {pass, schedule}); });
}

}  // namespace polykern::kda

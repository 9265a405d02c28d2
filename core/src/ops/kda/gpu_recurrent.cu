// Token by token, for decoding, where the time goes into reading and writing the state once. A
// block takes 64 value columns of one head of one sequence. Each lane keeps 4 columns of an eighth
// of the keys in registers, so that a sum over keys is three shuffles. The block gates each token
// into shared memory, with a thread for each channel, while the next one is on its way.
#include "gpu/launch.cuh"
#include "gpu/wave.cuh"
#include "ops/kda/copies.cuh"
#include "ops/kda/math.cuh"

namespace polykern::kda {
namespace {

using namespace gpu;

constexpr int kLanes = 32, kTeams = 4, kThreads = kTeams * kLanes, kColumns = 16 * kTeams;

/// The axis of the states along which four elements can move together.
enum class Packing { none, values, keys };

bool packs_along(int axis, int size, const Strided<4>& states) {
  const int64_t others = states.strides[0] | states.strides[1] | states.strides[5 - axis] | size;
  const uintptr_t address = reinterpret_cast<uintptr_t>(states.data) / sizeof(float);
  return !states || (states.strides[axis] == 1 && (address | others) % 4 == 0);
}

template <int Keys>
struct alignas(16) Token {
  float q[Keys], k[Keys], decay[Keys], v[kColumns];  // q and k are not yet normalised.
  float q_squares[kTeams], k_squares[kTeams];
  float beta;
};

template <int Keys, Packing How>
class Recurrence {
  static constexpr int kBlocks = Keys / kLanes, kChannels = ceil_div(Keys, kThreads);
  using Block = float[4][4];  // [key, column]

  struct RawToken {
    SplitFloat q[kChannels], k[kChannels], g[kChannels], v, beta;
  };

 public:
  __device__ __forceinline__ Recurrence(const Forward& pass, int64_t sequence, int head, int slab)
      : pass_(pass),
        steps_(pass.span(sequence)),
        row_(pass.sequences.row_of(sequence)),
        state_row_(pass.state_row(sequence)),
        head_(head),
        first_column_(slab * kColumns),
        own_column_(threadIdx.x / kLanes * 16 + threadIdx.x % 4 * 4),
        own_key_(threadIdx.x % kLanes / 4 * 4) {}

  __device__ __forceinline__ void run(Token<Keys> (&tokens)[2]) {
    if (state_row_ < 0) return;
    const GateParameters<kChannels> gate(pass_, head_, threadIdx.x, kThreads);
    RawToken raw = fetch(steps_.begin);
    if (pass_.initial_state) move<false>(pass_.initial_state);
    float bias[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) bias[i] = gate.bias(pass_, i);
    const float rate = gate.rate(pass_);
#pragma unroll 1
    for (int64_t step = steps_.begin; step < steps_.end; ++step) {
      Token<Keys>& token = tokens[step & 1];
      activate(raw, bias, rate, step - steps_.begin, token);
      raw = fetch(step + 1);
      __syncthreads();
      advance(step, token);
    }
    if (pass_.final_state) move<true>(pass_.final_state);
  }

 private:
  __device__ __forceinline__ static int channel(int i) { return i * kThreads + threadIdx.x; }

  template <bool Store>
  __device__ __forceinline__ void move(const Strided<4>& states) {
    constexpr int kRows = How == Packing::keys ? 1 : 4, kAcross = How == Packing::values ? 1 : 4;
    constexpr int kWidth = How == Packing::none ? 1 : 4;
    const int column = first_column_ + own_column_;
    const int keys = pass_.key_size - own_key_, columns = pass_.value_size - column;
    const int64_t key_pitch = How == Packing::keys ? 1 : states.strides[2];
    float* corner = states.at<float>(state_row_, head_, own_key_, column);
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
        if constexpr (Store) Pack<float, kWidth>::of(moved).store(address);
      }
    }
  }

  __device__ __forceinline__ RawToken fetch(int64_t step) const {
    RawToken raw;
    if (step >= steps_.end) return raw;
    const auto start = [&](const Strided<4>& tensor, int head, int channel) {
      return SplitFloat(tensor, tensor.offset(row_, step, head, channel));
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
    raw.beta = SplitFloat(pass_.beta, pass_.beta.offset(row_, step, head_));
    return raw;
  }

  __device__ __forceinline__ void activate(const RawToken& raw, const float (&bias)[kChannels],
                                           float rate, uint32_t turn, Token<Keys>& token) const {
    float q_squares = 0, k_squares = 0;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (channel(i) >= Keys) break;
      const float q = token.q[channel(i)] = raw.q[i].value(pass_.q.dtype);
      const float k = token.k[channel(i)] = raw.k[i].value(pass_.q.dtype);
      q_squares += q * q, k_squares += k * k;
      with_gate(pass_.gate, [&](auto gate) {
        const float z = raw.g[i].value(pass_.g.dtype) + bias[i];
        token.decay[channel(i)] =
            Math::lasting_decay(Math::gate<gate()>(z, rate, pass_.lower_bound).log_decay, turn);
      });
    }
    q_squares = wave_sum(q_squares, kLanes), k_squares = wave_sum(k_squares, kLanes);
    if (threadIdx.x % kLanes == 0) {
      token.q_squares[threadIdx.x / kLanes] = q_squares;
      token.k_squares[threadIdx.x / kLanes] = k_squares;
    }
    if (threadIdx.x < kColumns) token.v[threadIdx.x] = raw.v.value(pass_.q.dtype);
    if (threadIdx.x == 0) token.beta = activate_beta(pass_, raw.beta.value(pass_.beta.dtype)).value;
  }

  /// Calls `update(element, a, column)` on the state, and then sums it over keys, weighted by b.
  template <class Update>
  __device__ __forceinline__ void sweep(const float* a, const float* b, float (&sums)[4],
                                        const Update& update) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float as[4], bs[4];
      Pack<float, 4>::load(a + block * kLanes + own_key_).unpack(as);
      Pack<float, 4>::load(b + block * kLanes + own_key_).unpack(bs);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& element = state_[block][i / 4][i % 4];
        update(element, as[i / 4], i % 4);
        sums[i % 4] += element * bs[i / 4];
      }
    }
#pragma unroll
    for (int bit = 4; bit < kLanes; bit *= 2) {
#pragma unroll
      for (float& sum : sums) sum += shuffle_xor(sum, bit);
    }
  }

  __device__ __forceinline__ void advance(int64_t step, const Token<Keys>& token) {
    const auto norm = [&](const float (&squares)[kTeams]) {
      return norm_factor(pass_, (squares[0] + squares[1]) + (squares[2] + squares[3]));
    };
    const float k_norm = norm(token.k_squares);
    float change[4] = {}, out[4] = {};
    sweep(token.decay, token.k, change, [](float& element, float decay, int) { element *= decay; });
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      change[c] = (token.v[own_column_ + c] - change[c] * k_norm) * (token.beta * k_norm);
    }
    sweep(token.k, token.q, out, [&](float& element, float k, int c) { element += k * change[c]; });

    const int c = own_key_ / 4, column = first_column_ + own_column_ + c;
    if (c >= 4 || column >= pass_.value_size) return;
    const float own = c < 2 ? (c ? out[1] : out[0]) : (c == 2 ? out[2] : out[3]);
    store_any(pass_.out, pass_.out.offset(row_, step, head_, column),
              own * (norm(token.q_squares) * float(pass_.scale)));
  }

  const Forward& pass_;
  const Span steps_;
  const int64_t row_, state_row_;
  const int head_, first_column_, own_column_, own_key_;
  Block state_[kBlocks] = {};
};

template <int Keys, Packing How>
__global__ void __launch_bounds__(kThreads, Keys <= 128 ? 4 : 2)
    recur(const POLYKERN_GRID_CONSTANT Forward pass) {
  __shared__ Token<Keys> tokens[2];
  const uint32_t slabs = ceil_div(pass.value_size, kColumns), head = blockIdx.x / slabs;
  Recurrence<Keys, How>(pass, head / pass.value_heads, head % pass.value_heads, blockIdx.x % slabs)
      .run(tokens);
}

template <int Keys>
auto kernel_for(const Forward& pass) {
  const auto both = [&](int axis, int size) {
    return packs_along(axis, size, pass.initial_state) && packs_along(axis, size, pass.final_state);
  };
  if (both(3, pass.value_size)) return recur<Keys, Packing::values>;
  return both(2, pass.key_size) ? recur<Keys, Packing::keys> : recur<Keys, Packing::none>;
}

}  // namespace

void forward_recurrent(const Forward& pass, const Context& context, Workspace& workspace) {
  if (workspace.counting()) return;
  const int64_t blocks =
      pass.sequences.count * pass.value_heads * ceil_div(pass.value_size, kColumns);
  const auto choose = pass.key_size <= 64    ? kernel_for<64>
                      : pass.key_size <= 128 ? kernel_for<128>
                                             : kernel_for<256>;
  launch(context, choose(pass), {blocks, kThreads}, pass);
  zero_padding(context, pass, {{pass.out, pass.value_heads, pass.value_size}});
}

}  // namespace polykern::kda

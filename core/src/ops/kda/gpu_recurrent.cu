// Token by token, for decoding, where the time goes into reading and writing the state once. A
// block takes 64 value columns of one head of one sequence. Each lane keeps 4 columns of an eighth
// of the keys in registers, so that a sum over keys is three shuffles. Tokens are gated and
// normalised into shared memory, a few at a time, while the state is on its way.
#include "gpu/launch.cuh"
#include "gpu/wave.cuh"
#include "ops/kda/copies.cuh"
#include "ops/kda/math.cuh"

namespace polykern::kda {
namespace {

using namespace gpu;

constexpr int kLanes = 32, kTeams = 4, kColumns = 16 * kTeams;

/// The axis of the states along which four elements can move together.
enum class Packing { none, values, keys };

struct Decode : Forward {
  Packing initial_packing, final_packing;
};

Packing packing_of(const Inputs& in, const Strided<4>& states) {
  const auto packs = [&](int along, int size) {
    const int64_t others = states.strides[0] | states.strides[1] | states.strides[5 - along] | size;
    return states.strides[along] == 1 &&
           (reinterpret_cast<uintptr_t>(states.data) / 4 | others) % 4 == 0;
  };
  return packs(3, in.value_size) ? Packing::values
         : packs(2, in.key_size) ? Packing::keys
                                 : Packing::none;
}

template <int Keys>
struct alignas(16) Token {
  float q[Keys], k[Keys], decay[Keys], v[kColumns];
  float beta;
};

template <int Keys>
class Recurrence {
  static constexpr int kBlocks = Keys / kLanes;
  using Block = float[4][4];  // [key, column]

 public:
  __device__ __forceinline__ Recurrence(const Decode& pass, int64_t sequence, int head, int slab)
      : pass_(pass),
        steps_(pass.span(sequence)),
        row_(pass.sequences.row_of(sequence)),
        state_row_(pass.state_row(sequence)),
        head_(head),
        first_column_(slab * kColumns),
        own_column_(threadIdx.x / kLanes * 16 + threadIdx.x % 4 * 4),
        own_key_(threadIdx.x % kLanes / 4 * 4) {}

  __device__ __forceinline__ void run(Token<Keys>* tokens) {
    if (state_row_ < 0) return;
    if (pass_.initial_state) move<false>(pass_.initial_state, pass_.initial_packing);
    for (int64_t first = steps_.begin; first < steps_.end; first += kTeams) {
      const int count = lesser<int64_t>(steps_.end - first, kTeams), team = threadIdx.x / kLanes;
      if (first > steps_.begin) __syncthreads();
      if (team < count) read(first + team, tokens[team]);
      __syncthreads();
#pragma unroll 1
      for (int t = 0; t < count; ++t) advance(first + t, tokens[t]);
    }
    if (pass_.final_state) move<true>(pass_.final_state, pass_.final_packing);
  }

 private:
  template <bool Store>
  __device__ __forceinline__ static void move_four(float* memory, float& a, float& b, float& c,
                                                   float& d) {
    if constexpr (Store) {
      *reinterpret_cast<float4*>(memory) = {a, b, c, d};
    } else {
      const float4 four = *reinterpret_cast<const float4*>(memory);
      a = four.x, b = four.y, c = four.z, d = four.w;
    }
  }

  template <bool Store>
  __device__ __forceinline__ void move(const Strided<4>& states, Packing packing) {
    const int column = first_column_ + own_column_;
    float* corner = states.at<float>(state_row_, head_, own_key_, column);
    const auto for_each = [&](int keys, int columns, const auto& body) {
#pragma unroll
      for (int i = 0; i < kBlocks * keys * columns; ++i) {
        const int block = i / (keys * columns), r = i / columns % keys, c = i % columns;
        const int key = block * kLanes + r;
        if (own_key_ + key >= pass_.key_size || column + c >= pass_.value_size) continue;
        body(corner + key * states.strides[2] + c * states.strides[3], state_[block], r, c);
      }
    };
    if (packing == Packing::values) {
      for_each(4, 1, [](float* at, Block& s, int r, int) {
        move_four<Store>(at, s[r][0], s[r][1], s[r][2], s[r][3]);
      });
    } else if (packing == Packing::keys) {
      for_each(1, 4, [](float* at, Block& s, int, int c) {
        move_four<Store>(at, s[0][c], s[1][c], s[2][c], s[3][c]);
      });
    } else {
      for_each(4, 4,
               [](float* at, Block& s, int r, int c) { Store ? * at = s[r][c] : s[r][c] = *at; });
    }
  }

  __device__ __forceinline__ void read(int64_t step, Token<Keys>& token) const {
    const int lane = threadIdx.x % kLanes;
    const auto start = [&](const Strided<4>& tensor, int head, int channel, int size) {
      return channel < size ? AnyFloat(tensor, tensor.offset(row_, step, head, channel))
                            : AnyFloat();
    };
    AnyFloat q[kBlocks], k[kBlocks], g[kBlocks], bias[kBlocks], v[kColumns / kLanes];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int channel = i * kLanes + lane;
      q[i] = start(pass_.q, head_ / pass_.group, channel, pass_.key_size);
      k[i] = start(pass_.k, head_ / pass_.group, channel, pass_.key_size);
      g[i] = start(pass_.g, head_, channel, pass_.key_size);
      if (pass_.gate_bias && channel < pass_.key_size) {
        bias[i] = AnyFloat(pass_.gate_bias, pass_.gate_bias.offset(head_, channel));
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns / kLanes; ++i) {
      v[i] = start(pass_.v, head_, first_column_ + i * kLanes + lane, pass_.value_size);
    }
    const AnyFloat beta(pass_.beta, pass_.beta.offset(row_, step, head_));
    const float rate = read_rate(pass_, head_);

    write_normalised(q, pass_.scale, token.q);
    write_normalised(k, 1, token.k);
    with_gate(pass_.gate, [&](auto gate) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float z = g[i].value(pass_.g.dtype) + bias[i].value(pass_.gate_bias.dtype);
        token.decay[i * kLanes + lane] = Math::lasting_decay(
            Math::gate<gate()>(z, rate, pass_.lower_bound).log_decay, step - steps_.begin);
      }
    });
#pragma unroll
    for (int i = 0; i < kColumns / kLanes; ++i)
      token.v[i * kLanes + lane] = v[i].value(pass_.v.dtype);
    if (lane == 0) token.beta = activate_beta(pass_, beta.value(pass_.beta.dtype)).value;
  }

  __device__ __forceinline__ void write_normalised(const AnyFloat (&raw)[kBlocks], float scale,
                                                   float* to) const {
    float squares = 0;
#pragma unroll
    for (const AnyFloat& x : raw) squares += x.value(pass_.q.dtype) * x.value(pass_.q.dtype);
    const float factor = norm_factor(pass_, wave_sum(squares, kLanes)) * scale;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      to[i * kLanes + threadIdx.x % kLanes] = raw[i].value(pass_.q.dtype) * factor;
    }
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
    float change[4] = {}, out[4] = {};
    sweep(token.decay, token.k, change, [](float& element, float decay, int) { element *= decay; });
#pragma unroll
    for (int c = 0; c < 4; ++c) change[c] = (token.v[own_column_ + c] - change[c]) * token.beta;
    sweep(token.k, token.q, out, [&](float& element, float k, int c) { element += k * change[c]; });

    const int c = own_key_ / 4, column = first_column_ + own_column_ + c;
    if (c >= 4 || column >= pass_.value_size) return;
    store_any(pass_.out, pass_.out.offset(row_, step, head_, column),
              c < 2 ? (c ? out[1] : out[0]) : (c == 2 ? out[2] : out[3]));
  }

  const Decode& pass_;
  const Span steps_;
  const int64_t row_, state_row_;
  const int head_, first_column_, own_column_, own_key_;
  Block state_[kBlocks] = {};
};

template <int Keys>
__global__ void __launch_bounds__(kTeams* kLanes, Keys <= 128 ? 4 : 2)
    recur(const POLYKERN_GRID_CONSTANT Decode pass) {
  __shared__ Token<Keys> tokens[kTeams];
  const uint32_t slabs = ceil_div(pass.value_size, kColumns), head = blockIdx.x / slabs;
  Recurrence<Keys>(pass, head / pass.value_heads, head % pass.value_heads, blockIdx.x % slabs)
      .run(tokens);
}

}  // namespace

void forward_recurrent(const Forward& pass, const Context& context, Workspace& workspace) {
  if (workspace.counting()) return;
  const int64_t blocks =
      pass.sequences.count * pass.value_heads * ceil_div(pass.value_size, kColumns);
  launch(context,
         pass.key_size <= 64    ? recur<64>
         : pass.key_size <= 128 ? recur<128>
                                : recur<256>,
         {blocks, kTeams * kLanes},
         Decode{pass, packing_of(pass, pass.initial_state), packing_of(pass, pass.final_state)});
  zero_padding(context, pass, {{pass.out, pass.value_heads, pass.value_size}});
}

}  // namespace polykern::kda

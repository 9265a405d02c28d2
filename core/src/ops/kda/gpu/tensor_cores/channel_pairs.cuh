// How the backward pass's last stage holds a stretch of q, k, g or their gradients. A team has 16
// channels, and each lane two neighbouring ones for 16 of the tokens.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"

namespace polykern::kda::tensor_cores {

/// [token, channel]
using ChannelPair = float[kChunk][2];

/// A lane's tokens are one whole chunk, or its four columns of each chunk's tile.
enum class Holding { chunk, tiles };

template <int Keys, Holding How>
struct ChannelPairs {
  static constexpr int kTeams = Keys / kTile;

  /// Each team's sums over its channels, by `place`.
  using TeamSums = float[kTeams][kReaders * kStretch];

  __device__ __forceinline__ static int channel() { return tile_team() * kTile + 2 * tile_row(0); }
  __device__ __forceinline__ static int first_token(int lane = tile_lane()) {
    return lane % 4 * (How == Holding::chunk ? kChunk : 2);
  }
  __device__ __forceinline__ static int after_first(int t) {
    return How == Holding::chunk ? t : t / 4 * kChunk + t % 2 + t / 2 % 2 * 8;
  }
  __device__ __forceinline__ static int place(int which, int token) {
    const int lane = How == Holding::chunk ? token / kChunk : token / 2 % 4;
    const int t = How == Holding::chunk ? token % kChunk
                                        : token / kChunk * 4 + token % 2 + token / 8 % 2 * 2;
    return (lane * 2 + which) * kChunk + t;
  }

  /// Calls `body(t, address)` for those of this lane's tokens that the tensor has.
  template <class Word, class Body>
  __device__ __forceinline__ static void for_each_word(const Job& job, const Strided<4>& tensor,
                                                       const Item& item, int head,
                                                       const Body& body) {
    const int left = channel() < job.key_size ? item.tokens - first_token() : 0;
    Word* word = static_cast<Word*>(tensor.data) +
                 tensor.offset(item.row, item.step + first_token(), head, channel()) / 2;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      if (t > 0) word += (after_first(t) - after_first(t - 1)) * (tensor.strides[1] / 2);
      if (after_first(t) < left) body(t, word);
    }
  }

  /// Zeros stand outside the tensor.
  template <bool MayBeWide = false>
  __device__ __forceinline__ static void load(const Job& job, const Strided<4>& tensor,
                                              const Item& item, int head, ChannelPair& to) {
    if (MayBeWide && tensor.dtype == DType::float32) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) to[t][0] = to[t][1] = 0;
      return for_each_word<float2>(job, tensor, item, head,
                                   [&](int t, float2* from) { load_pairs<2>(&from->x, to[t]); });
    }
    uint32_t words[kChunk] = {};
    for_each_word<uint32_t>(job, tensor, item, head,
                            [&](int t, uint32_t* from) { words[t] = *from; });
    unpack_pairs(tensor.dtype == DType::bfloat16, words, &to[0][0]);
  }

  template <bool MayBeWide = false>
  __device__ __forceinline__ static void store(const Job& job, const Strided<4>& tensor,
                                               const Item& item, int head,
                                               const ChannelPair& from) {
    if (MayBeWide && tensor.dtype == DType::float32) {
      return for_each_word<float2>(job, tensor, item, head,
                                   [&](int t, float2* to) { store_pairs<2>(&to->x, from[t]); });
    }
    uint32_t words[kChunk];
    pack_pairs(tensor.dtype == DType::bfloat16, &from[0][0], words);
    for_each_word<uint32_t>(job, tensor, item, head, [&](int t, uint32_t* to) { *to = words[t]; });
  }

  /// Sums two numbers for each of a lane's tokens over the team's channels.
  __device__ __forceinline__ static void sum_over_channels(float (&terms)[2 * kChunk],
                                                           TeamSums& to) {
#pragma unroll
    for (int half = kChunk; half >= 4; half /= 2) {
      const bool upper = tile_lane() & half;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i >= half) continue;
        const float kept = upper ? terms[i + half] : terms[i];
        terms[i] = kept + shuffle_xor(upper ? terms[i] : terms[i + half], half);
      }
    }
    store_pairs<4>(&to[tile_team()][tile_lane() % 4 * 2 * kChunk + tile_row(0) * 4], terms);
  }

  __device__ __forceinline__ static float total(const TeamSums& sums, int place) {
    float sum = 0;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) sum += sums[team][place];
    return sum;
  }

  /// Writes the gradients of k and q. Those given treat the L2 norms as constants, so their parts
  /// along k and q come off first. The whole block calls this.
  __device__ __forceinline__ static void write_through_norms(const Job& job, const Item& item,
                                                             ChannelPair (&grads)[kReaders],
                                                             const StretchScales& scales,
                                                             TeamSums& sums) {
    const int head = item.head / job.group;
    if (job.l2norm) {
      ChannelPair raw[kReaders];
      load(job, job.k, item, head, raw[kKeys]), load(job, job.q, item, head, raw[kQueries]);
      float along[kReaders * kChunk];
#pragma unroll
      for (int n = 0; n < kReaders * kChunk; ++n) {
        const float *x = raw[n / kChunk][n % kChunk], *grad = grads[n / kChunk][n % kChunk];
        along[n] = x[0] * grad[0] + x[1] * grad[1];
      }
      sum_over_channels(along, sums);
      __syncthreads();
      if (threadIdx.x < kReaders * kStretch) {
        const int which = threadIdx.x / kStretch, token = threadIdx.x % kStretch;
        const int own = place(which, token);
        sums[0][own] = total(sums, own) * scales.squared_norms[which][token];
      }
      __syncthreads();
#pragma unroll
      for (int n = 0; n < kReaders * kChunk; ++n) {
        if (n % 4 == 0) load_pairs<4>(&sums[0][tile_lane() % 4 * 2 * kChunk + n], along + n);
#pragma unroll
        for (int c = 0; c < 2; ++c)
          grads[n / kChunk][n % kChunk][c] -= along[n] * raw[n / kChunk][n % kChunk][c];
      }
    }
    store(job, job.grads.k, item, head, grads[kKeys]);
    store(job, job.grads.q, item, head, grads[kQueries]);
  }
};

/// Calls `body(item of the first value head, the stretch's number, the block's next such item)` for
/// this block's share of the stretches and query heads. The next has no tokens if there is none.
template <class Body>
__device__ __forceinline__ void for_each_query_head(const Job& job, int width, const Body& body) {
  const uint32_t heads = job.round_heads / job.group;
  const uint32_t items = job.schedule.count(Schedule::kStretches) * heads;
  const auto find = [&](uint32_t item) {
    if (item >= items) return Item(job, {}, 0);
    const int head = job.first_head + split_off(item, heads) * job.group;
    return Item(job, job.schedule.stretch(job, item), head);
  };
#pragma unroll 1
  for (uint32_t number = blockIdx.x; number < items; number += gridDim.x) {
    const Item item = find(number);
    float2* sums = job.parameter_sums + (int64_t{number / heads} * job.value_heads + item.head) * width;
    if (item.tokens > 0) {
      body(item, sums, [&] { return find(number + gridDim.x); });
      __syncthreads();
    } else if (job.parameter_sums) {
      for (int i = threadIdx.x; i < job.group * width; i += blockDim.x) sums[i] = {};
    }
  }
}

/// A block has all of an SM's registers for every 128 keys, and strides through the work.
template <int Keys>
void launch_gradients(const Context& context, void (*kernel)(Job), const Job& job, size_t bytes) {
  const int64_t items = job.schedule.most[Schedule::kStretches] * (job.round_heads / job.group);
  const int64_t blocks = lesser<int64_t>(items, multiprocessor_count() * (Keys < 128 ? 2 : 1));
  launch(context, kernel, {blocks, Contraction<Keys>::kThreads, bytes}, job);
}

}  // namespace polykern::kda::tensor_cores

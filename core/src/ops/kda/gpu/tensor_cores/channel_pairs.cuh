// How the backward pass's last stage holds a stretch of q, k, g or their gradients. A team has 16
// channels, and each lane two neighbouring ones for 16 of the tokens.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"

namespace polykern::kda::tensor_cores {

/// [token, channel]
using ChannelPair = float[kChunk][2];

/// Each thread's `Count` groups of 16 words that are seldom used. If not `InShared` memory, they
/// are variables, which the compiler moves to local memory when registers run short.
template <int Count, int Threads, bool InShared>
class Parked {
 public:
  static constexpr int kBytes = Count * Threads * kChunk * sizeof(uint32_t);

  __device__ __forceinline__ explicit Parked(void* shared)
      : shared_(static_cast<uint4*>(shared) + threadIdx.x) {}

  /// Zero unless it is `present`. In shared memory, it joins the thread's next group of copies.
  __device__ __forceinline__ void fetch(int word, const uint32_t* from, bool present) {
    uint32_t* to = &at(word).x + word % 4;
    if constexpr (InShared) {
      start_float_copy(reinterpret_cast<float*>(to), reinterpret_cast<const float*>(from), present);
    } else {
      *to = present ? *from : 0;
    }
  }

  /// From `first` on, in fours.
  template <class Word>
  __device__ __forceinline__ void put(int first, const Word* words, int count) {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      uint4 four;
      memcpy(&four, words + i, sizeof four);
      at(first + i) = four;
    }
  }
  template <class Word>
  __device__ __forceinline__ void get(int first, Word* words, int count) {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      const uint4 four = at(first + i);
      memcpy(words + i, &four, sizeof four);
    }
  }

 private:
  __device__ __forceinline__ uint4& at(int word) {
    return InShared ? shared_[word / 4 * Threads] : own_[word / 4];
  }

  uint4* const shared_;
  uint4 own_[InShared ? 1 : Count * kChunk / 4];
};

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

  /// This lane's part of one of a stretch's tensors.
  template <class Word>
  class Words {
   public:
    __device__ __forceinline__ Words(const Job& job, const Strided<4>& tensor, const Item& item,
                                     int head)
        : first_(static_cast<Word*>(tensor.data) +
                 (tensor.offset(item.row, item.step + first_token(), head, channel()) >> 1)),
          pitch_(pitch_of(tensor, sizeof(Word) / 2)),
          left_(channel() < job.key_size ? item.tokens - first_token() : 0) {}

    /// Zeros stand outside the tensor.
    __device__ __forceinline__ void load(Word (&to)[kChunk]) const {
#pragma unroll
      for (int t = 0; t < kChunk; ++t)
        to[t] = after_first(t) < left_ ? *moved(first_, after_first(t), pitch_) : Word{};
    }
    /// One of each word's halves, if it has two.
    template <class Parked>
    __device__ __forceinline__ void park(Parked& to, int first, int half = 0) const {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        const Word* from = moved(first_, after_first(t), pitch_);
        to.fetch(first + t, reinterpret_cast<const uint32_t*>(from) + half, after_first(t) < left_);
      }
    }
    __device__ __forceinline__ void store(const Word (&from)[kChunk]) const {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        if (after_first(t) < left_) *moved(first_, after_first(t), pitch_) = from[t];
      }
    }

   private:
    Word* const first_;
    const int pitch_, left_;
  };

  /// Raw k and q, as they are stored.
  using RawTokens = uint32_t[kReaders][kChunk];

  __device__ __forceinline__ static void load(const Job& job, const Item& item, RawTokens& to) {
    Words<uint32_t>(job, job.k, item, item.head / job.group).load(to[kKeys]);
    Words<uint32_t>(job, job.q, item, item.head / job.group).load(to[kQueries]);
  }
  __device__ __forceinline__ static void unpack(const Job& job, const RawTokens& from,
                                                ChannelPair (&to)[kReaders]) {
    unpack_pairs(job.is_bfloat16(), from[kKeys], &to[kKeys][0][0]);
    unpack_pairs(job.is_bfloat16(), from[kQueries], &to[kQueries][0][0]);
  }

  __device__ __forceinline__ static void store(const Job& job, const Strided<4>& tensor,
                                               const Item& item, int head,
                                               const ChannelPair& from) {
    uint32_t words[kChunk];
    pack_pairs(tensor.dtype == DType::bfloat16, &from[0][0], words);
    Words<uint32_t>(job, tensor, item, head).store(words);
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
                                                             const RawTokens& tokens, ChannelPair (&grads)[kReaders],
                                                             const StretchScales& scales,
                                                             TeamSums& sums) {
    const int head = item.head / job.group;
    if (job.l2norm) {
      ChannelPair raw[kReaders];
      unpack(job, tokens, raw);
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

/// Calls `body(item of the first value head, its parameter sums)` for this block's share of the
/// stretches and query heads.
template <class Body>
__device__ __forceinline__ void for_each_query_head(const Job& job, int width, const Body& body) {
  for_each_stretch(job, job.round_heads / job.group, [&](const Stretch& stretch, int64_t number, int own) {
    const int head = job.first_head + own * job.group;
    float2* sums = job.parameter_sums + (number * job.value_heads + head) * width;
    if (stretch.tokens > 0) {
      body(Item(job, stretch, head), sums);
      __syncthreads();
    } else if (job.parameter_sums) {
#pragma unroll 1
      for (int i = threadIdx.x; i < job.group * width; i += blockDim.x) sums[i] = {};
    }
  });
}

/// Shared memory holds what lasts throughout, and before that the contraction's stages, whose place
/// `Later` then takes. A Hopper has room for `Parking` groups of `Parked` words too, if `Parks`.
template <int Keys, class Later, class Lasting, int Parking, bool Parks>
struct GradientMemory {
  static constexpr int kMostStages = 4, kResident = Keys < 128 ? 2 : 1;
  using Parked = tensor_cores::Parked<Parking, Contraction<Keys>::kThreads, POLYKERN_HOPPER && Parks>;

  POLYKERN_INLINE static int first_bytes(const Job& job) {
    return greater<int>(job.stages * ContractionStage<Keys>::bytes(job), sizeof(Later));
  }
  __device__ __forceinline__ static Later& later() { return *dynamic_shared<Later>(); }
  __device__ __forceinline__ static Lasting& lasting(const Job& job) {
    return *reinterpret_cast<Lasting*>(dynamic_shared<char>() + first_bytes(job));
  }
  __device__ __forceinline__ static Parked parked(const Job& job) {
    return Parked(&lasting(job) + 1);
  }

  /// A block has all of an SM's registers for every 128 keys, and strides through the work.
  static void launch(const Context& context, void (*kernel)(Job), Job job) {
    static_assert(greater(sizeof(ContractionStage<Keys>), sizeof(Later)) + sizeof(Lasting) <=
                  kSharedBytes);
    const size_t rest = sizeof(Lasting) + (Parks && runs_hopper_code(context) ? Parked::kBytes : 0);
    const auto bytes = [&] { return first_bytes(job) + rest; };
    job.stages = job.tune[2] ? job.tune[2] : kMostStages;
    while (job.stages > 1 && bytes() > most_shared_bytes() / (job.stages > 2 ? kResident : 1))
      --job.stages;
    const int64_t items = job.schedule.most[Schedule::kStretches] * (job.round_heads / job.group);
    const int64_t blocks = lesser<int64_t>(items, multiprocessor_count() * kResident);
    gpu::launch(context, kernel, {blocks, Contraction<Keys>::kThreads, bytes()}, job);
  }
};

}  // namespace polykern::kda::tensor_cores

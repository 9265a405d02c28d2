// Quantised weights with up to 16 tokens, at memory speed. A block takes a strip of 16 channels,
// whose weights go straight into registers as the left operand of the MMAs. Its
// teams interleave along K, and their accumulators are added in order through shared memory.
#include "gemm/gpu/epilogue.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/wave.cuh"
#include "ops/linear/gpu/dequantize.cuh"
#include "ops/linear/gpu/strips.cuh"

namespace polykern::linear {
namespace {

using namespace gpu;

/// Of a block, and of all those that a multiprocessor has registers for.
constexpr int kMostTeams = 16;
/// Four lanes read a chunk of a channel, and an iteration is a few chunks.
constexpr int kChunkBytes = 64, kChunks = 4, kIterationBytes = kChunks * kChunkBytes;

/// `SmallGroups` if a chunk has several scales.
template <class X, int Bits, int Tokens, bool SmallGroups>
class Strip {
  static constexpr bool kIntegers = sizeof(X) == 1;
  static constexpr int kChunkK = kChunkBytes * 8 / Bits, kChunkSubgroups = kChunkK / kSubgroup;
  /// Neighbours along K that a lane multiplies.
  static constexpr int kLaneK = SmallGroups ? 32 / Bits : kChunkK / 4;
  static constexpr int kScales = SmallGroups ? kChunks * kChunkSubgroups / 4 : kChunks;

 public:
  using Acc = std::conditional_t<kIntegers, int32_t, float>;
  Acc acc[Tokens / 8][4] = {};

  /// Lanes past the last channel or token repeat it, and their results are dropped.
  __device__ __forceinline__ explicit Strip(const StagedGemm& work) : work_(work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel =
          lesser<int>(blockIdx.x * kTile + tile_row(2 * half), work.weight.count - 1);
      weight_[half] = static_cast<const uint8_t*>(work.weight.elements.data) +
                      channel * work.weight.pitch() + own_byte();
      scale_[half] =
          static_cast<const float*>(work.scale.elements.data) + channel * work.scale.pitch();
    }
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) {
      const int token = lesser<int>(8 * j + tile_lane() / 4, work.x.count - 1);
      x_[j] = static_cast<const X*>(work.x.elements.data) + token * work.x.pitch() + lane_k();
    }
  }

  __device__ __forceinline__ void run() {
    const uint32_t teams = blockDim.x / kTileLanes, bytes = work_.weight.size;
#pragma unroll 1
    for (; iteration_ < bytes / kIterationBytes; advance(teams)) iterate<true>();
    if (iteration_ * kIterationBytes < bytes) iterate<false>();
  }

 private:
  __device__ __forceinline__ uint32_t own_byte() const {
    return iteration_ * kIterationBytes + quad_ * 16;
  }
  __device__ __forceinline__ uint32_t lane_k() const {
    return iteration_ * kChunks * kChunkK + quad_ * kLaneK;
  }

  __device__ __forceinline__ void advance(uint32_t iterations) {
    iteration_ += iterations;
    weight_[0] += iterations * kIterationBytes, weight_[1] += iterations * kIterationBytes;
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) x_[j] += iterations * kChunks * kChunkK;
  }

  /// Unless it is `Whole`, the iteration may go past the end of K.
  template <bool Whole>
  __device__ __forceinline__ void iterate() {
    uint4 pieces[kChunks][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int half = i / kChunks, offset = i % kChunks * kChunkBytes;
      if (Whole || own_byte() + offset < work_.weight.size)
        pieces[i % kChunks][half] =
            load_streaming(reinterpret_cast<const uint4*>(weight_[half] + offset));
    }
    if constexpr (!kIntegers) load_scales();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      TileWords quantized[2];
      memcpy(quantized, pieces[chunk], sizeof quantized);
      if constexpr (kIntegers) {
        multiply_integers<Whole>(quantized, chunk);
      } else {
        multiply_floats<Whole>(quantized, chunk);
      }
    }
  }

  /// Each chunk's, or with small groups every fourth subgroup's.
  __device__ __forceinline__ void load_scales() {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const uint32_t subgroup = iteration_ * kChunks * kChunkSubgroups +
                                (SmallGroups ? 4 * i + quad_ : i * kChunkSubgroups);
      const int64_t offset = lesser<uint32_t>(subgroup >> work_.group_shift, work_.scale.size - 1) *
                             work_.scale.stride();
      scales_[i][0] = scale_[0][offset], scales_[i][1] = scale_[1][offset];
    }
  }

  template <bool Whole, class Word>
  __device__ __forceinline__ void read_tokens(int eight, int offset, uint32_t* to) const {
    Word word = {};
    if (Whole || lane_k() + offset < work_.x.size)
      word = *reinterpret_cast<const Word*>(x_[eight] + offset);
    memcpy(to, &word, sizeof word);
  }

  template <bool Whole>
  __device__ __forceinline__ void multiply_integers(const TileWords (&quantized)[2], int chunk) {
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) {
      TileWords right;
      read_tokens<Whole, uint4>(j, chunk * kChunkK, right);
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        multiply_add_eight<X>(
            acc[j], {quantized[0][i], quantized[1][i], quantized[0][i + 1], quantized[1][i + 1]},
            right + i);
    }
  }

  template <bool Whole>
  __device__ __forceinline__ void multiply_floats(TileWords (&quantized)[2], int chunk) {
    // An MMA adds over the four lanes, so they must hold weights of one group.
    if (SmallGroups) trade_words(quantized[0]), trade_words(quantized[1]);
    float plain[Tokens / 8][4] = {};
#pragma unroll
    for (int nth = 0; nth < kChunkSubgroups; ++nth) {
      TileWords left[2];
      convert_subgroup<X, Bits>(
          left, [&](int word, int half) { return quantized[half][nth * Bits / 4 + word]; });
      const int offset = chunk * kChunkK + nth * (SmallGroups ? kSubgroup : kSubgroup / 4);
#pragma unroll
      for (int j = 0; j < Tokens / 8; ++j) {
        TileWords right;
        if constexpr (kLaneK == 4) {
          read_tokens<Whole, uint2>(j, offset, right);
          read_tokens<Whole, uint2>(j, offset + 16, right + 2);
        } else {
          read_tokens<Whole, uint4>(j, offset, right);
        }
        multiply_add_eight<X>(plain[j], left[0], right);
        multiply_add_eight<X>(plain[j], left[1], right + 2);
      }
      if constexpr (SmallGroups) {
        const int subgroup = chunk * kChunkSubgroups + nth,
                  holder = tile_lane() - quad_ + subgroup % 4;
        add_scaled(plain, {team_shuffle(scales_[subgroup / 4][0], holder),
                           team_shuffle(scales_[subgroup / 4][1], holder)});
      }
    }
    if constexpr (!SmallGroups) add_scaled(plain, scales_[chunk]);
  }

  /// Moves `plain` into the accumulators.
  __device__ __forceinline__ void add_scaled(float (&plain)[Tokens / 8][4],
                                             const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      acc[i / 4][i % 4] += plain[i / 4][i % 4] * scales[i / 2 % 2];
      plain[i / 4][i % 4] = 0;
    }
  }

  const StagedGemm& work_;
  const uint32_t quad_ = tile_lane() % 4;
  uint32_t iteration_ = team_shuffle(tile_team(), 0);
  const uint8_t* weight_[2];
  const float* scale_[2];
  const X* x_[Tokens / 8];
  float scales_[kScales][2];
};

/// Without the bound's 1, the compiler saves registers by delaying most of an iteration's loads.
template <class X, int Bits, int Tokens, bool SmallGroups>
__global__ void __launch_bounds__(kMostTeams* kTileLanes, 1)
    multiply_strip(const POLYKERN_GRID_CONSTANT StagedGemm work) {
  let_next_kernel_start();
  Strip<X, Bits, Tokens, SmallGroups> strip(work);
  wait_for_last_kernel();
  strip.run();

  using Acc = typename decltype(strip)::Acc;
  auto* of_teams = dynamic_shared<Acc[Tokens][kTile]>();
#pragma unroll
  for (int i = 0; i < Tokens / 2; ++i)
    of_teams[tile_team()][i / 4 * 8 + tile_column(i % 4)][tile_row(i % 4)] =
        strip.acc[i / 4][i % 4];
  __syncthreads();

  const int rows = work.epilogue.out.count, own = threadIdx.x % kTile,
            channel = blockIdx.x * kTile + own;
  if (channel >= work.weight.count) return;
#pragma unroll 1
  for (int row = threadIdx.x / kTile; row < rows; row += blockDim.x / kTile) {
    Acc sum = 0;
#pragma unroll 1
    for (int token = row; token < work.x.count; token += rows) {
#pragma unroll 4
      for (uint32_t team = 0; team < blockDim.x / kTileLanes; ++team)
        sum += of_teams[team][token][own];
    }
    finish_one(work.epilogue, row, channel, sum);
  }
}

template <class X, int Bits, int Tokens, bool SmallGroups>
void launch_strips(const StagedGemm& work, const Context& context) {
  const int64_t strips = ceil_div(work.weight.count, kTile),
                iterations = ceil_div(work.weight.size, kIterationBytes);
  // As many as let all blocks run at once.
  const int teams =
      greater<int>(lesser(iterations, kMostTeams / ceil_div(strips, multiprocessor_count())), 1);
  launch_dependent(context, multiply_strip<X, Bits, Tokens, SmallGroups>,
                   {strips, dim3(teams * kTileLanes), teams * sizeof(float[Tokens][kTile])}, work);
}

bool has_nibbles(const StagedGemm& work) { return work.weight.dtype() == DType::uint8; }

bool has_small_groups(const StagedGemm& work) {
  return work.scale && (int64_t{kSubgroup} << work.group_shift) < kChunkBytes << has_nibbles(work);
}

template <class X, int Bits>
void run(const StagedGemm& work, const Context& context) {
  if constexpr (sizeof(X) == 2) {
    if (has_small_groups(work)) return launch_strips<X, Bits, 8, true>(work, context);
  }
  (work.x.count <= 8 ? launch_strips<X, Bits, 8, false>
                     : launch_strips<X, Bits, 16, false>)(work, context);
}

}  // namespace

bool suits_strips(const StagedGemm& work) {
  // A few long channels would leave most of the GPU idle.
  const bool fills =
      4 * work.weight.count >= kTile * multiprocessor_count() || work.weight.size <= 16 << 10;
  return fills && work.x.count <= (has_small_groups(work) ? 8 : 16);
}

void multiply_in_strips(const StagedGemm& work, const Context& context) {
  const DType dtype = work.x.dtype();
  if (dtype == DType::int8) return run<int8_t, 8>(work, context);
  with_half_type(dtype,
                 [&]<class X>(X) { (has_nibbles(work) ? run<X, 4> : run<X, 8>)(work, context); });
}

}  // namespace polykern::linear

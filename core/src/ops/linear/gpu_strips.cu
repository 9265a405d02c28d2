// Quantised weights with up to 16 tokens, at memory speed. A block takes a strip of 16 channels,
// whose weights go straight into registers as the left side of the tensor cores' products. Its
// teams take turns along the terms, and their sums are added in order through shared memory.
#include "gpu/launch.cuh"
#include "gpu/wave.cuh"
#include "ops/linear/codes.cuh"
#include "ops/linear/epilogue.cuh"
#include "ops/linear/strips.cuh"

namespace polykern::linear {
namespace {

using namespace gpu;

/// Of a block, and of all those that a multiprocessor has registers for.
constexpr int kMostTeams = 16;
/// Four lanes read a chunk of a channel, and a turn is a few chunks.
constexpr int kChunkBytes = 64, kChunks = 4, kTurnBytes = kChunks * kChunkBytes;

/// `SmallGroups` if a chunk has several scales.
template <class X, int Bits, int Tokens, bool SmallGroups>
class Strip {
  static constexpr bool kIntegers = sizeof(X) == 1;
  static constexpr int kChunkTerms = kChunkBytes * 8 / Bits, kChunkUnits = kChunkTerms / kUnit;
  /// Neighbouring terms that a lane multiplies.
  static constexpr int kOwnTerms = SmallGroups ? 32 / Bits : kChunkTerms / 4;
  static constexpr int kScales = SmallGroups ? kChunks * kChunkUnits / 4 : kChunks;

 public:
  using Sum = std::conditional_t<kIntegers, int32_t, float>;
  Sum sums[Tokens / 8][4] = {};

  /// Lanes past the last channel or token repeat it, and their sums are dropped.
  __device__ __forceinline__ explicit Strip(const StagedProduct& work) : work_(work) {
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
      x_[j] = static_cast<const X*>(work.x.elements.data) + token * work.x.pitch() + own_term();
    }
  }

  __device__ __forceinline__ void run() {
    const uint32_t teams = blockDim.x / kTileLanes, bytes = work_.weight.size;
#pragma unroll 1
    for (; turn_ < bytes / kTurnBytes; advance(teams)) take_turn<true>();
    if (turn_ * kTurnBytes < bytes) take_turn<false>();
  }

 private:
  __device__ __forceinline__ uint32_t own_byte() const { return turn_ * kTurnBytes + quad_ * 16; }
  __device__ __forceinline__ uint32_t own_term() const {
    return turn_ * kChunks * kChunkTerms + quad_ * kOwnTerms;
  }

  __device__ __forceinline__ void advance(uint32_t turns) {
    turn_ += turns;
    weight_[0] += turns * kTurnBytes, weight_[1] += turns * kTurnBytes;
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) x_[j] += turns * kChunks * kChunkTerms;
  }

  /// Unless it is `Whole`, the turn may go past the last term.
  template <bool Whole>
  __device__ __forceinline__ void take_turn() {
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
      TileWords codes[2];
      memcpy(codes, pieces[chunk], sizeof codes);
      if constexpr (kIntegers) {
        multiply_integers<Whole>(codes, chunk);
      } else {
        multiply_floats<Whole>(codes, chunk);
      }
    }
  }

  /// Each chunk's, or with small groups every fourth unit's.
  __device__ __forceinline__ void load_scales() {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const uint32_t unit =
          turn_ * kChunks * kChunkUnits + (SmallGroups ? 4 * i + quad_ : i * kChunkUnits);
      const int64_t offset =
          lesser<uint32_t>(unit >> work_.group_shift, work_.scale.size - 1) * work_.scale.stride();
      scales_[i][0] = scale_[0][offset], scales_[i][1] = scale_[1][offset];
    }
  }

  template <bool Whole, class Word>
  __device__ __forceinline__ void read_tokens(int eight, int offset, uint32_t* to) const {
    Word word = {};
    if (Whole || own_term() + offset < work_.x.size)
      word = *reinterpret_cast<const Word*>(x_[eight] + offset);
    memcpy(to, &word, sizeof word);
  }

  template <bool Whole>
  __device__ __forceinline__ void multiply_integers(const TileWords (&codes)[2], int chunk) {
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) {
      TileWords right;
      read_tokens<Whole, uint4>(j, chunk * kChunkTerms, right);
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        multiply_add_eight<X>(sums[j], {codes[0][i], codes[1][i], codes[0][i + 1], codes[1][i + 1]},
                              right + i);
    }
  }

  template <bool Whole>
  __device__ __forceinline__ void multiply_floats(TileWords (&codes)[2], int chunk) {
    // A product adds over the four lanes, so they must hold terms of one group.
    if (SmallGroups) trade_words(codes[0]), trade_words(codes[1]);
    float plain[Tokens / 8][4] = {};
#pragma unroll
    for (int nth = 0; nth < kChunkUnits; ++nth) {
      TileWords left[2];
      convert_unit<X, Bits>(left,
                            [&](int word, int half) { return codes[half][nth * Bits / 4 + word]; });
      const int offset = chunk * kChunkTerms + nth * (SmallGroups ? kUnit : kUnit / 4);
#pragma unroll
      for (int j = 0; j < Tokens / 8; ++j) {
        TileWords right;
        if constexpr (kOwnTerms == 4) {
          read_tokens<Whole, uint2>(j, offset, right);
          read_tokens<Whole, uint2>(j, offset + 16, right + 2);
        } else {
          read_tokens<Whole, uint4>(j, offset, right);
        }
        multiply_add_eight<X>(plain[j], left[0], right);
        multiply_add_eight<X>(plain[j], left[1], right + 2);
      }
      if constexpr (SmallGroups) {
        const int unit = chunk * kChunkUnits + nth, holder = tile_lane() - quad_ + unit % 4;
        add_scaled(plain, {team_shuffle(scales_[unit / 4][0], holder),
                           team_shuffle(scales_[unit / 4][1], holder)});
      }
    }
    if constexpr (!SmallGroups) add_scaled(plain, scales_[chunk]);
  }

  /// Moves `plain` into the sums.
  __device__ __forceinline__ void add_scaled(float (&plain)[Tokens / 8][4],
                                             const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      sums[i / 4][i % 4] += plain[i / 4][i % 4] * scales[i / 2 % 2];
      plain[i / 4][i % 4] = 0;
    }
  }

  const StagedProduct& work_;
  const uint32_t quad_ = tile_lane() % 4;
  uint32_t turn_ = team_shuffle(tile_team(), 0);
  const uint8_t* weight_[2];
  const float* scale_[2];
  const X* x_[Tokens / 8];
  float scales_[kScales][2];
};

/// Without the bound's 1, the compiler saves registers by delaying most of a turn's loads.
template <class X, int Bits, int Tokens, bool SmallGroups>
__global__ void __launch_bounds__(kMostTeams* kTileLanes, 1)
    multiply_strip(const POLYKERN_GRID_CONSTANT StagedProduct work) {
  let_next_kernel_start();
  Strip<X, Bits, Tokens, SmallGroups> strip(work);
  wait_for_last_kernel();
  strip.run();

  using Sum = typename decltype(strip)::Sum;
  auto* of_teams = dynamic_shared<Sum[Tokens][kTile]>();
#pragma unroll
  for (int i = 0; i < Tokens / 2; ++i)
    of_teams[tile_team()][i / 4 * 8 + tile_column(i % 4)][tile_row(i % 4)] =
        strip.sums[i / 4][i % 4];
  __syncthreads();

  const int rows = work.epilogue.out.count, own = threadIdx.x % kTile,
            channel = blockIdx.x * kTile + own;
  if (channel >= work.weight.count) return;
#pragma unroll 1
  for (int row = threadIdx.x / kTile; row < rows; row += blockDim.x / kTile) {
    Sum sum = 0;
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
void launch_strips(const StagedProduct& work, const Context& context) {
  const int64_t strips = ceil_div(work.weight.count, kTile),
                turns = ceil_div(work.weight.size, kTurnBytes);
  // As many as let all blocks run at once.
  const int teams =
      greater<int>(lesser(turns, kMostTeams / ceil_div(strips, multiprocessor_count())), 1);
  launch_dependent(context, multiply_strip<X, Bits, Tokens, SmallGroups>,
                   {strips, dim3(teams * kTileLanes), teams * sizeof(float[Tokens][kTile])}, work);
}

bool has_nibbles(const StagedProduct& work) { return work.weight.dtype() == DType::uint8; }

bool has_small_groups(const StagedProduct& work) {
  return work.scale && (int64_t{kUnit} << work.group_shift) < kChunkBytes << has_nibbles(work);
}

template <class X, int Bits>
void run(const StagedProduct& work, const Context& context) {
  if constexpr (sizeof(X) == 2) {
    if (has_small_groups(work)) return launch_strips<X, Bits, 8, true>(work, context);
  }
  (work.x.count <= 8 ? launch_strips<X, Bits, 8, false>
                     : launch_strips<X, Bits, 16, false>)(work, context);
}

}  // namespace

bool suits_strips(const StagedProduct& product) {
  // A few long channels would leave most of the GPU idle.
  const bool fills =
      4 * product.weight.count >= kTile * multiprocessor_count() || product.weight.size <= 16 << 10;
  return fills && product.x.count <= (has_small_groups(product) ? 8 : 16);
}

void multiply_in_strips(const StagedProduct& product, const Context& context) {
  const DType dtype = product.x.dtype();
  if (dtype == DType::int8) return run<int8_t, 8>(product, context);
  if (dtype == DType::float16)
    return (has_nibbles(product) ? run<Float16, 4> : run<Float16, 8>)(product, context);
  (has_nibbles(product) ? run<BFloat16, 4> : run<BFloat16, 8>)(product, context);
}

}  // namespace polykern::linear

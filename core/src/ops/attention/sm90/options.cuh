// Softcap, ALiBi and masks on a consumer's tile of products, which may have its keys along either
// side. The scores get the same bits as from `Scoring::score`.
#pragma once

#include "ops/attention/gpu/scoring.cuh"
#include "ops/attention/sm90/mask_tiles.cuh"

namespace polykern::attention {

/// What the producer tells the consumers of a step, if the call has options.
struct alignas(16) StepNote {
  const char* mask;  ///< Null if the tile is clear.
  int column;        ///< The step's first query or key.
  float slope;
};

#if POLYKERN_HOPPER

__device__ __forceinline__ float slope_of(const Inputs& in, const Scoring& scoring, int sequence,
                                          int head) {
  return in.alibi_slopes ? scoring.slope(in, sequence, head) : 0;
}

/// The producer's own part in a step.
__device__ __forceinline__ void post_note(StepNote& to, const MaskTiles& masks, StepNote note) {
  to = note;
  if (note.mask) gpu::hopper::prefetch_bulk(note.mask, masks.tile_bytes);
}

template <class T>
class StepOptions {
 public:
  /// `diagonal` is the column at which ALiBi takes nothing from this lane's upper row.
  __device__ __forceinline__ StepOptions(const Inputs& in, const Scoring& scoring,
                                         const MaskTiles& masks, const StepNote& note, int diagonal)
      : in_(in),
        scoring_(scoring),
        masks_(masks),
        mask_(note.mask),
        slope_(note.slope),
        distance_(diagonal - note.column - gpu::tile_column(0)) {
    bits_ = {};
    if (mask_ && masks.encoding == MaskTiles::kBits)
      bits_ = __ldg(reinterpret_cast<const uint2*>(mask_) + thread());
    has_mask_ = gpu::ballot(mask_ != nullptr);
  }

  /// Whether the scores are just the capped products.
  __device__ __forceinline__ bool only_caps() const {
    return !has_mask_ && !in_.alibi_slopes && scoring_.to_units == 1 && !scoring_.drops;
  }

  /// Takes `Count` strips, of which the first is this one. `cap_slopes` is for a single strip.
  template <int Count>
  __device__ __forceinline__ void score(gpu::Accumulator* scores, int first,
                                        gpu::Accumulator* cap_slopes = nullptr) const {
    const auto update = [&](const auto& body) {
#pragma unroll
      for (int j = 0; j < 8 * Count; ++j)
        scores[j / 8].x[j % 8] = body(scores[j / 8].x[j % 8], first * 8 + j);
    };
    if (scoring_.cap != 0) {
      update([&](float score, int) { return gpu::fast_tanh(score * scoring_.scale_to_cap); });
#pragma unroll
      for (int i = 0; i < 8 && cap_slopes; ++i)
        cap_slopes->x[i] = fmaf(-scores->x[i], scores->x[i], 1);
    }
    if (scoring_.to_units != 1)
      update([&](float score, int) { return gpu::rounded_product(score, scoring_.to_units); });
    if (in_.alibi_slopes) {
      update([&](float score, int j) {
        return fmaf(-slope_, fabsf(distance_ - float((j / 4 - half_of(j)) * 8 + j % 2)), score);
      });
    }
    if (!has_mask_) return;
    if (masks_.encoding == MaskTiles::kBits) {
      return update([&](float score, int j) {
        return (j < 32 ? bits_.x : bits_.y) >> j % 32 & 1 ? score : -INFINITY;
      });
    }
    if (masks_.encoding == MaskTiles::kHalves) return add_mask<T, Count>(scores, first);
    add_mask<float, Count>(scores, first);
  }

 private:
  __device__ __forceinline__ static int thread() {
    return threadIdx.x - gpu::hopper::kWarpgroupThreads;
  }

  template <class Element, int Count>
  __device__ __forceinline__ void add_mask(gpu::Accumulator* scores, int first) const {
    constexpr int kWidth = gpu::kPieceWidth<Element>;
    const Element* from = reinterpret_cast<const Element*>(mask_) + thread() * 8;
#pragma unroll
    for (int j = 0; j < 8 * Count; j += kWidth) {
      float added[kWidth];
      const int strip = j / 8;
      gpu::load_pairs<kWidth>(from + (first + strip) * kConsumerThreads * 8 + j % 8, added);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) scores[strip].x[j % 8 + i] += added[i];
    }
  }

  const Inputs& in_;
  const Scoring& scoring_;
  const MaskTiles& masks_;
  const char* const mask_;
  const float slope_, distance_;
  uint2 bits_;
  bool has_mask_;
};

#endif

}  // namespace polykern::attention

// Attention's products in pairs of bfloat16, on AMX or with AVX-512 BF16. Weights and their
// gradients are rounded to bfloat16, as on tensor cores. floats.h describes the classes.
#pragma once

#include "cpu/packed_gemm.h"
#include "cpu/prefetch.h"
#include "ops/attention/cpu/tiles.h"

namespace polykern::attention {
namespace {

struct InPairs {
  using Real = float;
  using Scope = TileScope;
  using Tile = QueryTile<float>;
  using V = Vec<float>;
  static constexpr int kRows = kTileRows<float>, kMostWords = kAttentionMaxHeadSize / 2;
  static constexpr int kMostTiles = 8;
  /// The keys, or a tile's rows, whose pairs fill a vector.
  static constexpr int kRun = 2 * kLanes<float>;
  static_assert(kKeyBlock % kRun == 0);

  static const BFloat16* row_of(const Strided<4>& tokens, int64_t offset, int size,
                                BFloat16* spare) {
    return contiguous(static_cast<const BFloat16*>(tokens.data) + offset, tokens.inner_stride(),
                      size, spare);
  }

  struct alignas(64) Columns {
    PerRow<float> pairs[kMostWords];

    void read(const Tile& tile, const Strided<4>& tokens, int size) {
      alignas(64) float lines[kLanes<float>][kMostWords];
      BFloat16 spare[kAttentionMaxHeadSize];
      for (int r = 0; r < tile.rows; r += kLanes<float>) {
        for (int i = 0; i < kLanes<float>; ++i)
          pack_along(row_of(tokens, tile.offset(tokens, r + i), size, spare), size, lines[i]);
        transpose(lines[0], kMostWords, kLanes<float>, ceil_div(size, 2), pairs[0] + r, kRows);
      }
    }
  };

  struct alignas(64) Rows {
    float pairs[kRows / 2 * kMostPitch];

    void read(const Tile& tile, const Strided<4>& tokens, int size) {
      BFloat16 spare[2][kAttentionMaxHeadSize];
      for (int pair = 0; pair < padded_words<BFloat16>(tile.rows); ++pair) {
        const BFloat16* lines[2] = {};
        for (int i = 0; i < 2 && 2 * pair + i < tile.rows; ++i)
          lines[i] = row_of(tokens, tile.offset(tokens, 2 * pair + i), size, spare[i]);
        pack_across<BFloat16>(lines, size, pairs + pair * pitch_for(size));
      }
    }

    void add_weighted(const Tile& tile, int keys, const PerRow<float>* weights, int size,
                      float* acc, int64_t pitch) const {
      alignas(64) float rounded[kKeyBlock][kRows / 2];
      for (int r = 0; r < tile.rows; r += kRun) {
        // Spare lanes may hold anything, which a factor of 0 would not hide.
        const uint32_t present = (uint64_t{1} << lesser(tile.rows - r, kRun)) - 1;
        for (int j = 0; j < keys; ++j) {
          const V both = pairs_along(load(weights[j] + r), load(weights[j] + r + kLanes<float>));
          store(rounded[j] + r / 2, only(present, both));
        }
      }
      multiply_packed<BFloat16>(
          {rounded[0], kRows / 2, pairs, pitch_for(size), acc, pitch, (tile.rows + 1) / 2, true},
          keys, ceil_div(size, kLanes<float>));
    }
  };

  /// A key's place depends on its number alone, so the keys read beside it change no bits.
  class alignas(64) Block {
   public:
    template <class Offset>
    void read(const Strided<4>& tokens, int size, Keys keys, const Offset& offset_of,
              bool to_multiply, bool to_weigh) {
      size_ = size, pitch_ = pitch_for(padded_words<BFloat16>(size));
      const int begin = keys.first % kKeyBlock, end = begin + keys.count;
      alignas(64) float lines[kLanes<float>][kMostPitch];
      BFloat16 spare[2][kAttentionMaxHeadSize];
      for (int run = begin / kRun * kRun; run < end; run += kRun) {
        for (int pair = 0; pair < kLanes<float>; ++pair) {
          const BFloat16* both[2] = {};
          for (int i = 0, place = run + 2 * pair; i < 2; ++i, ++place) {
            if (place < begin || place >= end) continue;
            const int64_t key = keys.first - begin + place;
            if (place + kAhead < end) prefetch_row(tokens, offset_of(key + kAhead), size);
            both[i] = row_of(tokens, offset_of(key), size, spare[i]);
            if (to_multiply) pack_along(both[i], size, rows_ + place * pitch_);
          }
          if (to_weigh) pack_across<BFloat16>(both, size, lines[pair]);
        }
        if (to_weigh)
          transpose(lines[0], kMostPitch, kLanes<float>, size, channels_[0] + run / 2, kWords);
      }
    }

    void multiply(const Tile& tile, Keys keys, const Columns& columns, PerRow<float>* to) const {
      multiply_packed<BFloat16>({rows_ + keys.first % kKeyBlock * pitch_, pitch_, columns.pairs[0],
                                 kRows, to[0], kRows, (size_ + 1) / 2, false},
                                keys.count, tile.vectors);
    }

    void add_weighted(const Tile& tile, Keys keys, const PerRow<float>* weights,
                      PerRow<float>* channels) {
      const int lead = keys.first % kRun, end = lead + keys.count,
                words = padded_words<BFloat16>(end), vectors = tile.vectors;
      for (int pair = 0; pair < words; ++pair) {
        const int j = 2 * pair - lead;
        const bool has_first = 0 <= j && j < keys.count, has_second = -1 <= j && j + 1 < keys.count;
        for (int r = 0; r < vectors * kLanes<float>; r += kLanes<float>) {
          store(rounded_[pair] + r, pairs_of_rows(has_first ? load(weights[j] + r) : V{},
                                                  has_second ? load(weights[j + 1] + r) : V{}));
        }
      }
      const float* left = channels_[0] + (keys.first % kKeyBlock - lead) / 2;
      if (lead || end % kRun) left = without_other_keys(left, lead, end);
      multiply_packed<BFloat16>(
          {left, kWords, rounded_[0], kRows, channels[0], kRows, (end + 1) / 2, true}, size_,
          vectors);
    }

   private:
    static constexpr int kWords = kKeyBlock / 2, kAhead = 8;

    /// They may be NaN, which a weight of 0 would not hide.
    const float* without_other_keys(const float* from, int begin, int end) {
      for (int run = 0; run < end; run += kRun) {
        const uint32_t own =
            (uint64_t{1} << lesser(end - run, kRun)) - (uint64_t{1} << greater(begin - run, 0));
        for (int c = 0, size = size_; c < size; ++c)
          store(masked_[c] + run / 2, only(own, load(from + c * kWords + run / 2)));
      }
      return masked_[0];
    }

    float rows_[(kKeyBlock + kTileSide) * (kMostWords + 16)];
    float channels_[kAttentionMaxHeadSize][kWords], masked_[kAttentionMaxHeadSize][kWords];
    PerRow<float> rounded_[kWords];
    int size_, pitch_;
  };

 private:
  /// With zeros for the bfloat16 numbers whose bit is clear.
  POLYKERN_INLINE static V only(uint32_t kept, V pairs) {
    return V(_mm512_maskz_mov_epi16(kept, __m512i(pairs)));
  }
};

}  // namespace
}  // namespace polykern::attention

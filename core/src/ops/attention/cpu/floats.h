// Attention's products in float32 or float64, for any dtype. pairs.h has the same classes.
#pragma once

#include "ops/attention/cpu/tiles.h"

namespace polykern::attention {
namespace {

template <class R>
struct InFloats {
  using Real = R;
  struct Scope {};
  static constexpr int kRows = kTileRows<R>;
  /// In a band. More would push its rows out of the L2 cache.
  static constexpr int kMostTiles = lesser(16, 256 / kRows);

  /// A tile's queries or the like, with a channel to a row.
  struct alignas(64) Columns {
    PerRow<R> channels[kAttentionMaxHeadSize];

    void read(const QueryTile<R>& tile, const Strided<4>& tokens, int size) {
      alignas(64) R spare[kLanes<R>][kMostPitch];
      for (int r = 0; r < tile.rows; r += kLanes<R>) {
        for (int i = 0; i < kLanes<R>; ++i)
          read_row(tokens, tile.offset(tokens, r + i), size, spare[i]);
        transpose(spare[0], kMostPitch, kLanes<R>, size, channels[0] + r, kRows);
      }
    }
  };

  /// The same as they are stored.
  struct alignas(64) Rows {
    R values[kRows * kMostPitch];

    void read(const QueryTile<R>& tile, const Strided<4>& tokens, int size) {
      for (int r = 0; r < tile.rows; ++r)
        read_row(tokens, tile.offset(tokens, r), size, values + r * pitch_for(size));
    }

    /// Row j of `acc` += the sum of these rows, times their weights for key j.
    void add_weighted(const QueryTile<R>& tile, int keys, const PerRow<R>* weights, int size,
                      R* acc, int64_t pitch) const {
      MicroGemm<R>{weights[0], kRows, 1, values, pitch_for(size), acc, pitch, tile.rows, true}.run(
          keys, ceil_div(size, kLanes<R>));
    }
  };

  /// The keys or the values of one block.
  class alignas(64) Block {
   public:
    /// `offset_of` finds a key in `tokens`. The flags say which of the products will be wanted.
    template <class Offset>
    void read(const Strided<4>& tokens, int size, Keys keys, const Offset& offset_of, bool, bool) {
      size_ = size;
      for (int64_t key = keys.first; key < keys.first + keys.count; ++key)
        read_row(tokens, offset_of(key), size, rows_ + key % kKeyBlock * pitch_for(size));
    }

    const R* row(int64_t key) const { return rows_ + key % kKeyBlock * pitch_for(size_); }

    /// to[j] = the row of key j times `columns`.
    void multiply(const QueryTile<R>& tile, Keys keys, const Columns& columns,
                  PerRow<R>* to) const {
      MicroGemm<R>{row(keys.first),
                   pitch_for(size_),
                   1,
                   columns.channels[0],
                   kRows,
                   to[0],
                   kRows,
                   size_,
                   false}
          .run(keys.count, tile.vectors);
    }

    /// channels += the transpose of the keys' rows, times `weights`.
    void add_weighted(const QueryTile<R>& tile, Keys keys, const PerRow<R>* weights,
                      PerRow<R>* channels) const {
      MicroGemm<R>{row(keys.first), 1,     pitch_for(size_), weights[0], kRows,
                   channels[0],     kRows, keys.count,       true}
          .run(size_, tile.vectors);
    }

   private:
    R rows_[kKeyBlock * kMostPitch];
    int size_;
  };
};

}  // namespace
}  // namespace polykern::attention

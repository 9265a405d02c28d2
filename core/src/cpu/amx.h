// The GEMM micro-kernel on AMX. Each of the eight tiles holds 16 rows of 16 words. Four accumulate
// a square of 32 by 32, and two hold each operand. The instructions are written out, so that the
// compiler can't use them where Linux has not been asked.
#pragma once

#include "cpu/vector.h"

namespace polykern::cpu {
namespace {

constexpr int kTileSide = 16;

/// Configures this thread's tiles for as long as it lives, if they may be used.
class TileScope {
 public:
  TileScope() {
    struct alignas(64) Configuration {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kSquares;
    if (active_) asm volatile("ldtilecfg %0" ::"m"(kSquares));
  }
  /// Live tiles would add 8 KB to each context switch.
  ~TileScope() {
    if (active_) asm volatile("tilerelease");
  }
  TileScope(const TileScope&) = delete;

 private:
  const bool active_ = !why_no_amx();
};

/// c (+)= a b, within a `TileScope`. A word of a or b holds neighbours along the depth: two of
/// BFloat16 or four of int8_t. Both have zeros from `depth` to a multiple of 16 words, and a has
/// room for a multiple of 16 rows.
template <class T>
struct TileGemm {
  using Acc = std::conditional_t<sizeof(T) == 1, int32_t, float>;

  const float* a;
  int64_t a_pitch;
  const float* b;
  int64_t b_pitch;
  Acc* c;
  int64_t c_pitch;
  int depth;
  bool add;

  void run(int rows, int vectors) const {
    int vector = 0;
    for (; vector + 2 <= vectors; vector += 2) column_block<2>(rows, vector * kTileSide);
    if (vector < vectors) column_block<1>(rows, vector * kTileSide);
  }

 private:
  static constexpr int kLeft = 4, kRight = 6;

  template <int Tile>
  POLYKERN_INLINE static void load_tile(const void* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(4 * pitch), "i"(Tile) : "memory");
  }

  /// a passes by once for each strip of b, which should stay in the first cache.
  template <int Tile>
  POLYKERN_INLINE static void stream_tile(const void* from, int64_t pitch) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(4 * pitch), "i"(Tile)
                 : "memory");
  }

  template <int Tile>
  POLYKERN_INLINE static void store_tile(void* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(4 * pitch), "i"(Tile) : "memory");
  }

  template <int Tile>
  POLYKERN_INLINE void start_tile(const Acc* from, int64_t pitch) const {
    if (add) return load_tile<Tile>(from, pitch);
    asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
  }

  template <int Row, int Column>
  POLYKERN_INLINE static void add_product() {
    if constexpr (sizeof(T) == 1) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * Row + Column), "i"(kLeft + Row),
                   "i"(kRight + Column));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * Row + Column),
                   "i"(kLeft + Row), "i"(kRight + Column));
    }
  }

  template <int Across>
  void column_block(int rows, int column) const {
    constexpr int kBoth = 2 * kTileSide;
    int row = 0;
    const auto in_c = [&](int i) { return c + i * c_pitch + column; };
    for (; row + kBoth <= rows; row += kBoth) block<2, Across>(row, column, in_c(row), c_pitch);
    const int left = rows - row;
    if (left == 0) return;
    if (left == kTileSide) return block<1, Across>(row, column, in_c(row), c_pitch);
    // c has no room for whole tiles.
    alignas(64) Acc spare[kBoth][kBoth];
    for (int i = 0; i < left && add; ++i) copy(in_c(row + i), 1, spare[i], 1, Across * kTileSide);
    left > kTileSide ? block<2, Across>(row, column, spare[0], kBoth)
                     : block<1, Across>(row, column, spare[0], kBoth);
    for (int i = 0; i < left; ++i) copy(spare[i], 1, in_c(row + i), 1, Across * kTileSide);
  }

  template <int Down, int Across>
  void block(int row, int column, Acc* upper, int64_t pitch) const {
    constexpr bool kLower = Down == 2, kSecond = Across == 2;
    Acc* const lower = upper + kLower * kTileSide * pitch;
    start_tile<0>(upper, pitch);
    if (kSecond) start_tile<1>(upper + kTileSide, pitch);
    if (kLower) start_tile<2>(lower, pitch);
    if (kLower && kSecond) start_tile<3>(lower + kTileSide, pitch);
    const int64_t left_pitch = a_pitch, right_pitch = b_pitch;
    const float *const left = a + row * left_pitch, *const right = b + column;
    for (int k = 0, end = depth; k < end; k += kTileSide) {
      stream_tile<kLeft>(left + k, left_pitch);
      load_tile<kRight>(right + k * right_pitch, right_pitch);
      add_product<0, 0>();
      if (kSecond) load_tile<kRight + 1>(right + k * right_pitch + kTileSide, right_pitch);
      if (kSecond) add_product<0, 1>();
      if (kLower) stream_tile<kLeft + 1>(left + kTileSide * left_pitch + k, left_pitch);
      if (kLower) add_product<1, 0>();
      if (kLower && kSecond) add_product<1, 1>();
    }
    store_tile<0>(upper, pitch);
    if (kSecond) store_tile<1>(upper + kTileSide, pitch);
    if (kLower) store_tile<2>(lower, pitch);
    if (kLower && kSecond) store_tile<3>(lower + kTileSide, pitch);
  }
};

}  // namespace
}  // namespace polykern::cpu

// The GEMM micro-kernel, for small matrices that are already in the cache.
#pragma once

#include "cpu/bfloat16_pairs.h"
#include "cpu/vector.h"

namespace polykern::cpu {
namespace {

/// As many vectors across as leave registers for six rows of accumulators.
constexpr int kGemmVectors = kVectorRegisters / 8;

/// c (+)= a b. The rows of b and c are whole vectors, and a has any strides. With `Pairs`, each
/// element of a and b holds two bfloat16 numbers, which are neighbours along the depth.
template <class R, bool Pairs = false>
struct MicroGemm {
  const R* a;
  int64_t a_row_pitch, a_pitch;
  const R* b;
  int64_t b_pitch;
  R* c;
  int64_t c_pitch;
  int depth;
  bool add;
  /// If there are factors, each row of `scaled` times its factor is added. It is laid out as c is.
  const R *factors = nullptr, *scaled = nullptr;

  void run(int rows, int vectors) const {
    int vector = 0;
    if constexpr (kGemmVectors == 4) {
      // One vector alone needs a load for each product, so five go as three and two.
      for (; vectors - vector == 4 || vectors - vector > 5; vector += 4)
        column_block<4>(rows, vector);
      if (vectors - vector > 2) column_block<3>(rows, vector), vector += 3;
    }
    for (; vector + 2 <= vectors; vector += 2) column_block<2>(rows, vector);
    if (vector < vectors) column_block<1>(rows, vector);
  }

 private:
  POLYKERN_INLINE static void add_product(Vec<R>& sum, Vec<R> row, const R* factor) {
    if constexpr (Pairs) {
      add_pair_products(sum, row, factor);
    } else {
      sum += row * *factor;
    }
  }

  template <int Vectors>
  POLYKERN_INLINE void column_block(int rows, int vector) const {
    // Products of pairs take longer, so more of them must be under way.
    constexpr int kMost = Vectors > 1 ? 6 : Pairs ? 12 : 8;
    int row = 0;
    for (; row + kMost <= rows; row += kMost) block<kMost, Vectors>(row, vector * kLanes<R>);
    for (; row + 4 <= rows; row += 4) block<4, Vectors>(row, vector * kLanes<R>);
    for (; row + 2 <= rows; row += 2) block<2, Vectors>(row, vector * kLanes<R>);
    if (row < rows) block<1, Vectors>(row, vector * kLanes<R>);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void block(int row, int column) const {
    Vec<R> acc[Rows][Vectors] = {};
    const R *left = a + row * a_row_pitch, *right = b + column;
    for (int step = 0; step < depth; ++step, left += a_pitch, right += b_pitch) {
      Vec<R> b_row[Vectors];
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) b_row[i] = load(right + i * kLanes<R>);
#pragma GCC unroll 32
      for (int i = 0; i < Rows * Vectors; ++i) {
        add_product(acc[i / Vectors][i % Vectors], b_row[i % Vectors],
                    left + i / Vectors * a_row_pitch);
      }
    }
    R* const corner = c + row * c_pitch + column;
    const int64_t pitch = c_pitch;
    if (factors) {
      const R *const from = scaled + row * pitch + column, *const own = factors + row;
#pragma GCC unroll 32
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int64_t at = i / Vectors * pitch + i % Vectors * kLanes<R>;
        store(corner + at, acc[i / Vectors][i % Vectors] + load(from + at) * own[i / Vectors]);
      }
      return;
    }
    const bool adding = add;
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
      R* to = corner + i / Vectors * pitch + i % Vectors * kLanes<R>;
      store(to, adding ? acc[i / Vectors][i % Vectors] + load(to) : acc[i / Vectors][i % Vectors]);
    }
  }
};

}  // namespace
}  // namespace polykern::cpu

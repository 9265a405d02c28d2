// cuda/mma.cuh for AMD and Hygon cards, on the same layout of tiles. Matrix cores take
// both teams' products at once. Without them, or when a team is alone in its branch, lanes fetch
// their rows and columns by shuffles and take dot products.
#pragma once

#include "gpu/arch/hip/intrinsics.cuh"

#if defined(__gfx908__) || defined(__gfx90a__)
#define POLYKERN_MFMA 1
#else
#define POLYKERN_MFMA 0
#endif

#if POLYKERN_MFMA || defined(__gfx906__) || defined(__gfx1030__)
#define POLYKERN_DOTS 1
#else
#define POLYKERN_DOTS 0
#endif

namespace polykern::gpu {

using TileWords = uint32_t[4];

template <bool Transposed, class RowOf>
__device__ __forceinline__ void load_matrix(TileWords& w, const RowOf& row_of) {
  const int r = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto element = [&](int row) -> uint32_t {
      return reinterpret_cast<const uint16_t*>(row_of(8 * i + row))[r];
    };
    w[i] = Transposed ? element(2 * c) | element(2 * c + 1) << 16
                      : reinterpret_cast<const uint32_t*>(row_of(8 * i + r))[c];
  }
}

namespace hip {

template <class T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Count)));
};
template <class T, int Count>
using Vector = typename VectorOf<T, Count>::type;

/// sum + the dot product of two words of T.
template <class T, class Acc>
__device__ __forceinline__ Acc add_dot(Acc sum, uint32_t a, uint32_t b) {
#if POLYKERN_DOTS
  using Halves = Vector<Float16, 2>;
  if constexpr (std::is_same_v<T, int8_t>) return __builtin_amdgcn_sdot4(a, b, sum, false);
  if constexpr (std::is_same_v<T, Float16>) {
    return __builtin_amdgcn_fdot2(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b), sum,
                                  false);
  }
#endif
  if constexpr (std::is_same_v<T, int8_t>) {
#pragma unroll
    for (int bit = 0; bit < 32; bit += 8) sum += int8_t(a >> bit) * int8_t(b >> bit);
    return sum;
  } else {
    const auto x = __builtin_bit_cast(TwoOf<T>, a), y = __builtin_bit_cast(TwoOf<T>, b);
    return sum + to_float(x.first) * to_float(y.first) + to_float(x.second) * to_float(y.second);
  }
}

using Left = Vector<uint32_t, 4>;
using Right = Vector<uint32_t, 2>;

template <class T, class Acc>
__device__ __forceinline__ Vector<Acc, 4> multiply_by_dots(Left a, Right b) {
  Vector<Acc, 4> c = {};
  const int lane = wave_lane();
#pragma unroll
  for (int holder = 0; holder < 4; ++holder) {
    const Left rows = shuffle(a, (lane & ~3) + holder);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Right column = team_shuffle(b, (lane % 4 * 2 + j) * 4 + holder);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        c[i % 2 * 2 + j] = add_dot<T, Acc>(c[i % 2 * 2 + j], rows[i], column[i / 2]);
    }
  }
  return c;
}

#if POLYKERN_MFMA
template <class T>
#if defined(__gfx90a__)
constexpr bool kOnMatrixCores = true;
#else
constexpr bool kOnMatrixCores = !std::is_same_v<T, BFloat16>;
#endif

/// Lane 16g + p gives a quarter g of K for line p of each operand. It gets the products of
/// x's lines 4g to 4g + 3 with y's line p.
template <class T, class Acc>
__device__ __forceinline__ Vector<Acc, 4> multiply_lines(Right x, Right y) {
  Vector<Acc, 4> d = {};
  if constexpr (std::is_same_v<T, int8_t>) {
    d = __builtin_amdgcn_mfma_i32_16x16x16i8(x[0], y[0], d, 0, 0, 0);
    return __builtin_amdgcn_mfma_i32_16x16x16i8(x[1], y[1], d, 0, 0, 0);
  } else if constexpr (std::is_same_v<T, Float16>) {
    using Four = Vector<Float16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Four, x),
                                                 __builtin_bit_cast(Four, y), d, 0, 0, 0);
  } else {
    using Four = Vector<short, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Four, x),
                                                     __builtin_bit_cast(Four, y), d, 0, 0, 0);
  }
}

/// The 16 lines are both teams' 8 rows, and both teams' 8 columns. The columns are ordered so that
/// each lane gets two neighbouring results of the team whose row it gave.
template <class T, class Acc>
__device__ __forceinline__ Vector<Acc, 4> multiply_on_matrix_cores(Left a, Right b) {
  const int lane = wave_lane(), g = lane / 16, p = lane % 16;
  const Left rows = shuffle(a, 4 * p + g);
  const Right columns = shuffle(b, p / 2 % 2 * 32 + (p / 4 * 2 + p % 2) * 4 + g);
  Vector<Acc, 4> c;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto d = multiply_lines<T, Acc>(columns, Right{rows[half], rows[half + 2]});
    c[2 * half] = p < 8 ? d[0] : d[2], c[2 * half + 1] = p < 8 ? d[1] : d[3];
  }
  return shuffle(c, lane % 4 * 16 + lane / 4);
}
#endif

/// A call, since unrolled kernels hold hundreds of these and would outgrow the instruction cache.
template <class T, class Acc>
__device__ POLYKERN_NOINLINE Vector<Acc, 4> multiply(Left a, Right b) {
#if POLYKERN_MFMA
  if constexpr (kOnMatrixCores<T>) {
    if (ballot(true) == ~LaneMask{0}) return multiply_on_matrix_cores<T, Acc>(a, b);
  }
#endif
  return multiply_by_dots<T, Acc>(a, b);
}

}  // namespace hip

template <class T, class Acc>
__device__ __forceinline__ void multiply_add_eight(Acc* c, const TileWords& a, const uint32_t* b) {
  const auto product =
      hip::multiply<T, Acc>(hip::Left{a[0], a[1], a[2], a[3]}, hip::Right{b[0], b[1]});
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] += product[i];
}

template <class T>
__device__ __forceinline__ void multiply_add(float (&c)[8], const TileWords& a,
                                             const TileWords& b) {
  multiply_add_eight<T>(c, a, b);
  multiply_add_eight<T>(c + 4, a, b + 2);
}

template <class T>
__device__ __forceinline__ void multiply_add(TileWords& c, const TileWords& a, const TileWords& b) {
  float acc[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) acc[i] = to_float(float16_of_bits(c[i / 2] >> i % 2 * 16));
  multiply_add<T>(acc, a, b);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = pack_pair<Float16>(acc[2 * i], acc[2 * i + 1]);
}

}  // namespace polykern::gpu

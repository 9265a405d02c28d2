// The tensor cores' instructions, on 16 x 16 tiles of 16-bit numbers. tile.cuh gives the layout.
#pragma once

#include <type_traits>

#include "gpu/arch/cuda/intrinsics.cuh"

namespace polykern::gpu {

using TileWords = uint32_t[4];

/// Loads four 8 x 8 blocks, each transposed or not. `row_of(i)` is row i % 8 of block i / 8.
template <bool Transposed, class RowOf>
__device__ __forceinline__ void load_matrix(TileWords& w, const RowOf& row_of) {
  const uint32_t address = __cvta_generic_to_shared(row_of(int(threadIdx.x % 32)));
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  }
}

#define POLYKERN_MMA(shape_and_types, kind)                                       \
  asm volatile("mma.sync.aligned." shape_and_types                                \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// Eight columns of c += a b, where the words of a and b hold T: a 16-bit float or int8. b's two
/// blocks are held transposed.
template <class T, class Acc>
__device__ __forceinline__ void multiply_add_eight(Acc* c, const TileWords& a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, Float16>) {
    POLYKERN_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    POLYKERN_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    POLYKERN_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
}

#undef POLYKERN_MMA

/// All 16 columns.
template <class T>
__device__ __forceinline__ void multiply_add(float (&c)[8], const TileWords& a,
                                             const TileWords& b) {
  multiply_add_eight<T>(c, a, b);
  multiply_add_eight<T>(c + 4, a, b + 2);
}

/// Likewise with accumulators in float16.
template <class T>
__device__ __forceinline__ void multiply_add(TileWords& c, const TileWords& a, const TileWords& b) {
  static_assert(std::is_same_v<T, Float16>);
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, "
        "{%0, %1};"
        : "+r"(c[i]), "+r"(c[i + 1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i]), "r"(b[i + 1]));
  }
}

}  // namespace polykern::gpu

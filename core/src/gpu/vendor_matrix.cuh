// The tensor cores' instructions, on 16 x 16 tiles of 16-bit numbers. tile.cuh gives the layout.
#pragma once

#include <type_traits>

#include "gpu/vendor.cuh"

namespace polykern::gpu {

using TileWords = uint32_t[4];

/// Loads four 8 x 8 blocks, each transposed or not. Lane i passes row i % 8 of block i / 8.
template <bool Transposed>
__device__ __forceinline__ void load_matrix(TileWords& w, const void* shared) {
  const uint32_t address = __cvta_generic_to_shared(shared);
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

/// Transposes the 8 x 8 block that one word of each lane makes up.
__device__ __forceinline__ uint32_t transpose_block(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

#define POLYKERN_MMA(type)                                                                     \
  asm volatile(                                                                                \
      "mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
      ".f32 "                                                                                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(c[4 * half]), "+f"(c[4 * half + 1]), "+f"(c[4 * half + 2]), "+f"(c[4 * half + 3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]))

/// c += a b, where a and b hold T. Each block of b is held transposed.
template <class T>
__device__ __forceinline__ void multiply_add(float (&c)[8], const TileWords& a,
                                             const TileWords& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (std::is_same_v<T, Float16>) {
      POLYKERN_MMA("f16");
    } else {
      POLYKERN_MMA("bf16");
    }
  }
}

#undef POLYKERN_MMA

}  // namespace polykern::gpu

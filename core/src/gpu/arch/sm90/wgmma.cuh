// wgmma, Hopper's asynchronous matrix product of a warpgroup. Each warp holds 16 rows of the
// accumulators, as tiles. Shared memory is read in panels: rows of 128 bytes in the 128-byte
// swizzle, from a multiple of 1024 bytes on.
#pragma once

#include "gpu/arch/sm90/intrinsics.cuh"
#include "gpu/tile/tile.cuh"

#if POLYKERN_HOPPER

namespace polykern::gpu::hopper {

/// Keeps the compiler from moving uses of these registers across this point. wgmmas need that
/// before they begin, and after the wait for them.
__device__ __forceinline__ void fence_operand(Accumulator& acc) {
#pragma unroll
  for (int i = 0; i < 8; ++i) asm volatile("" : "+f"(acc.x[i])::"memory");
}
template <class T>
__device__ __forceinline__ void fence_operand(Tile<T>& tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(tile.words[i])::"memory");
}
template <class T, int Count>
__device__ __forceinline__ void fence_operand(Tile<T> (&tiles)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fence_operand(tiles[i]);
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Until all groups but the newest `Pending` are done.
template <int Pending = 0>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// The low word of a shared-memory descriptor. The operand is K-major unless `MnMajor`, and only
/// then may it span several panels, `panel_bytes` apart.
template <bool MnMajor>
struct Operand {
  uint32_t word;

  __device__ __forceinline__ static Operand at(const void* corner, int panel_bytes = 1024) {
    return {shared_address(corner) / 16 % (1 << 14) | panel_bytes / 16 << 16};
  }
  __device__ __forceinline__ Operand operator+(int bytes) const { return {word + bytes / 16}; }
};

#define POLYKERN_SUMS_1(c)                                                             \
  "+f"((c)->x[0]), "+f"((c)->x[1]), "+f"((c)->x[2]), "+f"((c)->x[3]), "+f"((c)->x[4]), \
      "+f"((c)->x[5]), "+f"((c)->x[6]), "+f"((c)->x[7])
#define POLYKERN_SUMS_2(c) POLYKERN_SUMS_1(c), POLYKERN_SUMS_1(c + 1)
#define POLYKERN_SUMS_4(c) POLYKERN_SUMS_2(c), POLYKERN_SUMS_2(c + 2)
#define POLYKERN_SUMS_8(c) POLYKERN_SUMS_4(c), POLYKERN_SUMS_4(c + 4)
#define POLYKERN_SUMS_16(c) POLYKERN_SUMS_8(c), POLYKERN_SUMS_8(c + 8)
#define POLYKERN_NAMES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define POLYKERN_NAMES_2 POLYKERN_NAMES_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define POLYKERN_NAMES_4 \
  POLYKERN_NAMES_2       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define POLYKERN_NAMES_8                                                             \
  POLYKERN_NAMES_4                                                                   \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define POLYKERN_NAMES_16                                                                      \
  POLYKERN_NAMES_8                                                                             \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "  \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// A descriptor's high word says: the 128-byte swizzle, and 1024 bytes from eight rows to the next.
#define POLYKERN_WGMMA(tiles, columns, type, b_word, adds, setup, a_text, flips, ...)  \
  asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, %" #adds            \
               ", 0;"                                                                  \
               "mov.b64 b, {%" #b_word ", 0x40000040};" setup                          \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type   \
               " {" POLYKERN_NAMES_##tiles "}, " a_text ", b, add, 1, 1, " flips "; }" \
               : POLYKERN_SUMS_##tiles(c)                                              \
               : "r"(b.word), "r"(int{add}), "n"(int{MnMajorB}), __VA_ARGS__)

// The numbers are those of the operands that follow the sums.
#define POLYKERN_FROM_REGISTERS(type, tiles, columns, i0, i1, i2, i3, i4, i5, i6)              \
  POLYKERN_WGMMA(tiles, columns, type, i0, i1, "", "{%" #i3 ", %" #i4 ", %" #i5 ", %" #i6 "}", \
                 "%" #i2, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define POLYKERN_FROM_SHARED(type, tiles, columns, i0, i1, i2, i3, i4, i5, i6)            \
  POLYKERN_WGMMA(tiles, columns, type, i0, i1, "mov.b64 a, {%" #i3 ", 0x40000040};", "a", \
                 "%" #i4 ", %" #i2, "r"(a.word), "n"(int{MnMajorA}))

#define POLYKERN_BY_WIDTH(form, type)                                       \
  if constexpr (Tiles == 1) form(type, 1, 16, 8, 9, 10, 11, 12, 13, 14);    \
  if constexpr (Tiles == 2) form(type, 2, 32, 16, 17, 18, 19, 20, 21, 22);  \
  if constexpr (Tiles == 4) form(type, 4, 64, 32, 33, 34, 35, 36, 37, 38);  \
  if constexpr (Tiles == 8) form(type, 8, 128, 64, 65, 66, 67, 68, 69, 70); \
  if constexpr (Tiles == 16) form(type, 16, 256, 128, 129, 130, 131, 132, 133, 134)

#define POLYKERN_BY_TYPE(form)                \
  static_assert(16 % Tiles == 0);             \
  if constexpr (std::is_same_v<T, Float16>) { \
    POLYKERN_BY_WIDTH(form, "f16");           \
  } else {                                    \
    POLYKERN_BY_WIDTH(form, "bf16");          \
  }

/// Starts c += a b over 16 terms, or c = a b unless `add`.
template <class T, int Tiles, bool MnMajorB>
__device__ __forceinline__ void wgmma(Accumulator* c, const TileWords& a, Operand<MnMajorB> b,
                                      bool add = true) {
  POLYKERN_BY_TYPE(POLYKERN_FROM_REGISTERS)
}

template <class T, int Tiles, bool MnMajorA, bool MnMajorB>
__device__ __forceinline__ void wgmma(Accumulator* c, Operand<MnMajorA> a, Operand<MnMajorB> b,
                                      bool add = true) {
  POLYKERN_BY_TYPE(POLYKERN_FROM_SHARED)
}

}  // namespace polykern::gpu::hopper

#endif

// Hopper's own instructions: bulk copies, and products that four warps make together while they
// go on with other work. POLYKERN_HOPPER says whether the code being compiled has them.
#pragma once

#include "gpu/vendor_matrix.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define POLYKERN_HOPPER 1

namespace polykern::gpu::hopper {

__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

/// Each phase of the barrier ends when `copies` bulk copies have arrived. Sync the block after
/// this.
__device__ __forceinline__ void start_barrier(uint64_t& barrier, int copies) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(copies)
               : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// The whole warp calls this with the same arguments, and one copy starts.
__device__ __forceinline__ void start_bulk_copy(void* shared, const void* global, int bytes,
                                                uint64_t& barrier) {
  asm volatile(
      "{ .reg .pred chosen;"
      "  elect.sync _|chosen, 0xffffffff;"
      "  @chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "  @chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      "      [%0], [%1], %2, [%3]; }" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

__device__ __forceinline__ void wait_for_phase(uint64_t& barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;"
      "  again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      "  @!ended bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

/// Keeps the compiler from moving a register's uses across this point.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void group_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define POLYKERN_EIGHT(sums)                                                           \
  "+f"(sums.x[0]), "+f"(sums.x[1]), "+f"(sums.x[2]), "+f"(sums.x[3]), "+f"(sums.x[4]), \
      "+f"(sums.x[5]), "+f"(sums.x[6]), "+f"(sums.x[7])

/// Starts c += a b, where b lies in swizzled panels, `offset` bytes past `base`. One or two tiles
/// of c take 16 columns from as many panels, transposed. Four take one whole panel as it lies.
template <int Tiles, class Sums>
__device__ __forceinline__ void start_product(Sums* c, const TileWords& a, const void* base,
                                              int offset) {
  // The 128-byte swizzle, and 1024 bytes from each eight rows to the next.
  constexpr uint32_t kSwizzle = 1 << 30, kPitch = 1024 / 16;
  const uint32_t low = (shared_address(base) / 16 % (1 << 14) | kPitch << 16) + offset / 16;
  const uint64_t descriptor = uint64_t{kSwizzle | kPitch} << 32 | low;
  if constexpr (Tiles == 1) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
        : POLYKERN_EIGHT(c[0])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));
  } else if constexpr (Tiles == 2) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
        : POLYKERN_EIGHT(c[0]), POLYKERN_EIGHT(c[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));
  } else {
    static_assert(Tiles == 4);
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
        : POLYKERN_EIGHT(c[0]), POLYKERN_EIGHT(c[1]), POLYKERN_EIGHT(c[2]), POLYKERN_EIGHT(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));
  }
}

#undef POLYKERN_EIGHT

}  // namespace polykern::gpu::hopper

#else
#define POLYKERN_HOPPER 0
#endif

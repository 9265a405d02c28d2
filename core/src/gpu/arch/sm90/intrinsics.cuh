// Hopper's own instructions: mbarriers, TMA, clusters, named barriers and register reallocation.
// POLYKERN_HOPPER says whether the code being compiled has them.
#pragma once

#include "gpu/arch/vendor.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define POLYKERN_HOPPER 1

namespace polykern::gpu::hopper {

__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

__device__ __forceinline__ void* shared_pointer(uint32_t address) {
  return __cvta_shared_to_generic(address);
}

/// Lets TMA and wgmma see what this thread has written to shared memory.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Each phase ends after so many arrivals, of which a bulk copy is one. Sync the block after this.
__device__ __forceinline__ void mbarrier_init(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
  fence_async_proxy();
}

/// Before it is initialised again.
__device__ __forceinline__ void mbarrier_invalidate(uint64_t& barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

__device__ __forceinline__ void arrive(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

/// The whole warp calls this, and arrives once.
__device__ __forceinline__ void arrive_as_warp(uint64_t& barrier) {
  asm volatile(
      "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;"
      "  @chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(&barrier))
      : "memory");
}

/// Arrives, and also makes the phase wait for `bytes` of the copies that name this barrier.
__device__ __forceinline__ void arrive_expect_tx(uint64_t& barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

/// Arrives once the cp.async copies that this thread has started are done.
__device__ __forceinline__ void arrive_after_copies(uint64_t& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

/// Like `start_copy`, for a row that is read on soon after, so the cache fetches 256 bytes of it.
__device__ __forceinline__ void start_row_copy(void* shared, const void* global, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;"
      "  cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(int{present})
      : "memory");
}

/// True in one lane. The whole warp must call it.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }"
               : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void mbarrier_wait(uint64_t& barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;"
      "  again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      "  @!ended bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

/// One thread starts to copy bytes that the barrier has been told to expect.
__device__ __forceinline__ void start_counted_copy(void* shared, const void* global, int bytes,
                                                   uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

/// One thread starts to copy the box at these coordinates of a five-axis `TensorMap`.
__device__ __forceinline__ void tma_load(void* shared, const void* map, const int (&at)[5],
                                         uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(shared)),
      "l"(map), "r"(shared_address(&barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
      "r"(at[4])
      : "memory");
}

/// Likewise. If it is read just `once`, it pushes nothing else out of the cache.
__device__ __forceinline__ void tma_load(void* shared, const void* map, const int (&at)[5],
                                         uint64_t& barrier, bool once) {
  asm volatile(
      "{ .reg .pred once; .reg .b64 policy; setp.ne.b32 once, %8, 0;"
      "  createpolicy.fractional.L2::evict_unchanged.b64 policy;"
      "  @once createpolicy.fractional.L2::evict_first.b64 policy;"
      "  cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "      [%0], [%1, {%3, %4, %5, %6, %7}], [%2], policy; }" ::"r"(shared_address(shared)),
      "l"(map), "r"(shared_address(&barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
      "r"(at[4]), "r"(int{once})
      : "memory");
}

/// One thread brings a box into the L2 cache.
__device__ __forceinline__ void tma_prefetch(const void* map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

/// Likewise for whole pieces of 16 bytes.
__device__ __forceinline__ void prefetch_bulk(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// One thread starts to write as much of a box as lies inside the tensor.
__device__ __forceinline__ void tma_store(const void* map, const int (&at)[5], const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(map),
      "r"(shared_address(shared)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Our clusters have two blocks.

__device__ __forceinline__ int block_in_cluster() { return blockIdx.x % 2; }

/// Copies a box to the same place in both blocks, and counts it at both of their barriers.
__device__ __forceinline__ void tma_load_multicast(void* shared, const void* map,
                                                   const int (&at)[5], uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(
          shared_address(shared)),
      "l"(map), "r"(shared_address(&barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
      "r"(at[4]), "h"(uint16_t{3})
      : "memory");
}

/// The whole warp calls this, and arrives once in each block.
__device__ __forceinline__ void arrive_in_cluster(uint64_t& barrier) {
  asm volatile(
      "{ .reg .pred chosen; .reg .b32 address; setp.lt.u32 chosen, %1, 2;"
      "  mapa.shared::cluster.u32 address, %0, %2;"
      "  @chosen mbarrier.arrive.shared::cluster.b64 _, [address]; }" ::"r"(
          shared_address(&barrier)),
      "r"(threadIdx.x % 32), "r"(threadIdx.x % 2)
      : "memory");
}

/// One thread writes to the same place in both blocks, and counts the bytes at their barriers.
__device__ __forceinline__ void store_in_cluster(uint32_t& shared, uint32_t value,
                                                 uint64_t& barrier) {
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    asm volatile(
        "{ .reg .b32 to, barrier;"
        "  mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %1, %3;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [barrier]; }" ::"r"(
            shared_address(&shared)),
        "r"(shared_address(&barrier)), "r"(value), "r"(block)
        : "memory");
  }
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Like `cluster_sync`, but it does not wait for this thread's writes.
__device__ __forceinline__ void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// One thread starts to add floats from shared memory to global memory, each atomically.
__device__ __forceinline__ void start_bulk_add(float* global, const void* shared, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

/// Likewise, but it overwrites them.
__device__ __forceinline__ void start_bulk_store(float* global, const void* shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

/// Until the bulk writes that this thread has started have read their shared memory.
__device__ __forceinline__ void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Until they have also written, and orders them against this thread's plain accesses.
__device__ __forceinline__ void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
}

/// Stores four 8 x 8 blocks. Lane i passes row i % 8 of block i / 8.
__device__ __forceinline__ void store_matrix(void* shared, const TileWords& w) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

/// Likewise, with each block transposed.
__device__ __forceinline__ void store_transposed_matrix(void* shared, const TileWords& w) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

/// Transposes an 8 x 8 block of 16-bit numbers.
__device__ __forceinline__ uint32_t move_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// The same address in shared memory, kept in a register. ptxas would otherwise work it out again
/// at many uses, from special registers that take tens of cycles to read. The whole warp calls
/// this.
template <class T>
__device__ __forceinline__ T* hold(T* shared, int lane = threadIdx.x % 32) {
  return static_cast<T*>(shared_pointer(shuffle(shared_address(shared), lane)));
}

/// Likewise for `dynamic_shared`.
template <class T>
__device__ __forceinline__ T* held_shared() {
  return hold(dynamic_shared<T>(), 0);
}

/// Named barriers 1 to 15 each join some of a block's threads. Those that only arrive don't wait.
__device__ __forceinline__ void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ __forceinline__ void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
/// Syncs, and says whether any of the threads voted true.
__device__ __forceinline__ bool named_barrier_any(int barrier, int threads, bool vote) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred any; setp.ne.b32 any, %3, 0; bar.red.or.pred any, %1, %2, any;"
      "  selp.b32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(int{vote})
      : "memory");
  return any;
}

/// A warpgroup changes how many registers each of its threads has.
template <int Count>
__device__ __forceinline__ void deallocate_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ __forceinline__ void allocate_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace polykern::gpu::hopper

#else
#define POLYKERN_HOPPER 0
#endif

// Which warp makes which turn's record, and when. In every round, each pair of warps takes the two
// turns of one stretch of one head.
//
// A scan often has fewer blocks than the GPU has SMs. It then starts early, and a block here fills
// an SM. After a few shared rounds, some leave their SMs to the scan, and the others make the
// remaining records ahead of it. The scan starts only once every block here has, and these never
// wait, so it can't hold them up.
#pragma once

#include <cuda/atomic>

#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::sm90 {

using namespace tensor_cores;

constexpr int kTurn = 32, kTurnTiles = kTurn / kTile, kStretchTurns = kStretch / kTurn;

struct RecordOrder {
  static constexpr uint32_t kNone = UINT32_MAX;

  int heads;  // Those that share their Gram matrices count as one.
  uint32_t blocks, pairs;
  uint32_t staying_blocks, shared_rounds;
  uint32_t* rounds_done;  // [warp, block], or null if the scan does not start early.

  int warps() const { return pairs * kStretchTurns; }
  Grid grid(size_t warp_bytes) const {
    return {blocks, dim3(warps() * kTileLanes), warps() * warp_bytes};
  }

  /// This pair's stretch and head in a round.
  __device__ __forceinline__ uint32_t item(uint32_t round) const {
    const bool shared = round < shared_rounds;
    if (!shared && blockIdx.x >= staying_blocks) return kNone;
    const uint32_t row =
        (shared ? round : round - shared_rounds) * pairs + uniform_team() / kStretchTurns;
    return (shared ? row * blocks : shared_items() + row * staying_blocks) + blockIdx.x;
  }

  /// The schedule's number for the stretch that comes so manyth. An early scan needs all sequences
  /// at once, and in the backward pass from both ends.
  __device__ __forceinline__ uint32_t stretch(const Round& job, uint32_t place) const {
    if (!rounds_done) return place;
    const uint32_t sequence = split_off(place, job.sequences.count), each = stretches_each(job);
    return sequence * each + (!job.backward ? place : place % 2 ? each - 1 - place / 2 : place / 2);
  }

  /// The whole block calls this first.
  __device__ __forceinline__ void start() const {
    if (!rounds_done) return;
    report(0);
    __threadfence();
    __syncthreads();
    let_next_kernel_start();
  }

  /// The whole warp calls this.
  __device__ __forceinline__ void report(uint32_t rounds) const {
    if (!rounds_done) return;
    sync_wave();
    if (tile_lane() == 0)
      progress(tile_team(), blockIdx.x).store(rounds, cuda::memory_order_release);
  }

  /// Whether the record of a sequence's turn can be read. `head` counts as `heads` does.
  __device__ __forceinline__ bool is_made(const Round& job, uint32_t sequence, int head,
                                          uint32_t turn) const {
    const uint32_t index = turn / kStretchTurns, from_end = stretches_each(job) - 1 - index;
    const uint32_t place = job.backward ? lesser(2 * index, 2 * from_end + 1) : index;
    const uint32_t stretch = place * uint32_t(job.sequences.count) + sequence;
    uint32_t item = stretch * heads + head;
    const bool shared = item < shared_items();
    if (!shared) item -= shared_items();
    const int block = split_off(item, shared ? blocks : staying_blocks);
    const int warp = split_off(item, pairs) * kStretchTurns + turn % kStretchTurns;
    return progress(warp, block).load(cuda::memory_order_acquire) >
           (shared ? 0 : shared_rounds) + item;
  }

 private:
  using Progress = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

  __device__ __forceinline__ Progress progress(int warp, int block) const {
    return Progress(rounds_done[warp * blocks + block]);
  }
  __device__ __forceinline__ uint32_t shared_items() const {
    return shared_rounds * pairs * blocks;
  }
  __device__ __forceinline__ static uint32_t stretches_each(const Round& job) {
    return ceil_div(job.sequences.length, kStretch);
  }
};

}  // namespace polykern::kda::sm90

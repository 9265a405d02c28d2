// How the Hopper grouped GEMM shares out its tiles. A cluster of two blocks draws two at a time
// from a counter, and one thread of each block then posts its own for the others.
#pragma once

#include "gemm/gpu/tile_order.cuh"
#include "gpu/arch/sm90/pipeline.cuh"
#include "gpu/runtime/launch.cuh"
#include "runtime/workspace.h"

namespace polykern::experts {

using namespace gpu;
using namespace gpu::hopper;

/// A tile, and the `count` sorted rows from `first` on that it needs. None has a negative expert.
struct Job {
  int expert, first, count, row, column;
  bool shares;  ///< The cluster's other block has the same right operand.
};

/// Counts the pairs of tiles that have been drawn, after each cluster's first.
inline int* take_counter(const Context& context, Workspace& workspace) {
  int* counter = workspace.take<int>(1);
  if (!workspace.counting()) fill_bytes(context, counter, 0, sizeof *counter);
  return counter;
}

inline int64_t blocks_for_pairs(int64_t pairs) {
  return 2 * lesser<int64_t>(pairs, multiprocessor_count() / 2);
}

#if POLYKERN_HOPPER
/// This block's tile of an expert's pair. The first pairs lie one above the other. Those of an odd
/// last row lie side by side, from column `first_odd` on, and the last may reach past its end.
struct PairedTile {
  int row, column;
  bool shares;

  __device__ __forceinline__ PairedTile(int pair, int down, int across, int first_odd = 0) {
    const gemm::TileOrder order(down / 2, 1, across, 1);
    const int odd = pair - order.count();
    shares = odd < 0;
    if (shares) {
      const gemm::TileOrder::Place place = order.place(pair);
      row = 2 * place.row + block_in_cluster(), column = place.column;
    } else {
      row = down - 1, column = first_odd + 2 * odd + block_in_cluster();
    }
  }
};
#endif

/// In shared memory. `turn` counts a block's jobs. One block may be `Lead` jobs ahead of the other.
template <int Lead>
class JobBoard {
#if POLYKERN_HOPPER
 public:
  /// One thread calls this, before the cluster syncs.
  __device__ __forceinline__ void prepare(int takers) {
    posts_.prepare(1, takers), draws_.prepare(1, 1);
  }

  /// Waits until all have taken the job before.
  template <class Problem>
  __device__ __forceinline__ void post(const Problem& problem, int* counter, uint32_t turn) {
    const uint32_t pair = turn ? gridDim.x / 2 + draw(counter, turn - 1) : blockIdx.x / 2;
    const Job job = pair < problem.pairs() ? problem.job(pair) : Job{-1};
    posts_.producer_acquire(turn);
    job_ = job;
    arrive(posts_.full_barrier(turn));
  }

  __device__ __forceinline__ Job take(uint32_t turn) {
    posts_.consumer_wait(turn);
    const Job job = job_;
    posts_.consumer_release_alone(turn);
    return job;
  }

 private:
  __device__ __forceinline__ uint32_t draw(int* counter, uint32_t fill) {
    uint32_t& drawn = drawn_[fill % Lead];
    uint64_t& full = draws_.full_barrier(fill);
    if (block_in_cluster() == 0) store_in_cluster(drawn, atomicAdd(counter, 1), full);
    arrive_expect_tx(full, sizeof drawn);
    draws_.consumer_wait(fill);
    return drawn;
  }
#endif

 private:
  Pipeline<1> posts_;
  Pipeline<Lead> draws_;
  Job job_;
  uint32_t drawn_[Lead];
};

}  // namespace polykern::experts

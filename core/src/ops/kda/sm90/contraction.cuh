// The backward pass's sums over values, for one stretch of one value head. They are those of
// tensor_cores/contraction.cuh, in back-to-back wgmmas. The residuals and dO fill shared memory,
// and the checkpoints go straight to registers.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"
#include "ops/kda/sm90/token_rows.cuh"

namespace polykern::kda::sm90 {

/// Each of the 64 tokens' dO, E and U. Those two have each tile's high part and then its low one.
struct Operands {
  Matrix<kStretch> grad_out;
  hopper::Panels<BFloat16, kStretch, 2 * kSize> residuals[kDirections];
};

/// One stretch of one value head.
struct alignas(16) Task {
  int64_t row, step;
  const Checkpoint* checkpoints[kDirections];  // Null at the sequence's ends.
  float2* parameter_sums;
  BFloat16* grad_v;
  uint32_t sequence;
  int head, tokens;  // There are no tokens after the block's last task.
  bool first, last;  // Among the value heads of its query head.
};

#if POLYKERN_HOPPER
/// The gradient of v is beta U. Eight warps write it.
template <class Order>
__device__ __forceinline__ void write_grad_v(const Job& job, const Task& task, Operands& operands,
                                             const float* betas) {
  using Pieces = RowPieces<Order, kSizeTiles * kTileLanes>;
  const int piece = Pieces::piece();
  const BFloat16* high =
      operands.residuals[kReverse].at(Pieces::row(), piece / 2 * 2 * kTile + piece % 2 * 8);
#pragma unroll 1
  for (int down = 0; down < kStretch; down += Pieces::kDown) {
    const int token = Pieces::token() + Order::token(down);
    float parts[2][8];
    load_pairs<8>(high + down * kSlab, parts[0]);
    load_pairs<8>(beside(high, 2) + down * kSlab, parts[1]);
#pragma unroll
    for (int i = 0; i < 8; ++i) parts[0][i] = (parts[0][i] + parts[1][i]) * betas[token];
    if (token < task.tokens)
      store_pairs<8>(moved(task.grad_v + 8 * piece, token, pitch_of(job.grads.v)), parts[0]);
  }
}

/// Each of eight warps has 16 key channels of the first three, and 16 rows of the dots. Those are
/// dA in the first warpgroup and dP in the second.
struct Sums {
  Tiles reads[kReaders], writes, dots;
  /// This lane's terms of diag(S G^T), for its two channels.
  float through[2] = {};

  /// It calls `meanwhile` while the last products run.
  template <class Meanwhile>
  __device__ __forceinline__ Sums(const Job& job, const Task& task, Operands& operands, int warp,
                                  const Meanwhile& meanwhile) {
    using Products = PanelProducts;
    Part states[kDirections][kSizeTiles];
#pragma unroll
    for (int direction = 0; direction < kDirections; ++direction)
      load_states(job, task, direction, warp, states[direction]);

    const auto at = [](const auto& rows, int step) {
      return rows.k_major() + rows.k_major_offset(step);
    };
    const auto &residuals = operands.residuals[kForward], &grads = operands.residuals[kReverse];
    const auto add = [](Tiles& acc, const auto& left, hopper::Operand<false> right, bool adds) {
      hopper::wgmma<BFloat16, kStretchChunks>(acc, left, right, adds);
    };
    if (warp < kStretchChunks) {
      Products::begin();
#pragma unroll
      for (int n = 0; n < 3 * kSizeTiles; ++n)
        add(dots, at(grads, n / 3 * 2 + n % 3 / 2), at(residuals, n / 3 * 2 + n % 3 % 2), n > 0);
      Products::group();
    } else {
      Products::begin();
#pragma unroll
      for (int n = 0; n < 2 * kSizeTiles; ++n)
        add(dots, at(operands.grad_out, n / 2), at(residuals, n), n > 0);
      Products::group();
    }

    transpose(states[kForward]);
    Products::begin();
#pragma unroll
    for (int n = 0; n < 2 * kSizeTiles; ++n) {
      const TileWords& state = states[kForward][n / 2].words;
      if (n % 2 == 0) add(reads[kQueries], state, at(operands.grad_out, n / 2), n > 0);
      add(reads[kKeys], state, at(grads, n), n > 0);
    }
    Products::group();
    transpose(states[kReverse]);
    Products::begin();
#pragma unroll
    for (int n = 0; n < 2 * kSizeTiles; ++n)
      add(writes, states[kReverse][n / 2].words, at(residuals, n), n > 0);
    Products::group();
    meanwhile();
    Products::wait();
    Products::pin(reads[kKeys]), Products::pin(reads[kQueries]), Products::pin(writes),
        Products::pin(dots);
    Products::pin(states[kForward]), Products::pin(states[kReverse]);
    find_through(states);
  }

 private:
  __device__ __forceinline__ static void transpose(Part (&tiles)[kSizeTiles]) {
#pragma unroll
    for (Part& tile : tiles) {
      const auto block = [&](int i) { return hopper::move_matrix(tile.words[i]); };
      tile = {{block(0), block(2), block(1), block(3)}};
    }
    PanelProducts::pin(tiles);
  }

  /// With a row for each value.
  __device__ __forceinline__ static void load_states(const Job& job, const Task& task,
                                                     int direction, int warp,
                                                     Part (&to)[kSizeTiles]) {
    if (const Checkpoint* from = task.checkpoints[direction]) {
#pragma unroll
      for (int step = 0; step < kSizeTiles; ++step) {
        // Past the L1 cache, whose little room is left to spills.
        const uint4 four = __ldcg(from[step * kSizeTiles + warp].lanes + tile_lane());
        to[step] = {{four.x, four.y, four.z, four.w}};
      }
      return;
    }
    const StateView given = job.given(task.sequence, task.head, direction);
    const StateView state = given.from(warp * kTile + tile_column(0), tile_row(0));
#pragma unroll
    for (int step = 0; step < kSizeTiles; ++step) to[step] = {};
    // Each turn moves the parts down by one, so that the loop need not be unrolled.
#pragma unroll 1
    for (int step = 0; step < (given.data ? kSizeTiles : 0); ++step) {
#pragma unroll
      for (int i = 1; i < kSizeTiles; ++i) to[i - 1] = to[i];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = state.data + i / 2 * 8 * state.key_pitch +
                            (step * kTile + i % 2 * 8) * state.value_pitch;
        to[kSizeTiles - 1].words[i] = pack_pair<BFloat16>(pair[0], pair[state.key_pitch]);
      }
    }
  }

  __device__ __forceinline__ void find_through(const Part (&states)[kDirections][kSizeTiles]) {
    Accumulator products = {};
#pragma unroll
    for (int step = 0; step < kSizeTiles; ++step) {
      const TileWords& w = states[kReverse][step].words;
      multiply_add(products, states[kForward][step], Part{{w[0], w[2], w[1], w[3]}});
    }
    int c = 0;
    for_diagonal(products, [&](int, float sum) { through[c++] = sum; });
  }
};
#endif

}  // namespace polykern::kda::sm90

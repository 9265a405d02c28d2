// The backward pass's sums over values, for one stretch of one value head. They are those of
// tensor_cores/contraction.cuh, in back-to-back wgmmas. The residuals and dO fill shared memory,
// and the checkpoints go straight to registers.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"
#include "ops/kda/sm90/token_rows.cuh"

namespace polykern::kda::sm90 {

/// Each of the 64 tokens' dO, E and U. Those two have each tile's high part and then its low one.
template <int Size>
struct Operands {
  Matrix<kStretch, Size> grad_out;
  Matrix<kStretch, 2 * Size> residuals[kDirections];
};

/// One stretch of one value head.
struct alignas(16) Task {
  int64_t row, step;
  const Checkpoint* checkpoints[kDirections];  // Null at the sequence's ends.
  const Residual* parts;
  float2* parameter_sums;
  BFloat16* grad_v;
  uint32_t sequence;
  int head, tokens;  // There are no tokens after the crew's last task.
  bool first, last;  // Among the value heads of its query head.
};

#if POLYKERN_HOPPER
/// The gradient of v is beta U. A warp for each 16 values writes it.
template <class Order, int Size>
__device__ __forceinline__ void write_grad_v(const Job& job, const Task& task, Operands<Size>& operands, const float* betas) {
  using Pieces = RowPieces<Order, Size / kTile * kTileLanes, Size / 8>;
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

/// Each warp has 16 key channels of the first three, and 16 rows of the dots. Of two warpgroups,
/// the first has dA and the second dP.
template <int Size>
struct Sums {
  static constexpr int kTiles = Size / kTile, kOwnDots = kReaders * kSlab / Size;

  Tiles reads[kReaders], writes, dots[kOwnDots];
  /// This lane's terms of diag(S G^T), for its two channels.
  float through[2] = {};

  __device__ __forceinline__ static int reader_of(int warp, int own) {
    return kOwnDots > 1 ? own : warp / kStretchChunks;
  }

  /// It calls `meanwhile` while the last products run.
  template <class Meanwhile>
  __device__ __forceinline__ Sums(const Job& job, const Task& task, Operands<Size>& operands,
                                  int warp, const Meanwhile& meanwhile) {
    using Products = PanelProducts;
    KeptTile kept[kDirections][kTiles];
    load_states(job, task, kReverse, warp, kept[kReverse]);
    load_states(job, task, kForward, warp, kept[kForward]);

    const auto at = [](const auto& rows, int step) {
      return rows.k_major() + rows.k_major_offset(step);
    };
    const auto &residuals = operands.residuals[kForward], &grads = operands.residuals[kReverse];
    const auto add = [](Tiles& acc, const auto& left, hopper::Operand<false> right, bool adds) {
      hopper::wgmma<BFloat16, kStretchChunks>(acc, left, right, adds);
    };
    const auto add_split = [&](Tiles& acc, const SplitTile& left, const auto& rows, int step) {
      add(acc, left.high.words, at(rows, 2 * step), step > 0);
      add(acc, left.high.words, at(rows, 2 * step + 1), true);
      add(acc, left.low.words, at(rows, 2 * step), true);
    };
#pragma unroll
    for (int own = 0; own < kOwnDots; ++own) {
      if (reader_of(warp, own) == kKeys) {
        Products::begin();
#pragma unroll
        for (int n = 0; n < 3 * kTiles; ++n)
          add(dots[own], at(grads, n / 3 * 2 + n % 3 / 2), at(residuals, n / 3 * 2 + n % 3 % 2), n > 0);
        Products::group();
      } else {
        Products::begin();
#pragma unroll
        for (int n = 0; n < 2 * kTiles; ++n)
          add(dots[own], at(operands.grad_out, n / 2), at(residuals, n), n > 0);
        Products::group();
      }
    }

    // The waits free the registers of earlier steps, without which ptxas would serialise all.
    SplitTile state[kTiles];
#pragma unroll
    for (int step = 0; step < kTiles; ++step) {
      if (step > 2) Products::wait<2>();
      SplitTile grad = transposed(kept[kReverse][step]);
      state[step] = transposed(kept[kForward][step]);
      add_through(through, state[step], grad);
      Products::pin(grad);
      Products::begin();
      add_split(writes, grad, residuals, step);
      Products::group();
    }
#pragma unroll
    for (int step = 0; step < kTiles; ++step) {
      Products::wait<2>();
      Products::pin(state[step]);
      Products::begin();
      add_split(reads[kKeys], state[step], grads, step);
      add(reads[kQueries], state[step].high.words, at(operands.grad_out, step), step > 0);
      add(reads[kQueries], state[step].low.words, at(operands.grad_out, step), true);
      Products::group();
    }
    meanwhile();
    Products::wait();
    Products::pin(reads[kKeys]), Products::pin(reads[kQueries]), Products::pin(writes);
#pragma unroll
    for (Tiles& own : dots) Products::pin(own);
  }

 private:
  __device__ __forceinline__ static SplitTile transposed(KeptTile tile) {
#pragma unroll
    for (uint32_t& word : tile.high.words) word = hopper::move_matrix(word);
    tile.nibbles = hopper::move_matrix(tile.nibbles);
    return tile.split();
  }

  /// As sweep.cuh keeps them.
  __device__ __forceinline__ static void load_states(const Job& job, const Task& task,
                                                     int direction, int warp,
                                                     KeptTile (&to)[kTiles]) {
    if (const Checkpoint* from = task.checkpoints[direction]) {
#pragma unroll
      for (int step = 0; step < kTiles; ++step) {
        // Past the L1 cache, whose little room is left to spills.
        const Checkpoint& own = from[step * kTiles + warp];
        const uint4 four = __ldcg(own.highs + tile_lane());
        to[step] = {{{four.x, four.y, four.z, four.w}}, __ldcg(own.nibbles + tile_lane())};
      }
      return;
    }
    const StateView given = job.given(task.sequence, task.head, direction);
    const StateView state = given.from(warp * kTile + tile_column(0), tile_row(0));
#pragma unroll
    for (int step = 0; step < kTiles; ++step) to[step] = {};
    // Each turn moves the tiles down by one, so that the loop need not be unrolled.
#pragma unroll 1
    for (int step = 0; step < (given.data ? kTiles : 0); ++step) {
#pragma unroll
      for (int i = 1; i < kTiles; ++i) to[i - 1] = to[i];
      float pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[i] = state.data[(i / 2 % 2 * 8 + i % 2) * state.key_pitch +
                              (step * kTile + i / 4 * 8) * state.value_pitch];
      to[kTiles - 1] = KeptTile::of(pairs);
    }
  }
};
#endif

}  // namespace polykern::kda::sm90

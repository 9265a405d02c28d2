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
  Checkpoint* checkpoints[kDirections];  // Null for zeros.
  const Residual* parts;
  float2* parameter_sums;
  BFloat16* grad_v;
  uint32_t sequence;
  int head, tokens;         // There are no tokens after the crew's last task.
  bool given[kDirections];  // Whether the checkpoint is still to be made from the caller's state.
  bool first, last;         // Among the value heads of its query head.
};

#if POLYKERN_HOPPER
/// Into the L2 cache, by the first two of some threads.
__device__ __forceinline__ void prefetch_checkpoints(const Job& job, const Task& task, int thread) {
  if (thread < kDirections && task.tokens > 0 && task.checkpoints[thread])
    hopper::prefetch_bulk(task.checkpoints[thread], job.checkpoints_each() * sizeof(Checkpoint));
}

/// The gradient of v is beta U. A warp for each 16 values writes it.
template <class Order, int Size>
__device__ __forceinline__ void write_grad_v(const Job& job, const Task& task,
                                             Operands<Size>& operands, const float* betas) {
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

  Tiles reads[kReaders] = {}, writes = {}, dots[kOwnDots];
  /// This lane's terms of diag(S G^T), for its two channels.
  float through[2] = {};

  __device__ __forceinline__ static int reader_of(int warp, int own) {
    return kOwnDots > 1 ? own : warp / kStretchChunks;
  }

  /// It calls `meanwhile` while the last products run.
  template <class Meanwhile>
  __device__ __forceinline__ Sums(const Job& job, const Task& task, Operands<Size>& operands,
                                  int warp, const Meanwhile& meanwhile) {
#pragma unroll 1
    for (int direction = 0; direction < kDirections; ++direction) {
      if (task.given[direction]) keep_given(job, task, direction, warp);
    }
    add_states(task, operands, warp);
#pragma unroll
    for (int own = 0; own < kOwnDots; ++own) start_dots(dots[own], reader_of(warp, own), operands);
    meanwhile();
    Products::wait();
    Products::pin(reads[kKeys]), Products::pin(reads[kQueries]), Products::pin(writes);
#pragma unroll
    for (Tiles& own : dots) Products::pin(own);
  }

 private:
  using Products = PanelProducts;

  template <class Rows>
  __device__ __forceinline__ static auto at(const Rows& rows, int step, int first = 0) {
    return rows.k_major() + (first / kSlabTiles * rows.kPanelBytes + rows.k_major_offset(step));
  }
  template <class Left>
  __device__ __forceinline__ static void add(Tiles& acc, const Left& left,
                                             hopper::Operand<false> right, bool adds = true) {
    hopper::wgmma<BFloat16, kStretchChunks>(acc, left, right, adds);
  }

  /// As sweep.cuh would have. Each lane will read only what it writes.
  __device__ __forceinline__ static void keep_given(const Job& job, const Task& task, int direction,
                                                    int warp) {
    const StateView state = job.given(task.sequence, task.head, direction)
                                .from(warp * kTile + tile_column(0), tile_row(0));
#pragma unroll 1
    for (int step = 0; step < kTiles; ++step) {
      float pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[i] = state.data[(i / 2 % 2 * 8 + i % 2) * state.key_pitch +
                              (step * kTile + i / 4 * 8) * state.value_pitch];
      task.checkpoints[direction][step * kTiles + warp].store(KeptTile::of(pairs));
    }
  }

  __device__ __forceinline__ static SplitTile transposed(KeptTile tile) {
#pragma unroll
    for (uint32_t& word : tile.high.words) word = hopper::move_matrix(word);
    tile.nibbles = hopper::move_matrix(tile.nibbles);
    return tile.split();
  }

  /// Starts the products of S and G. Their loads run a slab of values ahead, and the loop stays
  /// rolled, since the kernel barely fits the instruction cache.
  __device__ __forceinline__ void add_states(const Task& task, Operands<Size>& operands, int warp) {
    KeptTile kept[kSlabTiles][kDirections] = {};
    const Checkpoint* const from[kDirections] = {task.checkpoints[0], task.checkpoints[1]};
    const auto load = [&](int first, int step) {
#pragma unroll
      for (int direction = 0; direction < kDirections; ++direction) {
        if (!from[direction] || first == kTiles) continue;
        const Checkpoint& own = (from[direction] + first * kTiles + warp)[step * kTiles];
        const uint4 four = __ldcg(own.highs + tile_lane());
        kept[step][direction] = {{{four.x, four.y, four.z, four.w}},
                                 __ldcg(own.nibbles + tile_lane())};
      }
    };
#pragma unroll
    for (int step = 0; step < kSlabTiles; ++step) load(0, step);
    Products::pin(reads[kKeys]), Products::pin(reads[kQueries]), Products::pin(writes);
#pragma unroll 1
    for (int first = 0; first < kTiles; first += kSlabTiles) {
#pragma unroll
      for (int step = 0; step < kSlabTiles; ++step) {
        // This frees the registers of the step before the last.
        if (step > 1) Products::wait<1>();
        SplitTile state = transposed(kept[step][kForward]), grad = transposed(kept[step][kReverse]);
        load(first + kSlabTiles, step);
        add_through(through, state, grad);
        const auto add_split = [&](Tiles& acc, const SplitTile& left, Direction direction) {
          const auto high = at(operands.residuals[direction], 2 * step, 2 * first);
          add(acc, left.high.words, high), add(acc, left.low.words, high);
          add(acc, left.high.words, high + kTile * sizeof(BFloat16));
        };
        Products::pin(state), Products::pin(grad);
        Products::begin();
        add_split(writes, grad, kForward), add_split(reads[kKeys], state, kReverse);
        add(reads[kQueries], state.high.words, at(operands.grad_out, step, first));
        add(reads[kQueries], state.low.words, at(operands.grad_out, step, first));
        Products::group();
      }
      // ptxas never frees the registers of a product that runs on into the next turn.
      Products::wait();
    }
  }

  __device__ __forceinline__ static void start_dots(Tiles& dots, int reader,
                                                    Operands<Size>& operands) {
    const auto &residuals = operands.residuals[kForward], &grads = operands.residuals[kReverse];
    if (reader == kKeys) {
      Products::begin();
#pragma unroll
      for (int n = 0; n < 3 * kTiles; ++n)
        add(dots, at(grads, n / 3 * 2 + n % 3 / 2), at(residuals, n / 3 * 2 + n % 3 % 2), n > 0);
      Products::group();
    } else {
      Products::begin();
#pragma unroll
      for (int n = 0; n < 2 * kTiles; ++n)
        add(dots, at(operands.grad_out, n / 2), at(residuals, n), n > 0);
      Products::group();
    }
  }
};
#endif

}  // namespace polykern::kda::sm90

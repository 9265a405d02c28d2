// contraction.cuh's sums for any sizes and either dtype. Values come 16 at a time, through a ring
// of stages in shared memory.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"

namespace polykern::kda::tensor_cores {

/// 16 values of a stretch. The high and low parts of each tensor are side by side.
template <int Keys>
struct alignas(1024) ContractionStage {
  ShortPanel residuals[kStretchChunks], grad_out[kStretchChunks];
  Checkpoint checkpoints[kDirections][Keys / kTile];
};

template <int Keys>
class StreamedContraction : public Contraction<Keys> {
  using Base = Contraction<Keys>;
  using Stage = ContractionStage<Keys>;
  using Products = PanelProducts;
  using Base::finish_products, Base::item_, Base::job_, Base::scale, Base::transposed;

 public:
  using Base::dots, Base::kOwnDots, Base::kThreads, Base::own_chunk, Base::own_reader, Base::reads,
      Base::through, Base::writes;
  static constexpr int kMostStages = 3;

  POLYKERN_INLINE static int bytes(const Job& job) { return job.stages * sizeof(Stage); }

  __device__ __forceinline__ StreamedContraction(const Job& job, const Item& item)
      : Base(job, item),
        grad_out_(job.grads.out.at<uint16_t>(item.row, item.step + threadIdx.x / 2, item.head,
                                             threadIdx.x % 2 * 8)),
        grad_v_(job.grads.v.at<uint16_t>(item.row, item.step + last_piece() / 2, item.head,
                                         last_piece() % 2 * 8)),
        residual_(job.residual(item.head, item.token, 0)->pieces + threadIdx.x) {
#pragma unroll
    for (int direction = 0; direction < kDirections; ++direction) {
      const Checkpoint* from = item.checkpoint(job, direction);
      checkpoints_[direction] = from ? from[tile_team()].highs + tile_lane() : nullptr;
    }
  }

  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int turn = 0; turn < job_.stages - 1; ++turn) fetch(turn, turn);
  }

  /// It writes the gradients of v and beta, and scales the sums. The block is then in step, and the
  /// stages are free.
  __device__ __forceinline__ void run(const StretchScales& scales) {
    const int stages = job_.stages;
    Products::pin(reads[kKeys]), Products::pin(reads[kQueries]), Products::pin(writes);
#pragma unroll 1
    for (int turn = 0, place = 0; turn * kTile < job_.value_size; ++turn) {
      Stage& stage = dynamic_shared<Stage>()[place];
      if (kMayHaveOneStage && stages == 1) {
        __syncthreads();
        fetch(turn, 0);
      }
      wait_for_all_but(stages - 2);
      if (!job_.is_bfloat16()) split_grad_out(stage);
      Products::publish();
      __syncthreads();
      add_values(stage, [&] {
        if (!kMayHaveOneStage || stages > 1) fetch(turn + stages - 1, (place ? place : stages) - 1);
        write_grad_v(stage, turn, scales.betas);
      });
      place = place + 1 == stages ? 0 : place + 1;
    }
    __syncthreads();
    scale(scales);
  }

 private:
  static constexpr bool kMayHaveOneStage = !POLYKERN_HOPPER;

  /// The last threads write, as the first ones fetch dO.
  __device__ __forceinline__ static int last_piece() { return kThreads - 1 - threadIdx.x; }
  __device__ __forceinline__ static BFloat16* at(ShortPanel* panels, int token, int column) {
    return panels[token / kChunk].at(token % kChunk, column);
  }

  /// The turns come in order.
  __device__ __forceinline__ void fetch(int turn, int place) {
    const int values = job_.value_size - turn * kTile;
    if (values > 0) {
      Stage& stage = dynamic_shared<Stage>()[place];
      if (const int token = threadIdx.x / 2, column = threadIdx.x % 2 * 8; token < kStretch) {
        start_copy(at(stage.grad_out, token, column), grad_out_ + turn * kTile,
                   token < item_.tokens && column < values);
      }
#pragma unroll
      for (int first = 0; first < 8 * kStretch; first += kThreads) {
        start_copy(reinterpret_cast<uint4*>(stage.residuals) + first + threadIdx.x,
                   residual_ + first, first + threadIdx.x < 8 * item_.tokens);
      }
      residual_ += job_.tokens() * 8;
      fetch_checkpoints(stage, turn);
    }
    group_copies();
  }

  __device__ __forceinline__ void fetch_checkpoints(Stage& stage, int turn) const {
    constexpr int kPieces = sizeof(Checkpoint) / sizeof(uint4);
    const int team = tile_team(), lane = tile_lane();
#pragma unroll
    for (int direction = 0; direction < kDirections; ++direction) {
      if (!checkpoints_[direction]) continue;
      const uint4* from = checkpoints_[direction] + turn * Base::kTeams * kPieces;
      uint4* to = reinterpret_cast<uint4*>(stage.checkpoints[direction] + team) + lane;
      start_copy(to, from);
      if (lane + kTileLanes < kPieces) start_copy(to + kTileLanes, from + kTileLanes);
    }
    if (!item_.first && !item_.last) return;
#pragma unroll 1
    for (int direction = !item_.first; direction <= item_.last; ++direction) {
      const StateView state = job_.given(item_.sequence, item_.head, direction);
      float pairs[8] = {};
#pragma unroll
      for (int i = 0; i < 8 && state.data; ++i) {
        const float* from = state.at(team * kTile + tile_column(element(i / 2, 0)),
                                     turn * kTile + 2 * tile_row(0) + i % 2);
        if (from) pairs[i] = *from;
      }
      const KeptTile own = KeptTile::of(pairs);
      const TileWords& w = own.high.words;
      stage.checkpoints[direction][team].highs[lane] = {w[0], w[1], w[2], w[3]};
      stage.checkpoints[direction][team].nibbles[lane] = own.nibbles;
    }
  }

  /// Each thread takes the piece of float16 that it fetched.
  __device__ __forceinline__ static void split_grad_out(Stage& stage) {
    const int token = threadIdx.x / 2, column = threadIdx.x % 2 * 8;
    if (token >= kStretch) return;
    float row[8];
    load_pairs<8>(reinterpret_cast<Float16*>(at(stage.grad_out, token, column)), row);
    split_row(row, *reinterpret_cast<uint4*>(at(stage.grad_out, token, column)),
              *reinterpret_cast<uint4*>(at(stage.grad_out, token, kTile + column)));
  }

  /// The gradient of v is beta U.
  __device__ __forceinline__ void write_grad_v(Stage& stage, int turn, const float* betas) const {
    const int token = last_piece() / 2, column = last_piece() % 2 * 8;
    if (token >= item_.tokens || turn * kTile + column >= job_.value_size) return;
    float high[8], low[8];
    load_pairs<8>(at(stage.residuals, token, kGradResidualColumn + column), high);
    load_pairs<8>(at(stage.residuals, token, kGradResidualColumn + kTile + column), low);
#pragma unroll
    for (int i = 0; i < 8; ++i) high[i] = (high[i] + low[i]) * betas[token];
    uint32_t words[4];
    pack_pairs(job_.is_bfloat16(), high, words);
    *reinterpret_cast<uint4*>(grad_v_ + turn * kTile) = {words[0], words[1], words[2], words[3]};
  }

  template <class Meanwhile>
  __device__ __forceinline__ void add_values(Stage& stage, const Meanwhile& meanwhile) {
    const auto add = [&](Tiles& acc, const Part& left, ShortPanel* panels, int column) {
      Products::start_dots(acc, left, panels, 0, column, true);
    };
    const auto add_split = [&](Tiles& acc, const SplitTile& left, int column) {
      add(acc, left.high, stage.residuals, column), add(acc, left.low, stage.residuals, column);
      add(acc, left.high, stage.residuals, column + kTile);
    };
    SplitTile state = transposed(stage.checkpoints[kForward][tile_team()]).split();
    SplitTile grad = transposed(stage.checkpoints[kReverse][tile_team()]).split();
    SplitTile readers[kOwnDots];
#pragma unroll
    for (int i = 0; i < kOwnDots; ++i) {
      const bool keys = own_reader(i) == kKeys;
      ShortPanel& rows = (keys ? stage.residuals : stage.grad_out)[own_chunk()];
      static_assert(kGradResidualColumn == 0);
      readers[i] = SplitTile::load<Read::plain>(rows, 0, 0);
      if (!keys && job_.is_bfloat16()) readers[i].low = {};
      Products::pin(readers[i]), Products::pin(dots[i]);
    }
    add_through(through, state, grad);
    Products::pin(state), Products::pin(grad);
    Products::begin();
    add(reads[kQueries], state.high, stage.grad_out, 0);
    add(reads[kQueries], state.low, stage.grad_out, 0);
    add_split(reads[kKeys], state, kGradResidualColumn), add_split(writes, grad, kResidualColumn);
#pragma unroll
    for (int i = 0; i < kOwnDots; ++i) add_split(dots[i], readers[i], kResidualColumn);
    Products::group();
    meanwhile();
    finish_products();
    if (job_.is_bfloat16()) return;

    Products::begin();
    add(reads[kQueries], state.high, stage.grad_out, kTile);
    Products::group();
    finish_products();
  }

  // This thread's pieces.
  const uint16_t* grad_out_;
  uint16_t* grad_v_;
  const uint4 *residual_, *checkpoints_[kDirections];
};

}  // namespace polykern::kda::tensor_cores

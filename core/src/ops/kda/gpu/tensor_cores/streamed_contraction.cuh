// contraction.cuh's sums for any sizes and either dtype. Values come 16 at a time, through a ring
// of stages in shared memory.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"

namespace polykern::kda::tensor_cores {

/// 16 values of a stretch. The high and low parts of each tensor are side by side.
template <int Keys>
struct alignas(1024) ContractionStage {
  ShortPanel residuals[kStretchChunks], grad_out[kStretchChunks];
  Checkpoint checkpoints[2][kDirections][Keys / kTile];  // It may end after the high parts.

  POLYKERN_INLINE static int bytes(const Job& job) {
    return sizeof(ContractionStage) - (job.is_bfloat16() ? sizeof(checkpoints) / 2 : 0);
  }
  __device__ __forceinline__ static ContractionStage& at(const Job& job, int place) {
    return *reinterpret_cast<ContractionStage*>(dynamic_shared<char>() + place * bytes(job));
  }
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

  POLYKERN_INLINE static int bytes(const Job& job) { return job.stages * Stage::bytes(job); }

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
      checkpoints_[direction] = from ? from[tile_team()].lanes + tile_lane() : nullptr;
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
      Stage& stage = Stage::at(job_, place);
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
      Stage& stage = Stage::at(job_, place);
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
    const int team = tile_team(), lane = tile_lane(), parts = job_.checkpoint_parts();
#pragma unroll
    for (int direction = 0; direction < kDirections; ++direction) {
      if (!checkpoints_[direction]) continue;
      const uint4* from = checkpoints_[direction] + turn * parts * kThreads;
      start_copy(stage.checkpoints[0][direction][team].lanes + lane, from);
      if (parts == 2)
        start_copy(stage.checkpoints[1][direction][team].lanes + lane, from + kThreads);
    }
    if (!item_.first && !item_.last) return;
#pragma unroll 1
    for (int direction = !item_.first; direction <= item_.last; ++direction) {
      const StateView state = job_.given(item_.sequence, item_.head, direction);
#pragma unroll 1
      for (int n = 0; n < 4; ++n) {
        uint32_t high = 0, low = 0;
        if (state.data) {
          const int key = team * kTile + tile_column(n % 2 + n / 2 * 4);
          const int value = turn * kTile + 2 * tile_row(0);
          const float *first = state.at(key, value), *second = state.at(key, value + 1);
          split_pair(first ? *first : 0, second ? *second : 0, high, low);
        }
        (&stage.checkpoints[0][direction][team].lanes[lane].x)[n] = high;
        if (parts == 2) (&stage.checkpoints[1][direction][team].lanes[lane].x)[n] = low;
      }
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

  /// By FMAs, since an mma.sync would queue behind the other warpgroup's products.
  __device__ __forceinline__ void add_through(const Part& state, const Part& grad) {
    const Accumulator a = state.as_accumulator(), b = grad.as_accumulator();
#pragma unroll
    for (int i = 0; i < 8; ++i) through[i / 2 % 2] += a.x[i] * b.x[i];
  }

  template <class Meanwhile>
  __device__ __forceinline__ void add_values(Stage& stage, const Meanwhile& meanwhile) {
    const auto add = [&](Tiles& acc, const Part& left, ShortPanel* panels, int column) {
      Products::start_dots(acc, left, panels, 0, column, true);
    };
    const auto add_both = [&](Tiles& acc, const Part& left, int column) {
      add(acc, left, stage.residuals, column), add(acc, left, stage.residuals, column + kTile);
    };
    Part state = transposed(stage.checkpoints[0][kForward][tile_team()]);
    Part grad = transposed(stage.checkpoints[0][kReverse][tile_team()]);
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
    add_through(state, grad);
    Products::pin(state), Products::pin(grad);
    Products::begin();
    add(reads[kQueries], state, stage.grad_out, 0);
    add_both(reads[kKeys], state, kGradResidualColumn), add_both(writes, grad, kResidualColumn);
#pragma unroll
    for (int i = 0; i < kOwnDots; ++i) {
      add_both(dots[i], readers[i].high, kResidualColumn);
      add(dots[i], readers[i].low, stage.residuals, kResidualColumn);
    }
    Products::group();
    meanwhile();
    finish_products();
    if (job_.is_bfloat16()) return;

    Part state_low = transposed(stage.checkpoints[1][kForward][tile_team()]);
    Part grad_low = transposed(stage.checkpoints[1][kReverse][tile_team()]);
    add_through(state_low, grad), add_through(state, grad_low);
    Products::pin(state_low), Products::pin(grad_low);
    Products::begin();
    add(reads[kQueries], state, stage.grad_out, kTile);
    add(reads[kQueries], state_low, stage.grad_out, 0);
    add(reads[kKeys], state_low, stage.residuals, kGradResidualColumn);
    add(writes, grad_low, stage.residuals, kResidualColumn);
    Products::group();
    finish_products();
  }

  // This thread's pieces.
  const uint16_t* grad_out_;
  uint16_t* grad_v_;
  const uint4 *residual_, *checkpoints_[kDirections];
};

}  // namespace polykern::kda::tensor_cores

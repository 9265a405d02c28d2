// The backward pass's sums over values, for one stretch of one value head. With S the state before
// the stretch and G its gradient after it, they are the GEMMs
//
//   dQ = S dO^T    dK = S U^T    dW = G E^T    dP = dO E^T    dA = U E^T    through = diag(S G^T)
//
// Each team takes 16 key channels of the first three, and one chunk's rows of one of the next
// two. A lane's two rows of a tile are neighbouring channels. Values come 16 at a time.
#pragma once

#include "gpu/tile/panel_products.cuh"
#include "ops/kda/gpu/tensor_cores/grams.cuh"
#include "ops/kda/gpu/tensor_cores/records.cuh"

namespace polykern::kda::tensor_cores {

/// The pairs of a reading chunk and a writing one that is not later are numbered by rows.
constexpr int kPairs = kStretchChunks * (kStretchChunks + 1) / 2;
POLYKERN_INLINE constexpr int pair_of(int reader, int writer) {
  return reader * (reader + 1) / 2 + writer;
}

using Tiles = Accumulator[kStretchChunks];

/// For each token of a stretch.
struct alignas(16) StretchScales {
  /// What turns the sums into the gradients of raw k and q, apart from the decays and the norms'
  /// own. A write's is the negative of its key's.
  float by_reader[kReaders][kStretch];
  float betas[kStretch], beta_slopes[kStretch];
  float squared_norms[kReaders][kStretch];
};

/// One stretch of one value head.
struct Item : Stretch {
  int64_t row, token;
  int head;

  __device__ __forceinline__ Item(const Job& job, const Stretch& stretch, int head)
      : Stretch(stretch),
        row(job.sequences.row_of(sequence)),
        token(job.token_at(row, step)),
        head(head) {}

  /// Null at the sequence's ends, where the caller's states serve.
  __device__ __forceinline__ const Checkpoint* checkpoint(const Job& job, int direction) const {
    if (direction == kForward ? first : last) return nullptr;
    return job.checkpoint(head, token + direction * kStretch, direction);
  }
};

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
class Contraction {
  using Stage = ContractionStage<Keys>;
  using Products = PanelProducts;

 public:
  static constexpr int kTeams = Keys / kTile, kThreads = kTeams * kTileLanes;
  /// Of dA and dP, how many a team has rows of.
  static constexpr int kOwnDots = kTeams == kStretchChunks ? kReaders : 1;

  /// With a row for each channel and a column for each token.
  Tiles reads[kReaders] = {}, writes = {};
  /// With a row for each token of the team's chunk, and a column for each of the stretch.
  Tiles dots[kOwnDots] = {};
  /// This lane's terms for its two channels.
  float through[2] = {};

  __device__ __forceinline__ Contraction(const Job& job, const Item& item)
      : job_(job),
        item_(item),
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

  __device__ __forceinline__ static int own_chunk() { return tile_team() % kStretchChunks; }
  __device__ __forceinline__ static Reader own_reader(int i) {
    return Reader(kOwnDots > 1 ? i : tile_team() / kStretchChunks % kReaders);
  }

  /// Calls `body(its place in dots, the writing chunk)` for the tiles that this team answers for.
  template <class Body>
  __device__ __forceinline__ static void for_each_dots(const Body& body) {
    if (kTeams > kReaders * kStretchChunks && tile_team() >= kReaders * kStretchChunks) return;
#pragma unroll
    for (int n = 0; n < kOwnDots * kStretchChunks; ++n) {
      if (n % kStretchChunks <= own_chunk()) body(n / kStretchChunks, n % kStretchChunks);
    }
  }

  /// One thread calls this for each of the 64 tokens, before `run`.
  __device__ __forceinline__ void set_scales(int token, StretchScales& to) const {
    float2 norms = {};
    Math::Sigmoid beta = {};
    if (token < item_.tokens) {
      norms = job_.norms[job_.entry(item_.head, item_.token + token)];
      beta = activate_beta(
          job_, load_any(job_.beta, job_.beta.offset(item_.row, item_.step + token, item_.head)));
    }
    to.by_reader[kKeys][token] = -beta.value * norms.y;
    to.by_reader[kQueries][token] = norms.x * float(job_.scale);
    to.betas[token] = beta.value, to.beta_slopes[token] = beta.slope;
    to.squared_norms[kQueries][token] = norms.x * norms.x;
    to.squared_norms[kKeys][token] = norms.y * norms.y;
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

  /// As the left side of a product, with a row for each channel.
  __device__ __forceinline__ static Part transposed(const Checkpoint& from) {
    const int pair = tile_row(0);
    const uint2* own = reinterpret_cast<const uint2*>(from.lanes + tile_lane() % 4 * 4 + pair % 4);
    const uint2 left = own[pair / 4], right = own[pair / 4 + kTileLanes];
    return {{left.x, left.y, right.x, right.y}};
  }
  /// By FMAs, since an mma.sync would queue behind the other warpgroup's products.
  __device__ __forceinline__ void add_through(const Part& state, const Part& grad) {
    const Accumulator a = state.as_accumulator(), b = grad.as_accumulator();
#pragma unroll
    for (int i = 0; i < 8; ++i) through[i / 2 % 2] += a.x[i] * b.x[i];
  }

  __device__ __forceinline__ void finish_products() {
    Products::wait();
    Products::pin(reads[kKeys]), Products::pin(reads[kQueries]), Products::pin(writes);
#pragma unroll
    for (Tiles& own : dots) Products::pin(own);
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

  __device__ __forceinline__ void scale(const StretchScales& scales) {
    float by_row[kOwnDots][2];
#pragma unroll
    for (int n = 0; n < 2 * kOwnDots; ++n)
      by_row[n / 2][n % 2] =
          scales.by_reader[own_reader(n / 2)][own_chunk() * kChunk + tile_row(n % 2 * 2)];
    Accumulator diagonal = {};
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      // Read before the choice, which would otherwise become an index into local memory.
      const Accumulator own = dots[0][chunk];
      if (chunk == own_chunk()) diagonal = own;
#pragma unroll
      for (int first = 0; first < 8; first += 4) {
        float by_key[2], by_query[2];
        load_pairs<2>(&scales.by_reader[kKeys][chunk * kChunk + tile_column(first)], by_key);
        load_pairs<2>(&scales.by_reader[kQueries][chunk * kChunk + tile_column(first)], by_query);
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          reads[kKeys][chunk].x[i] *= by_key[i % 2], reads[kQueries][chunk].x[i] *= by_query[i % 2];
          writes[chunk].x[i] *= -by_key[i % 2];
#pragma unroll
          for (int n = 0; n < kOwnDots; ++n)
            dots[n][chunk].x[i] = dots[n][chunk].x[i] * -by_key[i % 2] * by_row[n][i / 2 % 2];
        }
      }
    }
    // Beta's gradient is the diagonal of dA.
    if (tile_team() >= kStretchChunks) return;
    const Strided<4>& to = job_.grads.beta;
    const int64_t corner = to.offset(item_.row, item_.step, item_.head, 0);
    for_diagonal(diagonal, [&](int row, float sum) {
      const int token = own_chunk() * kChunk + row;
      if (token < item_.tokens)
        store_any(to, corner + token * to.strides[1], sum * scales.beta_slopes[token]);
    });
  }

  const Job& job_;
  const Item item_;
  // This thread's pieces.
  const uint16_t* grad_out_;
  uint16_t* grad_v_;
  const uint4 *residual_, *checkpoints_[kDirections];
};

}  // namespace polykern::kda::tensor_cores

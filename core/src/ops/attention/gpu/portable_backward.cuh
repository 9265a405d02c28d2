// FlashAttention-2's backward pass. A block of four teams takes one of gradients.cuh's jobs. In
// each step the teams share out the weights and the scores' gradients, keys down and queries
// across, and leave them in shared memory. Then they share out dv, dk and dq, and the next step's
// queries arrive during the last of these.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "gpu/tile/gemm.cuh"
#include "gpu/tile/split_tf32.cuh"
#include "ops/attention/gpu/gradients.cuh"
#include "ops/attention/gpu/portable_tiles.cuh"

namespace polykern::attention {

/// A team's share of a matrix, as near to a square as it can be. Teams may be left over. With
/// `InPairs`, it is an even number of tiles across.
template <int Rows, int Columns, int Teams, bool InPairs = false>
struct Share {
  static constexpr int kUsed = lesser(Teams, Rows* Columns / (gpu::kTile * gpu::kTile));
  static constexpr int kTeamsDown = [] {
    int down = 1;
    while (down < kUsed && Rows / down > gpu::kTile && Rows / down > Columns * down / kUsed)
      down *= 2;
    return InPairs && Columns * down / kUsed / gpu::kTile % 2 ? 2 * down : down;
  }();
  static constexpr int kDown = Rows / kTeamsDown / gpu::kTile,
                       kAcross = Columns * kTeamsDown / kUsed / gpu::kTile;
  using Accumulator = gpu::Accumulator[kDown][kAcross];

  __device__ __forceinline__ static bool exists() {
    return kUsed == Teams || gpu::tile_team() < kUsed;
  }
  __device__ __forceinline__ static int row(int i = 0) {
    return (gpu::tile_team() % kTeamsDown * kDown + i) * gpu::kTile;
  }
  __device__ __forceinline__ static int column(int j = 0) {
    return (gpu::tile_team() % kUsed / kTeamsDown * kAcross + j) * gpu::kTile;
  }
};

/// With four teams, it fits every card's shared memory.
template <class T, int Size, int ValueSize, int Teams>
struct BackwardTiles {
  static constexpr int kRowBytes = sizeof(T) * (Size + ValueSize);
  /// A tight card takes the tiles that others take for longer rows.
  static constexpr int kCost = kRowBytes * (gpu::kTightShared ? 2 : 1);
  static constexpr int kQueries = (kCost <= 512 || Teams == 8) && sizeof(T) == 2 ? 64
                                  : kCost <= 1280                                ? 32
                                                                                 : 16;
  static constexpr int kKeys = (sizeof(T) == 2 && kCost <= 640 ? 64
                                : kCost <= 1280                ? 32
                                                               : 16) *
                               Teams / 4;
  /// Where even the least tiles don't fit, the one team that reads v keeps it in registers.
  static constexpr bool kHoldsValues = kCost <= 2048;

  struct Stage {
    gpu::Padded<T, kQueries, Size> q;
    gpu::Padded<T, kQueries, ValueSize> grad_out;
    QueryFacts facts[kQueries / gpu::kTile];
    QuerySecrets secrets[kQueries / gpu::kTile];
  };

  gpu::Padded<T, kKeys, Size> k;
  gpu::Padded<T, kHoldsValues ? kKeys : 1, ValueSize> v;
  gpu::Padded<T, kKeys, kQueries> weights, grad_scores;
  KeyJob job;
  Stage stages[2];  ///< The second is there only for eight teams, on cards with room for it.

  static constexpr size_t bytes(bool two_stages) {
    return sizeof(BackwardTiles) - (two_stages ? 0 : sizeof(Stage));
  }
};

struct TiledBackward : Gradients {
  bool two_stages;
};

/// With `Plain`, the call `has_plain_scores`.
template <class T, int Size, int ValueSize, bool Plain, int Teams>
class KeyTileBackward {
  using Tiles = BackwardTiles<T, Size, ValueSize, Teams>;
  using Stage = typename Tiles::Stage;
  using Accumulator = gpu::Accumulator;
  using Read = gpu::Read;
  static constexpr int kTile = gpu::kTile, kQueries = Tiles::kQueries, kKeys = Tiles::kKeys;
  // Where they can, half of the teams take dk and half dv, since larger shares load less.
  static constexpr bool kInHalves = Size == ValueSize;
  using OfScores = Share<kKeys, kQueries, Teams>;
  using OfKeys = Share<kKeys, Size, kInHalves ? Teams / 2 : Teams, sizeof(T) == 2>;
  using OfValues = Share<kKeys, ValueSize, Teams>;
  using OfQueries = Share<kQueries, Size, Teams>;

 public:
  __device__ __forceinline__ KeyTileBackward(const TiledBackward& pass, Tiles& tiles)
      : pass_(pass), tiles_(tiles), job_(tiles.job) {}

  __device__ __forceinline__ void run() const {
    Step step(job_);
    if (job_.steps > 0) {
      const int first = job_.key_origin + job_.keys.begin, count = job_.keys.end - job_.keys.begin;
      start(tiles_.k, pass_.k, pass_.k_rows, first, count, job_.key_head);
      start_values(first, count);
      start_queries(step, tiles_.stages[0]);
    }
    typename OfKeys::Accumulator acc = {};
    typename OfValues::Accumulator grad_v = {};
    const bool of_values = kInHalves && gpu::tile_team() >= Teams / 2;
    for (int left = job_.steps; left > 0; --left) {
      gpu::wait_for_copies<0>();
      __syncthreads();
      const bool two_stages = Teams == 8 && pass_.two_stages;
      const int own = two_stages ? (job_.steps - left) % 2 : 0;
      Stage& stage = tiles_.stages[own];
      const Step done = step;
      step.advance(job_, kQueries);
      // Half of the teams queue their copies later, so that the tensor cores start at once.
      const bool early = gpu::tile_team() < Teams / 2, fetches = two_stages && left > 1;
      if (fetches && early) start_queries(step, tiles_.stages[1 - own]);
      if (OfScores::exists()) pass_softmax(done, stage);
      if (fetches && !early) start_queries(step, tiles_.stages[1 - own]);
      __syncthreads();
      if constexpr (kInHalves) {
        add_over_queries<OfKeys>(acc, of_values ? tiles_.weights : tiles_.grad_scores,
                                 of_values ? stage.grad_out : stage.q);
      } else {
        add_over_queries<OfKeys>(acc, tiles_.grad_scores, stage.q);
        add_over_queries<OfValues>(grad_v, tiles_.weights, stage.grad_out);
      }
      if (pass_.deterministic && threadIdx.x == 0)
        gpu::wait_for_count(pass_.semaphores + done.strip(pass_, job_),
                            job_.turn(done.query, kKeys));
      if (pass_.deterministic || !two_stages) __syncthreads();
      if (!two_stages && left > 1) start_queries(step, stage);
      add_to_queries(done);
    }
    write<OfKeys>(acc, of_values);
    if constexpr (!kInHalves) write<OfValues>(grad_v, true);
  }

 private:
  template <class Of, class Matrix>
  __device__ __forceinline__ static void add_over_queries(typename Of::Accumulator& acc,
                                                          gpu::Padded<T, kKeys, kQueries>& left,
                                                          Matrix& right) {
    gpu::add_matrix_product<Read::plain, Read::plain, kQueries, gpu::SplitLeft>(
        acc, left, right, Of::row(), Of::column());
  }

  template <class Of>
  __device__ __forceinline__ void write(typename Of::Accumulator& acc, bool of_values) const {
#pragma unroll
    for (int i = 0; i < Of::kDown; ++i) {
      write_key_gradients<T>(pass_, job_, of_values, Of::row(i), Of::column(), acc[i],
                             of_values ? pass_.grad_v_rows : pass_.grad_k_rows);
    }
  }

  template <class Matrix>
  __device__ __forceinline__ void start(Matrix& to, const Strided<4>& tensor,
                                        const gpu::RowLayout& layout, int first, int count,
                                        int head) const {
    const T* from = tensor.at<T>(job_.row, first, head, 0);
    gpu::start_rows<Teams * gpu::kTileLanes>(to, 0, count, layout, from, tensor.strides[1]);
  }

  __device__ __forceinline__ void start_values(int first, int count) const {
    if constexpr (Tiles::kHoldsValues) {
      start(tiles_.v, pass_.v, pass_.v_rows, first, count, job_.key_head);
    } else {
      auto& borrowed = tiles_.stages[0].grad_out;
      start(borrowed, pass_.v, pass_.v_rows, first, count, job_.key_head);
      gpu::group_copies();
      gpu::wait_for_copies<0>();
      __syncthreads();
      for (int i = 0; i < ValueSize / kTile; ++i)
        own_values_[i][0] = gpu::Tile<T>::template load<Read::plain>(borrowed, 0, i * kTile);
      __syncthreads();
    }
  }

  __device__ __forceinline__ void start_queries(const Step& step, Stage& stage) const {
    const int first = job_.query_origin + step.query, count = job_.band.queries - step.query;
    start(stage.q, pass_.q, pass_.q_rows, first, count, step.head);
    start(stage.grad_out, pass_.grad_out, pass_.grad_out_rows, first, count, step.head);
    const auto* facts = reinterpret_cast<const uint4*>(pass_.facts + step.strip(pass_, job_));
    if (threadIdx.x < sizeof stage.facts / 16)
      gpu::start_copy(reinterpret_cast<uint4*>(stage.facts) + threadIdx.x, facts + threadIdx.x);
    const auto* secrets = reinterpret_cast<const uint4*>(pass_.secrets + step.strip(pass_, job_));
    if (!Plain && pass_.scoring.drops && threadIdx.x < sizeof stage.secrets / 16)
      gpu::start_copy(reinterpret_cast<uint4*>(stage.secrets) + threadIdx.x, secrets + threadIdx.x);
    gpu::group_copies();
  }

  __device__ __forceinline__ void pass_softmax(const Step& step, Stage& stage) const {
    constexpr int kDown = OfScores::kDown, kAcross = OfScores::kAcross;
    Accumulator scores[kDown][kAcross] = {}, grads[kDown][kAcross] = {};
    const int row = OfScores::row(), column = OfScores::column();
    gpu::add_matrix_product<Read::plain, Read::transposed, Size, gpu::SplitLeft>(
        scores, tiles_.k, stage.q, row, column);
    if constexpr (Tiles::kHoldsValues) {
      gpu::add_matrix_product<Read::plain, Read::transposed, ValueSize, gpu::SplitLeft>(
          grads, tiles_.v, stage.grad_out, row, column);
    } else {
#pragma unroll 1
      for (int term = 0; term < ValueSize; term += kTile)
        gpu::add_outer<Read::transposed, gpu::SplitLeft>(grads, own_values_[term / kTile],
                                                         stage.grad_out, term, 0);
    }

    const Scoring& scoring = pass_.scoring;
    const QueryFacts* facts = stage.facts + column / kTile;
    const int query = step.query + column, first_key = job_.keys.begin + row;
    const bool whole = job_.band.sees_all({query, query + kAcross * kTile},
                                          {first_key, first_key + kDown * kTile});
    Accumulator cap_slopes[kDown][kAcross] = {};
    if (Plain && are_ordinary<kAcross>(facts, whole)) {
#pragma unroll
      for (int j = 0; j < kDown * kAcross; ++j)
        find_ordinary_exponents(scores[j / kAcross][j % kAcross], facts[j % kAcross],
                                scoring.scale * kLog2E);
    } else {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const int key = first_key + i * kTile;
        const auto pair_of = [&](int j) {
          return Pair{query + j / 8 * kTile + gpu::tile_column(j % 8), step.head,
                      key + gpu::tile_row(j % 8)};
        };
        if constexpr (!Plain) {
          const Place at = pass_.place(job_.sequence);
          scoring.template score<T>(pass_, at, scores[i], pair_of, cap_slopes[i]);
          Scoring::add_mask<T>(pass_, at, scores[i], pair_of);
        }
#pragma unroll
        for (int j = 0; j < kAcross; ++j)
          find_exponents(scores[i][j], facts[j], Plain ? scoring.scale : scoring.unit);
        if (!whole) hide_outside(scores[i], job_.band, key, query);
      }
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const int key = first_key + i * kTile;
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        Accumulator &weights = scores[i][j], &grad = grads[i][j], kept = {1, 1, 1, 1, 1, 1, 1, 1};
        if (!Plain && scoring.drops) {
#pragma unroll
          for (int e = 0; e < 8; ++e)
            kept.x[e] = scoring.kept(stage.secrets[column / kTile + j].of[gpu::tile_column(e)],
                                     key + gpu::tile_row(e));
        }
        const Accumulator pull = spread(facts[j].pull);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const float weight = gpu::fast_exp2(weights.x[e]);
          grad.x[e] = (grad.x[e] * kept.x[e] - pull.x[e]) * weight;
          if (!Plain && scoring.cap != 0) grad.x[e] *= cap_slopes[i][j].x[e];
          weights.x[e] = weight * kept.x[e];
        }
        gpu::Tile<T>::of(weights).store(tiles_.weights, OfScores::row(i), OfScores::column(j));
        gpu::Tile<T>::of(grad).store(tiles_.grad_scores, OfScores::row(i), OfScores::column(j));
      }
    }
  }

  __device__ __forceinline__ void add_to_queries(const Step& step) const {
    constexpr int kAtOnce = OfQueries::kDown * OfQueries::kAcross > 8 ? 2 : OfQueries::kAcross;
#pragma unroll
    for (int first = 0; first < OfQueries::kAcross; first += kAtOnce) {
      Accumulator acc[OfQueries::kDown][kAtOnce] = {};
      gpu::add_matrix_product<Read::transposed, Read::plain, kKeys, gpu::SplitLeft>(
          acc, tiles_.grad_scores, tiles_.k, OfQueries::row(), OfQueries::column(first));
#pragma unroll
      for (int i = 0; i < OfQueries::kDown * kAtOnce; ++i) {
        const int query = step.query + OfQueries::row(i / kAtOnce);
        const int tile = OfQueries::column(first + i % kAtOnce) / kTile;
        pass_.grad_q_acc.add(step.head * pass_.query_tiles + tile,
                             pass_.token_at(job_.row, job_.query_origin + query),
                             tile < pass_.query_tiles ? job_.band.queries - query : 0,
                             acc[i / kAtOnce][i % kAtOnce]);
      }
    }
    if (!pass_.deterministic) return;
    __syncthreads();
    if (threadIdx.x == 0) gpu::raise_count(pass_.semaphores + step.strip(pass_, job_));
  }

  const TiledBackward& pass_;
  Tiles& tiles_;
  const KeyJob& job_;
  mutable gpu::Tile<T> own_values_[Tiles::kHoldsValues ? 1 : ValueSize / kTile][1];
};

template <class T, int Size, int ValueSize, bool Plain, int Teams>
__global__ void __launch_bounds__(Teams* gpu::kTileLanes,
                                  Teams == 8 ? 1 : (sizeof(T) == 2 && Size == 64 ? 3 : 2))
    differentiate_portably(const POLYKERN_GRID_CONSTANT TiledBackward pass) {
  auto& tiles = *gpu::dynamic_shared<BackwardTiles<T, Size, ValueSize, Teams>>();
  if (threadIdx.x == 0) tiles.job = KeyJob(pass, atomicAdd(pass.drawn, 1), tiles.kQueries);
  __syncthreads();
  if (tiles.job.steps >= 0) KeyTileBackward<T, Size, ValueSize, Plain, Teams>(pass, tiles).run();
}

template <class T, int Size, int ValueSize, bool Plain, int Teams>
void launch_backward(const Backward& backward, const Context& context, Workspace& workspace) {
  using Tiles = BackwardTiles<T, Size, ValueSize, Teams>;
  const TiledBackward pass{
      {backward, {Tiles::kQueries, Tiles::kKeys, Size, ValueSize}, context, workspace},
      Teams == 8 && Tiles::bytes(true) <= gpu::most_shared_bytes()};
  if (workspace.counting()) return;
  gpu::launch(context, differentiate_portably<T, Size, ValueSize, Plain, Teams>,
              {pass.schedule.jobs(), Teams * gpu::kTileLanes, Tiles::bytes(pass.two_stages)}, pass);
  pass.finish(context);
}

template <class T>
void backward_in_tiles(const Backward& pass, const Context& context, Workspace& workspace) {
  with_tile_sizes<T>(pass, true, [&]<int Size, int ValueSize, bool Plain>() {
    // Twice the keys halve the traffic for each of them, which pays from heads of 128 on.
    if constexpr (!gpu::kTightShared && sizeof(T) == 2 && Size == ValueSize && Size >= 128) {
      if (BackwardTiles<T, Size, ValueSize, 8>::bytes(false) <= gpu::most_shared_bytes())
        return launch_backward<T, Size, ValueSize, Plain, 8>(pass, context, workspace);
    }
    launch_backward<T, Size, ValueSize, Plain, 4>(pass, context, workspace);
  });
}

}  // namespace polykern::attention

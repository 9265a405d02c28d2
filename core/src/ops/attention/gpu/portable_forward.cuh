// FlashAttention-2's forward pass, with a key head's query heads packed into its rows. A block
// takes a tile of one key head's GQA rows through the keys that they see, and each of its four
// teams keeps some GQA rows' accumulators in registers. The values arrive while the scores are
// found, and the next keys while the values are added.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "ops/attention/gpu/edges.cuh"
#include "ops/attention/gpu/gqa_rows.cuh"
#include "ops/attention/gpu/portable_tiles.cuh"
#include "ops/attention/gpu/query_jobs.cuh"

namespace polykern::attention {

struct TiledForward : GqaForward {
  QueryJobs jobs;
};

/// Heads of up to `Size` and `ValueSize` channels.
template <class T, int Size, int ValueSize, bool Plain>
struct ForwardTiles {
  static constexpr int kTeams = sizeof(T) * Size <= 512 ? 4
                                : gpu::kTightShared     ? 1
                                                        : 2,
                       kThreads = kTeams * gpu::kTileLanes;
  static constexpr int kDown = Plain ? 2 : 1, kGqaRows = kTeams * kDown * gpu::kTile;
  static constexpr int kKeys = [] {
    int keys = sizeof(T) == 4 ? (Size == 64 ? 32 : 16) : 64;
    while ((kGqaRows + keys) * sizeof(gpu::Padded<T, 1, Size>) +
               keys * sizeof(gpu::Padded<T, 1, ValueSize>) >
           gpu::kSharedBytes)
      keys /= 2;
    return keys;
  }();

  gpu::Padded<T, kGqaRows, Size> q;
  gpu::Padded<T, kKeys, Size> k;
  gpu::Padded<T, kKeys, ValueSize> v;
};

template <class T, int Size, int ValueSize, bool Plain>
__global__ void __launch_bounds__(128, sizeof(T) == 4 || Size > 64 ? 2
                                       : Plain                     ? 3
                                                                   : 4)
    attend_portably(const POLYKERN_GRID_CONSTANT TiledForward pass) {
  using namespace gpu;
  using Tiles = ForwardTiles<T, Size, ValueSize, Plain>;
  constexpr int kDown = Tiles::kDown, kKeys = Tiles::kKeys;
  Tiles& tiles = *dynamic_shared<Tiles>();

  const QueryJobs::Job job = pass.jobs.job<!Plain>(blockIdx.x);
  const GqaRows<T, Plain> gqa_rows(pass, job.sequence, job.head);
  if (job.tile < 0 || job.tile * Tiles::kGqaRows >= gqa_rows.count) return;
  const int first_gqa_row = job.tile * Tiles::kGqaRows, own = tile_team() * kDown * kTile;
  const Range queries = gqa_rows.queries_in(first_gqa_row, Tiles::kGqaRows);
  const Range keys = job.share_of(gqa_rows.band.keys_of(queries.begin, queries.end - 1), kKeys);

  const auto start_keys = [&](auto& to, const Strided<4>& tensor, const RowLayout& layout,
                              int key) {
    if (!Plain && pass.block_table) {
      start_rows<Tiles::kThreads>(to, 0, keys.end - key, layout, [&](int row) {
        return pass.paged_row<T>(
            tensor, pass.look_up(gqa_rows.at.sequence, lesser(key + row, keys.end - 1)), job.head);
      });
    } else {
      const T* first = tensor.at<T>(gqa_rows.at.row, gqa_rows.at.first_key + key, job.head, 0);
      start_rows<Tiles::kThreads>(to, 0, keys.end - key, layout, first, tensor.strides[1]);
    }
    group_copies();
  };
  if (keys.begin < keys.end) {
    start_rows<Tiles::kThreads>(tiles.q, 0, Tiles::kGqaRows, pass.q_rows, [&](int row) {
      return gqa_rows.row_of(pass.q, first_gqa_row + row);
    });
    start_keys(tiles.k, pass.k, pass.k_rows, keys.begin);
  }

  Accumulator out[kDown][ValueSize / kTile] = {};
  Softmax softmax[kDown];
  for (int key = keys.begin; key < keys.end; key += kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    start_keys(tiles.v, pass.v, pass.v_rows, key);
    Accumulator scores[kDown][kKeys / kTile] = {};
    add_matrix_product<Read::plain, Read::transposed, Size, gpu::SplitLeft>(scores, tiles.q,
                                                                            tiles.k, own, 0);

    wait_for_copies<0>();
    __syncthreads();
    if (key + kKeys < keys.end) start_keys(tiles.k, pass.k, pass.k_rows, key + kKeys);
    const bool partial = !gqa_rows.band.sees_all(queries, {key, key + kKeys});
    gqa_rows.online_softmax(scores, first_gqa_row + own, key, partial, softmax, out);
    add_values(out, scores, tiles.v);
  }
#pragma unroll
  for (int i = 0, row = own; i < kDown; ++i, row += kTile) {
    if (job.splits == 1) {
      gqa_rows.write(first_gqa_row + row, softmax[i], out[i]);
    } else {
      pass.jobs.partials.keep(job.partial + row, gqa_rows.count - first_gqa_row - row, softmax[i],
                              gqa_rows.score_scale(), out[i]);
    }
  }
}

template <class T, int Size, int ValueSize, bool Plain>
void launch_forward(const Forward& pass, const Context& context, Workspace& workspace) {
  using Tiles = ForwardTiles<T, Size, ValueSize, Plain>;
  const QueryJobs::Tiles tiles{Tiles::kGqaRows, pass.group, 2};
  const QueryJobs jobs = Plain ? QueryJobs(pass, tiles) : QueryJobs(pass, tiles, workspace);
  if (workspace.counting()) return;
  prepare_forward(pass, context);
  check_rows(pass, context);
  jobs.list(pass, context);
  gpu::launch(context, attend_portably<T, Size, ValueSize, Plain>,
              {jobs.most(), Tiles::kThreads, sizeof(Tiles)}, {GqaForward(pass), jobs});
  jobs.join(pass, context);
}

/// Such calls gain more from split keys than from the plain form, which has no registers for those.
inline bool has_few_queries(const Forward& pass) {
  const Sequences& batch = pass.query_sequences;
  const int64_t rows = batch.rows * batch.length * pass.group;
  return pass.key_sequences.length > 2 * batch.length &&
         (rows <= 64 * batch.count || rows * pass.key_heads < 128 * gpu::multiprocessor_count());
}

template <class T>
void forward_in_tiles(const Forward& pass, const Context& context, Workspace& workspace) {
  with_tile_sizes<T>(pass, !pass.block_table && !has_few_queries(pass),
                     [&]<int Size, int ValueSize, bool Plain>() {
                       launch_forward<T, Size, ValueSize, Plain>(pass, context, workspace);
                     });
}

}  // namespace polykern::attention

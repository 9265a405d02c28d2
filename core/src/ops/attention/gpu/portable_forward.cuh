// FlashAttention-2's forward pass, with a key head's query heads packed into its rows. A block
// takes a tile of one key head's GQA rows through the keys that they see, and each of its four
// teams keeps some GQA rows' accumulators in registers. The values arrive while the scores are
// found, and the next keys while the values are added.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "ops/attention/gpu/gqa_rows.cuh"
#include "ops/attention/gpu/portable_tiles.cuh"

namespace polykern::attention {

struct TiledForward : GqaForward {
  Schedule schedule;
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
__global__ void __launch_bounds__(128, Plain&& Size == 64 ? 3 : 2)
    attend_portably(const POLYKERN_GRID_CONSTANT TiledForward pass) {
  using namespace gpu;
  using Tiles = ForwardTiles<T, Size, ValueSize, Plain>;
  constexpr int kDown = Tiles::kDown, kKeys = Tiles::kKeys;
  Tiles& tiles = *dynamic_shared<Tiles>();

  const Schedule::Job job = pass.schedule.job(blockIdx.x);
  const GqaRows<T, Plain> gqa_rows(pass, job.sequence, job.head);
  if (job.tile < 0 || job.tile * Tiles::kGqaRows >= gqa_rows.count) return;
  const int first_gqa_row = job.tile * Tiles::kGqaRows, own = tile_team() * kDown * kTile;
  const Range queries = gqa_rows.queries_in(first_gqa_row, Tiles::kGqaRows);
  const Range keys = gqa_rows.band.keys_of(queries.begin, queries.end - 1);

  const auto start_keys = [&](auto& to, const Strided<4>& tensor, const RowLayout& layout,
                              int key) {
    if (!Plain && pass.block_table) {
      start_rows<Tiles::kThreads>(to, 0, keys.end - key, layout, [&](int row) {
        return pass.paged_row<T>(
            tensor, pass.look_up(gqa_rows.at.row, lesser(key + row, keys.end - 1)), job.head);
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
    add_matrix_product<Read::plain, Read::transposed, Size>(scores, tiles.q, tiles.k, own, 0);

    wait_for_copies<0>();
    __syncthreads();
    if (key + kKeys < keys.end) start_keys(tiles.k, pass.k, pass.k_rows, key + kKeys);
    const bool partial = !gqa_rows.band.sees_all(queries, {key, key + kKeys});
    gqa_rows.online_softmax(scores, first_gqa_row + own, key, partial, softmax, out);
    add_values(out, scores, tiles.v);
  }
#pragma unroll
  for (int i = 0; i < kDown; ++i)
    gqa_rows.write(first_gqa_row + own + i * kTile, softmax[i], out[i]);
}

template <class T, int Size, int ValueSize, bool Plain>
void launch_forward(const Forward& pass, const Context& context) {
  using Tiles = ForwardTiles<T, Size, ValueSize, Plain>;
  const Schedule schedule(
      {pass.query_sequences, Tiles::kGqaRows, pass.group}, pass.key_heads,
      heads_in_cache(pass.key_sequences, (pass.size + pass.value_size) * sizeof(T)),
      4 * gpu::multiprocessor_count(), true);
  gpu::launch(context, attend_portably<T, Size, ValueSize, Plain>,
              {schedule.jobs(), Tiles::kThreads, sizeof(Tiles)}, {GqaForward(pass), schedule});
}

template <class T>
void forward_in_tiles(const Forward& pass, const Context& context) {
  with_tile_sizes<T>(pass, [&]<int Size, int ValueSize, bool Plain>() {
    launch_forward<T, Size, ValueSize, Plain>(pass, context);
  });
}

}  // namespace polykern::attention

// Split-KV decoding, as in Flash-Decoding. For a few queries on many keys, where only the reading
// counts. A team takes 16 GQA rows of one key head through one split of a sequence's keys, with its
// own queue of copies. A block's teams take neighbouring heads in step, so that they read the same
// pages of memory. Sequences get splits in proportion to their lengths, and a second kernel joins
// each one's results.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "ops/attention/gpu/edges.cuh"
#include "ops/attention/gpu/split.cuh"

namespace polykern::attention::split {

constexpr int kMostTeams = 8;

template <class T, int Size>
struct Queue {
  static constexpr int kRowBytes = sizeof(T) * Size, kStages = kRowBytes <= 256 ? 3
                                                               : kRowBytes <= 512 || !kTightShared
                                                                   ? 2
                                                                   : 1;
  /// Teams that keep a multiprocessor's reading busy, and fill its shared memory over half.
  static constexpr int kPerProcessor = kRowBytes == 128 ? 8 : kRowBytes <= 512 ? 4 : 2;
  Padded<T, kTile, Size> q, k[kStages], v[kStages];
};

template <class T, int Size, bool Plain>
__global__ void __launch_bounds__(kMostTeams* kTileLanes, 1)
    attend_to_split(const POLYKERN_GRID_CONSTANT Split pass) {
  constexpr int kStages = Queue<T, Size>::kStages;
  auto& queue = dynamic_shared<Queue<T, Size>>()[threadIdx.y];
  let_next_kernel_start();
  uint32_t split = blockIdx.x * blockDim.y + threadIdx.y,
           key_head = pass.per_split.split_off(split);
  const int first_gqa_row = pass.per_key_head.split_off(key_head) * kTile;
  Splits splits;
  const int sequence = pass.find(split, splits), nth = split - splits.first;
  if (sequence < 0) return;
  if (nth + key_head + first_gqa_row + threadIdx.x == 0) {
    if (pass.spare_splits) pass.splits[sequence] = splits;
    pass.check_row(sequence);
  }

  const GqaRows<T, Plain> gqa_rows(pass, sequence, key_head);
  const Range queries = gqa_rows.queries_in(first_gqa_row, kTile), all = pass.steps_of(sequence);
  const Range keys = gqa_rows.band.keys_of(queries.begin, queries.end - 1);
  const auto step_at = [&](int64_t nth) {
    return all.begin + (all.end - all.begin) * nth / splits.count;
  };
  const int begin = step_at(nth) * kTile, end = step_at(nth + 1) * kTile;

  // A page is looked up a step early, so that no copy waits for the table.
  const auto look_up = [&](int key) {
    return pass.block_table && key < end ? pass.look_up(sequence, key)
                                         : Split::Paged{sequence, uint32_t(key)};
  };
  Split::Paged next = look_up(begin);
  const auto start_keys = [&](int key, int stage) {
    if (key < end) {
      pass.check_page(next.page);
      const auto start = [&](auto& to, const Strided<4>& tensor, const RowLayout& layout) {
        start_rows<kTileLanes>(to, keys.begin - key, keys.end - key, layout,
                               pass.paged_row<T>(tensor, next, key_head), tensor.strides[1]);
      };
      start(queue.k[stage], pass.k, pass.k_rows);
      start(queue.v[stage], pass.v, pass.v_rows);
    }
    group_copies();
    next = look_up(key + kTile);
  };
  start_rows<kTileLanes>(queue.q, 0, gqa_rows.count - first_gqa_row, pass.q_rows,
                         [&](int row) { return gqa_rows.row_of(pass.q, first_gqa_row + row); });
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) start_keys(begin + stage * kTile, stage);

  Accumulator out[1][Size / kTile] = {};
  Softmax softmax[1];
  for (int key = begin, stage = 0; key < end; key += kTile, stage = (stage + 1) % kStages) {
    wait_for_copies<kStages - 1>();
    __syncthreads();
    Accumulator scores[1][1] = {};
    add_matrix_product<Read::plain, Read::transposed, Size, gpu::SplitLeft>(scores, queue.q,
                                                                            queue.k[stage], 0, 0);
    const bool partial = !gqa_rows.band.sees_all(queries, {key, key + kTile});
    gqa_rows.online_softmax(scores, first_gqa_row, key, partial, softmax, out);
    add_values(out, scores, queue.v[stage]);
    __syncthreads();
    start_keys(key + kStages * kTile, stage);
  }
  wait_for_copies<0>();

  if (splits.count == 1) return gqa_rows.write(first_gqa_row, softmax[0], out[0]);
  pass.partials.keep(pass.partial(split, key_head, first_gqa_row), gqa_rows.count - first_gqa_row,
                     softmax[0], gqa_rows.score_scale(), out[0]);
}

template <class T, int Size>
void run(const Forward& forward, const Context& context, Workspace& workspace) {
  const int gqa_rows = forward.query_sequences.length * forward.group;
  const int64_t sequences = forward.query_sequences.count, tiles = ceil_div(gqa_rows, kTile);
  const int64_t per_split = forward.key_heads * tiles;
  const int per_processor = Queue<T, Size>::kPerProcessor;
  const int64_t at_once =
      ceil_div(per_processor * multiprocessor_count(), greater<int64_t>(per_split, 1));
  const bool split =
      per_split && sequences < 2 * at_once && forward.key_sequences.length > 4 * kLeastSplit;

  Split pass{GqaForward(forward), gqa_rows, Divisor(per_split), Divisor(tiles),
             split ? int(at_once) : 0};
  const int64_t splits = sequences + pass.spare_splits;
  const int64_t partials = split ? splits * forward.key_heads * gqa_rows : 0;
  pass.splits = workspace.take<Splits>(split ? sequences : 0);
  pass.partials = Partials(partials, Size, workspace);
  if (workspace.counting()) return;

  int teams = lesser<int>(per_processor, most_shared_bytes() / sizeof(Queue<T, Size>));
  while (per_split % teams) --teams;
  prepare_forward(pass, context);
  constexpr bool kHalves = sizeof(T) == 2;
  launch(context,
         kHalves && has_plain_scores(pass) ? attend_to_split<T, Size, kHalves>
                                           : attend_to_split<T, Size, false>,
         {splits * per_split / teams, dim3(kTileLanes, teams), teams * sizeof(Queue<T, Size>)},
         pass);
  if (split) join(pass, context);
}

template <class T>
void forward(const Forward& pass, const Context& context, Workspace& workspace) {
  const int size = greater(pass.size, pass.value_size);
  (size <= 64 ? run<T, 64> : size <= 128 ? run<T, 128> : run<T, 256>)(pass, context, workspace);
}

}  // namespace polykern::attention::split

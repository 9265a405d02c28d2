// For a few queries on many keys, where only the reading counts. A team takes 16 lines of one key
// head through one share of a sequence's keys, with its own queue of copies. A block's teams take
// neighbouring heads in step, so that they read the same pages of memory. Sequences get shares in
// proportion to their lengths, and a second kernel joins each one's results.
#include "gpu/launch.cuh"
#include "gpu/wave.cuh"
#include "ops/attention/edges.cuh"
#include "ops/attention/query_lines.cuh"

namespace polykern::attention {
namespace {

using namespace gpu;

constexpr int kMostLines = 64, kLeastShare = 64, kMostTeams = 8;

/// Shares are numbered through the batch.
struct Shares {
  int first, count;
};

struct Split : LinedForward {
  int lines;  ///< Of a key head.
  Divisor per_share, per_key_head;
  int spare_shares;  ///< To hand out by length. With none, each sequence is one share.
  Shares* shares;
  /// For each share, key head and line.
  RowTotal* totals;
  float* sums;
  RowLayout sums_rows;

  __device__ __forceinline__ int64_t partial(int share, int key_head, int line) const {
    return (share * key_heads + key_head) * lines + line;
  }

  /// The groups of 16 keys, from a multiple of 16 so that none spans two pages, that are seen.
  __device__ __forceinline__ Range steps_of(int64_t sequence) const {
    const Band band(*this, place(sequence));
    const Range keys = band.keys_of(0, band.queries - 1);
    return keys.begin < keys.end ? Range{keys.begin / kTile, (keys.end + kTile - 1) / kTile}
                                 : Range{};
  }

  /// The sequence that has this share, or -1.
  __device__ __forceinline__ int find(int share, Shares& found) const {
    found = {share, 1};
    if (spare_shares == 0) return share;
    const int sequences = query_sequences.count;
    const auto length_of = [&](int sequence) {
      const Range steps = sequence < sequences ? steps_of(sequence) : Range{};
      return steps.end - steps.begin;
    };
    const int first_length = length_of(tile_lane());
    int64_t total = first_length;
    for (int i = kTileLanes + tile_lane(); i < sequences; i += kTileLanes) total += length_of(i);
    total = greater<int64_t>(wave_sum(total, kTileLanes), spare_shares * (kLeastShare / kTile));
    for (int base = 0, before = 0; base < sequences; base += kTileLanes) {
      const int64_t length = base ? length_of(base + tile_lane()) : first_length;
      const int count =
          base + tile_lane() < sequences ? greater<int>(length * spare_shares / total, 1) : 0;
      int end = count;
      for (int distance = 1; distance < kTileLanes; distance *= 2) {
        const int lower = shuffle(end, tile_lane() - distance);
        if (tile_lane() >= distance) end += lower;
      }
      if (const LaneMask later = ballot(before + end > share)) {
        const int lane = lowest_lane(later);
        found = {before + shuffle(end - count, lane), shuffle(count, lane)};
        return base + lane;
      }
      before += shuffle(end, kTileLanes - 1);
    }
    return -1;
  }
};

template <class T, int Size>
struct Queue {
  static constexpr int kRowBytes = sizeof(T) * Size, kStages = kRowBytes <= 256 ? 3 : 2;
  /// Teams that keep a multiprocessor's reading busy, and fill its shared memory over half.
  static constexpr int kPerProcessor = kRowBytes == 128 ? 8 : kRowBytes <= 512 ? 4 : 2;
  Padded<T, kTile, Size> q, k[kStages], v[kStages];
};

template <class T, int Size, bool Plain>
__global__ void __launch_bounds__(kMostTeams* kTileLanes)
    attend_to_share(const POLYKERN_GRID_CONSTANT Split pass) {
  constexpr int kStages = Queue<T, Size>::kStages;
  auto& queue = dynamic_shared<Queue<T, Size>>()[threadIdx.y];
  uint32_t share = blockIdx.x * blockDim.y + threadIdx.y,
           key_head = pass.per_share.split_off(share);
  const int first_line = pass.per_key_head.split_off(key_head) * kTile;
  Shares shares;
  const int sequence = pass.find(share, shares), nth = share - shares.first;
  if (sequence < 0) return;
  if (pass.spare_shares && nth + key_head + first_line + threadIdx.x == 0)
    pass.shares[sequence] = shares;

  const QueryLines<T, Plain> lines(pass, sequence, key_head);
  const Range queries = lines.queries_in(first_line, kTile), all = pass.steps_of(sequence);
  const Range keys = lines.band.keys_of(queries.begin, queries.end - 1);
  const auto step_at = [&](int64_t nth) {
    return all.begin + (all.end - all.begin) * nth / shares.count;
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
  start_rows<kTileLanes>(queue.q, 0, lines.count - first_line, pass.q_rows,
                         [&](int row) { return lines.row_of(pass.q, first_line + row); });
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) start_keys(begin + stage * kTile, stage);

  Sums out[1][Size / kTile] = {};
  Softmax softmax[1];
  for (int key = begin, stage = 0; key < end; key += kTile, stage = (stage + 1) % kStages) {
    wait_for_copies<kStages - 1>();
    __syncthreads();
    Sums scores[1][1] = {};
    add_matrix_product<Read::plain, Read::transposed, Size>(scores, queue.q, queue.k[stage], 0, 0);
    const bool partial = !lines.band.sees_all(queries, {key, key + kTile});
    lines.weigh(scores, first_line, key, partial, softmax, out);
    add_values(out, scores, queue.v[stage]);
    __syncthreads();
    start_keys(key + kStages * kTile, stage);
  }
  wait_for_copies<0>();

  if (shares.count == 1) return lines.write(first_line, softmax[0], out[0]);
  float* rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int line = first_line + tile_row(2 * half);
    const int64_t partial = pass.partial(share, key_head, line);
    const RowTotal total = softmax[0].finish(half, lines.unit());
    rows[half] = line < lines.count ? pass.sums + partial * pass.sums_rows.size : nullptr;
    if (line < lines.count && tile_lane() % 4 == 0) pass.totals[partial] = total;
  }
  write_rows(rows, 0, pass.sums_rows, out[0]);
}

constexpr int kMostJoinThreads = 1024;

/// Four channels of a line's sums over some of its keys.
struct Part {
  RowTotal row;
  float sums[4];

  __device__ __forceinline__ void operator+=(const Part& other) {
    const float largest = fmaxf(row.largest, other.row.largest),
                base = largest == -INFINITY ? 0 : largest;
    const float own = fast_exp2((row.largest - base) * kLog2E),
                theirs = fast_exp2((other.row.largest - base) * kLog2E);
    row = {largest, row.total * own + other.row.total * theirs};
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = sums[i] * own + other.sums[i] * theirs;
  }
};

/// A block takes a line. Its threads each take four channels of every few shares, and then join
/// what they have in pairs.
__global__ void __launch_bounds__(kMostJoinThreads)
    join_shares(const POLYKERN_GRID_CONSTANT Split pass) {
  Part* parts = dynamic_shared<Part>();
  const int line = blockIdx.x % pass.lines,
            key_head = blockIdx.x / pass.lines % int(pass.key_heads);
  const int sequence = blockIdx.x / pass.lines / int(pass.key_heads);
  const Shares shares = pass.shares[sequence];
  if (shares.count == 1) return;

  const int size = pass.sums_rows.size, across = size / 4, channel = threadIdx.x % across * 4;
  Part own{{-INFINITY, 0}};
#pragma unroll 4
  for (int nth = threadIdx.x / across; nth < shares.count; nth += blockDim.x / across) {
    const int64_t partial = pass.partial(shares.first + nth, key_head, line);
    Part part{pass.totals[partial]};
    Pack<float, 4>::load(pass.sums + partial * size + channel).unpack(part.sums);
    own += part;
  }
  for (int half = blockDim.x / 2; half >= across; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) parts[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x < half) own += parts[threadIdx.x + half];
  }
  if (threadIdx.x >= across) return;

  uint32_t query = line;
  const int head = key_head * pass.group + pass.per_query.split_off(query);
  if (channel == 0) own.row.write(pass, sequence, head, query);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < pass.value_size)
      store_any(pass.out, pass.out.offset(sequence, query, head, channel + i),
                own.sums[i] * own.row.inverse());
  }
}

template <class T, int Size>
void run(const Forward& forward, const Context& context, Workspace& workspace) {
  const int lines = forward.query_sequences.length * forward.group;
  const int64_t sequences = forward.query_sequences.count, tiles = ceil_div(lines, kTile);
  const int64_t per_share = forward.key_heads * tiles;
  const int per_processor = Queue<T, Size>::kPerProcessor;
  const int64_t at_once =
      ceil_div(per_processor * multiprocessor_count(), greater<int64_t>(per_share, 1));
  const bool split =
      per_share && sequences < 2 * at_once && forward.key_sequences.length > 4 * kLeastShare;

  Split pass{LinedForward(forward), lines, Divisor(per_share), Divisor(tiles),
             split ? int(at_once) : 0};
  const int64_t shares = sequences + pass.spare_shares;
  const int64_t partials = split ? shares * forward.key_heads * lines : 0;
  pass.shares = workspace.take<Shares>(split ? sequences : 0);
  pass.totals = workspace.take<RowTotal>(partials);
  pass.sums = workspace.take<float>(partials * Size);
  pass.sums_rows = RowLayout::whole_pieces(Size);
  if (workspace.counting()) return;

  int teams = lesser<int>(per_processor, most_shared_bytes() / sizeof(Queue<T, Size>));
  while (per_share % teams) --teams;
  prepare_forward(pass, context);
  constexpr bool kHalves = sizeof(T) == 2;
  launch(context,
         kHalves && has_plain_scores(pass) ? attend_to_share<T, Size, kHalves>
                                           : attend_to_share<T, Size, false>,
         {shares * per_share / teams, dim3(kTileLanes, teams), teams * sizeof(Queue<T, Size>)},
         pass);
  if (!split) return;
  const int threads =
      lanes_for(greater<int64_t>(at_once / (4 * sequences + 1), 4) * Size / 4, kMostJoinThreads);
  launch(context, join_shares,
         {sequences * pass.key_heads * lines, dim3(threads), threads * sizeof(Part)}, pass);
}

}  // namespace

const char* why_not_split(const Inputs& in) {
  if (in.query_sequences.packed()) return "the sequences are packed";
  const bool few = in.query_sequences.length * in.group <= kMostLines;
  return few ? nullptr : "a key head has over 64 rows of q";
}

void forward_split(const Forward& pass, const Context& context, Workspace& workspace) {
  with_float_type(pass.q.dtype, [&]<class T>(T) {
    const int size = greater(pass.size, pass.value_size);
    (size <= 64 ? run<T, 64> : size <= 128 ? run<T, 128> : run<T, 256>)(pass, context, workspace);
  });
}

}  // namespace polykern::attention

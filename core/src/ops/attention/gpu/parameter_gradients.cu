// The gradients of the sinks and of an additive mask, in a fixed order. For the mask's, a block
// takes one tile of the mask through its share of the tiles of scores that this is added to. It
// computes those and their gradients again, with a team for each 16 queries.
#include "gpu/runtime/launch.cuh"
#include "gpu/tile/gemm.cuh"
#include "gpu/tile/split_tf32.cuh"
#include "math/reductions.cuh"
#include "ops/attention/gpu/gradients.cuh"
#include "polykern/error.h"

namespace polykern::attention {
namespace {

using namespace gpu;

constexpr int kSinkThreads = 1024;

/// A block takes a head.
__global__ void __launch_bounds__(kSinkThreads)
    sum_sink_gradients(const POLYKERN_GRID_CONSTANT Gradients pass) {
  const QueryFacts* facts = pass.facts + pass.query_slots.strip(blockIdx.x, 0);
  const float sink = load_any(pass.sinks, pass.sinks.offset(blockIdx.x));
  float sum[1] = {};
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < pass.query_slots.strip(1, 0) * kTile; i += kSinkThreads) {
    const QueryFacts& strip = facts[i / kTile];
    const int own = i % kTile;
    sum[0] -= fast_exp2(((sink - strip.lse[own]) - strip.lse_rest[own]) * kLog2E) * strip.pull[own];
  }
  RowReducer().sum(sum);
  if (threadIdx.x == 0) store_any(pass.grad_sinks, pass.grad_sinks.offset(blockIdx.x), sum[0]);
}

constexpr int kSide = 64, kThreads = kSide / kTile * kTileLanes;

/// Its axes are those of the scores: rows, heads, and tiles of queries and of keys.
struct MaskWork : Gradients {
  Divisor owned[4], summed[4];
  int64_t terms;
  int shares;
  /// For each share of the terms, a contiguous array in the mask's shape.
  Strided<1> sums;
  int64_t elements;
};

template <class T>
union Squares {
  static constexpr int kChannels = 128 / sizeof(T);
  using Rows = Padded<T, kSide, kChannels>;
  struct {
    Rows q, k, grad_out, v;
  } inputs;
  Padded<float, kSide, kSide> sums;
};

template <class T>
__device__ __forceinline__ void add_term(const MaskWork& pass, const int (&place)[4],
                                         const Accumulator (&mask)[kSide / kTile],
                                         Squares<T>& tiles, Accumulator (&sums)[kSide / kTile]) {
  const int row = place[0], head = place[1], query = place[2] * kSide, key = place[3] * kSide;
  const Place at = pass.place(row);
  const Band band(pass, at);
  const Range seen = band.keys_of(query, lesser(query + kSide, band.queries) - 1);
  if (greater(seen.begin, key) >= lesser(seen.end, key + kSide)) return;

  const int own = tile_team() * kTile, key_head = head / int(pass.group);
  const int64_t strip =
      pass.query_slots.strip(head, pass.query_slots.first(row)) + (query + own) / kTile;
  if (tile_lane() < 2 && query + own < band.queries)
    prefetch(tile_lane() ? pass.facts[strip].lse : pass.facts[strip].exponent);
  Accumulator scores[1][kSide / kTile] = {}, grads[1][kSide / kTile] = {};
  constexpr int kChannels = Squares<T>::kChannels;
  auto& [q, k, grad_out, v] = tiles.inputs;
  for (int column = 0; column < greater(pass.size, pass.value_size); column += kChannels) {
    const auto start = [&](auto& to, const Strided<4>& tensor, RowLayout layout, bool of_keys) {
      const int first = of_keys ? key : query;
      const Range present = of_keys ? seen : Range{0, band.queries};
      const T* corner = tensor.at<T>(row, first, of_keys ? key_head : head, column);
      layout.size -= column;
      start_rows<kThreads>(to, present.begin - first, present.end - first, layout,
                           [&](int i) { return corner + i * tensor.strides[1]; });
    };
    __syncthreads();
    start(q, pass.q, pass.q_rows, false), start(k, pass.k, pass.k_rows, true);
    start(grad_out, pass.grad_out, pass.grad_out_rows, false), start(v, pass.v, pass.v_rows, true);
    group_copies();
    wait_for_copies<0>();
    __syncthreads();
    add_matrix_product<Read::plain, Read::transposed, kChannels, gpu::SplitLeft>(scores, q, k, own,
                                                                                 0);
    add_matrix_product<Read::plain, Read::transposed, kChannels, gpu::SplitLeft>(grads, grad_out, v,
                                                                                 own, 0);
  }
  if (query + own >= band.queries) return;

  const auto pair_of = [&](int j) {
    return Pair{query + own + tile_row(j % 8), head, key + j / 8 * kTile + tile_column(j % 8)};
  };
  pass.scoring.score<T>(pass, at, scores[0], pair_of);
#pragma unroll
  for (int j = 0; j < kSide / kTile; ++j) {
    scores[0][j] += mask[j];
    find_exponents<false>(scores[0][j], pass.facts[strip], 1);
  }
  hide_outside<false>(scores[0], band, query + own, key);
  if (pass.scoring.drops) {
#pragma unroll
    for (int j = 0; j < kSide / 2; ++j)
      grads[0][j / 8].x[j % 8] *=
          pass.scoring.kept(pass.secrets[strip].of[tile_row(j % 8)], pair_of(j).key);
  }
  const Accumulator pull = spread<false>(pass.facts[strip].pull);
#pragma unroll
  for (int j = 0; j < kSide / 2; ++j) {
    const float weight = fast_exp2(scores[0][j / 8].x[j % 8]);
    if (weight != 0) sums[j / 8].x[j % 8] += (grads[0][j / 8].x[j % 8] - pull.x[j % 8]) * weight;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    sum_mask_gradients(const POLYKERN_GRID_CONSTANT MaskWork pass) {
  __shared__ Squares<T> tiles;
  uint32_t share = blockIdx.x;
  int owned[4];
#pragma unroll
  for (int axis = 3; axis >= 0; --axis) owned[axis] = pass.owned[axis].split_off(share);
  Accumulator sums[kSide / kTile] = {}, mask[kSide / kTile] = {};
  if (pass.terms > 0) {
    Scoring::add_mask<T>(pass, pass.place(owned[0]), mask, [&](int j) {
      return Pair{owned[2] * kSide + tile_team() * kTile + tile_row(j % 8), owned[1],
                  owned[3] * kSide + j / 8 * kTile + tile_column(j % 8)};
    });
  }
#pragma unroll 1
  for (uint32_t term = share; term < pass.terms; term += pass.shares) {
    uint32_t rest = term;
    int place[4];
#pragma unroll
    for (int axis = 3; axis >= 0; --axis)
      place[axis] = owned[axis] + pass.summed[axis].split_off(rest);
    add_term(pass, place, mask, tiles, sums);
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kSide / kTile; ++j) sums[j].store(tiles.sums, tile_team() * kTile, j * kTile);
  __syncthreads();

  const int64_t* const shape = pass.mask_shape;
  const int down = shape[2] == 1 ? kSide : 1, across = shape[3] == 1 ? kSide : 1;
  for (int i = threadIdx.x; i < kSide * kSide; i += kThreads) {
    const int top = i / kSide, left = i % kSide;
    const int64_t query = owned[2] * kSide + top, key = owned[3] * kSide + left;
    if (query >= shape[2] || key >= shape[3]) continue;
    float sum = 0;
    for (int j = 0; j < down * across; ++j)
      sum += *tiles.sums.at(top + j / across, left + j % across);
    const int64_t place = ((owned[0] * shape[1] + owned[1]) * shape[2] + query) * shape[3] + key;
    store_any(pass.sums, share * pass.elements + place, sum);
  }
}

__global__ void __launch_bounds__(kThreads) add_shares(const POLYKERN_GRID_CONSTANT MaskWork pass) {
  const int64_t place = thread_index();
  if (place >= pass.elements) return;
  float sum = 0;
#pragma unroll 16
  for (int share = 0; share < pass.shares; ++share)
    sum += static_cast<const float*>(pass.sums.data)[share * pass.elements + place];
  store_any(pass.grad_mask, place, sum);
}

}  // namespace

void Gradients::find_sink_gradients(const Context& context) const {
  if (grad_sinks) launch(context, sum_sink_gradients, {heads, kSinkThreads}, *this);
}

void Gradients::find_mask_gradients(const Context& context, Workspace& workspace) const {
  if (!mask_elements()) return;
  const int64_t extents[] = {query_sequences.rows, heads, ceil_div(query_sequences.length, kSide),
                             ceil_div(key_sequences.length, kSide)};
  MaskWork work{*this};
  int64_t tiles = work.terms = 1;
  for (int axis = 0; axis < 4; ++axis) {
    const bool is_broadcast = mask_shape[axis] == 1;
    (is_broadcast ? work.terms : tiles) *= extents[axis];
    work.owned[axis] = Divisor(is_broadcast ? 1 : extents[axis]);
    work.summed[axis] = Divisor(is_broadcast ? extents[axis] : 1);
  }
  if (work.terms > INT32_MAX)
    throw DeviceError("attention: mask is added to too many scores to have a gradient");
  work.elements = mask_elements();
  work.shares = greater<int64_t>(lesser(6 * multiprocessor_count() / tiles, work.terms), 1);
  float* const shares = workspace.take<float>(work.shares > 1 ? work.shares * work.elements : 0);
  if (workspace.counting()) return;
  work.sums = grad_mask;
  if (work.shares > 1) work.sums.data = shares, work.sums.dtype = DType::float32;
  with_float_type(q.dtype, [&]<class T>(T) {
    launch(context, sum_mask_gradients<T>, {tiles * work.shares, kThreads}, work);
  });
  if (work.shares > 1)
    launch(context, add_shares, {ceil_div(work.elements, kThreads), kThreads}, work);
}

}  // namespace polykern::attention

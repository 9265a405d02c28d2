// The kernels before and after the backward pass's GEMMs. A team takes one strip.
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "ops/attention/gpu/edges.cuh"
#include "ops/attention/gpu/gradients.cuh"

namespace polykern::attention {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kTeams = kThreads / kTileLanes;

/// Numbers the strips with the heads innermost, as they lie in most tensors.
struct Strips {
  Slots slots;
  int64_t heads;
  WideDivisor per_step, per_row;

  struct Strip {
    int64_t sequence, row, head, slot, within;
    int64_t first, count;  ///< Its steps in the row. There may be none, or more than it holds.
  };

  Strips(const Slots& slots, int64_t heads)
      : slots(slots), heads(heads), per_step(heads), per_row(slots.per_row) {}

  Grid grid() const { return {ceil_div(slots.strip(heads, 0), kTeams), kThreads}; }

  __device__ __forceinline__ bool find_own(Strip& strip) const {
    int64_t number = thread_index() / kTileLanes;
    if (number >= slots.strip(heads, 0)) return false;
    strip.head = per_step.split_off(number);
    strip.within = number & ((1 << slots.shift) / kTile - 1);
    strip.slot = strip.row = number >> (slots.shift - 4);
    const int64_t in_row = per_row.split_off(strip.row);
    strip.sequence = slots.owner(strip.row, in_row);
    const int64_t tile = slots.tile_in(strip.sequence, in_row);
    const Span span = slots.sequences.span(strip.sequence);
    strip.first = span.begin + (tile << slots.shift) + strip.within * kTile;
    strip.count = tile < 0 ? 0 : span.end - strip.first;
    return true;
  }
};

struct Survey : Gradients {
  Strips strips;
  RowLayout out_rows;
  Strided<4> grad_out_copy;
};

/// Finds the facts, zeroes the accumulators, and copies grad_out if its own layout is slow to read.
template <class T>
__global__ void __launch_bounds__(kThreads) survey(const POLYKERN_GRID_CONSTANT Survey pass) {
  if (thread_index() < Gradients::kMostKernels) pass.drawn[thread_index()] = 0;
  Strips::Strip own;
  if (!pass.strips.find_own(own)) return;
  const int64_t strip = pass.query_slots.strip(own.head, own.slot) + own.within;

  // Eight lanes share a query, and take four queries in turn.
  constexpr int kWidth = kPieceWidth<T>;
  float dots[4] = {};
  for (int column = tile_lane() % 8 * kWidth; column < pass.value_size; column += 8 * kWidth) {
    Pack<T, kWidth> out[4], grad[4];
    const auto row_of = [&](const Strided<4>& tensor, int i) {
      const int query = tile_lane() / 8 * 4 + i;
      return tensor && query < own.count ? tensor.at<T>(own.row, own.first + query, own.head, 0)
                                         : nullptr;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out[i].word = read_piece(row_of(pass.out, i), column, pass.out_rows);
      grad[i].word = read_piece(row_of(pass.grad_out, i), column, pass.grad_out_rows);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (T* to = row_of(pass.grad_out_copy, i)) grad[i].store(to + column);
      float a[kWidth], b[kWidth];
      out[i].unpack(a), grad[i].unpack(b);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) dots[i] += a[j] * b[j];
    }
  }
  bool zeroes = own.count > 0;
  if (zeroes && pass.tiles.sums == QuerySums::stored_first) {
    const Place at = pass.place(own.sequence);
    const int first = own.first - at.first_query - own.within * kTile;
    const Range seen =
        Band(pass, at).keys_of(first, lesser<int>(first + pass.tiles.queries, at.queries) - 1);
    zeroes = seen.begin >= seen.end;
  }
  const int width = pass.query_tiles;
  for (int j = 0; j < width && zeroes; ++j)
    pass.grad_q_acc.store(own.head * width + j, pass.token_at(own.row, own.first), own.count, {});
  float pull = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float dot = wave_sum(dots[i], 8);
    if (tile_lane() % 8 == i) pull = dot;
  }
  if (tile_lane() % 8 >= 4) return;

  const int query = tile_lane() / 8 * 4 + tile_lane() % 8;
  const auto statistic = [&](const Strided<3>& tensor) {
    return *tensor.at<float>(own.row, own.head, own.first + query);
  };
  const bool live = query < own.count && statistic(pass.lse) != -INFINITY;
  const float lse = live ? statistic(pass.lse) : INFINITY,
              rest = live ? statistic(pass.lse_rest) : 0;
  QueryFacts& facts = pass.facts[strip];
  facts.exponent[query] =
      !live || fabsf(lse) * kLog2E <= kOrdinaryExponent ? (lse + rest) * kLog2E : NAN;
  facts.pull[query] = live ? pull - (pass.grad_lse ? statistic(pass.grad_lse) : 0) : 0;
  facts.lse[query] = lse;
  facts.lse_rest[query] = rest;
  const int64_t position = own.first + query - pass.query_sequences.span(own.sequence).begin;
  if (pass.scoring.drops)
    pass.secrets[strip].of[query] =
        row_secret(pass.dropout_seed(), own.sequence, own.head, position);
  if (query == 0) pass.semaphores[strip] = 0;
}

struct Rounding {
  Strips strips;
  RowSums of_queries;
  const StoredAccumulator* of_keys;
  int width, parts;
  float factor;
  Strided<4> tensor;
  RowLayout layout;
};

template <class T, bool OfKeys>
__global__ void __launch_bounds__(kThreads)
    round_accumulators(const POLYKERN_GRID_CONSTANT Rounding in) {
  Strips::Strip own;
  if (!in.strips.find_own(own) || own.count <= 0) return;
  const auto row_of = [&](int step) {
    return step < own.count ? in.tensor.at<T>(own.row, own.first + step, own.head, 0) : nullptr;
  };
  const int64_t token = own.row * in.strips.slots.sequences.length + own.first;
  for (int first = 0; first * kTile < in.layout.size; first += 4) {
    Accumulator acc[4] = {};
    for (int part = 0; part < (OfKeys ? in.parts : 1); ++part) {
      const int64_t strip =
          in.strips.slots.strip(own.head * in.parts + part, own.slot) + own.within;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int tile = lesser(first + j, in.width - 1);
        acc[j] += OfKeys ? in.of_keys[strip * in.width + tile].load()
                         : in.of_queries.load(own.head * in.width + tile, token, own.count);
      }
    }
    scale_rows(acc, {in.factor, in.factor});
    write_rows<T>({row_of(tile_row(0)), row_of(tile_row(2))}, first * kTile, in.layout, acc);
  }
}

/// The fewest that give each multiprocessor nearly two jobs. More cost a trip through memory.
int choose_parts(const Backward& pass, const Slots& key_slots) {
  const int64_t jobs = key_slots.count() * pass.key_heads, wanted = 15 * multiprocessor_count() / 8;
  int parts = 1;
  while (parts < pass.group && (jobs * parts < wanted || pass.group % parts)) ++parts;
  return parts;
}

Schedule schedule_keys(const Backward& pass, const Slots& slots, int parts, bool adds_to_queries) {
  const int64_t step_bytes = pass.size * 4 + (pass.size + pass.value_size) * size_of(pass.q.dtype);
  const int64_t cached = heads_in_cache(pass.query_sequences, step_bytes * pass.group / parts);
  return {slots, pass.key_heads * parts, cached, (adds_to_queries ? 1 : 2) * multiprocessor_count(),
          false};
}

}  // namespace

Gradients::Gradients(const Backward& pass, const GradientTiles& tiles, const Context& context,
                     Workspace& workspace)
    : Backward(pass),
      scoring(pass),
      tiles(tiles),
      query_slots(query_sequences, tiles.queries),
      parts(choose_parts(pass, {key_sequences, tiles.keys})),
      schedule(
          schedule_keys(pass, {key_sequences, tiles.keys}, parts, tiles.sums != QuerySums::none)),
      q_rows(q, size),
      k_rows(k, size),
      v_rows(v, value_size),
      grad_out_rows(grad_out, value_size),
      grad_k_rows(grad_k, size),
      grad_v_rows(grad_v, value_size) {
  const int64_t query_strips = query_slots.strip(heads, 0);
  const int64_t key_strips = parts > 1 ? schedule.slots.strip(key_heads * parts, 0) : 0;
  facts = workspace.take<QueryFacts>(query_strips);
  secrets = workspace.take<QuerySecrets>(scoring.drops ? query_strips : 0);
  const int64_t tokens = query_sequences.rows * query_sequences.length;
  query_tiles = tiles.sums == QuerySums::none ? 0 : ceil_div(size, kTile);
  grad_q_acc = {workspace.take<float>(tokens * heads * query_tiles * kTile), tokens};
  semaphores = workspace.take<int>(query_strips);
  grad_k_acc = workspace.take<StoredAccumulator>(key_strips * tiles.size / kTile);
  grad_v_acc = workspace.take<StoredAccumulator>(key_strips * tiles.value_size / kTile);
  drawn = workspace.take<uint32_t>(kMostKernels);

  Survey before{*this, {query_slots, heads}, {out, value_size}};
  if (grad_out && !can_be_mapped(grad_out, value_size)) {
    const int64_t rows = query_sequences.rows, length = query_sequences.length,
                  pitch = ceil_div(value_size, 8) * 8;
    void* copy = workspace.take<char>(rows * length * heads * pitch * size_of(q.dtype));
    grad_out = before.grad_out_copy = TensorView(copy, q.dtype, {rows, length, heads, pitch});
    grad_out_rows = RowLayout::whole_pieces(pitch);
  }
  if (!workspace.counting()) {
    Grid grid = before.strips.grid();
    grid.blocks = greater<int64_t>(grid.blocks, 1);
    with_float_type(q.dtype, [&]<class T>(T) { launch(context, survey<T>, grid, before); });
    find_sink_gradients(context);
  }
  find_mask_gradients(context, workspace);
}

void Gradients::finish(const Context& context) const {
  const auto round = [&](const Rounding& in) {
    with_float_type(q.dtype, [&]<class T>(T) {
      launch(context, in.of_keys ? round_accumulators<T, true> : round_accumulators<T, false>,
             in.strips.grid(), in);
    });
  };
  const int width = tiles.size / kTile;
  if (query_tiles)
    round({{query_slots, heads},
           grad_q_acc,
           nullptr,
           query_tiles,
           1,
           scoring.scale,
           grad_q,
           {grad_q, size}});
  if (parts > 1) {
    const Strips strips(schedule.slots, key_heads);
    round({strips, {}, grad_k_acc, width, parts, scoring.scale, grad_k, grad_k_rows});
    round({strips, {}, grad_v_acc, tiles.value_size / kTile, parts, 1, grad_v, grad_v_rows});
  }
  zero_padding(*this, query_sequences, grad_q, heads, size, context);
  zero_padding(*this, key_sequences, grad_k, key_heads, size, context);
  zero_padding(*this, key_sequences, grad_v, key_heads, value_size, context);
}

}  // namespace polykern::attention

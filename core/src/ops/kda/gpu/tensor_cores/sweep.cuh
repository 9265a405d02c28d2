// The chunked scan: it carries the state through the chunks of a span, or its gradient back through
// them, by the formulas of job.cuh. Value columns are independent. A block takes one or two slabs of
// them, and each team keeps 16 columns, transposed, in float32 registers. feed.cuh supplies them.
//
// When summarising, a span starts from zero, and further slabs start from the identity and see no
// values. That gives the span's affine map, which compose.cu turns into each span's start.
#pragma once

#include "ops/kda/gpu/tensor_cores/feed.cuh"

namespace polykern::kda::tensor_cores {

/// `Outputs` is for the forward pass's own scan. Others leave residuals and checkpoints, or
/// summaries. A lane's two rows of a tile are neighbouring values, so that they move as one word.
template <int Keys, bool Raw, Direction Way, bool Outputs>
class Sweep {
  static constexpr int kTiles = Keys / kTile;
  static constexpr bool kAhead = Way == kForward;
  static constexpr int kMove = kAhead ? kChunk : -kChunk;
  using Memory = ScanMemory<Keys, Raw>;
  using Products = PanelProducts;

  struct Record {
    uint4* pieces;
    int pitch;

    __device__ __forceinline__ BFloat16* at(int token, int column) const {
      return reinterpret_cast<BFloat16*>(pieces + token * pitch) + column;
    }
    __device__ __forceinline__ const Factors& factors(int token) const {
      return *reinterpret_cast<const Factors*>(at(token, 0));
    }
  };

 public:
  __device__ __forceinline__ Sweep(const Job& job, const Route& route)
      : job_(job),
        route_(route),
        course_(job.spans.steps_of(route.leg), kAhead),
        handover_(job.stages),
        column_(route.first_slab * kSlab + tile_team() * kTile) {}

  __device__ __forceinline__ void run() {
    start();
    const int64_t step = course_.step_at(0) + token(0);
    if constexpr (Outputs) {
      out_ = job_.out.at<uint16_t>(route_.leg.row, step, route_.head, own_value());
    } else {
      residual_ =
          job_.residual(route_.head, job_.token_at(route_.leg.row, step), Way, column_ / kTile);
    }
#pragma unroll 1
    for (int turn = 0, slot = 0; turn < course_.chunks; ++turn) {
      if (keeps()) keep_checkpoint(turn);
      handover_.consumer_wait(turn);
      advance(turn, Memory::ring(job_)[slot]);
      handover_.consumer_release(turn);
      slot = Memory::next_in_ring(job_, slot);
    }
    stop();
  }

 private:
  /// This lane's four tokens, and the element of a tile for one of those and one of its two values.
  __device__ __forceinline__ static int token(int n) { return tile_column(element(n, 0)); }
  __device__ __forceinline__ static int element(int n, int half) {
    return n % 2 + 2 * half + n / 2 * 4;
  }
  __device__ __forceinline__ static int after_first_token(int n) { return n % 2 + n / 2 * 8; }
  __device__ __forceinline__ int own_value() const { return column_ + 2 * tile_row(0); }
  __device__ __forceinline__ bool keeps() const {
    return !Outputs && !job_.summarising && column_ < job_.padded_values;
  }

  /// Calls `body(element, address or null)` for this lane's part of a state.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const StateView& own, const Body& body) {
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i)
      body(state_[i / 8].x[i % 8], own.at(i / 4 * 8 + i % 2, i / 2 % 2));
  }

  __device__ __forceinline__ void start() {
    const StateView entry = job_.entry_of(route_.leg, route_.head, Way, job_.summarising);
    if (entry.data && column_ < job_.padded_values) {
      return for_each_element(entry.from(tile_column(0), own_value()),
                              [](float& element, const float* from) { element = from ? *from : 0; });
    }
    const int diagonal = own_value() - job_.padded_values - tile_column(0);
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i)
      state_[i / 8].x[i % 8] = kAhead && !Outputs && diagonal == i / 4 * 8 + i % 2 - i / 2 % 2;
  }

  /// The linear part of a span's map in reverse is the transpose of the forward one.
  __device__ __forceinline__ void stop() {
    const Leg& leg = route_.leg;
    const bool linear = column_ >= job_.padded_values;
    const bool mirrors = kAhead && !Outputs && job_.backward && leg.has_boundary(0);
    const int copies = !linear ? 1 : kAhead && !Outputs && job_.summarising ? 1 + mirrors : 0;
    StateView to = job_.exit_of(leg, route_.head, Way, job_.summarising);
#pragma unroll 1
    for (int copy = 0; copy < copies && to.data; ++copy) {
      if (copy > 0) {
        to = job_.summary(leg.boundary(0), route_.head, kReverse).from(0, job_.padded_values);
        to = {to.data - job_.padded_values, Keys, 1, Keys, job_.padded_values + Keys};
      }
      for_each_element(to.from(tile_column(0), own_value()), [](float element, float* address) {
        if (address) *address = element;
      });
    }
  }

  __device__ __forceinline__ void keep_checkpoint(int turn) const {
    const int chunk = course_.chunk_at(turn) + !kAhead;
    if (chunk % kStretchChunks != 0) return;
    const int64_t step = course_.begin + int64_t{chunk} * kChunk;
    if (step <= route_.leg.steps.begin || step >= route_.leg.steps.end) return;
    Checkpoint* to = job_.checkpoint(route_.head, job_.token_at(route_.leg.row, step), Way) +
                     column_ / kTile * job_.checkpoint_parts() * kTiles;
    const auto store = [&](int parts) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        uint32_t high[4], low[4];
#pragma unroll
        for (int n = 0; n < 4; ++n)
          split_pair(state_[tile].x[element(n, 0)], state_[tile].x[element(n, 1)], high[n], low[n]);
        const auto put = [&](int part, const uint32_t (&words)[4]) {
          store_streaming(to[part * kTiles + tile].lanes + tile_lane(),
                          uint4{words[0], words[1], words[2], words[3]});
        };
        put(0, high);
        if (parts == 2) put(1, low);
      }
    };
    job_.checkpoint_parts() == 1 ? store(1) : store(2);
  }

  __device__ __forceinline__ Accumulator values_of(typename Memory::Tokens& tokens) const {
    auto& rows = tokens.values[tile_team() / kSlabTiles];
    uint32_t words[4];
#pragma unroll
    for (int n = 0; n < 4; ++n)
      words[n] = *reinterpret_cast<uint32_t*>(rows.at(token(n), own_value() % kSlab));
    float pairs[8];
    unpack_pairs(Raw || job_.is_bfloat16(), words, pairs);
    Accumulator tile;
#pragma unroll
    for (int i = 0; i < 8; ++i) tile.x[element(i / 2, i % 2)] = pairs[i];
    return tile;
  }

  /// Each token's column times one of its factors.
  __device__ __forceinline__ static Accumulator scaled(const Accumulator& tile,
                                                       const Factors (&factors)[4],
                                                       float Factors::* which) {
    Accumulator result;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      result.x[element(i / 2, i % 2)] = tile.x[element(i / 2, i % 2)] * (factors[i / 2].*which);
    return result;
  }

  /// Starts reads = the state times the transposed operands, two tiles of keys at a time, and
  /// decays each pair while its products run. It leaves the last two groups running.
  __device__ __forceinline__ void start_reads(Accumulator (&reads)[1 + Outputs],
                                              SplitTile (&parts)[4], ShortPanel* panels,
                                              const float* decays, float decay) {
    constexpr int kHigh = Outputs ? kQuery : kAhead || Raw ? kKey : kWrite;
    constexpr int kLow = Outputs ? kQueryLow : kAhead ? kKeyLow : kWriteLow;
#pragma unroll
    for (int first = 0; first < kTiles; first += 2) {
      SplitTile* own = parts + first % 4;
      if (first >= 4) {
        Products::wait<1>();
        Products::pin(own[0]), Products::pin(own[1]);
      }
      own[0] = SplitTile::of(state_[first]), own[1] = SplitTile::of(state_[first + 1]);
      Products::pin(own[0]), Products::pin(own[1]);
      Products::begin();
#pragma unroll
      for (int tile = first; tile < first + 2; ++tile) {
        const auto add = [&](const Part& left, int panel, bool adds = true) {
          Products::start_dots(reads, left, panels, tile / kSlabTiles * Memory::kPanelsEach + panel,
                               tile % kSlabTiles * kTile, adds);
        };
        add(own[tile % 2].high, kHigh, tile > 0), add(own[tile % 2].low, kHigh);
        if constexpr (!Raw) add(own[tile % 2].high, kLow);
      }
      Products::group();
#pragma unroll
      for (int tile = first; tile < first + 2; ++tile) {
        float each[4] = {decay, decay, decay, decay};
        if constexpr (!Raw) load_pairs<4>(decays + tile * kTile + decay_place(tile_column(0)), each);
#pragma unroll
        for (int i = 0; i < 8; ++i) state_[tile].x[i] *= each[i / 4 * 2 + i % 2];
      }
    }
  }

  /// Starts the state += `tile` times an operand.
  __device__ __forceinline__ void start_update(SplitTile& tile, ShortPanel* panels, Panel high,
                                               Panel low) {
    Products::pin(tile);
    Products::begin();
#pragma unroll
    for (int product = 0; product < (Raw ? 2 : 3); ++product) {
#pragma unroll
      for (int slab = 0; slab < Keys / kSlab; ++slab) {
        Products::start_row(state_ + slab * kSlabTiles, product == 1 ? tile.low : tile.high, panels,
                            slab * Memory::kPanelsEach + (product == 2 ? low : high));
      }
    }
    Products::group();
  }

  __device__ __forceinline__ void advance(int turn, typename Memory::Copied& copied) {
    constexpr Read kMix = kAhead ? Read::transposed : Read::plain;
    auto& tokens = Memory::tokens_of(copied);
    auto& built = Memory::built()[handover_.stage(turn)];
    ShortPanel* panels = built.panels;
    if constexpr (Raw) panels = copied.panels;
    Record record{tokens.record, Outputs || !kAhead ? kRecordPieces : job_.record_pieces(Way)};

    Accumulator reads[1 + Outputs];
    SplitTile parts[4];
    start_reads(reads, parts, panels, built.decays, Raw ? record.factors(0).decay : 0);
    Products::pin(state_);
    Factors factors[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) factors[n] = record.factors(token(n));
    Accumulator values = values_of(tokens), residual = {};
    const SplitTile solve = SplitTile::load<kMix, true>(record, 0, kSolveColumn);
    const auto scores = [&] { return SplitTile::load<kMix, true>(record, 0, kScoresColumn); };
    SplitTile queried;
    if constexpr (!kAhead) {
      queried = SplitTile::of(scaled(values, factors, &Factors::query));
      start_update(queried, panels, kQuery, kQueryLow);
      if constexpr (Raw) {
        multiply_add(residual, Part::of(values), scores());
      } else {
        multiply_add(residual, SplitTile::of(values), scores());
      }
    }
    Products::wait<kAhead ? 0 : 1>();
    Products::pin(reads);
#pragma unroll
    for (SplitTile& part : parts) Products::pin(part);

    if constexpr (kAhead) values += scaled(reads[Outputs], factors, &Factors::key);
    const SplitTile unsolved = SplitTile::of(kAhead ? values : reads[0]);
    multiply_add(residual, unsolved, solve);
    SplitTile written =
        SplitTile::of(scaled(residual, factors, kAhead ? &Factors::write : &Factors::key));
    Accumulator out;
    if constexpr (Outputs) {
      out = scaled(reads[0], factors, &Factors::query);
      multiply_add(out, unsolved, scores());
    }
    start_update(written, panels, kAhead && !Raw ? kWrite : kKey, kAhead ? kWriteLow : kKeyLow);
    if constexpr (Outputs) write_out(out, course_.tokens_at(turn));
    if (keeps()) keep_residual(residual, course_.tokens_at(turn));
    Products::wait();
    Products::pin(state_), Products::pin(written);
    if constexpr (!kAhead) Products::pin(queried);
  }

  __device__ __forceinline__ void write_out(const Accumulator& tile, int tokens) {
    float pairs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = tile.x[element(i / 2, i % 2)];
    uint32_t words[4];
    pack_pairs(Raw || job_.is_bfloat16(), pairs, words);
    const int left = own_value() < job_.value_size ? tokens - token(0) : 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      uint16_t* to = out_ + after_first_token(n) * job_.out.strides[1];
      if (after_first_token(n) < left) *reinterpret_cast<uint32_t*>(to) = words[n];
    }
    out_ += kMove * job_.out.strides[1];
  }

  __device__ __forceinline__ void keep_residual(const Accumulator& tile, int tokens) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      uint32_t high, low;
      split_pair(tile.x[element(n, 0)], tile.x[element(n, 1)], high, low);
      if (token(n) >= tokens) continue;
      Residual& to = residual_[after_first_token(n)];
      to.high[tile_row(0)] = high, to.low[tile_row(0)] = low;
    }
    residual_ += kMove;
  }

  const Job& job_;
  const Route& route_;
  const Course course_;
  const Handover handover_;
  const int column_;
  // Where this lane's next results go.
  uint16_t* out_;
  Residual* residual_;
  Accumulator state_[kTiles];
};

/// How the scan's work is numbered, given the slabs that a block takes.
struct Routes {
  const Job& job;
  int slabs;

  POLYKERN_INLINE int groups() const {
    return ceil_div(job.padded_values + (job.summarising ? job.padded_keys : 0), slabs * kSlab);
  }
  /// The spans that start at boundaries come first, since they are long. Summaries are only for
  /// sequences that have those, whose first spans are found through them.
  POLYKERN_INLINE int64_t count(int64_t sequences) const {
    const int64_t legs = job.spans.boundaries + (job.summarising ? job.spans.boundaries : sequences);
    return legs * job.round_heads * job.directions() * groups();
  }

  /// Its leg's count is 0 if there is nothing to do.
  __device__ __forceinline__ Route find(uint32_t item, Direction& way) const {
    const int first_slab = split_off(item, groups()) * slabs;
    way = Direction(split_off(item, job.directions()));
    const int head = job.first_head + split_off(item, job.round_heads);
    const bool first = item >= job.spans.boundaries;
    if (first) item -= job.spans.boundaries;
    if (first && !job.summarising) {
      const int64_t sequence = job.schedule.sequence(Schedule::kChunked, item);
      return {job.spans.first_of(job, sequence), head, first_slab};
    }
    Leg leg = job.spans.after(job, item);
    if (first) leg.count *= leg.index-- == 1;
    const bool linear = first_slab * kSlab >= job.padded_values;
    if (job.summarising && (!leg.has_boundary(!way) || (linear && (first || way == kReverse))))
      leg.count = 0;
    return {leg, head, first_slab};
  }
};

template <int Keys, bool Raw, Direction Way, bool Outputs>
__device__ __forceinline__ void take_role(const Job& job, const Route& route) {
  // The shuffle tells the compiler that a team's lanes agree.
  if (team_shuffle(tile_team(), 0) * kTileLanes >= blockDim.x - Handover::kGroupThreads) {
    Feed<Keys, Raw, Way, Outputs || Way == kReverse>(job, route).run();
  } else {
    Sweep<Keys, Raw, Way, Outputs>(job, route).run();
  }
}

/// A packed batch's spans differ in length, so its blocks draw the next one when they are done.
template <int Keys, bool Raw, bool Outputs>
__global__ void __launch_bounds__((ScanMemory<Keys, Raw>::kMostSlabs + 1) * kSlabThreads, 1)
    scan_spans(const POLYKERN_GRID_CONSTANT Job job) {
  __shared__ uint32_t drawn;
  const Routes routes{job, int(blockDim.x / kSlabThreads) - 1};
  const uint32_t items = routes.count(job.schedule.count(Schedule::kChunked));
#pragma unroll 1
  for (uint32_t item = blockIdx.x; item < items; item = drawn) {
    Direction way;
    const Route route = routes.find(item, way);
    if (route.leg.count > 0 && (Outputs || way == kForward)) {
      take_role<Keys, Raw, kForward, Outputs>(job, route);
    } else if (route.leg.count > 0) {
      if constexpr (!Outputs) take_role<Keys, Raw, kReverse, false>(job, route);
    }
    if (!job.schedule.listed()) return;
    __syncthreads();
    if (threadIdx.x == 0) {
      // Each item ends with one draw, and the last leaves the count at 0 for the next kernel.
      uint32_t* draws = job.schedule.counts + Schedule::kLists;
      const uint32_t before = atomicAdd(draws, 1u);
      if (before + 1 == items) *draws = 0;
      drawn = gridDim.x + before;
    }
    __syncthreads();
  }
}

template <int Keys, bool Raw>
void start_scan(const Context& context, const Job& given) {
  if constexpr (Keys <= kMostTensorCoreKeys) {
    using Memory = ScanMemory<Keys, Raw>;
    Job job = given;
    const size_t room = most_shared_bytes() - (POLYKERN_CUDA ? 1024 : 16);
    job.stages = Memory::bytes(2, 1) <= room ? 2 : 1;
    job.lookahead = job.tune[0] ? job.tune[0] : kMostLookahead;
    while (Memory::bytes(job.stages, job.lookahead) > room) --job.lookahead;

    // Two slabs in a block share its operands, but one alone has the shorter critical path.
    const int64_t sequences = job.schedule.most[Schedule::kChunked];
    const int64_t legs = job.summarising        ? job.spans.boundaries
                         : job.spans.boundaries ? job.spans.boundaries - job.sequences.rows
                                                : lesser(sequences, 4 * job.sequences.rows);
    const Routes single{job, 1};
    const int64_t sweeps =
        (job.sequences.packed() || job.spans.boundaries ? legs : sequences) * job.round_heads * job.directions() * single.groups();
    int slabs = single.groups() > 1 && sweeps > multiprocessor_count() ? Memory::kMostSlabs : 1;
    if (job.tune[1]) slabs = lesser(job.tune[1], Memory::kMostSlabs);
    const int64_t items = Routes{job, slabs}.count(sequences);
    const int64_t blocks =
        job.schedule.listed() ? lesser<int64_t>(items, multiprocessor_count()) : items;
    const bool outputs = !job.summarising && !job.backward;
    launch(context, outputs ? scan_spans<Keys, Raw, true> : scan_spans<Keys, Raw, false>,
           {blocks, dim3((slabs + 1) * kSlabThreads), Memory::bytes(job.stages, job.lookahead)},
           job);
  }
}

}  // namespace polykern::kda::tensor_cores

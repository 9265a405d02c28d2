// The consumers of scan.cuh. They carry the state through the chunks of a span, or its gradient
// back through them, by the formulas of job.cuh. Each team keeps 16 value columns, transposed, in
// float32 registers.
#pragma once

#include "ops/kda/gpu/tensor_cores/feed.cuh"
#include "ops/kda/gpu/tensor_cores/span_ends.cuh"

namespace polykern::kda::tensor_cores {

/// `Outputs` is for the forward pass's own scan. Others leave residuals and checkpoints, or
/// summaries. A lane's two rows of a tile are neighbouring values, so that they move as one word.
///
/// Both directions run the same instructions, since neighbouring SMs share an instruction cache.
template <int Keys, bool Raw, bool Outputs>
class Sweep {
  static constexpr int kTiles = Keys / kTile;
  using Memory = ScanMemory<Keys, Raw>;
  using Products = PanelProducts;
  using Panel = Panels<Outputs || Raw>;
  /// With Q and K, or with the two parts of a built K or W.
  using Reads = Accumulator[Outputs || !Raw ? 2 : 1];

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
        course_(job.spans.steps_of(route.leg), ahead()),
        handover_(job.stages, job.slabs),
        column_(route.first_slab * kSlab + tile_team() * kTile) {}

  __device__ __forceinline__ void run() {
    handover_.consumer_start();
    ends().start(state_);
    // Without this wait, ptxas adds two to every turn.
    Products::pin(state_), Products::wait();
    const int64_t step = course_.step_at(0) + token(0);
    if constexpr (Outputs) {
      out_ = job_.out.at<uint16_t>(route_.leg.row, step, route_.head, own_value());
    } else {
      const int64_t first = job_.token_at(route_.leg.row, step);
      residual_ = reinterpret_cast<uint32_t*>(job_.residual(route_.head, first, column_ / kTile));
      const Boundary boundary(job_, route_, course_);
      checkpoint_turn_ = keeps() ? boundary.turn : -1;
      checkpoint_ = boundary.checkpoint + column_ / kTile * kTiles;
    }
#pragma unroll 1
    for (int turn = 0, slot = 0; turn < course_.chunks; ++turn) {
      if (!Outputs && turn == checkpoint_turn_) keep_checkpoint();
      handover_.consumer_wait(turn);
      advance(turn, Memory::ring(job_)[slot]);
      handover_.consumer_release(turn);
      slot = next_place(slot, Memory::ring_size(job_));
    }
    ends().stop(state_);
  }

 private:
  __device__ __forceinline__ Direction way() const { return Outputs ? kForward : route_.way; }
  __device__ __forceinline__ bool ahead() const { return way() == kForward; }

  /// This lane's four tokens.
  __device__ __forceinline__ static int token(int n) { return tile_column(element(n, 0)); }
  __device__ __forceinline__ static int after_first_token(int n) { return n % 2 + n / 2 * 8; }
  __device__ __forceinline__ int own_value() const { return column_ + 2 * tile_row(0); }
  __device__ __forceinline__ SpanEnds<Keys, Outputs, 1> ends() const {
    return {job_, route_, own_value()};
  }
  __device__ __forceinline__ bool keeps() const {
    return !Outputs && !job_.summarising && column_ < job_.padded_values;
  }

  /// Lane 4r + c holds values 2r and 2r + 1 of a tile, for the keys 2c, 2c + 1, 2c + 8 and 2c + 9.
  __device__ __forceinline__ void keep_checkpoint() {
    Checkpoint* const to = checkpoint_;
    checkpoint_turn_ += kStretchChunks;
    checkpoint_ += ahead() ? job_.checkpoint_pitch() : -job_.checkpoint_pitch();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs[i] = state_[tile].x[element(i / 2, i % 2)];
      to[tile].store(KeptTile::of(pairs));
    }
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
  /// decays each pair while its products run. It leaves the last group running.
  __device__ __forceinline__ void start_reads(Reads& reads, ShortPanel* panels, const float* decays,
                                              float decay) {
    const int high = Outputs ? Panel::kQuery : ahead() || Raw ? Panel::kKey : Panel::kWrite;
#pragma unroll
    for (int first = 0; first < kTiles; first += 2) {
      float each[2][4] = {{decay, decay, decay, decay}, {decay, decay, decay, decay}};
#pragma unroll
      for (int i = 0; i < 2 && !Raw; ++i)
        load_pairs<4>(decays + (first + i) * kTile + decay_place(tile_column(0)), each[i]);
      SplitTile own[2] = {SplitTile::of(state_[first]), SplitTile::of(state_[first + 1])};
      Products::pin(own[0]), Products::pin(own[1]);
      // This frees the registers of the earlier parts.
      if (first > 0 && first % 4 == 0) Products::wait();
      Products::begin();
#pragma unroll
      for (int tile = first; tile < first + 2; ++tile) {
        const auto add = [&](const Part& left, int panel, bool adds = true) {
          Products::start_dots(reads, left, panels, tile / kSlabTiles * Memory::kPanelsEach + panel,
                               tile % kSlabTiles * kTile, adds);
        };
        add(own[tile % 2].high, high, tile > 0), add(own[tile % 2].low, high);
        if constexpr (Outputs && !Raw) add(own[tile % 2].high, Panel::kQueryLow);
      }
      if (first % 4 == 2) Products::group();
#pragma unroll
      for (int i = 0; i < 16; ++i)
        state_[first + i / 8].x[i % 8] *= each[i / 8][i / 4 % 2 * 2 + i % 2];
    }
  }

  /// Starts the state += `tile` times an operand.
  __device__ __forceinline__ void start_update(SplitTile& tile, ShortPanel* panels, int high,
                                               int low) {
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
    auto& tokens = Memory::tokens_of(copied);
    auto& built = Memory::built()[handover_.stage(turn)];
    ShortPanel* panels = built.panels;
    if constexpr (Raw) panels = copied.panels;
    Record record{tokens.record, Outputs ? kRecordPieces : job_.record_pieces(way())};

    Reads reads = {};
    Products::pin(reads);
    start_reads(reads, panels, built.decays, Raw ? record.factors(0).decay : 0);
    Products::pin(state_);
    Factors factors[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) factors[n] = record.factors(token(n));
    Accumulator values = values_of(tokens), residual = {};
    SplitTile solve, scores, queried;
    if (ahead()) {
      solve = SplitTile::load<Read::transposed, true>(record, 0, kSolveColumn);
      if constexpr (Outputs)
        scores = SplitTile::load<Read::transposed, true>(record, 0, kScoresColumn);
    } else {
      solve = SplitTile::load<Read::plain, true>(record, 0, kSolveColumn);
      scores = SplitTile::load<Read::plain, true>(record, 0, kScoresColumn);
      queried = SplitTile::of(scaled(values, factors, &Factors::query));
      multiply_add(residual, Part::of(values), scores);
      if (!Raw && !job_.is_bfloat16())
        multiply_add(residual, SplitTile::of(values).low, scores.high);
      values = {};
    }
    Products::wait();
    Products::pin(reads);

    if constexpr (!Outputs && !Raw) reads[0] += reads[1];
    values += scaled(reads[Outputs], factors, &Factors::read);
    const SplitTile unsolved = SplitTile::of(values);
    multiply_add(residual, unsolved, solve);
    SplitTile written = SplitTile::of(scaled(residual, factors, &Factors::write));
    Accumulator out;
    if constexpr (Outputs) {
      out = scaled(reads[0], factors, &Factors::query);
      multiply_add(out, unsolved, scores);
    }
    start_update(written, panels, ahead() && !Raw ? Panel::kWrite : Panel::kKey,
                 ahead() ? Panel::kWriteLow : Panel::kKeyLow);
    if constexpr (Outputs) write_out(out, course_.tokens_at(turn));
    if (!ahead()) start_update(queried, panels, Panel::kQuery, Panel::kQueryLow);
    if (keeps()) keep_residual(residual, course_.tokens_at(turn));
    Products::wait();
    Products::pin(state_), Products::pin(written);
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
      uint16_t* to = moved(out_, after_first_token(n), pitch_of(job_.out));
      if (after_first_token(n) < left) *reinterpret_cast<uint32_t*>(to) = words[n];
    }
    out_ = moved(out_, kChunk, pitch_of(job_.out));
  }

  __device__ __forceinline__ void keep_residual(const Accumulator& tile, int tokens) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      uint32_t high, low;
      split_pair(tile.x[element(n, 0)], tile.x[element(n, 1)], high, low);
      // In words.
      constexpr int kPitch = sizeof(Residuals) / 4;
      const int column = (ahead() ? kResidualColumn : kGradResidualColumn) / 2 + tile_row(0);
      const int place = column ^ token(n) % 8 * 4;
      uint32_t* row = residual_ + after_first_token(n) * kPitch;
      if (after_first_token(n) < tokens - token(0)) row[place] = high, row[place ^ kTile / 2] = low;
    }
    residual_ += (ahead() ? kChunk : -kChunk) * int{sizeof(Residuals) / 4};
  }

  const Job& job_;
  const Route& route_;
  const Course<> course_;
  const Handover handover_;
  const int column_;
  // Where this lane's next results go.
  uint16_t* out_;
  uint32_t* residual_;
  Checkpoint* checkpoint_;
  int checkpoint_turn_;
  Accumulator state_[kTiles];
};

}  // namespace polykern::kda::tensor_cores

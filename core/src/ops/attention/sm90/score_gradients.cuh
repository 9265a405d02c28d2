// One step of a backward consumer between its GEMMs: from the products to the weights, and from the
// weights' gradients to those of the scores. Also the producer's walk through a job of keys.
#pragma once

#include "ops/attention/gpu/gradients.cuh"
#include "ops/attention/sm90/options.cuh"
#include "ops/attention/sm90/tokens.cuh"

namespace polykern::attention {

struct HopperGradients : Gradients {
  MaskTiles masks;
  TokenMap q_map, k_map, v_map, grad_out_map;

  /// The tiles of queries have so many rows, and those of keys so many.
  HopperGradients(const Gradients& pass, const MaskTiles& masks, int queries, int keys)
      : Gradients(pass),
        masks(masks),
        q_map(q, size, queries),
        k_map(k, size, keys),
        v_map(v, value_size, keys),
        grad_out_map(grad_out, value_size, queries) {}
};

#if POLYKERN_HOPPER

/// Goes through the steps of a job of keys that the mask does not hide, unless it `skips` none.
template <int Queries, bool Plain>
class QueryWalk {
 public:
  /// It corrects the job's count of steps.
  __device__ __forceinline__ QueryWalk(const HopperGradients& work, KeyJob& job, bool skips)
      : step(job), mask_(Plain ? MaskRow{} : work.masks.row(job.row, job.tile, skips)) {
    if (!mask_.flags) return;
    const int heads = job.heads.end - job.heads.begin, end = job.last_query / Queries + 1;
    job.steps = mask_.count({end - job.steps / heads, end}) * heads;
  }

  /// Before each step.
  __device__ __forceinline__ void skip() {
    if (!Plain) step.query = mask_.previous(step.query / Queries) * Queries;
  }
  __device__ __forceinline__ TokenRun run(const KeyJob& job) const {
    return {job.row, step.head, job.query_origin + step.query, job.band.queries - step.query};
  }
  __device__ __forceinline__ StepNote note(const Gradients& in, const KeyJob& job) const {
    return {mask_.data(step.head, step.query / Queries), step.query,
            slope_of(in, in.scoring, job.sequence, step.head)};
  }

  Step step;

 private:
  const MaskRow mask_;
};

/// Where a warp's 16 rows of a step's scores lie.
struct Corner {
  const Band& band;
  int diagonal, row, column;
  /// For each strip of columns if the keys are down, and else for the rows.
  const QueryFacts* facts;
  const QuerySecrets* secrets;
};

/// `HasGrads` is false where only the weights are wanted.
template <class T, bool Plain, bool KeysDown, int Strips, bool HasGrads = true>
class ScoreGradients {
  using Accumulator = gpu::Accumulator;
  static constexpr int kTile = gpu::kTile;

 public:
  /// The GEMMs leave the products of q and k in the first, and the weights' gradients in the
  /// second.
  Accumulator weights[Strips], grads[Strips];
  gpu::Tile<T> rounded_weights[Strips], grad_scores[Strips];

  /// Both GEMMs are under way, in that order. It calls `before_grads` before it waits for the last.
  template <class BeforeGrads>
  __device__ __forceinline__ void run(const HopperGradients& work, const Corner& at,
                                      const StepNote& note, const BeforeGrads& before_grads) {
    using namespace gpu::hopper;
    const Range rows{at.row, at.row + kTile}, columns{at.column, at.column + Strips * kTile};
    const bool whole = KeysDown ? at.band.sees_all(columns, rows) : at.band.sees_all(rows, columns);
    const bool ordinary = are_ordinary<KeysDown ? Strips : 1>(at.facts, whole);
    const Scoring& scoring = work.scoring;
    const int diagonal = at.row + gpu::tile_row(0) + (KeysDown ? -at.diagonal : at.diagonal);
    const StepOptions<T> options(work, scoring, work.masks, Plain ? StepNote{} : note, diagonal);
    const auto wait_for_grads = [&] {
      before_grads();
      wgmma_wait();
      if (HasGrads) fence_operand(grads);
    };
    wgmma_wait<HasGrads>();
    fence_operand(weights);
    if (Plain || !HasGrads || scoring.cap == 0) {
      if (!Plain) options.template score<Strips>(weights, 0);
      find_weights<Strips>(scoring, at, 0, ordinary);
      fence_operand(weights);
      wait_for_grads();
      finish<Strips>(scoring, at, 0, nullptr);
    } else if (ordinary && options.only_caps()) {
#pragma unroll
      for (int j = 0; j < 8 * Strips; ++j)
        weights[j / 8].x[j % 8] = gpu::fast_tanh(weights[j / 8].x[j % 8] * scoring.scale_to_cap);
      fence_operand(weights);
      wait_for_grads();
#pragma unroll
      for (int j = 0; j < Strips; ++j) {
        Accumulator cap_slopes;
#pragma unroll
        for (int i = 0; i < 8; ++i) cap_slopes.x[i] = fmaf(-weights[j].x[i], weights[j].x[i], 1);
        find_weights<1, false>(scoring, at, j, true);
        finish<1, false>(scoring, at, j, &cap_slopes);
      }
    } else {
      // There are registers for only one strip's slopes.
      wait_for_grads();
#pragma unroll
      for (int j = 0; j < Strips; ++j) {
        Accumulator cap_slopes;
        options.template score<1>(weights + j, j, &cap_slopes);
        find_weights<1>(scoring, at, j, ordinary);
        finish<1>(scoring, at, j, &cap_slopes);
      }
    }
  }

 private:
  __device__ __forceinline__ static const QueryFacts& facts_of(const Corner& at, int strip) {
    return at.facts[KeysDown ? strip : 0];
  }

  /// A weight that is dropped stays as its negative.
  template <int Count, bool MayDrop = !Plain>
  __device__ __forceinline__ void find_weights(const Scoring& scoring, const Corner& at, int first,
                                               bool ordinary) {
    auto& own = reinterpret_cast<Accumulator(&)[Count]>(weights[first]);
    const float scale = Plain ? scoring.scale : scoring.unit;
    if (ordinary) {
#pragma unroll
      for (int j = 0; j < Count; ++j)
        find_ordinary_exponents<KeysDown>(own[j], facts_of(at, first + j), scale * kLog2E);
    } else {
#pragma unroll
      for (int j = 0; j < Count; ++j)
        find_exponents<KeysDown>(own[j], facts_of(at, first + j), scale);
      hide_outside<KeysDown>(own, at.band, at.row, at.column + first * kTile);
    }
#pragma unroll
    for (int j = 0; j < 8 * Count; ++j) own[j / 8].x[j % 8] = gpu::fast_exp2(own[j / 8].x[j % 8]);
    if (MayDrop && scoring.drops) {
#pragma unroll
      for (int j = 0; j < 8 * Count; ++j) {
        const int strip = first + j / 8, row = gpu::tile_row(j % 8),
                  column = gpu::tile_column(j % 8);
        const bool dropped =
            KeysDown ? scoring.is_dropped(at.secrets[strip].of[column], at.row + row)
                     : scoring.is_dropped(at.secrets->of[row], at.column + strip * kTile + column);
        float& weight = own[j / 8].x[j % 8];
        weight = dropped ? -weight : weight;
      }
    }
  }

  template <int Count, bool MayDrop = !Plain>
  __device__ __forceinline__ void finish(const Scoring& scoring, const Corner& at, int first,
                                         const Accumulator* cap_slopes) {
    const auto all = [&](bool drops) {
#pragma unroll
      for (int j = first; j < first + Count; ++j) {
        const Accumulator pull = spread<KeysDown>(facts_of(at, j).pull);
        Accumulator weight = weights[j], grad;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float kept = !drops ? 1 : weight.x[i] < 0 ? 0 : scoring.boost;
          if (HasGrads) grad.x[i] = (grads[j].x[i] * kept - pull.x[i]) * fabsf(weight.x[i]);
          if (cap_slopes) grad.x[i] *= cap_slopes->x[i];
          weight.x[i] *= kept;
        }
        rounded_weights[j] = gpu::Tile<T>::of(weight);
        if (HasGrads) grad_scores[j] = gpu::Tile<T>::of(grad);
      }
    };
    MayDrop&& scoring.drops ? all(true) : all(false);
  }
};

#endif

}  // namespace polykern::attention

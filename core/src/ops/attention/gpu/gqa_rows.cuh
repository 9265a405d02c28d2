// What the portable forward kernels share. A GQA row is one query with one head of a key head's
// group, so the heads of a group share every read of k and v.
#pragma once

#include "gpu/tile/gemm.cuh"
#include "gpu/tile/split_tf32.cuh"
#include "ops/attention/gpu/scoring.cuh"

namespace polykern::attention {

struct GqaForward : Forward {
  Scoring scoring;
  gpu::RowLayout q_rows, k_rows, v_rows, out_rows;
  gpu::Divisor per_query, per_page;

  explicit GqaForward(const Forward& pass)
      : Forward(pass),
        scoring(pass),
        q_rows(q, size),
        k_rows(k, size),
        v_rows(v, value_size),
        out_rows(out, value_size),
        per_query(group),
        per_page(page_size) {}

  /// Where a key lies along the caches' first two axes. It may be any key of the row's table.
  struct Paged {
    int64_t page;
    uint32_t step;
  };

  __device__ __forceinline__ Paged look_up(int64_t row, uint32_t key) const {
    const uint32_t step = per_page.split_off(key);
    return {block_table.integer(row, key), step};
  }

  template <class T>
  __device__ __forceinline__ const T* paged_row(const Strided<4>& cache, Paged at, int head) const {
    return cache.at<T>(clamped<int64_t>(at.page, 0, pages - 1), at.step, head, 0);
  }
};

/// The GQA rows of one key head of one sequence. With `Plain`, the call `has_plain_scores`.
template <class T, bool Plain>
class GqaRows {
 public:
  __device__ __forceinline__ GqaRows(const GqaForward& pass, int64_t sequence, int key_head)
      : at(pass.place(sequence)),
        band(pass, at),
        count(at.queries * pass.group),
        pass_(pass),
        first_head_(key_head * pass.group) {}

  /// GQA rows past the last one repeat it.
  __device__ __forceinline__ Pair pair(int gqa_row, int key = 0) const {
    uint32_t query = lesser(gqa_row, count - 1);
    const int head = first_head_ + pass_.per_query.split_off(query);
    return {int(query), head, key};
  }

  __device__ __forceinline__ Range queries_in(int first_gqa_row, int gqa_rows) const {
    return {pair(first_gqa_row).query, pair(first_gqa_row + gqa_rows - 1).query + 1};
  }

  __device__ __forceinline__ T* row_of(const Strided<4>& tokens, int gqa_row) const {
    const Pair own = pair(gqa_row);
    return tokens.at<T>(at.row, at.first_query + own.query, own.head, 0);
  }

  __device__ __forceinline__ float score_scale() const {
    return Plain ? pass_.scoring.scale : pass_.scoring.unit;
  }

  /// Turns the products of strips of 16 GQA rows into weights, and rescales their accumulators.
  /// `partial` says that the band may hide some of the keys.
  template <int Down, int Count, int Width>
  __device__ __forceinline__ void online_softmax(gpu::Accumulator (&scores)[Down][Count],
                                                 int first_gqa_row, int first_key, bool partial,
                                                 Softmax (&softmax)[Down],
                                                 gpu::Accumulator (&out)[Down][Width]) const {
    static_assert(Plain || Down == 1);
    const auto pair_of = [&](int j, int strip = 0) {
      return pair(first_gqa_row + strip * gpu::kTile + gpu::tile_row(j % 8),
                  first_key + j / 8 * gpu::kTile + gpu::tile_column(j % 8));
    };
    if constexpr (!Plain) {
      pass_.scoring.template score<T>(pass_, at, scores[0], pair_of);
      Scoring::add_mask<T>(pass_, at, scores[0], pair_of);
    }
    if (partial) {
#pragma unroll
      for (int i = 0; i < Down; ++i) {
        const int upper = pair_of(0, i).query, lower = pair_of(2, i).query;
        hide(scores[i], first_key, {band.keys_of(upper, upper), band.keys_of(lower, lower)});
      }
    }
    // The exact form has no branch, which narrow heads gain more from than its subtractions cost.
    constexpr bool kExact = !Plain || Width <= 4;
#pragma unroll
    for (int i = 0; i < Down; ++i) {
      float rescale[2];
      softmax[i].template update<kExact>(scores[i], score_scale() * kLog2E, rescale);
      gpu::scale_rows(out[i], rescale);
    }
    if (Plain || !pass_.scoring.drops) return;
    const uint64_t seed = pass_.dropout_seed();
    const uint64_t secrets[] = {row_secret(seed, at.sequence, pair_of(0).head, pair_of(0).query),
                                row_secret(seed, at.sequence, pair_of(2).head, pair_of(2).query)};
#pragma unroll
    for (int j = 0; j < 8 * Count; ++j)
      scores[0][j / 8].x[j % 8] *= pass_.scoring.kept(secrets[half_of(j)], pair_of(j).key);
  }

  /// The results of 16 GQA rows.
  template <int Width>
  __device__ __forceinline__ void write(int first_gqa_row, const Softmax& softmax,
                                        gpu::Accumulator (&out)[Width]) const {
    T* rows[2];
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int gqa_row = first_gqa_row + gpu::tile_row(2 * half);
      RowTotal total = softmax.finish(half, score_scale());
      rows[half] = gqa_row < count ? row_of(pass_.out, gqa_row) : nullptr;
      factors[half] = total.close(pass_, pair(gqa_row).head);
      if (gqa_row < count && gpu::tile_lane() % 4 == 0)
        total.write(pass_, at.row, pair(gqa_row).head, at.first_query + pair(gqa_row).query);
    }
    gpu::scale_rows(out, factors);
    gpu::write_rows(rows, 0, pass_.out_rows, out);
  }

  const Place at;
  const Band band;
  const int count;

 private:
  const GqaForward& pass_;
  const int first_head_;
};

/// out += weights times the values.
template <class T, int Down, int Count, int Width, int Keys, int Size>
__device__ __forceinline__ void add_values(gpu::Accumulator (&out)[Down][Width],
                                           const gpu::Accumulator (&weights)[Down][Count],
                                           gpu::Padded<T, Keys, Size>& values) {
#pragma unroll
  for (int j = 0; j < Count; ++j) {
    gpu::Tile<T> left[Down];
#pragma unroll
    for (int i = 0; i < Down; ++i) left[i] = gpu::Tile<T>::of(weights[i][j]);
    gpu::add_outer<gpu::Read::plain, gpu::SplitLeft>(out, left, values, j * gpu::kTile, 0);
  }
}

}  // namespace polykern::attention

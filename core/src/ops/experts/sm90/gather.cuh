// Gathers a tensor's rows into swizzled panels by cp.async. Eight lanes take a row of a panel.
#pragma once

#include "gpu/arch/sm90/panels.cuh"
#include "ops/experts/kernels.h"

namespace polykern::experts {

#if POLYKERN_HOPPER
using namespace gpu;
using namespace gpu::hopper;

/// The part of one of `Warps` neighbouring warps. Each row's address has registers of its own, and
/// is found ahead of time, since a copy holds those for tens of cycles. `exists(row)` says which of
/// the panels' rows there are, and those must be a run.
template <class T, int Rows, int Columns, int Warps>
class Gather {
  static constexpr int kAcross = kPanelColumns / 8, kDown = kTileLanes / kAcross;
  static constexpr int kOwn = Rows / Warps / kDown;

 public:
  /// `picks` has the tensor's row for each row of the panels.
  template <class Exists>
  __device__ __forceinline__ void choose(const int32_t* picks, const Exists& exists) {
    picks = moved(picks, top_, sizeof *picks);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) picks_[i] = exists(top_ + i * kDown) ? picks[i * kDown] : 0;
  }

  /// At column `left` of the chosen rows.
  __device__ __forceinline__ void aim(const experts::Rows& from, int left) {
    const T* const corner = static_cast<const T*>(from.elements.data) + left + column_;
    const int pitch = from.elements.strides[0] * sizeof(T);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) rows_[i] = moved(corner, picks_[i], pitch);
    columns_ = from.size - left;
  }

  /// Copies from `right` columns further on. What doesn't exist gets zeros.
  template <class Exists>
  __device__ __forceinline__ void start(Panels<T, Rows, Columns>& to, int right,
                                        const Exists& exists) const {
    // The swizzle repeats every 8 rows.
    T* const pieces[] = {to.at(top_, column_), to.at(top_ + kDown, column_)};
    const auto copy = [&](bool all) {
#pragma unroll
      for (int n = 0; n < kOwn * to.kPanels; ++n) {
        const int i = n / to.kPanels, on = n % to.kPanels * kPanelColumns;
        start_row_copy(pieces[i % 2] + i / 2 * 8 * kPanelColumns + on * Rows, rows_[i] + right + on,
                       column_ + right + on < columns_ && (all || exists(top_ + i * kDown)));
      }
    };
    exists(0) && exists(Rows - 1) ? copy(true) : copy(false);
  }

 private:
  const int top_ = threadIdx.x / kTileLanes % Warps * kOwn * kDown + tile_lane() / kAcross;
  const int column_ = tile_lane() % kAcross * 8;
  int picks_[kOwn], columns_;
  const T* rows_[kOwn];
};
#endif

}  // namespace polykern::experts

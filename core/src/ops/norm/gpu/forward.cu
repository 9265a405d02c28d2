// RMS norm and layer norm in one pass over memory. A row of a block's threads holds a row of x in
// registers while it reduces that. The variance is taken about the mean, so nothing cancels.
#include "ops/norm/gpu/rows.cuh"

namespace polykern::norm {
namespace {

struct Work : Forward {
  Scale scale;
  Parameter shift;
  float least_variance;
};

/// The fewer the inputs, the more runs of each must be in flight.
template <class Residual, Kind kind>
constexpr int kHeld = std::is_void_v<Residual> && kind == Kind::plain ? 4 : 2;

/// `Kind::plain` serves layer norm too. `Residual` is void if there is none.
template <class T, class Residual, Kind kind>
__global__ void __launch_bounds__(kMostLanes)
    forward_kernel(const POLYKERN_GRID_CONSTANT Work work) {
  constexpr int kSize = kRunSize<T>;
  using Total = Run<std::conditional_t<std::is_void_v<Residual>, T, Residual>, kSize>;
  struct Loaded {
    Run<T> x, gate;
    Total residual;
  };
  // Only the total is kept, and it is normalised as it is stored, which the backward pass sees.
  struct Kept {
    Total x;
    Run<T> gate;
  };
  constexpr bool kAdds = !std::is_void_v<Residual>;
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.y + threadIdx.y,
                row = lesser(wanted, work.x.count - 1);
  const int size = wanted == row ? work.x.size : 0;
  const int64_t x_row = offset_of<T>(work.x, row),
                residual_row = kAdds ? offset_of<T>(work.residual, row) : 0,
                gate_row = kind == Kind::gated ? offset_of<T>(work.gate, row) : 0;

  const auto load = [&](int column) {
    Loaded loaded{Run<T>::load(work.x.elements, x_row, column)};
    if (kAdds) loaded.residual = Total::load(work.residual.elements, residual_row, column);
    if (kind == Kind::gated) loaded.gate = Run<T>::load(work.gate.elements, gate_row, column);
    return loaded;
  };
  const auto add = [&](int, int column, const Loaded& loaded) {
    if constexpr (kAdds) {
      float x[kSize], residual[kSize];
      loaded.x.unpack(x), loaded.residual.unpack(residual);
#pragma unroll
      for (int i = 0; i < kSize; ++i) x[i] += residual[i];
      const Total total = Total::of(x, work.total.dtype());
      total.store(work.total.elements, offset_of<T>(work.total, row), column);
      return Kept{total, loaded.gate};
    } else {
      return Kept{loaded.x, loaded.gate};
    }
  };
  const auto read = [&](int column) { return add(0, column, load(column)); };
  HeldRuns<Loaded, kSize, kHeld<Residual, kind>> loads;
  HeldRuns<Kept, kSize, kHeld<Residual, kind>> runs;
  wait_for_last_kernel(), let_next_kernel_start();
  loads.load(size, load), runs.take(size, loads, add);

  RowReducer reducer;
  const float share = 1.0f / work.x.size;
  // Sums about a pivot near the mean, of the values and their squares.
  float pivot = 0, sums[2];
#pragma unroll 1
  for (int round = kind == Kind::plain && work.centered; round >= 0; --round) {
    sums[0] = sums[1] = 0;
    runs.visit(size, read, [&](int, int, const Kept& kept) {
      float x[kSize];
      kept.x.unpack(x);
#pragma unroll
      for (const float value : x)
        sums[0] += value - pivot, sums[1] += (value - pivot) * (value - pivot);
    });
    reducer.sum(sums);
    if (round) pivot = sums[0] * share;
  }
  const float rest = kind == Kind::plain && work.centered ? sums[0] * share : 0;
  const float factor = rsqrtf(fabsf(sums[1] * share - rest * rest) + work.least_variance);

  const int64_t y_row = offset_of<T>(work.y, row);
  runs.visit(size, read, [&](int, int column, const Kept& kept) {
    float y[kSize], scale[kSize], extra[kSize];
    kept.x.unpack(y);
    work.scale.read<T>(column, scale);
#pragma unroll
    for (int i = 0; i < kSize; ++i) y[i] = (y[i] - pivot - rest) * factor * scale[i];
    if (kind == Kind::gated) {
      kept.gate.unpack(extra);
#pragma unroll
      for (int i = 0; i < kSize; ++i) y[i] *= activate_gate(work, extra[i]).value;
    } else if (work.shift) {
      work.shift.read<T>(column, extra);
#pragma unroll
      for (int i = 0; i < kSize; ++i) y[i] += extra[i];
    }
    store_run<T>(work.y.elements, y_row, column, y);
  });
}

template <class T, class Residual, Kind kind>
void run(const Forward& pass, const Context& context) {
  const dim3 block =
      RowReducer::block_for(ceil_div(pass.x.size, kRunSize<T> * kHeld<Residual, kind>), kMostLanes);
  launch_dependent(context, forward_kernel<T, Residual, kind>,
                   {ceil_div(pass.x.count, block.y), block},
                   Work{pass, Scale(pass), pass.bias, float(pass.eps)});
}

}  // namespace

void run_gpu(const Forward& pass, const Context& context) {
  if (!pass.y) return;
  const int size = 16 / size_of(pass.x.dtype());
  bool whole = true;
  for (const RowsView* rows : {&pass.x, &pass.gate, &pass.residual, &pass.y, &pass.total})
    whole &= gpu::has_whole_runs(*rows, size);
  with_run_type(pass.x.dtype(), whole, [&]<class T>(T) {
    with_total_type<T>(bool(pass.residual), pass.residual.dtype(), [&]<class Residual>(Residual*) {
      if (pass.gate) return run<T, Residual, Kind::gated>(pass, context);
      run<T, Residual, Kind::plain>(pass, context);
    });
  });
}

}  // namespace polykern::norm

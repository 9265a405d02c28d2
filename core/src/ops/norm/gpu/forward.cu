// RMS norm and layer norm in one pass over memory. A row of a block's threads holds a row of x in
// registers while it reduces that. The variance is taken about the mean, so nothing cancels.
#include "ops/norm/gpu/rows.cuh"

namespace polykern::norm {
namespace {

struct Work : Forward {
  Scale scale;
  Parameter shift;
  WideDivisor heads;
  float least_variance;
};

/// The fewer the inputs, the more runs of each must be in flight.
template <class Residual, Kind kind>
constexpr int kHeld = std::is_void_v<Residual> && kind == Kind::plain ? 4 : 2;

/// `Kind::plain` serves layer norm too. `Residual` is void if there can be none.
template <class T, class Residual, Kind kind>
__global__ void __launch_bounds__(kMostLanes)
    forward_kernel(const POLYKERN_GRID_CONSTANT Work work) {
  constexpr int kSize = kRunSize<T>;
  using Total = Run<std::conditional_t<std::is_void_v<Residual>, T, Residual>, kSize>;
  struct Loaded {
    Run<T> x, extra;  // The gate, or x's partners.
    Total residual;
  };
  const bool adds = !std::is_void_v<Residual> && work.residual;
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.y + threadIdx.y,
                row = lesser(wanted, work.x.count - 1);
  const int size = wanted == row ? work.x.size : 0;
  const Rotator<kSize> rotator(work.rotation, work.heads, row);
  const int64_t x_row = work.x.offset(row), residual_row = adds ? work.residual.offset(row) : 0,
                gate_row = kind == Kind::gated ? work.gate.offset(row) : 0;

  const auto read = [&](int column) {
    Loaded loaded{Run<T>::load(work.x.elements, x_row, column)};
    if (adds) loaded.residual = Total::load(work.residual.elements, residual_row, column);
    if (kind == Kind::gated) loaded.extra = Run<T>::load(work.gate.elements, gate_row, column);
    if (kind == Kind::rotated)
      loaded.extra = Run<T>::load(work.x.elements, x_row, rotator.partner_of(column));
    return loaded;
  };
  // The total is normalised as it is stored, which is how the backward pass sees it.
  const auto unpack = [&](const Loaded& loaded, float (&x)[kSize]) {
    loaded.x.unpack(x);
    if (!adds) return Total{};
    float residual[kSize];
    loaded.residual.unpack(residual);
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] += residual[i];
    const Total total = Total::of(x, work.total.dtype());
    total.unpack(x);
    return total;
  };
  HeldRuns<Loaded, kSize, kHeld<Residual, kind>> runs;
  runs.load(size, read);

  RowReducer reducer;
  const float share = 1.0f / work.x.size;
  // Sums about a pivot near the mean, of the values and their squares.
  float pivot = 0, sums[2];
#pragma unroll 1
  for (int round = kind == Kind::plain && work.centered; round >= 0; --round) {
    sums[0] = sums[1] = 0;
    runs.visit(size, read, [&](int, int, const Loaded& loaded) {
      float x[kSize];
      unpack(loaded, x);
#pragma unroll
      for (const float value : x)
        sums[0] += value - pivot, sums[1] += (value - pivot) * (value - pivot);
    });
    reducer.sum(sums);
    if (round) pivot = sums[0] * share;
  }
  const float rest = kind == Kind::plain && work.centered ? sums[0] * share : 0;
  const float factor = rsqrtf(fabsf(sums[1] * share - rest * rest) + work.least_variance);

  const int64_t y_row = work.y.offset(row), total_row = adds ? work.total.offset(row) : 0;
  runs.visit(size, read, [&](int, int column, const Loaded& loaded) {
    float y[kSize], scale[kSize], extra[kSize];
    const Total total = unpack(loaded, y);
    if (adds) total.store(work.total.elements, total_row, column);
    work.scale.read<T>(column, scale);
#pragma unroll
    for (int i = 0; i < kSize; ++i) y[i] = (y[i] - pivot - rest) * factor * scale[i];
    loaded.extra.unpack(extra);
    if (kind == Kind::gated) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) y[i] *= activate_gate(work, extra[i]).value;
    } else if (kind == Kind::rotated) {
      work.scale.read<T>(rotator.partner_of(column), scale);
#pragma unroll
      for (int i = 0; i < kSize; ++i) extra[i] = extra[i] * factor * scale[i];
      rotator.rotate(column, y, extra);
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
  launch(context, forward_kernel<T, Residual, kind>, {ceil_div(pass.x.count, block.y), block},
         Work{pass, Scale(pass), pass.bias, WideDivisor(pass.rotation.heads), float(pass.eps)});
}

}  // namespace

void run_gpu(const Forward& pass, const Context& context) {
  if (!pass.y) return;
  const int size = 16 / size_of(pass.x.dtype());
  bool whole = has_whole_runs(pass.rotation, size);
  for (const RowsView* rows : {&pass.x, &pass.gate, &pass.residual, &pass.y, &pass.total})
    whole &= gpu::has_whole_runs(*rows, size);
  with_run_type(pass.x.dtype(), whole, [&]<class T>(T) {
    using Wide = std::conditional_t<kIsAny<T>, T, float>;
    const bool wide = pass.residual && pass.residual.dtype() == DType::float32;
    if (kind_of(pass) == Kind::rotated) return run<T, void, Kind::rotated>(pass, context);
    if (kind_of(pass) == Kind::gated)
      return (wide ? run<T, Wide, Kind::gated> : run<T, T, Kind::gated>)(pass, context);
    if (!pass.residual) return run<T, void, Kind::plain>(pass, context);
    (wide ? run<T, Wide, Kind::plain> : run<T, T, Kind::plain>)(pass, context);
  });
}

}  // namespace polykern::norm

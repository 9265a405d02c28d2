// The norms' backward pass, as a persistent kernel. A row of a block's threads takes one row of x
// at a time, recomputes its statistics, and loads the next one meanwhile. Each thread keeps its
// columns' share of the parameters' gradients, and a second kernel adds the blocks' shares in
// order.
#include "math/column_sums.h"
#include "ops/norm/gpu/rows.cuh"

namespace polykern::norm {
namespace {

constexpr int kHeld = 2;

struct BackwardWork : Backward {
  Scale scale;
  WideDivisor heads;
  float least_variance;
  float* partials;  ///< [blocks, weight and bias, D]
};

/// `X` is the type of what was normalised.
template <class T, class X, Kind kind>
__global__ void __launch_bounds__(kMostLanes)
    backward_kernel(const POLYKERN_GRID_CONSTANT BackwardWork work) {
  constexpr int kSize = kRunSize<T>, kParameters = kind == Kind::centered ? 2 : 1;
  struct Loaded {
    Run<X, kSize> x, grad_total;
    Run<T> grad_y, extra;  // The gate, or grad_y's partners.
  };
  using Runs = HeldRuns<Loaded, kSize, kHeld>;
  const bool adds = kind != Kind::rotated && work.grad_total;
  const auto size_of_row = [&](int64_t row) { return row < work.x.count ? int(work.x.size) : 0; };
  const auto reader = [&](int64_t row) {
    return [&work, adds, rotator = Rotator<kSize>(work.rotation, work.heads, row),
            x_row = work.x.offset(row), grad_row = work.grad_y.offset(row),
            total_row = adds ? work.grad_total.offset(row) : 0,
            gate_row = kind == Kind::gated ? work.gate.offset(row) : 0](int column) {
      Loaded loaded{Run<X, kSize>::load(work.x.elements, x_row, column)};
      loaded.grad_y = Run<T>::load(work.grad_y.elements, grad_row, column);
      if (adds)
        loaded.grad_total = Run<X, kSize>::load(work.grad_total.elements, total_row, column);
      if (kind == Kind::gated) loaded.extra = Run<T>::load(work.gate.elements, gate_row, column);
      if (kind == Kind::rotated)
        loaded.extra = Run<T>::load(work.grad_y.elements, grad_row, rotator.partner_of(column));
      return loaded;
    };
  };

  // Only a block of one row has runs that are not held. Their shares stay in memory.
  float shares[kParameters][kHeld][kSize] = {};
  float* const partials = work.partials + int64_t{blockIdx.x} * kParameters * work.x.size;
  for (int place = kHeld; Runs::column_of(place) < work.x.size; ++place) {
    for (int i = 0; i < kParameters * kSize; ++i)
      partials[i / kSize * work.x.size + Runs::column_of(place) + i % kSize] = 0;
  }

  RowReducer reducer;
  const float share = 1.0f / work.x.size;
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  Runs next;
  next.load(size_of_row(row), reader(row));
  for (; row - threadIdx.y < work.x.count; row += step) {
    const Runs runs = next;
    next.load(size_of_row(row + step), reader(row + step));
    const int size = size_of_row(row);
    const auto read = [&](int column) { return reader(row)(column); };
    const Rotator<kSize> rotator(work.rotation, work.heads, row);

    // The gradient of the scaled result, and with a gate that of the gate over that result.
    const auto unpack = [&](int column, const Loaded& loaded, float (&grad)[kSize],
                            float (&extra)[kSize]) {
      loaded.grad_y.unpack(grad), loaded.extra.unpack(extra);
      if (kind == Kind::rotated) rotator.rotate(column, grad, extra);
#pragma unroll
      for (int i = 0; i < kSize && kind == Kind::gated; ++i) {
        const auto [value, slope] = activate_gate(work, extra[i]);
        extra[i] = grad[i] * slope, grad[i] *= value;
      }
    };

    float pivot[1] = {};
    if (kind == Kind::centered) {
      runs.visit(size, read, [&](int, int, const Loaded& loaded) {
        float x[kSize];
        loaded.x.unpack(x);
#pragma unroll
        for (const float value : x) pivot[0] += value;
      });
      reducer.sum(pivot);
      pivot[0] *= share;
    }

    // Of x squared, and of x times its gradient. Layer norm also sums each alone.
    float sums[2 * kParameters] = {};
    runs.visit(size, read, [&](int, int column, const Loaded& loaded) {
      float x[kSize], grad[kSize], extra[kSize], scale[kSize];
      loaded.x.unpack(x), unpack(column, loaded, grad, extra);
      work.scale.read<T>(column, scale);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float value = x[i] - pivot[0], scaled = grad[i] * scale[i];
        sums[0] += value * value, sums[1] += value * scaled;
        if constexpr (kind == Kind::centered) sums[2] += value, sums[3] += scaled;
      }
    });
    reducer.sum(sums);
    float rest = 0, mean_grad = 0;
    if constexpr (kind == Kind::centered) rest = sums[2] * share, mean_grad = sums[3] * share;
    const float factor = rsqrtf(fabsf(sums[0] * share - rest * rest) + work.least_variance);
    const float along = (sums[1] * share - rest * mean_grad) * factor;

    runs.visit(size, read, [&](int place, int column, const Loaded& loaded) {
      float x[kSize], grad[kSize], extra[kSize], scale[kSize];
      loaded.x.unpack(x), unpack(column, loaded, grad, extra);
      work.scale.read<T>(column, scale);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float normal = (x[i] - pivot[0] - rest) * factor;
#pragma unroll
        for (int which = 0; which < kParameters; ++which) {
          const float term = which ? grad[i] : grad[i] * normal;
          if (place < kHeld) {
            shares[which][place % kHeld][i] += term;
          } else {
            partials[which * work.x.size + column + i] += term;
          }
        }
        extra[i] *= normal * scale[i];
        grad[i] = (grad[i] * scale[i] - mean_grad - normal * along) * factor;
      }
      if (kind == Kind::gated && work.grad_gate)
        store_run<T>(work.grad_gate.elements, work.grad_gate.offset(row), column, extra);
      if (adds) {
        loaded.grad_total.unpack(extra);
#pragma unroll
        for (int i = 0; i < kSize; ++i) grad[i] += extra[i];
      }
      store_run<T>(work.grad_x.elements, work.grad_x.offset(row), column, grad);
      if ((kIsAny<T> || !std::is_same_v<T, X>) && work.grad_residual)
        store_run<X>(work.grad_residual.elements, work.grad_residual.offset(row), column, grad);
    });
  }

  __shared__ float of_threads[kSize][kMostLanes];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int nth = 0; nth < kParameters * kHeld; ++nth) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSize; ++i) of_threads[i][thread] = shares[nth / kHeld][nth % kHeld][i];
    __syncthreads();
    const int column = Runs::column_of(nth % kHeld);
    for (int i = threadIdx.y; i < kSize && column < work.x.size; i += blockDim.y) {
      float sum = 0;
      for (int other = 0; other < blockDim.y; ++other)
        sum += of_threads[i][other * blockDim.x + threadIdx.x];
      partials[nth / kHeld * work.x.size + column + i] = sum;
    }
  }
}

template <class T>
void launch_backward(const BackwardWork& work, const Grid& grid, const Context& context) {
  using Wide = std::conditional_t<kIsAny<T>, T, float>;
  const bool wide = work.x.dtype() == DType::float32;
  const Kind kind = kind_of(work);
  launch(context,
         kind == Kind::rotated ? backward_kernel<T, T, Kind::rotated>
         : kind == Kind::gated
             ? (wide ? backward_kernel<T, Wide, Kind::gated> : backward_kernel<T, T, Kind::gated>)
         : kind == Kind::centered
             ? (wide ? backward_kernel<T, Wide, Kind::centered>
                     : backward_kernel<T, T, Kind::centered>)
             : (wide ? backward_kernel<T, Wide, Kind::plain> : backward_kernel<T, T, Kind::plain>),
         grid, work);
}

}  // namespace

void run_gpu(const Backward& pass, const Context& context, Workspace& workspace) {
  const int64_t width = pass.x.size;
  if (width == 0) return;
  const int size = 16 / size_of(pass.grad_y.dtype());
  bool whole = has_whole_runs(pass.rotation, size);
  for (const RowsView* rows : {&pass.x, &pass.gate, &pass.grad_y, &pass.grad_total, &pass.grad_x,
                               &pass.grad_residual, &pass.grad_gate})
    whole &= gpu::has_whole_runs(*rows, size);
  const dim3 block = RowReducer::block_for(ceil_div(width, (whole ? size : 1) * kHeld), kMostLanes);
  const int64_t resident = multiprocessor_count() * (kMostLanes / (block.x * block.y));
  const int64_t blocks = lesser(ceil_div(pass.x.count, block.y), resident),
                pitch = (1 + pass.centered) * width;
  float* partials = workspace.take<float>(blocks * pitch);
  if (workspace.counting()) return;

  const BackwardWork work{pass, Scale(pass), WideDivisor(pass.rotation.heads), float(pass.eps),
                          partials};
  with_run_type(pass.grad_y.dtype(), whole,
                [&]<class T>(T) { launch_backward<T>(work, {blocks, block}, context); });
  for (const int which : {0, 1}) {
    const RowsView each(partials + which * width, DType::float32, blocks, width, pitch);
    if (const Strided<1>& sums = which ? pass.grad_bias : pass.grad_weight)
      math::sum_columns_gpu({each, sums}, context);
  }
}

}  // namespace polykern::norm

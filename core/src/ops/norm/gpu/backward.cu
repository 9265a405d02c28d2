// The norms' backward pass, as a persistent kernel. A row of a block's threads takes one row of x
// at a time, recomputes its statistics, and loads the next one meanwhile. Each thread keeps its
// columns' share of the parameters' gradients, and a second kernel adds the blocks' shares in
// order.
#include "math/column_sums.h"
#include "ops/norm/gpu/rows.cuh"

namespace polykern::norm {
namespace {

/// The most runs for which a thread has registers.
POLYKERN_INLINE constexpr int held_runs(Kind kind, bool has_total, bool is_wider) {
  return is_wider || (has_total && kind == Kind::gated) ? 1 : 2;
}

bool has_total(const Backward& pass) {
  return pass.grad_total || pass.x.dtype() != pass.grad_y.dtype();
}

struct BackwardWork : Backward {
  Scale scale;
  float least_variance;
  float* partials;  ///< [blocks, weight and bias, D]
};

/// `Total` is the type of what was normalised, or void if that is x and has no other gradient.
template <class T, class Total, Kind kind>
__global__ void __launch_bounds__(kMostLanes)
    backward_kernel(const POLYKERN_GRID_CONSTANT BackwardWork work) {
  using X = std::conditional_t<std::is_void_v<Total>, T, Total>;
  constexpr int kSize = kRunSize<T>, kParameters = kind == Kind::centered ? 2 : 1,
                kPack = lesser(kSize, 4);
  constexpr int kHeld = held_runs(kind, !std::is_void_v<Total>, !std::is_same_v<T, X>);
  struct Loaded {
    Run<X, kSize> x, grad_total;
    Run<T> grad_y, gate;
  };
  struct Kept {
    Run<X, kSize> x, grad_total;
    float grad[kSize];   // Of the scaled result.
    float slope[kSize];  // The gate's gradient over that result.
  };
  using Runs = HeldRuns<Kept, kSize, kHeld>;
  const bool adds = !std::is_void_v<Total> && work.grad_total;
  const auto size_of_row = [&](int64_t row) { return row < work.x.count ? int(work.x.size) : 0; };
  const auto reader = [&](int64_t row) {
    return
        [&work, adds, x_row = offset_of<T>(work.x, row), grad_row = offset_of<T>(work.grad_y, row),
         total_row = adds ? offset_of<T>(work.grad_total, row) : 0,
         gate_row = kind == Kind::gated ? offset_of<T>(work.gate, row) : 0](int column) {
          Loaded loaded{Run<X, kSize>::load(work.x.elements, x_row, column)};
          loaded.grad_y = Run<T>::load(work.grad_y.elements, grad_row, column);
          if (adds)
            loaded.grad_total = Run<X, kSize>::load(work.grad_total.elements, total_row, column);
          if (kind == Kind::gated) loaded.gate = Run<T>::load(work.gate.elements, gate_row, column);
          return loaded;
        };
  };

  // Loads return in order, so one of the weight would wait for the next row's.
  __shared__ Pack<float, kPack> shared[kHeld * kSize / kPack][kMostLanes];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int place = 0; place < kHeld; ++place) {
    float scale[kSize] = {};
    if (Runs::column_of(place) < work.x.size) work.scale.read<T>(Runs::column_of(place), scale);
#pragma unroll
    for (int i = 0; i < kSize; i += kPack)
      memcpy(&shared[(place * kSize + i) / kPack][thread], scale + i, sizeof(float) * kPack);
  }
  const auto read_scale = [&](int place, int column, float (&scale)[kSize]) {
    if (place == kHeld) return work.scale.read<T>(column, scale);
#pragma unroll
    for (int i = 0; i < kSize; i += kPack) {
      const Pack<float, kPack> pack = shared[(place * kSize + i) / kPack][thread];
      pack.unpack(scale + i);
    }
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
  HeldRuns<Loaded, kSize, kHeld> next;
  next.load(size_of_row(row), reader(row));
  for (; row - threadIdx.y < work.x.count; row += step) {
    const int size = size_of_row(row);
    const auto keep = [&](int, int, const Loaded& loaded) {
      Kept kept{loaded.x, loaded.grad_total};
      float gate[kSize];
      loaded.grad_y.unpack(kept.grad), loaded.gate.unpack(gate);
#pragma unroll
      for (int i = 0; i < kSize && kind == Kind::gated; ++i) {
        const auto [value, slope] = activate_gate(work, gate[i]);
        kept.slope[i] = kept.grad[i] * slope, kept.grad[i] *= value;
      }
      return kept;
    };
    const auto read = [&](int column) { return keep(kHeld, column, reader(row)(column)); };
    Runs runs;
    runs.take(size, next, keep);
    next.load(size_of_row(row + step), reader(row + step));

    float pivot[1] = {};
    if (kind == Kind::centered) {
      runs.visit(size, read, [&](int, int, const Kept& kept) {
        float x[kSize];
        kept.x.unpack(x);
#pragma unroll
        for (const float value : x) pivot[0] += value;
      });
      reducer.sum(pivot);
      pivot[0] *= share;
    }

    // Of x squared, and of x times its gradient. Layer norm also sums each alone.
    float sums[2 * kParameters] = {};
    runs.visit(size, read, [&](int place, int column, const Kept& kept) {
      float x[kSize], scale[kSize];
      kept.x.unpack(x), read_scale(place, column, scale);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float value = x[i] - pivot[0], scaled = kept.grad[i] * scale[i];
        sums[0] += value * value, sums[1] += value * scaled;
        if constexpr (kind == Kind::centered) sums[2] += value, sums[3] += scaled;
      }
    });
    reducer.sum(sums);
    float rest = 0, mean_grad = 0;
    if constexpr (kind == Kind::centered) rest = sums[2] * share, mean_grad = sums[3] * share;
    const float factor = rsqrtf(fabsf(sums[0] * share - rest * rest) + work.least_variance);
    const float along = (sums[1] * share - rest * mean_grad) * factor;

    runs.visit(size, read, [&](int place, int column, const Kept& kept) {
      float x[kSize], grad[kSize], extra[kSize], scale[kSize];
      kept.x.unpack(x), read_scale(place, column, scale);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float normal = (x[i] - pivot[0] - rest) * factor;
#pragma unroll
        for (int which = 0; which < kParameters; ++which) {
          const float term = which ? kept.grad[i] : kept.grad[i] * normal;
          if (place < kHeld) {
            shares[which][place % kHeld][i] += term;
          } else {
            partials[which * work.x.size + column + i] += term;
          }
        }
        extra[i] = kept.slope[i] * normal * scale[i];
        grad[i] = (kept.grad[i] * scale[i] - mean_grad - normal * along) * factor;
      }
      if (kind == Kind::gated && work.grad_gate)
        store_run<T>(work.grad_gate.elements, offset_of<T>(work.grad_gate, row), column, extra);
      if (adds) {
        kept.grad_total.unpack(extra);
#pragma unroll
        for (int i = 0; i < kSize; ++i) grad[i] += extra[i];
      }
      store_run<T>(work.grad_x.elements, offset_of<T>(work.grad_x, row), column, grad);
      if ((kIsAny<T> || !std::is_same_v<T, X>) && work.grad_residual)
        store_run<X>(work.grad_residual.elements, offset_of<T>(work.grad_residual, row), column,
                     grad);
    });
  }

  let_next_kernel_start();
  const auto of_threads = reinterpret_cast<float (*)[kMostLanes]>(shared);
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
  const Kind kind = kind_of(work);
  with_total_type<T>(has_total(work), work.x.dtype(), [&]<class Total>(Total*) {
    launch(context,
           kind == Kind::gated      ? backward_kernel<T, Total, Kind::gated>
           : kind == Kind::centered ? backward_kernel<T, Total, Kind::centered>
                                    : backward_kernel<T, Total, Kind::plain>,
           grid, work);
  });
}

}  // namespace

void run_gpu(const Backward& pass, const Context& context, Workspace& workspace) {
  const int64_t width = pass.x.size;
  if (width == 0) return;
  const int size = 16 / size_of(pass.grad_y.dtype());
  bool whole = true;
  for (const RowsView* rows : {&pass.x, &pass.gate, &pass.grad_y, &pass.grad_total, &pass.grad_x,
                               &pass.grad_residual, &pass.grad_gate})
    whole &= gpu::has_whole_runs(*rows, size);
  const int held =
      held_runs(kind_of(pass), has_total(pass), whole && pass.x.dtype() != pass.grad_y.dtype());
  const dim3 block = RowReducer::block_for(ceil_div(width, (whole ? size : 1) * held), kMostLanes);
  const int64_t resident = multiprocessor_count() * (kMostLanes / (block.x * block.y));
  const int64_t blocks = lesser(ceil_div(pass.x.count, block.y), resident),
                pitch = (1 + pass.centered) * width;
  float* partials = workspace.take<float>(blocks * pitch);
  if (workspace.counting()) return;

  const BackwardWork work{pass, Scale(pass), float(pass.eps), partials};
  with_run_type(pass.grad_y.dtype(), whole,
                [&]<class T>(T) { launch_backward<T>(work, {blocks, block}, context); });
  for (const int which : {0, 1}) {
    const RowsView each(partials + which * width, DType::float32, blocks, width, pitch);
    if (const Strided<1>& sums = which ? pass.grad_bias : pass.grad_weight)
      math::sum_columns_gpu({each, sums}, context);
  }
}

}  // namespace polykern::norm

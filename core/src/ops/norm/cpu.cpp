// RMS norm and layer norm. A worker makes its passes over one row at a time, in scratch memory
// where the row's dtype or layout needs that. The backward pass cuts the rows into parts by the
// shape alone, and adds their parameters' gradients in order.
#include "cpu/rows.h"
#include "math/column_sums.h"
#include "math/reductions.h"
#include "math/vector_math.h"
#include "ops/norm/kernels.h"

namespace polykern::norm {
namespace {

using namespace cpu;

/// Rows of scratch memory, each of whole cache lines.
template <class R>
struct Scratch {
  int64_t pitch;
  R* data;

  Scratch(Workspace& workspace, int64_t count, int64_t size)
      : pitch(ceil_div(size, 32) * 32), data(workspace.take<R>(count * pitch)) {}
  R* operator[](int64_t row) const { return data + row * pitch; }
};

template <class R>
void read_scale(const Inputs& in, R* to) {
  if (in.weight) read_row(in.weight, 0, in.x.size, to);
  for (int i = 0; i < in.x.size; i += kLanes<R>)
    store(to + i, in.weight ? load(to + i) + R(in.offset) : splat<Vec<R>>(1));
}

/// What normalises a row. Its mean has two parts, of which `rest` is what the rounding of the first
/// one left.
template <class R>
struct Moments {
  R mean = 0, rest = 0, factor;

  POLYKERN_INLINE Moments(const Inputs& in, const R* x) {
    const int size = in.x.size;
    const auto powers = [&](int i) {
      return Several<Vec<R>, 2>{load(x + i), load(x + i) * load(x + i)};
    };
    const auto sums =
        in.centered ? sums_along<R, 2>(size, powers) : Several<R, 2>{0, dot(x, x, size)};
    mean = sums.each[0] / size;
    R variance = sums.each[1] / size;
    // Only a small mean can be taken off afterwards without cancellation.
    if (!in.centered || (4 * mean * mean <= variance && __builtin_isfinite(variance))) {
      variance -= mean * mean;
    } else {
      const auto deviation = [&](int i) {
        return first_lanes<R>(load(x + i) - mean - rest, size - i);
      };
      rest = sum_along<R>(size, deviation) / size;
      variance = sum_along<R>(size, [&](int i) { return deviation(i) * deviation(i); }) / size;
    }
    factor = 1 / __builtin_sqrt(variance + in.eps);
  }

  Vec<R> normal(const R* x) const { return (load(x) - mean - rest) * factor; }
};

template <class R>
POLYKERN_INLINE auto activated(const Inputs& in, const R* gate) {
  using Activations = math::VectorActivations<R>;
  return in.gate_activation == Activation::silu
             ? Activations::with_slope(load(gate), Activation::silu)
             : Activations::sigmoid(load(gate));
}

/// The row itself where its dtype and layout allow, and otherwise a copy in `scratch`.
template <class R>
const R* row_or_copy(const RowsView& rows, int64_t row, R* scratch) {
  if (const R* direct = whole_vectors<R>(rows, row)) return direct;
  read_row(rows, row, 0, rows.size, scratch);
  return scratch;
}

/// A row that is asked for a vector at a time, while another is worked on.
struct Upcoming {
  const char* start;
  int64_t step;

  POLYKERN_INLINE Upcoming(const RowsView& rows, int64_t row) {
    const int width = size_of(rows.dtype());
    row = lesser(row, rows.count - 1);
    // The general offset alone costs short rows a few percent.
    start = static_cast<const char*>(rows.elements.data) +
            (rows.even() ? row * rows.pitch() : rows.offset(row)) * width;
    step = rows.stride() * width;
  }
  POLYKERN_INLINE void prefetch(int i) const { __builtin_prefetch(start + i * step, 0, 2); }
};

template <class R>
void forward_row(const Forward& pass, int64_t row, const R* scale, const R* bias, R* x, R* other) {
  const int size = pass.x.size;
  const R* const from = pass.residual ? x : row_or_copy(pass.x, row, x);
  if (pass.residual) {
    read_row(pass.x, row, 0, size, x);
    read_row(pass.residual, row, 0, size, other);
    for (int i = 0; i < size; i += kLanes<R>) store(x + i, load(x + i) + load(other + i));
    write_row(pass.total, row, 0, size, x);
    if (size_of(pass.total.dtype()) == 2) read_row(pass.total, row, 0, size, x);
  }
  const Moments<R> moments(pass, from);
  if (pass.gate) read_row(pass.gate, row, 0, size, other);
  R* const direct = whole_vectors<R>(pass.y, row);
  R* const to = direct ? direct : x;
  const Upcoming next_x(pass.x, row + 1), next_y(pass.y, row + 1);
  const auto write = [&](const auto& finish) {
    for (int i = 0; i < size; i += kLanes<R>) {
      next_x.prefetch(i), next_y.prefetch(i);
      store(to + i, finish(moments.normal(from + i) * load(scale + i), i));
    }
  };
  if (pass.gate) {
    write([&](Vec<R> y, int i) { return y * activated(pass, other + i).value; });
  } else if (pass.bias) {
    write([&](Vec<R> y, int i) { return y + load(bias + i); });
  } else {
    write([](Vec<R> y, int) { return y; });
  }
  if (!direct) write_row(pass.y, row, 0, size, x);
}

template <class R>
void backward_row(const Backward& pass, int64_t row, const R* scale, R* x, R* grad, R* other,
                  R* grad_weight, R* grad_bias) {
  const int size = pass.x.size;
  const R* const given_x = row_or_copy(pass.x, row, x);
  const R* given_grad = row_or_copy(pass.grad_y, row, grad);
  const Upcoming next_x(pass.x, row + 1), next_grad(pass.grad_y, row + 1),
      result_row(pass.grad_x ? pass.grad_x : pass.x, row);
  const Moments<R> moments(pass, given_x);
  const bool centered = pass.centered, added = bool(pass.grad_total);
  if (pass.gate) {
    read_row(pass.gate, row, 0, size, other);
    for (int i = 0; i < size; i += kLanes<R>) {
      const auto [value, slope] = activated(pass, other + i);
      const Vec<R> g = load(given_grad + i);
      store(other + i, g * moments.normal(given_x + i) * load(scale + i) * slope);
      store(grad + i, g * value);
    }
    if (pass.grad_gate) write_row(pass.grad_gate, row, 0, size, other);
    given_grad = grad;
  }
  R* const direct = whole_vectors<R>(pass.grad_x, row);
  R* const to = direct ? direct : grad;
  const auto accumulate = [&](int i) __attribute__((always_inline)) {
    next_x.prefetch(i), result_row.prefetch(i);
    const Vec<R> g = load(given_grad + i), normal = moments.normal(given_x + i);
    store(grad_weight + i, load(grad_weight + i) + g * normal);
    if (centered) store(grad_bias + i, load(grad_bias + i) + g);
    // Rounded here, so that its mean can cancel it exactly.
    const Vec<R> scaled = g * load(scale + i);
    store(grad + i, scaled);
    return Several<Vec<R>, 2>{scaled * normal, scaled};
  };
  const auto sums = sums_along<R, 2>(size, accumulate);
  const R along = sums.each[0] / size, mean = centered ? sums.each[1] / size : 0;
  if (added) read_row(pass.grad_total, row, 0, size, other);
  for (int i = 0; i < size; i += kLanes<R>) {
    next_grad.prefetch(i);
    const Vec<R> result =
        (load(grad + i) - mean - moments.normal(given_x + i) * along) * moments.factor;
    store(to + i, added ? result + load(other + i) : result);
  }
  if (!direct) write_row(pass.grad_x, row, 0, size, grad);
  if (pass.grad_residual) write_row(pass.grad_residual, row, 0, size, to);
}

/// Calls `body(worker, item)`. Workers take long runs of items, since two that first touch the same
/// huge page of an output would both clear it.
template <class Body>
void for_each_in_runs(const Context& context, int workers, int64_t items, const Body& body) {
  const int64_t runs = lesser<int64_t>(items, 4 * workers);
  for_each_task(context, workers, runs, [&](int64_t worker, int64_t run) {
    for (int64_t item = items * run / runs; item < items * (run + 1) / runs; ++item)
      body(worker, item);
  });
}

}  // namespace

template <Isa>
void run_cpu(const Forward& pass, const Context& context, Workspace& workspace) {
  const int64_t rows = pass.x.count, size = pass.x.size;
  const int workers = threads_for(context, rows * size);
  with_real_type(pass.y.dtype(), [&]<class R>(R) {
    const Scratch<R> parameters(workspace, 2, size), scratch(workspace, 2 * workers, size);
    if (workspace.counting() || size == 0) return;
    read_scale(pass, parameters[0]);
    if (pass.bias) read_row(pass.bias, 0, size, parameters[1]);
    for_each_in_runs(context, workers, rows, [&](int64_t worker, int64_t row) {
      forward_row(pass, row, parameters[0], parameters[1], scratch[2 * worker],
                  scratch[2 * worker + 1]);
    });
  });
}

template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace) {
  const int64_t rows = pass.x.count, size = pass.x.size;
  const int workers = threads_for(context, 2 * rows * size);
  const int64_t parts = lesser<int64_t>(ceil_div(rows, 16), greater<int64_t>(64, rows / 1024));
  with_real_type(pass.grad_y.dtype(), [&]<class R>(R) {
    const Scratch<R> scale(workspace, 1, size), scratch(workspace, 3 * workers, size),
        partials(workspace, 2 * parts, size);
    if (workspace.counting() || size == 0) return;
    read_scale(pass, scale[0]);
    for_each_in_runs(context, workers, parts, [&](int64_t worker, int64_t part) {
      std::memset(partials[2 * part], 0, 2 * partials.pitch * sizeof(R));
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
        backward_row(pass, row, scale[0], scratch[3 * worker], scratch[3 * worker + 1],
                     scratch[3 * worker + 2], partials[2 * part], partials[2 * part + 1]);
      }
    });
    for (const int which : {0, 1}) {
      const RowsView each(partials[which], kRealDType<R>, parts, size, 2 * partials.pitch);
      if (const Strided<1>& sums = which ? pass.grad_bias : pass.grad_weight)
        math::sum_columns_cpu<kIsa>({each, sums}, context);
    }
  });
}

template void run_cpu<kIsa>(const Forward&, const Context&, Workspace&);
template void run_cpu<kIsa>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::norm

// The steps around the CPU's grouped GEMMs. Threads share out rows, or for a sum its columns.
#include "cpu/rows.h"
#include "ops/experts/kernels.h"
#include "ops/moe/kernels.h"

namespace polykern::experts {
namespace {

using namespace cpu;

/// Of a contiguous matrix.
void zero_rows(const Strided<2>& matrix, int64_t size, int64_t first, int64_t count) {
  const int64_t bytes = size * size_of(matrix.dtype);
  if (matrix) std::memset(static_cast<char*>(matrix.data) + first * bytes, 0, count * bytes);
}

void sort(const Sorting& pass, const Context& context, Workspace& workspace) {
  moe::permute_cpu<kIsa>(pass.placing, context, workspace);
  if (workspace.counting()) return;
  const auto* rows = static_cast<const int32_t*>(pass.placing.rows.data);
  const Sources& sources = pass.sources;
  for (int token = 0, place = 0; token < pass.placing.rows.size(0); ++token) {
    for (int choice = 0; choice < sources.k; ++choice, ++place) {
      if (rows[place] < 0) {
        zero_rows(pass.zeroed, pass.zeroed_size, place, 1);
      } else {
        sources.tokens[rows[place]] = token, sources.choices[rows[place]] = choice;
      }
    }
  }
}

void group(const Grouping& pass, const Context&) {
  for (int i = 0; i <= pass.count; ++i) pass.offsets[i] = pass.given.integer(i);
  const int used = pass.offsets[pass.count];
  zero_rows(pass.zeroed, pass.zeroed_size, used, pass.most_rows - used);
}

void gather(const Groups& groups, const Rows& rows, const Strided<2>& to, const Context& context) {
  if (!to) return;
  with_float_type(to.dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(rows.elements.data);
    parallel_ranges(context, groups.offsets[groups.count], rows.size,
                    [&](int64_t row, int64_t end) {
                      for (; row < end; ++row)
                        copy(from + rows.offset(row), rows.elements.inner_stride(),
                             to.at<T>(row, 0), 1, rows.size);
                    });
  });
}

void find_bias_gradient(const BiasGradient& pass, const Context& context) {
  constexpr int kSlab = 256;
  const Rows& rows = pass.rows;
  const int64_t slabs = ceil_div(rows.size, kSlab);
  const int threads = threads_for(context, int64_t{pass.groups.most_rows} * rows.size);
  with_real_type(rows.elements.dtype, [&]<class R>(R) {
    parallel_for(context, threads, pass.groups.count * slabs, [&](int64_t task) {
      const int expert = task / slabs, first = task % slabs * kSlab;
      const int count = lesser(kSlab, rows.size - first);
      R values[kSlab];
      double sums[kSlab] = {};
      for (int row = pass.groups.offsets[expert]; row < pass.groups.offsets[expert + 1]; ++row) {
        const double weight =
            pass.weighted ? load_one(pass.sources.weights, pass.sources.weight_offset(row)) : 1;
        read_row(rows.elements, rows.elements.offset(row, first), count, values);
        for (int i = 0; i < count; ++i) sums[i] += weight * values[i];
      }
      for (int i = 0; i < count; ++i)
        store_one(pass.out, pass.out.offset(expert, first + i), sums[i]);
    });
  });
}

template <class R>
R weight_gradient(const WeightGradients& pass, int64_t token, int choice) {
  const int64_t row = pass.rows[token * pass.k + choice];
  if (row < 0) return 0;
  const Strided<2>& grad_out = pass.grad_out.elements;
  const int64_t expert = pass.experts.integer(token, choice);
  Vec<R> dot{};
  for (int i = 0; pass.bias && i < pass.grad_out.size; i += kLanes<R>) {
    const int lanes = lanes_for<R>(pass.grad_out.size - i);
    dot += load_any<R>(grad_out, grad_out.offset(token, i), lanes) *
           load_any<R>(pass.bias, pass.bias.offset(expert, i), lanes);
  }
  R sum = sum_of_lanes(dot);
  for (int span = 0; span < pass.spans; ++span)
    sum += static_cast<const R*>(pass.dots)[row * pass.spans + span];
  return sum;
}

void find_weight_gradients(const WeightGradients& pass, const Context& context) {
  const int64_t work = int64_t{pass.k} * (pass.spans + (pass.bias ? pass.grad_out.size : 16));
  with_real_type(pass.grad_out.elements.dtype, [&]<class R>(R) {
    parallel_ranges(context, pass.tokens, work, [&](int64_t token, int64_t end) {
      for (; token < end; ++token) {
        for (int choice = 0; choice < pass.k; ++choice)
          store_one(pass.out, pass.out.offset(token, choice),
                    weight_gradient<R>(pass, token, choice));
      }
    });
  });
}

}  // namespace

template <Isa>
const Steps& cpu_steps() {
  static constexpr Steps steps{sort,
                               group,
                               gather,
                               multiply_cpu<kIsa>,
                               find_stack_gradient_cpu<kIsa>,
                               find_bias_gradient,
                               find_weight_gradients,
                               moe::combine_cpu<kIsa>};
  return steps;
}

template const Steps& cpu_steps<kIsa>();

}  // namespace polykern::experts

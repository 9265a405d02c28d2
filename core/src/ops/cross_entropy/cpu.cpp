// The losses' steps on the CPU. The softmax is the online one: a task takes whole rows, a slab at a
// time, and passes over them again for their gradients.
#include "cpu/rows.h"
#include "math/vector_math.h"
#include "ops/cross_entropy/kernels.h"

namespace polykern::cross_entropy {
namespace {

using namespace cpu;

constexpr int kSlab = 1024;

void survey(const Tokens& tokens, const Context&) {
  int64_t count = 0;
  double largest = 0;
  for (int64_t token = 0; token < tokens.labels.count; ++token) {
    const bool counts = tokens.label(token) != tokens.ignore_index;
    if (tokens.places) tokens.places[token] = counts ? count : -1;
    if (!counts) continue;
    if (tokens.listed) tokens.listed[count] = token;
    if (tokens.has_own_grads())
      largest = greater(largest, __builtin_fabs(load_one(tokens.grad_loss.elements,
                                                         tokens.grad_loss.offset(token))));
    ++count;
  }
  *tokens.survey = {count, largest > 0 ? largest : 1};
}

template <class R>
class Row {
 public:
  Row(const Softmax& pass, int64_t row) : pass_(pass), row_(row) {}

  /// Reads a slab's logits, scaled and capped, with -inf in the spare lanes. Returns its size.
  int read(int64_t column) {
    const int size = lesser<int64_t>(kSlab, pass_.logits.size - column);
    const R scale = pass_.tokens.logit_scale, cap = pass_.tokens.softcap;
    read_row(pass_.logits, row_, column, size, z);
    if (pass_.bias) {
      read_row(pass_.bias, pass_.bias.offset(column), size, slopes);
      for (int i = 0; i < size; i += kLanes<R>) store(z + i, load(z + i) + load(slopes + i));
    }
    for (int i = 0; i < size && cap == 0 && scale != 1; i += kLanes<R>)
      store(z + i, load(z + i) * scale);
    for (int i = 0; i < size && cap != 0; i += kLanes<R>) {
      const Vec<R> bounded = tanh(load(z + i) * scale / cap);
      store(z + i, bounded * cap), store(slopes + i, 1 - bounded * bounded);
    }
    for (int i = size; i % kLanes<R>; ++i) z[i] = -__builtin_inf();
    return size;
  }

  alignas(64) R z[kSlab], slopes[kSlab];

 private:
  const Softmax& pass_;
  int64_t row_;
};

template <class R>
void softmax_row(const Softmax& pass, int64_t place) {
  const Tokens& tokens = pass.tokens;
  const int64_t classes = pass.logits.size;
  const bool listed = tokens.listed, present = !listed || pass.first + place < tokens.survey->count;
  const int64_t token = listed && present ? tokens.listed[pass.first + place] : place;
  const int64_t label = present ? tokens.label(token) : tokens.ignore_index;
  Row<R> row(pass, place);
  if (label == tokens.ignore_index) {
    std::memset(row.z, 0, sizeof row.z);
    for (int64_t column = 0; column < classes && pass.grads; column += kSlab)
      write_row(pass.grads, place, column, lesser<int64_t>(kSlab, classes - column), row.z);
    return;
  }

  R top = std::numeric_limits<R>::lowest(), chosen = 0;
  double sum = 0, all = 0;
  for (int64_t column = 0; column < classes; column += kSlab) {
    const int size = row.read(column);
    Vec<R> most = splat<Vec<R>>(top), sums{};
    for (int i = 0; i < size; i += kLanes<R>)
      most = load(row.z + i) > most ? load(row.z + i) : most;
    const R before = top;
    for (int lane = 0; lane < kLanes<R>; ++lane) top = greater(top, most[lane]);
    for (int i = 0; i < size; i += kLanes<R>) sums += exp(load(row.z + i) - top);
    sum = (top == before ? sum : sum * __builtin_exp(double{before} - top)) + sum_of_lanes(sums);
    for (int i = 0; i < size && tokens.smoothing > 0; ++i) all += row.z[i];
    if (label >= column && label < column + size) chosen = row.z[label - column];
  }
  const double log_sum = __builtin_log(sum);
  if (pass.losses)
    store_one(pass.losses.elements, pass.losses.offset(token),
              tokens.loss<double>(top, log_sum, chosen, all - double{top} * classes, classes));
  if (!pass.grads) return;

  const double factor =
      tokens.weight_of<Access>(token) * (listed ? pass.headroom : tokens.common_factor<Access>());
  const R share = factor * (1 + 2 * tokens.z_loss * (top + log_sum)) / sum,
          even = factor * tokens.smoothing / classes;
  for (int64_t column = 0; column < classes; column += kSlab) {
    const int size = row.read(column);
    for (int i = 0; i < size; i += kLanes<R>)
      store(row.z + i, exp(load(row.z + i) - top) * share - even);
    if (label >= column && label < column + size)
      row.z[label - column] -= factor * (1 - tokens.smoothing);
    for (int i = 0; i < size && tokens.softcap != 0; i += kLanes<R>)
      store(row.z + i, load(row.z + i) * load(row.slopes + i));
    write_row(pass.grads, place, column, size, row.z);
  }
}

void softmax(const Softmax& pass, const Context& context) {
  with_real_type(pass.logits.dtype(), [&]<class R>(R) {
    parallel_ranges(context, pass.logits.count, 4 * pass.logits.size,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t place = begin; place < end; ++place) softmax_row<R>(pass, place);
                    });
  });
}

void reduce(const Tokens& tokens, const RowsView& losses, const Strided<1>& loss, const Context&) {
  double sum = 0;
  int64_t count = 0;
  for (int64_t token = 0; token < losses.count; ++token) {
    if (tokens.label(token) == tokens.ignore_index) {
      store_one(losses.elements, losses.offset(token), 0);
    } else {
      sum += load_one(losses.elements, losses.offset(token)), ++count;
    }
  }
  if (tokens.reduction != Reduction::none)
    store_one(loss, 0, tokens.reduction == Reduction::mean && count ? sum / count : sum);
}

/// Row i of `to` becomes `factor` times row `source(i)` of `from`, or zeros if that is negative.
template <class Source>
void copy_rows(const RowsView& from, const RowsView& to, double factor, const Context& context,
               const Source& source) {
  with_real_type(from.dtype(), [&]<class R>(R) {
    parallel_ranges(context, to.count, to.size, [&](int64_t begin, int64_t end) {
      alignas(64) R values[kSlab];
      for (int64_t row = begin; row < end; ++row) {
        const int64_t own = source(row);
        for (int64_t column = 0; column < to.size; column += kSlab) {
          const int size = lesser<int64_t>(kSlab, to.size - column);
          if (own >= 0) read_row(from, own, column, size, values);
          for (int i = 0; i < size; i += kLanes<R>)
            store(values + i, own < 0 ? Vec<R>{} : load(values + i) * R(factor));
          write_row(to, row, column, size, values);
        }
      }
    });
  });
}

void gather_tokens(const Gather& pass, const Context& context) {
  copy_rows(pass.from, pass.to, 1, context, [&](int64_t row) {
    return pass.first + row < pass.tokens.survey->count ? pass.tokens.listed[pass.first + row] : -1;
  });
}

void finish(const Finish& pass, const Context& context) {
  copy_rows(pass.early, pass.grad, pass.tokens.common_factor<Access>() / pass.headroom, context,
            [&](int64_t row) { return pass.by_token ? pass.tokens.places[row] : row; });
}

void zero(const RowsView& rows, const Context&) {
  if (rows) std::memset(rows.elements.data, 0, rows.count * rows.size * size_of(rows.dtype()));
}

}  // namespace

template <Isa>
const Steps& cpu_steps() {
  static constexpr Steps steps{
      survey,
      softmax,
      reduce,
      gather_tokens,
      finish,
      zero,
      gemm::multiply_floats_cpu<kIsa>,
      math::sum_columns_cpu<kIsa>,
      [](const RowsView& weight, const Context&, Workspace&) { return weight; },
      [] { return 1; }};
  return steps;
}

template const Steps& cpu_steps<kIsa>();

}  // namespace polykern::cross_entropy

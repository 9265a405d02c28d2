// Describes the outputs of a call from C or C++, by its operator's declaration.
#include <algorithm>
#include <numeric>

#include "declaration/declaration.h"
#include "runtime/text.h"

namespace polykern {
namespace {

/// Leaves no gaps, with the axes in the order of `layout`'s if there is one.
void lay_out(TensorView& view, const TensorView* layout) {
  std::vector<int> axes(view.rank);
  std::iota(axes.rbegin(), axes.rend(), 0);
  if (layout) std::ranges::stable_sort(axes, {}, [&](int axis) { return layout->strides[axis]; });
  int64_t bytes = size_of(view.dtype);
  for (const int axis : axes) {
    view.shape[axis] = std::max<int64_t>(view.shape[axis], 0);
    view.strides[axis] = bytes / size_of(view.dtype);
    if (__builtin_mul_overflow(bytes, view.shape[axis], &bytes))
      throw ValueError(concat("an output with an axis of ", view.shape[axis], " is too large"));
  }
}

bool is_wanted(const TensorRule& rule, const Fields& fields) {
  const TensorView& view = *fields.find(rule.view);
  if (!rule.is_made || view || (rule.is_rare && view.rank != Declaration::kRequested)) return false;
  if (rule.condition && !rule.condition->evaluate(fields)) return false;
  return !rule.model || *fields.find(rule.model);
}

}  // namespace

size_t bytes_of(const TensorView& tensor) { return tensor.elements() * size_of(tensor.dtype); }

void Declaration::describe_outputs(void* op) const {
  const Fields fields(prototype_, op);
  std::optional<DLDevice> device;
  bool within_limits = true;
  for (const auto& each : rules_) {
    if (const auto* number = std::get_if<NumberRule>(&each)) within_limits &= number->holds(fields);
    const auto* rule = std::get_if<TensorRule>(&each);
    if (!rule) continue;
    TensorView& view = *fields.find(rule->view);
    if (view && !device) device = view.device;
    if (!is_wanted(*rule, fields)) continue;

    const TensorView* model = rule->model ? fields.find(rule->model) : nullptr;
    if (model) {
      view = *model;
    } else {
      evaluate_shape(rule->axes.value(), fields, view);
      if (rule->dtype.exactly) view.dtype = DType(rule->dtype.exactly->evaluate(fields));
      // A number that is out of range must not cost memory before it is named.
      if (!within_limits) std::fill_n(view.shape, view.rank, 0);
    }
    view.data = nullptr, view.device = device.value_or(view.device);
    lay_out(view, rule->keeps_layout ? model : nullptr);
  }
}

}  // namespace polykern

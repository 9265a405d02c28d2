// Building a declaration, and reading its shapes.
#include "declaration/declaration.h"

#include <algorithm>

namespace polykern {

DTypeRule same_as(const TensorView& model) {
  DTypeRule rule(dtype_of(model));
  rule.model = &model;
  return rule;
}

DTypeRule accumulator_of(const TensorView& model) {
  return either(dtype_of(model) == DType::float64, DType::float64, DType::float32);
}

Axis when(const Expression& condition, const Expression& size) {
  Axis axis(size);
  axis.count = condition;
  return axis;
}

Axis leading(const TensorView& tensor, const Expression& condition) {
  const Expression count = either(rank_of(tensor) <= 0, 0, rank_of(tensor) - 1);
  Axis axis = when(condition.is_constant(1) ? count : either(condition, count, 0), 0);
  axis.leading_of = &tensor;
  return axis;
}

TensorRule& Declaration::tensor(TensorField member, const DTypeRule& dtype) {
  return std::get<TensorRule>(rules_.emplace_back(TensorRule{member.view, member.written, dtype}));
}

TensorRule& Declaration::tensor(TensorField member, const DTypeRule& dtype, const Axes& axes) {
  TensorRule& rule = tensor(member, dtype);
  rule.axes = axes;
  // Sizes are counted from the end, so only those after the last axis that may be missing are new.
  int64_t fixed = 0;
  std::optional<Expression> others;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    const bool always = axis->count.is_constant(1);
    const Expression size = axis_of(*member.view, -fixed - 1);
    if (!others)
      rule.defines_sizes |= axis->size.define(always ? size : either(axis->count, size, 1));
    if (always) {
      ++fixed;
    } else {
      others = others ? *others + axis->count : axis->count;
    }
  }
  rule.least_rank = rule.most_rank = others ? *others + fixed : fixed;
  return rule;
}

TensorRule& Declaration::like(TensorField member, const TensorView& model) {
  TensorRule& rule = tensor(member, same_as(model)).made_like(model);
  rule.must_match_model = true;
  return rule;
}

void Declaration::together(const TensorView& a, const TensorView& b) {
  rules_.push_back(Together{&a, &b});
}

bool NumberRule::holds(const Fields& fields) const {
  if (is_given && !is_given->evaluate(fields)) return true;
  const int64_t number = value.evaluate(fields);
  if (!choices.empty()) return std::ranges::count(choices, number);
  return least.evaluate(fields) <= number && number <= most.evaluate(fields);
}

void evaluate_shape(const Axes& axes, const Fields& fields, TensorView& view) {
  int rank = 0;
  for (const Axis& axis : axes) {
    const int64_t count = axis.count.evaluate(fields);
    for (int i = 0; i < count && rank < TensorView::kMaxRank; ++i) {
      view.shape[rank++] =
          axis.leading_of ? fields.find(axis.leading_of)->shape[i] : axis.size.evaluate(fields);
    }
  }
  view.rank = rank;
}

FieldNames Declaration::names() const {
  return [this](const void* member) {
    return names_.at(std::ranges::find(members_, member) - members_.begin());
  };
}

std::string Declaration::meaning(const Axes& axes, const Fields* fields) const {
  std::string text;
  for (const Axis& axis : axes) {
    if (fields && !axis.leading_of && !axis.count.evaluate(*fields)) continue;
    if (!text.empty()) text += ',';
    text += axis.leading_of ? "..." : axis.size.spell(names(), fields);
  }
  return '[' + text + ']';
}

}  // namespace polykern

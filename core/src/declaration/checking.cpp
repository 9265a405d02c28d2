// Checks a call against its operator's declaration.
#include <algorithm>

#include "declaration/declaration.h"
#include "runtime/checks.h"

namespace polykern {
namespace {

void check_dtype(const TensorView& view, const DTypeRule& rule, const Fields& fields,
                 const Checks& checks) {
  if (rule.floating) checks.floating(view);
  if (rule.among && view.dtype != rule.among->first && view.dtype != rule.among->second) {
    checks.fail<TypeError>(&view, "must be ", rule.among->first, " or ", rule.among->second,
                           ", got ", view.dtype);
  }
  if (!rule.exactly) return;
  const auto expected = DType(rule.exactly->evaluate(fields));
  if (view.dtype == expected) return;
  const std::string why =
      rule.model ? concat(" like ", checks.name_of(fields.find(rule.model))) : "";
  checks.fail<TypeError>(&view, "must be ", expected, why, ", got ", view.dtype);
}

void check_matches(const TensorView& view, const TensorView& model, const Checks& checks) {
  checks.together(view, model);
  if (std::ranges::equal(shape_of(view).sizes, shape_of(model).sizes)) return;
  checks.fail(&view, "must have the shape of ", checks.name_of(&model), ", ", shape_of(model),
              ", got ", shape_of(view));
}

std::string allowed_by(const NumberRule& rule, const Fields& fields) {
  if (!rule.choices.empty()) return concat("one of ", Shape{rule.choices});
  return concat("between ", rule.least.evaluate(fields), " and ", rule.most.evaluate(fields));
}

std::string message_of(const Requirement& rule, const Fields& fields) {
  std::string text = rule.message;
  for (const Expression& value : rule.values)
    text.replace(text.find("{}"), 2, concat(value.evaluate(fields)));
  return text;
}

}  // namespace

void Declaration::check_shape(const TensorRule& rule, const Fields& fields,
                              const Checks& checks) const {
  const TensorView& view = *fields.find(rule.view);
  if (rule.must_match_model) return check_matches(view, *fields.find(rule.model), checks);
  if (!rule.axes) {
    if (rule.least_rank && (view.rank < rule.least_rank->evaluate(fields) ||
                            view.rank > rule.most_rank->evaluate(fields))) {
      checks.fail(&view, "must have shape ", rule.spelling, ", got ", shape_of(view));
    }
    return;
  }
  TensorView expected;
  evaluate_shape(*rule.axes, fields, expected);
  if (std::ranges::equal(shape_of(view).sizes, shape_of(expected).sizes)) return;

  const std::string spelled = meaning(*rule.axes, &fields);
  // Sizes that were read from a tensor of the wrong rank would mislead.
  if (view.rank != expected.rank && (rule.spelling || rule.defines_sizes)) {
    checks.fail(&view, "must have shape ", rule.spelling ? rule.spelling : spelled, ", got ",
                shape_of(view));
  }
  checks.fail(&view, "must have shape ", spelled, " = ", shape_of(expected), ", got ",
              shape_of(view));
}

void Declaration::check(const void* op, const Checks& checks) const {
  const Fields fields(prototype_, op);
  for (const auto& each : rules_) {
    if (const auto* tensor = std::get_if<TensorRule>(&each)) {
      const TensorView& view = *fields.find(tensor->view);
      if (!view || (tensor->condition && !tensor->condition->evaluate(fields))) continue;
      check_shape(*tensor, fields, checks);
      check_dtype(view, tensor->dtype, fields, checks);
      if (tensor->must_be_contiguous) checks.contiguous(view);
    } else if (const auto* number = std::get_if<NumberRule>(&each)) {
      if (number->holds(fields)) continue;
      checks.fail(fields.find(number->member), "must be ", allowed_by(*number, fields), ", got ",
                  number->value.evaluate(fields));
    } else if (const auto* requirement = std::get_if<Requirement>(&each)) {
      if (requirement->condition.evaluate(fields)) continue;
      checks.fail(fields.find(requirement->member), message_of(*requirement, fields));
    } else {
      const auto [a, b] = std::get<Together>(each);
      checks.together(*fields.find(a), *fields.find(b));
    }
  }
}

}  // namespace polykern

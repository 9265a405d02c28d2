// Writes a declaration out as Python's expressions.
#include "declaration/declaration.h"
#include "runtime/text.h"

namespace polykern {
namespace {

std::string shape_in_python(const Axes& axes, const FieldNames& names) {
  std::string text;
  for (const Axis& axis : axes) {
    if (axis.leading_of) {
      text += concat("*", names(axis.leading_of), "_shape[:", axis.count.in_python(names), "], ");
    } else if (axis.count.is_constant(1)) {
      text += axis.size.in_python(names) + ", ";
    } else {
      text += concat("*((", axis.size.in_python(names), ",) if ", axis.count.in_python(names),
                     " else ()), ");
    }
  }
  return concat("(", text, ")");
}

}  // namespace

Signature Declaration::signature() const {
  const FieldNames name = names();
  const auto text = [&](const std::optional<Expression>& expression) {
    return expression ? expression->in_python(name) : "";
  };
  Signature signature;
  for (const auto& each : rules_) {
    if (const auto* rule = std::get_if<NumberRule>(&each)) {
      signature.numbers.push_back(
          {name(rule->member), text(rule->least), text(rule->most), rule->choices});
    }
    const auto* rule = std::get_if<TensorRule>(&each);
    if (!rule) continue;
    const std::string spelled = rule->axes ? meaning(*rule->axes, nullptr) : "";
    signature.tensors.push_back({
        .name = name(rule->view),
        .condition = text(rule->condition),
        .meaning = rule->spelling ? rule->spelling : spelled,
        .least_rank = text(rule->least_rank),
        .most_rank = text(rule->most_rank),
        .shape = rule->axes ? shape_in_python(*rule->axes, name) : "",
        .dtype = text(rule->dtype.exactly.value_or(dtype_of(*rule->view))),
        .model = rule->model ? name(rule->model) : "",
        .keeps_layout = rule->keeps_layout,
    });
  }
  return signature;
}

}  // namespace polykern

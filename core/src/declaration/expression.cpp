#include "declaration/expression.h"

#include <algorithm>
#include <vector>

#include "runtime/text.h"

namespace polykern {
namespace {

enum class Kind {
  constant,
  dtype_constant,
  size,
  boolean,
  integer,
  optional_integer,
  number_given,
  tensor_given,
  rank,
  dtype,
  axis,
  either,
  negation,
  binary,
};

struct BinaryOperator {
  const char *spelling, *in_python;
  __int128 (*apply)(__int128, __int128);
};

}  // namespace

struct Expression::Node {
  Kind kind;
  std::vector<Expression> operands = {};
  const void* member = nullptr;
  int64_t value = 0;
  const char* name = nullptr;
  BinaryOperator binary = {};
};

namespace {

Expression make(Expression::Node node) {
  return Expression(std::make_shared<Expression::Node>(std::move(node)));
}

}  // namespace

Expression::Expression(int64_t constant)
    : Expression(make({.kind = Kind::constant, .value = constant})) {}

Expression::Expression(DType dtype)
    : Expression(make({.kind = Kind::dtype_constant, .value = int64_t(dtype)})) {}

Size::Size(const char* name) : Expression(make({.kind = Kind::size, .name = name})) {}

Expression field(const bool& member) { return make({Kind::boolean, {}, &member}); }
Expression field(const int64_t& member) { return make({Kind::integer, {}, &member}); }
Expression field(const std::optional<int64_t>& member) {
  return make({Kind::optional_integer, {}, &member});
}
Expression given(const std::optional<int64_t>& member) {
  return make({Kind::number_given, {}, &member});
}
Expression given(const TensorView& member) { return make({Kind::tensor_given, {}, &member}); }
Expression rank_of(const TensorView& member) { return make({Kind::rank, {}, &member}); }
Expression dtype_of(const TensorView& member) { return make({Kind::dtype, {}, &member}); }
Expression axis_of(const TensorView& member, const Expression& axis) {
  return make({Kind::axis, {axis}, &member});
}

Expression either(const Expression& condition, const Expression& yes, const Expression& no) {
  return make({Kind::either, {condition, yes, no}});
}

Expression operator!(const Expression& a) { return make({Kind::negation, {a}}); }

#define POLYKERN_BINARY(symbol, in_python, result)                                                 \
  Expression operator symbol(const Expression& left, const Expression& right) {                    \
    const auto apply = [](__int128 a, __int128 b) -> __int128 { return result; };                  \
    return make(                                                                                   \
        {.kind = Kind::binary, .operands = {left, right}, .binary = {#symbol, in_python, apply}}); \
  }

// clang-format off
POLYKERN_BINARY(+, "+", a + b)
POLYKERN_BINARY(-, "-", a - b)
POLYKERN_BINARY(*, "*", a * b)
POLYKERN_BINARY(/, "//", b ? a / b : 0)
POLYKERN_BINARY(%, "%", b ? a % b : a)
POLYKERN_BINARY(==, "==", a == b)
POLYKERN_BINARY(<=, "<=", a <= b)
POLYKERN_BINARY(&&, "and", a && b)
POLYKERN_BINARY(||, "or", a || b)
// clang-format on

bool Expression::is_constant(int64_t value) const {
  return node_->kind == Kind::constant && node_->value == value;
}

bool Expression::define(const Expression& value) const {
  if (node_->kind != Kind::size || !node_->operands.empty()) return false;
  node_->operands = {value};
  return true;
}

int64_t Expression::evaluate(const Fields& fields) const {
  const Node& node = *node_;
  const auto operand = [&](int i) { return node.operands[i].evaluate(fields); };
  const void* member = fields.find(node.member);
  const auto* tensor = static_cast<const TensorView*>(member);
  const auto* number = static_cast<const std::optional<int64_t>*>(member);
  switch (node.kind) {
    case Kind::constant:
    case Kind::dtype_constant:
      return node.value;
    case Kind::size:
      return operand(0);
    case Kind::boolean:
      return *static_cast<const bool*>(member);
    case Kind::integer:
      return *static_cast<const int64_t*>(member);
    case Kind::optional_integer:
      return number->value_or(0);
    case Kind::number_given:
      return number->has_value();
    case Kind::tensor_given:
      return bool(*tensor);
    case Kind::rank:
      return tensor->rank;
    case Kind::dtype:
      return int64_t(tensor->dtype);
    case Kind::axis: {
      const int64_t axis = operand(0);
      return axis >= -tensor->rank && axis < tensor->rank ? tensor->size(axis) : 1;
    }
    case Kind::either:
      return operand(operand(0) ? 1 : 2);
    case Kind::negation:
      return !operand(0);
    case Kind::binary:
      return std::clamp<__int128>(node.binary.apply(operand(0), operand(1)), INT64_MIN, INT64_MAX);
  }
  __builtin_unreachable();
}

std::string Expression::spell(const FieldNames& names, const Fields* fields) const {
  const Node& node = *node_;
  const auto operand = [&](int i) { return node.operands[i].spell(names, fields); };
  switch (node.kind) {
    case Kind::size:
      return node.name;
    case Kind::either:
      return operand(!fields || node.operands[0].evaluate(*fields) ? 1 : 2);
    case Kind::binary:
      return operand(0) + node.binary.spelling + operand(1);
    default:
      return in_python(names);
  }
}

std::string Expression::in_python(const FieldNames& names) const {
  const Node& node = *node_;
  const auto operand = [&](int i) { return node.operands.at(i).in_python(names); };
  const std::string member = node.member ? names(node.member) : "";
  switch (node.kind) {
    case Kind::constant:
      return concat(node.value);
    case Kind::dtype_constant:
      return concat("'", DType(node.value), "'");
    case Kind::size:
      return operand(0);
    case Kind::boolean:
    case Kind::integer:
    case Kind::optional_integer:
      return member;
    case Kind::number_given:
    case Kind::tensor_given:
      return concat("(", member, " is not None)");
    case Kind::rank:
      return concat("len(", member, "_shape)");
    case Kind::dtype:
      return member + "_dtype";
    case Kind::axis:
      return concat(member, "_shape[", operand(0), "]");
    case Kind::either:
      return concat("(", operand(1), " if ", operand(0), " else ", operand(2), ")");
    case Kind::negation:
      return concat("(not ", operand(0), ")");
    case Kind::binary:
      return concat("(", operand(0), " ", node.binary.in_python, " ", operand(1), ")");
  }
  __builtin_unreachable();
}

}  // namespace polykern

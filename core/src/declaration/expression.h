// Integer formulas over an operator's fields. They are built once, on a prototype of its struct,
// and evaluated for each call.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "polykern/tensor.h"

namespace polykern {

/// Finds a call's field from the prototype's.
class Fields {
 public:
  Fields(const void* prototype, const void* call)
      : distance_(reinterpret_cast<uintptr_t>(call) - reinterpret_cast<uintptr_t>(prototype)) {}

  template <class T>
  T* find(const T* field) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(field) + distance_);
  }

 private:
  uintptr_t distance_;
};

/// Gives the name of a field of the prototype.
using FieldNames = std::function<std::string(const void* field)>;

class Expression {
 public:
  struct Node;

  Expression(int64_t constant);
  Expression(DType dtype);
  explicit Expression(std::shared_ptr<Node> node) : node_(std::move(node)) {}

  /// Any arguments give some value: results saturate, x / 0 is 0, and a missing axis has size 1.
  int64_t evaluate(const Fields& fields) const;
  /// For messages, as in "HV*K". Without a call, each choice takes its first branch.
  std::string spell(const FieldNames& names, const Fields* fields) const;
  std::string in_python(const FieldNames& names) const;

  bool is_constant(int64_t value) const;
  /// If this is a Size with no value yet, it takes `value`. Returns whether it did.
  bool define(const Expression& value) const;

 private:
  std::shared_ptr<Node> node_;
};

/// A named size. Without a value, it takes that of the first axis that it is declared to be.
struct Size : Expression {
  explicit Size(const char* name);
  Size(const char* name, const Expression& value) : Size(name) { define(value); }
};

// A member must be read through these. Bare, it would be the prototype's constant.

Expression field(const bool& member);
Expression field(const int64_t& member);
/// It is 0 if left out.
Expression field(const std::optional<int64_t>& member);
Expression given(const std::optional<int64_t>& member);
Expression given(const TensorView& member);
Expression rank_of(const TensorView& member);
Expression dtype_of(const TensorView& member);
Expression axis_of(const TensorView& member, const Expression& axis);

Expression either(const Expression& condition, const Expression& yes, const Expression& no);
Expression operator!(const Expression& a);
Expression operator+(const Expression& a, const Expression& b);
Expression operator-(const Expression& a, const Expression& b);
Expression operator*(const Expression& a, const Expression& b);
Expression operator/(const Expression& a, const Expression& b);
Expression operator%(const Expression& a, const Expression& b);
Expression operator==(const Expression& a, const Expression& b);
Expression operator<=(const Expression& a, const Expression& b);
Expression operator&&(const Expression& a, const Expression& b);
Expression operator||(const Expression& a, const Expression& b);

}  // namespace polykern

// States an operator's shapes, dtypes and limits once. Its checks, its outputs in every language
// and the frameworks' schemas follow from that. Each family's declaration.cpp has, for example,
//
//   POLYKERN_DECLARE(Matmul) {
//     const Size K("K"), N("N");
//     declare.tensor(op.a, kFloat, {leading(op.a), K});
//     declare.tensor(op.b, same_as(op.a), {K, N});
//     declare.tensor(op.out, same_as(op.a), {leading(op.a), N}).contiguous();
//   }
//
// Rules are checked in their order. A rule on a tensor that was left out always holds.
#pragma once

#include <deque>
#include <variant>
#include <vector>

#include "declaration/expression.h"
#include "polykern/run.h"
#include "polykern/signature.h"

namespace polykern {

class Checks;

/// An output whose dtype is not settled by its rule keeps the one that the caller gave it.
struct DTypeRule {
  DTypeRule() = default;
  DTypeRule(DType dtype) : exactly(dtype) {}
  DTypeRule(const Expression& dtype) : exactly(dtype) {}
  DTypeRule(DType first, DType second) : among(std::pair{first, second}) {}

  std::optional<Expression> exactly;
  std::optional<std::pair<DType, DType>> among;
  const TensorView* model = nullptr;
  bool floating = false;
};

inline const DTypeRule kIndex(DType::int32, DType::int64);
inline const DTypeRule kFloat = [] {
  DTypeRule rule;
  rule.floating = true;
  return rule;
}();

DTypeRule same_as(const TensorView& model);
/// The dtype of sums and recurrent states: float32, or float64 beside float64.
DTypeRule accumulator_of(const TensorView& model);

/// One axis of a shape, or with `leading` a run of them.
struct Axis {
  Axis(int64_t size) : size(size) {}
  Axis(const Expression& size) : size(size) {}

  Expression size;
  Expression count = 1;
  const TensorView* leading_of = nullptr;
};

using Axes = std::vector<Axis>;

/// An axis that is there only if the condition holds. Otherwise a Size that it defines is 1.
Axis when(const Expression& condition, const Expression& size);
/// All of the tensor's axes but its last, or none unless the condition holds.
Axis leading(const TensorView& tensor, const Expression& condition = 1);

/// A tensor in an operator's struct.
struct TensorField {
  template <bool Written, bool Optional>
  TensorField(const Argument<Written, Optional>& member) : view(&member), written(Written) {}

  const TensorView* view;
  bool written;
};

struct TensorRule {
  /// The shape in words, for a tensor of the wrong rank.
  TensorRule& spelled(const char* text) { return spelling = text, *this; }
  /// In place of a shape.
  TensorRule& ranks(int least, int most) { return least_rank = least, most_rank = most, *this; }
  TensorRule& contiguous() { return must_be_contiguous = true, *this; }
  TensorRule& only_if(const Expression& holds) { return condition = holds, *this; }

  // These say how an output is made, when the caller leaves that to us.

  /// With the other's shape and dtype, and only if that is there.
  TensorRule& made_like(const TensorView& other) { return model = &other, *this; }
  /// With its axes in its model's order in memory.
  TensorRule& keeping_layout() { return keeps_layout = true, *this; }
  /// Only if a caller of the C ABI asks for it.
  TensorRule& on_request() { return is_rare = true, *this; }
  /// Never, since it is read as well.
  TensorRule& updated() { return is_made = false, *this; }

  const TensorView* view;
  bool is_made;
  DTypeRule dtype = {};
  std::optional<Axes> axes = {};
  std::optional<Expression> least_rank = {}, most_rank = {}, condition = {};
  const TensorView* model = nullptr;
  const char* spelling = nullptr;
  bool must_match_model = false, must_be_contiguous = false, defines_sizes = false;
  bool keeps_layout = false, is_rare = false;
};

struct NumberRule {
  bool holds(const Fields& fields) const;

  const void* member;
  Expression value;
  std::optional<Expression> is_given;
  Expression least, most;
  std::vector<int64_t> choices;
};

struct Requirement {
  const void* member;
  Expression condition;
  const char* message;
  std::vector<Expression> values;
};

class Declaration {
 public:
  /// The rank of an output that is left out, but that a C caller has asked to have described.
  static constexpr int kRequested = -2;

  template <class Op>
  Declaration(const Op& prototype, void (*declare)(const Op&, Declaration&))
      : prototype_(&prototype), names_(split_field_names(Op::field_names)) {
    std::apply([&](const auto&... member) { members_ = {&member...}; }, prototype.fields());
    declare(prototype, *this);
  }

  TensorRule& tensor(TensorField member, const DTypeRule& dtype, const Axes& axes);
  /// Of any shape.
  TensorRule& tensor(TensorField member, const DTypeRule& dtype);
  /// Of the model's shape and dtype.
  TensorRule& like(TensorField member, const TensorView& model);
  /// Both are there, or neither is.
  void together(const TensorView& a, const TensorView& b);

  /// Limits on a number are checked before any output that depends on it is allocated.
  template <class T>
  void between(const T& member, const Expression& least, const Expression& most) {
    rules_.push_back(NumberRule{&member, field(member), presence(member), least, most, {}});
  }
  template <class T>
  void one_of(const T& member, const std::vector<int64_t>& choices) {
    rules_.push_back(NumberRule{&member, field(member), presence(member), choices.front(),
                                choices.back(), choices});
  }

  /// The message follows the member's name, with each "{}" replaced by the next of the values.
  template <class T>
  void require(const T& member, const Expression& condition, const char* message,
               const std::vector<Expression>& values = {}) {
    rules_.push_back(Requirement{&member, condition, message, values});
  }

  // `op` is a struct of the prototype's type.

  void check(const void* op, const Checks& checks) const;
  /// Wrong arguments give some shape, and `Plan` then names the fault.
  void describe_outputs(void* op) const;
  Signature signature() const;

 private:
  using Together = std::pair<const TensorView*, const TensorView*>;

  static std::optional<Expression> presence(int64_t) { return {}; }
  static std::optional<Expression> presence(const std::optional<int64_t>& member) {
    return given(member);
  }

  FieldNames names() const;
  std::string meaning(const Axes& axes, const Fields* fields) const;
  void check_shape(const TensorRule& rule, const Fields& fields, const Checks& checks) const;

  const void* prototype_;
  std::vector<std::string> names_;
  std::vector<const void*> members_;
  std::deque<std::variant<TensorRule, NumberRule, Requirement, Together>> rules_;
};

/// Writes a call's sizes to the shape and rank of `view`.
void evaluate_shape(const Axes& axes, const Fields& fields, TensorView& view);

template <class Op>
const Declaration& declaration_of();

/// Opens the body of a declaration, which sees the prototype as `op` and its builder as `declare`.
#define POLYKERN_DECLARE(Op)                                                           \
  static void declare_##Op(const Op& op, Declaration& declare);                        \
  template <>                                                                          \
  const Declaration& declaration_of<Op>() {                                            \
    static const Op prototype{};                                                       \
    /* It is never destroyed, since other threads may still run at exit. */            \
    static const Declaration& declaration = *new Declaration(prototype, declare_##Op); \
    return declaration;                                                                \
  }                                                                                    \
  template <>                                                                          \
  void describe_outputs(Op& op) {                                                      \
    declaration_of<Op>().describe_outputs(&op);                                        \
  }                                                                                    \
  template <>                                                                          \
  Signature signature_of<Op>() {                                                       \
    return declaration_of<Op>().signature();                                           \
  }                                                                                    \
  static void declare_##Op(const Op& op, Declaration& declare)

}  // namespace polykern

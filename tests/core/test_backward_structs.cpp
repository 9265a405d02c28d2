// A backward struct made from a forward one carries all that the two share.
#include <string>
#include <vector>

#include "expect.h"
#include "polykern/polykern.h"

using namespace polykern;

namespace {

/// Calls `visit(name, tensor)` for each tensor of `op`.
template <class Op, class Visit>
void for_each_tensor(Op& op, const Visit& visit) {
  const std::vector<std::string> names = split_field_names(op.field_names);
  auto name = names.begin();
  const auto one = [&]<class Field>(Field& field) {
    if constexpr (std::is_base_of_v<TensorView, Field>) visit(*name, field);
    ++name;
  };
  std::apply([&](auto&... field) { (one(field), ...); }, op.fields());
}

/// Its tensors all differ.
template <class Op>
Op filled() {
  static float memory[64];
  float* next = memory;
  Op op;
  for_each_tensor(op, [&](const std::string&, TensorView& view) {
    view = TensorView(next++, DType::float32, {1});
  });
  return op;
}

template <class Op>
void expect_carried(Op forward, typename Op::Backward backward, bool results_too) {
  int shared = 0;
  for_each_tensor(forward, [&]<class Field>(const std::string& name, const Field& given) {
    for_each_tensor(backward, [&](const std::string& wanted, const TensorView& carried) {
      if (name != wanted || (Field::written && !results_too)) return;
      ++shared;
      EXPECT(carried.data == given.data);
    });
  });
  EXPECT(shared > 0);
}

template <class Op>
void check_one() {
  using Backward = typename Op::Backward;
  const Op forward = filled<Op>();
  expect_carried(forward, backward_of(forward), true);
  if constexpr (requires { Backward{forward}; }) expect_carried(forward, Backward{forward}, false);
}

template <class... Op>
void check_all(OperatorList<Op...>) {
  const auto check = []<class One>(One*) {
    if constexpr (requires { typename One::Backward; }) check_one<One>();
  };
  (check(static_cast<Op*>(nullptr)), ...);
}

}  // namespace

int main() {
  check_all(Operators{});
  Kda forward;
  forward.l2norm = true;
  EXPECT(backward_of(forward).l2norm && KdaBackward{forward}.l2norm);
}

// Calling an operator in a few lines. plan.h has the steps one by one.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// Returns memory on the tensors' device, which the caller owns. It is never asked for 0 bytes.
using Allocate = std::function<void*(size_t bytes)>;

/// Gives each output that was left out its dtype, shape, strides and device, and no memory. An
/// optional output counts if its input is there, or a backward pass needs it. Where the inputs
/// don't settle a dtype, the output keeps its own.
template <class Op>
POLYKERN_PUBLIC void describe_outputs(Op& op);

/// Of a tensor whose elements leave no gaps.
POLYKERN_PUBLIC size_t bytes_of(const TensorView& tensor);

/// Describes the outputs, and gives memory to those that have none.
template <class Op>
void allocate_outputs(Op& op, const Allocate& allocate) {
  describe_outputs(op);
  const auto fill = [&]<class Field>(Field& field) {
    if constexpr (requires { requires Field::written; }) {
      if (!field.data && bytes_of(field)) field.data = allocate(bytes_of(field));
    }
  };
  std::apply([&](auto&... field) { (fill(field), ...); }, op.fields());
}

/// Allocates the outputs and the workspace, and runs. On a GPU, the workspace must last until the
/// stream has done the work.
template <class Op>
void run(Op& op, const Context& context, const Allocate& allocate) {
  allocate_outputs(op, allocate);
  const Plan<Op> plan(op, context);
  plan.run(plan.workspace_bytes() ? allocate(plan.workspace_bytes()) : nullptr);
}

/// The backward pass of a call that has run, with every input, option and result that it shares
/// with that call. Only the outputs' gradients are left to set.
template <class Op>
typename Op::Backward backward_of(const Op& forward) {
  typename Op::Backward backward;
  const auto for_each_field = [](auto& op, const auto& visit) {
    const std::vector<std::string> names = split_field_names(op.field_names);
    auto name = names.begin();
    std::apply([&](auto&... field) { (visit(*name++, field), ...); }, op.fields());
  };
  for_each_field(backward, [&]<class To>(const std::string& wanted, To& to) {
    for_each_field(forward, [&]<class From>(const std::string& name, const From& from) {
      if constexpr (std::is_same_v<To, From> ||
                    (std::is_base_of_v<TensorView, To> && std::is_base_of_v<TensorView, From>)) {
        if (name == wanted) to = from;
      }
    });
  });
  return backward;
}

/// An `Allocate` for the CPU. Copies share their memory, which goes with the last of them.
class HostMemory {
 public:
  void* operator()(size_t bytes) const {
    return blocks_->emplace_back(new Line[(bytes + sizeof(Line) - 1) / sizeof(Line)]).get();
  }

 private:
  struct alignas(64) Line {};
  using Blocks = std::vector<std::unique_ptr<Line[]>>;
  std::shared_ptr<Blocks> blocks_ = std::make_shared<Blocks>();
};

}  // namespace POLYKERN_PUBLIC polykern

#pragma once

#include <cstddef>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "polykern/context.h"
#include "polykern/error.h"
#include "polykern/tensor.h"

/// Names an argument struct and lists its members, for the shared checks and the bindings.
#define POLYKERN_OPERATOR(operator_name, ...)              \
  static constexpr const char* name = operator_name;       \
  static constexpr const char* field_names = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }          \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace POLYKERN_PUBLIC polykern {

template <class Op>
struct Kernel;

/// Kernels by name, each with the reason why it will not run.
using Declined = std::vector<std::pair<std::string, std::string>>;

/// One checked call of an operator. It refers to `op` and `context`, which must outlive it.
template <class Op>
class Plan {
 public:
  /// Checks the arguments and picks a kernel. Throws the errors in error.h.
  Plan(const Op& op, const Context& context);
  Plan(Op&&, const Context&) = delete;
  Plan(const Op&, Context&&) = delete;

  const char* kernel() const;
  /// The faster kernels for this device that were passed over.
  Declined declined() const;

  size_t workspace_bytes() const { return workspace_bytes_; }
  /// `workspace` is uninitialised memory on the context's device, with any alignment. On a GPU
  /// this queues the work and returns.
  void run(void* workspace) const;

 private:
  const Op& op_;
  const Context& context_;
  const Kernel<Op>* kernel_;
  size_t workspace_bytes_ = 0;
  bool has_work_ = false;
};

/// The members that POLYKERN_OPERATOR listed, one name each.
POLYKERN_PUBLIC std::vector<std::string> split_field_names(const char* field_names);

}  // namespace POLYKERN_PUBLIC polykern

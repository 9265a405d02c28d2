#pragma once

#include <optional>
#include <type_traits>
#include <vector>

#include "polykern/plan.h"
#include "runtime/text.h"

namespace polykern {

/// An index tensor whose elements the host can read.
struct HostIndices {
  TensorView view;
  std::vector<char> copy;
};

/// Checks one call's arguments. Messages read "<operator>: <argument> must ..., got ...".
/// Every check passes a tensor that was left out.
class Checks {
 public:
  template <class Op>
  Checks(const Op& op, const Context& context)
      : operator_name_(Op::name), field_names_(Op::field_names), context_(context) {
    static_assert(std::tuple_size_v<decltype(op.fields())> <= kMaxFields);
    std::apply([this](const auto&... field) { (this->add(field), ...); }, op.fields());
  }

  /// Required tensors are there, and all are usable on the context's device.
  void tensors_are_usable() const;
  /// No output shares memory with itself or another tensor, except as `in_place` allowed.
  void outputs_are_disjoint() const;
  /// Lets `output` be the very same elements as `input`.
  void allow_in_place(const TensorView& output, const TensorView& input);
  /// Says that this call only reads an argument that others write.
  void only_read(const TensorView& output);
  /// Whether any output has an element.
  bool writes_anything() const;
  /// An empty tensor costs no memory however long its other axes are, but kernels would walk them.
  void empty_tensors_are_modest() const;

  void floating(const TensorView& view) const;
  void contiguous(const TensorView& view) const;
  /// Both are there, or neither is.
  void together(const TensorView& a, const TensorView& b) const;

  /// The indices to check: always on the CPU, and on a GPU only under POLYKERN_CHECK=1, since
  /// that takes a copy and a wait.
  std::optional<HostIndices> indices(const TensorView& view) const;

  const Context& context() const { return context_; }
  std::string name_of(const void* argument) const;

  /// `argument` is a member of the operator's struct.
  template <class Error = ValueError, class... Parts>
  [[noreturn]] __attribute__((noinline, cold)) void fail(const void* argument,
                                                         const Parts&... parts) const {
    throw Error(concat(operator_name_, ": ", name_of(argument), " ", parts...));
  }

 private:
  static constexpr int kMaxFields = 48;

  struct Field {
    const void* address;
    const TensorView* tensor;
    const TensorView* in_place_of;
    bool written, optional;
  };

  template <class T>
  void add(const T& field) {
    if constexpr (std::is_base_of_v<TensorView, T>) {
      fields_[count_++] = {&field, &field, nullptr, T::written, T::optional};
    } else {
      fields_[count_++] = {&field, nullptr, nullptr, false, true};
    }
  }

  const char* operator_name_;
  const char* field_names_;
  const Context& context_;
  Field fields_[kMaxFields];
  int count_ = 0;
};

}  // namespace polykern

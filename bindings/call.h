// Turns the Python values of one call into an operator's argument struct and context.
#pragma once

#include <nanobind/nanobind.h>

#include <list>
#include <optional>
#include <vector>

#include "aligned_copy.h"
#include "huge_pages.h"
#include "polykern/plan.h"

namespace polykern::bindings {

namespace nb = nanobind;

/// `shim` is the `polykern._shim.Shim` of the tensors' library.
class Call {
 public:
  Call(nb::handle shim, const char* operator_name, const char* field_names)
      : shim_(shim), operator_name_(operator_name), field_names_(field_names) {}

  /// Reads the next field. None leaves it at its default.
  template <class Field>
  void read(nb::handle value, Field& field) {
    if (!value.is_none()) convert(value, field);
    if constexpr (requires { requires Field::written; }) prefer_huge_pages(field);
    if constexpr (std::is_base_of_v<TensorView, Field>) {
      if (AlignedCopy::is_needed(field)) copies_.emplace_back(field, Field::written);
    }
    ++index_;
  }

  /// On the device of the first tensor, and its library's current stream there.
  Context context(nb::handle kernel);

  /// Memory that lives as long as this call. The library's allocator orders its reuse.
  void* workspace(size_t bytes);

  /// Whether the library has no stream to order our work with, so that we must wait for it.
  bool must_wait() const { return must_wait_; }

  /// After the operator has run.
  void write_back() const {
    for (const AlignedCopy& copy : copies_) copy.write_back();
  }

 private:
  void convert(nb::handle value, TensorView& field);
  void convert(nb::handle value, bool& field);
  void convert(nb::handle value, double& field);
  void convert(nb::handle value, int64_t& field);
  template <class T>
  void convert(nb::handle value, std::optional<T>& field) {
    convert(value, field.emplace());
  }

  TensorView view_of(nb::handle tensor);
  std::string subject() const;
  [[noreturn]] void wrong_type(const char* expected, nb::handle value) const;

  nb::handle shim_, first_tensor_;
  DLDevice device_ = {kDLCPU, 0};
  const char* operator_name_;
  const char* field_names_;
  size_t index_ = 0;
  bool must_wait_ = false;
  std::vector<nb::object> kept_alive_;
  std::list<AlignedCopy> copies_;
};

/// The tensor inside a DLPack capsule of either version. The capsule keeps owning it.
DLTensor& tensor_in(nb::handle capsule);

}  // namespace polykern::bindings

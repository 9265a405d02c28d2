#include "runtime/checks.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/device.h"
#include "runtime/no_memory.h"
#include "runtime/overlap.h"

namespace polykern {

std::string Checks::name_of(const void* argument) const {
  const auto names = split_field_names(field_names_);
  for (int i = 0; i < count_; ++i) {
    if (fields_[i].address != argument) continue;
    // A caller who works in place knows the tensor by its input's name.
    return fields_[i].in_place_of ? name_of(fields_[i].in_place_of) : names[i];
  }
  return "an argument";
}

void Checks::tensors_are_usable() const {
  const DLDevice device = context_.device;
  for (const Field& field : std::span(fields_, count_)) {
    const TensorView* view = field.tensor;
    if (!view) continue;
    if (!*view) {
      if (!field.optional) fail<TypeError>(view, "must be a tensor, got None");
      continue;
    }
    if (view->device.device_type != device.device_type ||
        view->device.device_id != device.device_id) {
      fail(view, "must be on ", device, " like the other tensors, got ", view->device);
    }
    if (view->elements() == 0) continue;
    if (!view->data) fail(view, "must have storage, got a tensor without any");
    if (reinterpret_cast<uintptr_t>(view->data) & (size_of(view->dtype) - 1)) {
      fail(view, "must start at a multiple of its element size, got address ", view->data);
    }
  }
}

void Checks::allow_in_place(const TensorView& output, const TensorView& input) {
  if (!output || lacks_memory(output.data) || !same_elements(output, input)) return;
  for (Field& field : std::span(fields_, count_)) {
    if (field.tensor == &output) field.in_place_of = &input;
  }
}

void Checks::only_read(const TensorView& output) {
  for (Field& field : std::span(fields_, count_)) field.written &= field.tensor != &output;
}

bool Checks::writes_anything() const {
  return std::ranges::any_of(std::span(fields_, count_), [](const Field& field) {
    return field.written && field.tensor->elements() > 0;
  });
}

void Checks::empty_tensors_are_modest() const {
  constexpr double kMost = 1 << 30;
  for (const Field& field : std::span(fields_, count_)) {
    const TensorView* view = field.tensor;
    if (!view || !*view || view->elements() > 0) continue;
    // Axes after an empty one are never walked.
    double walked = 1;
    for (int axis = 0; view->shape[axis] > 0; ++axis) walked *= view->shape[axis];
    if (walked <= kMost) continue;
    fail(view, "must have at most 2^30 rows if they are empty, got shape ", shape_of(*view));
  }
}

void Checks::outputs_are_disjoint() const {
  Extent extents[kMaxFields];
  for (int i = 0; i < count_; ++i) {
    const TensorView* view = fields_[i].tensor;
    extents[i] = view && !lacks_memory(view->data) ? extent_of(*view) : Extent{0, 0};
  }
  for (int i = 0; i < count_; ++i) {
    const Field& output = fields_[i];
    if (!output.written || extents[i].begin == extents[i].end) continue;
    if (may_overlap_itself(*output.tensor)) {
      fail(output.tensor, "is written, so it must not overlap itself, got shape ",
           shape_of(*output.tensor), " with strides ",
           Shape{{output.tensor->strides, size_t(output.tensor->rank)}});
    }
    for (int j = 0; j < count_; ++j) {
      const TensorView* other = fields_[j].tensor;
      if (j == i || other == output.in_place_of) continue;
      if (extents[j].begin < extents[i].end && extents[i].begin < extents[j].end &&
          may_overlap(*output.tensor, *other)) {
        fail(output.tensor, "is written, so it must not share memory with ", name_of(other));
      }
    }
  }
}

void Checks::floating(const TensorView& view) const {
  const bool on_cpu = context_.device.device_type == kDLCPU;
  if (!view || view.dtype == DType::float32 || view.dtype == DType::bfloat16 ||
      view.dtype == DType::float16 || (view.dtype == DType::float64 && on_cpu)) {
    return;
  }
  fail<TypeError>(&view, "must be float32, float16 or bfloat16 (or float64 on the CPU), got ",
                  view.dtype);
}

void Checks::contiguous(const TensorView& view) const {
  if (view && !is_contiguous(view)) {
    fail(&view, "must be contiguous, got strides ", Shape{{view.strides, size_t(view.rank)}});
  }
}

void Checks::together(const TensorView& a, const TensorView& b) const {
  if (a && !b) fail(&b, "must be given with ", name_of(&a), ", got None");
  if (b && !a) fail(&a, "must be given with ", name_of(&b), ", got None");
}

std::optional<HostIndices> Checks::indices(const TensorView& view) const {
  if (view.elements() == 0 || lacks_memory(view.data)) return std::nullopt;
  if (context_.device.device_type == kDLCPU) return HostIndices{view, {}};

  const char* setting = std::getenv("POLYKERN_CHECK");
  if (!setting || std::string_view(setting) != "1") return std::nullopt;
  const Extent extent = extent_of(view);
  HostIndices host{view, std::vector<char>(extent.end - extent.begin)};
  gpu::copy_to_host(context_, host.copy.data(), reinterpret_cast<const void*>(extent.begin),
                    host.copy.size());
  host.view.data = host.copy.data() + (reinterpret_cast<intptr_t>(view.data) - extent.begin);
  return host;
}

}  // namespace polykern

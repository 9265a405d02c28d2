#include "call.h"

#include <unordered_map>

#include "polykern/info.h"

namespace polykern::bindings {
namespace {

/// DLPack's C exchange API, which is several times as fast as a capsule.
struct Exchange {
  DLPackDLTensorFromPyObjectNoSync borrow = nullptr;
  DLPackCurrentWorkStream current_stream = nullptr;
};

const Exchange& exchange_of(nb::handle tensor) {
  static std::unordered_map<PyObject*, Exchange> known;
  const nb::handle type = tensor.type();
  if (const auto entry = known.find(type.ptr()); entry != known.end()) return entry->second;

  constexpr const char* name = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  Exchange exchange;
  if (PyCapsule_IsValid(capsule.ptr(), name)) {
    const auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), name));
    if (api->header.version.major == DLPACK_MAJOR_VERSION) {
      exchange = {api->dltensor_from_py_object_no_sync, api->current_work_stream};
    }
  }
  // Kept for good, so that no other type can take its address.
  type.inc_ref();
  return known[type.ptr()] = exchange;
}

std::string first_line(nb::handle exception) {
  const std::string text = nb::str(exception).c_str();
  return text.substr(0, text.find('\n'));
}

}  // namespace

DLTensor& tensor_in(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned");
    return static_cast<DLManagedTensorVersioned*>(managed)->dl_tensor;
  }
  void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (!managed) throw nb::python_error();
  return static_cast<DLManagedTensor*>(managed)->dl_tensor;
}

TensorView Call::view_of(nb::handle tensor) {
  DLTensor borrowed;
  if (const auto borrow = exchange_of(tensor).borrow) {
    if (borrow(tensor.ptr(), &borrowed)) throw nb::python_error();
  } else {
    borrowed = tensor_in(kept_alive_.emplace_back(shim_.attr("export")(tensor)));
  }
  static const bool kHip = std::string_view(gpu_back_end()) == "hip";
  if (kHip && borrowed.device.device_type == kDLCUDA &&
      nb::cast<bool>(shim_.attr("calls_rocm_cuda"))) {
    borrowed.device.device_type = kDLROCM;
  }
  return borrowed;
}

void Call::convert(nb::handle value, TensorView& field) {
  try {
    field = view_of(value);
  } catch (const TypeError& error) {
    throw TypeError(subject() + error.what());
  } catch (const ValueError& error) {
    throw ValueError(subject() + error.what());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw TypeError(subject() + "must be a dense tensor of numbers, got one that DLPack refuses: " +
                    first_line(error.value()));
  }
  if (first_tensor_) return;
  first_tensor_ = value;
  device_ = field.device;
}

void Call::convert(nb::handle value, bool& field) {
  // NumPy's bool is no subclass of Python's, so go by value.
  for (const bool candidate : {false, true}) {
    if (value.is(nb::bool_(candidate))) return void(field = candidate);
  }
  double number;
  if (!nb::try_cast(value, number) || (number != 0 && number != 1)) wrong_type("a bool", value);
  field = number != 0;
}

void Call::convert(nb::handle value, double& field) {
  if (!nb::try_cast(value, field)) wrong_type("a number", value);
}

void Call::convert(nb::handle value, int64_t& field) {
  if (!PyIndex_Check(value.ptr()) || !nb::try_cast(value, field)) wrong_type("an int", value);
}

std::string Call::subject() const {
  const auto names = split_field_names(field_names_);
  return std::string(operator_name_) + ": " +
         (index_ < names.size() ? names[index_] : "workspace") + " ";
}

void Call::wrong_type(const char* expected, nb::handle value) const {
  throw TypeError(subject() + "must be " + expected + ", got " + nb::repr(value).c_str());
}

Context Call::context(nb::handle kernel) {
  Context context{.device = device_};
  if (!kernel.is_none()) context.kernel = nb::borrow<nb::str>(kernel).c_str();
  if (device_.device_type == kDLCPU) return context;

  if (const auto current_stream = exchange_of(first_tensor_).current_stream) {
    if (current_stream(device_.device_type, device_.device_id, &context.stream)) {
      throw nb::python_error();
    }
    return context;
  }
  const nb::object stream = shim_.attr("stream")(first_tensor_);
  must_wait_ = stream.is_none();
  if (!must_wait_) context.stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(stream));
  return context;
}

void* Call::workspace(size_t bytes) {
  if (bytes == 0) return nullptr;
  const nb::object memory = shim_.attr("empty")(nb::make_tuple(bytes), "uint8", first_tensor_);
  kept_alive_.push_back(memory);
  const TensorView view = view_of(memory);
  prefer_huge_pages(view);
  return view.data;
}

}  // namespace polykern::bindings

#include "runtime/text.h"

#include "polykern/plan.h"

namespace polykern {

std::ostream& operator<<(std::ostream& out, Shape shape) {
  out << '[';
  for (size_t axis = 0; axis < shape.sizes.size(); ++axis) {
    out << (axis ? ", " : "") << shape.sizes[axis];
  }
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* names[] = {"float16", "bfloat16", "float32", "float64", "int8",
                                   "uint8",   "int32",    "int64",   "bool"};
  return out << names[static_cast<int>(dtype)];
}

std::ostream& operator<<(std::ostream& out, DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
      return out << "cpu";
    case kDLCUDA:
      return out << "cuda:" << device.device_id;
    case kDLROCM:
      return out << "rocm:" << device.device_id;
    default:
      return out << "DLPack device type " << static_cast<int>(device.device_type);
  }
}

std::vector<std::string> split_field_names(const char* field_names) {
  std::vector<std::string> names;
  std::istringstream list(field_names);
  for (std::string name; std::getline(list >> std::ws, name, ',');) names.push_back(name);
  return names;
}

}  // namespace polykern

// Pieces of error messages.
#pragma once

#include <ostream>
#include <span>
#include <sstream>
#include <string>

#include "polykern/tensor.h"

namespace polykern {

struct Shape {
  std::span<const int64_t> sizes;
};

inline Shape shape_of(const TensorView& view) { return {{view.shape, size_t(view.rank)}}; }

std::ostream& operator<<(std::ostream& out, Shape shape);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, DLDevice device);

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace polykern

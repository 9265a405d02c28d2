// A pybind11 module that rotates NumPy arrays with polykern's core.
#include <polykern/polykern.h>
#include <pybind11/numpy.h>

namespace pk = polykern;
namespace py = pybind11;

namespace {

using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;

pk::TensorView view_of(const Floats& array) {
  return {const_cast<float*>(array.data()),
          pk::DType::float32,
          {array.shape(0), array.shape(1), array.shape(2), array.shape(3)}};
}

Floats rotate(const Floats& x, double base) {
  if (x.ndim() != 4) throw py::value_error("x must have shape [B,S,H,D]");
  Floats y({x.shape(0), x.shape(1), x.shape(2), x.shape(3)});
  pk::Rope rope{.q = view_of(x), .q_out = view_of(y), .base = base};
  pk::run(rope, {}, pk::HostMemory());
  return y;
}

}  // namespace

PYBIND11_MODULE(rotary, module) {
  module.def("rotate", &rotate, py::arg("x"), py::arg("base") = 10000.0);
}

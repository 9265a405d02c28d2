// polykern._native: every operator of the core, by name. python/polykern/_native.pyi describes it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "call.h"
#include "polykern/polykern.h"

namespace polykern::bindings {
namespace {

using namespace nb::literals;

template <class Op>
Op read_operator(Call& call, const nb::tuple& values) {
  Op op;
  if (values.size() != std::tuple_size_v<decltype(op.fields())>) {
    throw TypeError(std::string(Op::name) + " takes one value for each of " + Op::field_names);
  }
  size_t index = 0;
  std::apply([&](auto&... field) { (call.read(values[index++], field), ...); }, op.fields());
  return op;
}

template <class Op>
void run(nb::handle shim, const nb::tuple& values, nb::handle kernel) {
  Call call(shim, Op::name, Op::field_names);
  const Op op = read_operator<Op>(call, values);
  const Context context = call.context(kernel);
  const Plan<Op> plan(op, context);
  void* workspace = call.workspace(plan.workspace_bytes());

  const nb::gil_scoped_release unlocked;
  plan.run(workspace);
  call.write_back();
  if (call.must_wait()) wait(context);
}

template <class Op>
std::pair<std::string, Declined> explain(nb::handle shim, const nb::tuple& values,
                                         nb::handle kernel) {
  Call call(shim, Op::name, Op::field_names);
  const Op op = read_operator<Op>(call, values);
  const Context context = call.context(kernel);
  const Plan<Op> plan(op, context);
  return {plan.kernel(), plan.declined()};
}

/// Its type, whether it is optional, whether it is written, and its default.
template <class Field>
nb::tuple describe_field(const Field& field) {
  if constexpr (std::is_base_of_v<TensorView, Field>) {
    return nb::make_tuple("Tensor", Field::optional, Field::written, nb::none());
  } else if constexpr (requires { typename Field::value_type; }) {
    return nb::make_tuple(describe_field(typename Field::value_type{})[0], true, false, field);
  } else {
    const char* number = std::is_integral_v<Field> ? "int" : "float";
    return nb::make_tuple(std::is_same_v<Field, bool> ? "bool" : number, false, false, field);
  }
}

template <class Op>
void bind_operator(nb::module_& module) {
  nb::module_ scope = module.def_submodule(Op::name);
  scope.attr("fields") = split_field_names(Op::field_names);
  const Op defaults{};
  scope.attr("kinds") =
      std::apply([](const auto&... field) { return nb::make_tuple(describe_field(field)...); },
                 defaults.fields());
  scope.def("signature", signature_of<Op>);
  scope.def("run", run<Op>, "shim"_a, "values"_a, "kernel"_a.none());
  scope.def("explain", explain<Op>, "shim"_a, "values"_a, "kernel"_a.none());
  module.attr("operators")[Op::name] = scope;
}

template <class... Ops>
void bind_operators(nb::module_& module, OperatorList<Ops...>) {
  module.attr("operators") = nb::dict();
  (bind_operator<Ops>(module), ...);
}

void bind_signature(nb::module_& module) {
  nb::class_<TensorSignature>(module, "TensorSignature")
      .def_ro("name", &TensorSignature::name)
      .def_ro("condition", &TensorSignature::condition)
      .def_ro("meaning", &TensorSignature::meaning)
      .def_ro("least_rank", &TensorSignature::least_rank)
      .def_ro("most_rank", &TensorSignature::most_rank)
      .def_ro("shape", &TensorSignature::shape)
      .def_ro("dtype", &TensorSignature::dtype)
      .def_ro("model", &TensorSignature::model)
      .def_ro("keeps_layout", &TensorSignature::keeps_layout);
  nb::class_<NumberSignature>(module, "NumberSignature")
      .def_ro("name", &NumberSignature::name)
      .def_ro("least", &NumberSignature::least)
      .def_ro("most", &NumberSignature::most)
      .def_ro("choices", &NumberSignature::choices);
  nb::class_<Signature>(module, "Signature")
      .def_ro("tensors", &Signature::tensors)
      .def_ro("numbers", &Signature::numbers);
}

void bind_info(nb::module_& module) {
  nb::class_<GpuInfo>(module, "GpuInfo")
      .def_ro("name", &GpuInfo::name)
      .def_ro("architecture", &GpuInfo::architecture)
      .def_ro("memory_bytes", &GpuInfo::memory_bytes);
  nb::class_<Info>(module, "Info")
      .def_ro("back_ends", &Info::back_ends)
      .def_ro("isas", &Info::isas)
      .def_ro("threads", &Info::threads)
      .def_ro("gpus", &Info::gpus)
      .def_ro("no_gpu_reason", &Info::no_gpu_reason);
  module.def("info", info);
  module.attr("version") = version();
}

void translate_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace
}  // namespace polykern::bindings

NB_MODULE(_native, module) {
  using namespace polykern::bindings;
  // nanobind already turns ValueError and DeviceError into ValueError and RuntimeError.
  nb::register_exception_translator(translate_error);
  bind_signature(module);
  bind_operators(module, polykern::Operators{});
  bind_info(module);
  module.def("raise_gpu_errors", polykern::raise_gpu_errors);
  module.def("mark_bfloat16",
             [](nb::handle capsule) { tensor_in(capsule).dtype.code = kDLBfloat; });
  module.def("mark_bool", [](nb::handle capsule) { tensor_in(capsule).dtype.code = kDLBool; });
}

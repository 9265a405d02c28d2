// One OneFlow operator for every call, and the functions by which Python runs it. It takes any
// number of tensors as "in", and makes any number as "out".
#include <mutex>
#include <optional>

#include "../call.h"
#include "oneflow/core/ep/include/device.h"
#include "oneflow/core/ep/include/primitive/memset.h"
#include "oneflow/core/framework/framework.h"
#include "oneflow/core/framework/tensor_tuple.h"

namespace oneflow::one {
// OneFlow exports this, but its wheel lacks the headers that this one needs.
class OpExpr;
struct OpInterpUtil {
  static Maybe<void> Dispatch(const OpExpr&, const TensorTuple&, TensorTuple*);
};
}  // namespace oneflow::one

// ep::CudaStream::cuda_stream(), which only GPU builds have. Its header needs CUDA's.
extern "C" void* cuda_stream(const oneflow::ep::Stream*) __asm__(
    "_ZNK7oneflow2ep10CudaStream11cuda_streamEv") __attribute__((weak));

namespace polykern_native {
namespace {

namespace of = oneflow;
namespace user_op = oneflow::user_op;
using of::Maybe;

constexpr of::DataType kOneFlowTypes[] = {of::kFloat16, of::kBFloat16, of::kFloat,
                                          of::kDouble,  of::kInt8,     of::kUInt8,
                                          of::kInt32,   of::kInt64,    of::kBool};

/// OneFlow ends the process at an error in a kernel. So the first one waits here for Python.
std::optional<Error> pending;
std::mutex pending_mutex;

void record(const Error& error) {
  const std::lock_guard lock(pending_mutex);
  if (!pending) pending = error;
}

/// What the call that this thread is dispatching was refused for.
thread_local std::optional<Error> refused;

template <class Context>
const Description& description_of(const Context* context) {
  return Description::of(context->template Attr<std::string>("description"));
}

template <class Shape>
Tensor tensor_of(const void* data, of::DataType dtype, const Shape& shape) {
  return {
      const_cast<void*>(data), place_of(dtype, kOneFlowTypes), {shape.begin(), shape.end()}, {}};
}

/// On one rank's shares or on whole tensors, which have no memory yet.
Call plan(user_op::InferContext* context) {
  std::vector<Tensor> inputs;
  for (int i = 0; i < context->input_size("in"); ++i)
    inputs.push_back(
        tensor_of(nullptr, context->InputDType("in", i), context->InputShape("in", i)));
  const int gpu = context->Attr<int32_t>("gpu");
  const DLDevice device = gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, gpu};
  return {description_of(context), std::move(inputs), device, nullptr};
}

Maybe<void> infer_shapes(user_op::InferContext* context) try {
  Call call = plan(context);
  call.workspace_bytes();
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const std::vector<int64_t>& shape = call.outputs[i].shape;
    context->SetOutputShape("out", i, of::Shape(of::DimVector(shape.begin(), shape.end())));
  }
  return Maybe<void>::Ok();
} catch (const Error& error) {
  refused = error;
  return of::Error::RuntimeError() << std::string(error.what());
}

Maybe<void> infer_dtypes(user_op::InferContext* context) {
  const auto& outputs = description_of(context).outputs;
  for (size_t i = 0; i < outputs.size(); ++i)
    context->SetOutputDType("out", i, kOneFlowTypes[outputs[i].traced.dtype]);
  return Maybe<void>::Ok();
}

size_t infer_workspace(user_op::InferContext* context) try {
  return plan(context).workspace_bytes();
} catch (const Error&) {
  return 0;  // The kernel meets the same error, and reports it.
}

/// "splits" has a run for each way to share the work out, with a number for each input and output:
/// the axis that is split, or one of these. OneFlow adds the way in which all are broadcast.
constexpr int kBroadcast = -1, kPartialSum = -2;

Maybe<void> list_splits(user_op::SbpContext* context) {
  auto arguments = context->inputs();
  arguments.insert(arguments.end(), context->outputs().begin(), context->outputs().end());
  const auto splits = context->Attr<std::vector<int32_t>>("splits");
  for (auto axis = splits.begin(); axis != splits.end();) {
    auto builder = context->NewBuilder();
    for (auto [name, index] : arguments) {
      const user_op::OpArg argument(std::move(name), index);
      if (*axis == kBroadcast) builder.Broadcast(argument);
      if (*axis == kPartialSum) builder.PartialSum(argument);
      if (*axis >= 0) builder.Split(argument, *axis);
      ++axis;
    }
    builder.Build();
  }
  return Maybe<void>::Ok();
}

Maybe<void> mark_written(const user_op::GetInputArgModifier& modifier,
                         const user_op::UserOpConfWrapper& configuration) {
  for (const int index : configuration.attr<std::vector<int32_t>>("written"))
    modifier("in", index)->set_is_mutable(true);
  return Maybe<void>::Ok();
}

class Kernel final : public user_op::OpKernel {
  bool AlwaysComputeWhenAllOutputsEmpty() const override { return true; }

  void Compute(user_op::KernelComputeContext* context) const override try {
    run(context);
  } catch (const Error& error) {
    record(error);
    const auto memset =
        of::ep::primitive::NewPrimitive<of::ep::primitive::MemsetFactory>(context->device_type());
    for (const auto& [name, index] : context->outputs()) {
      const Tensor output = view_of(context, name, index);
      if (output.bytes()) memset->Launch(context->stream(), output.data, 0, output.bytes());
    }
  }

  static Tensor view_of(user_op::KernelComputeContext* context, const std::string& name,
                        int index) {
    const user_op::Tensor* tensor = context->Tensor4ArgNameAndIndex(name, index);
    return tensor_of(tensor->raw_dptr(), tensor->data_type(), tensor->shape_view());
  }

  static void run(user_op::KernelComputeContext* context) {
    of::ep::Stream* stream = context->stream();
    const bool on_gpu = context->device_type() == of::DeviceType::kCUDA;
    const DLDevice device{on_gpu ? kDLCUDA : kDLCPU,
                          on_gpu ? int(stream->device()->device_index()) : 0};
    std::vector<Tensor> inputs;
    for (const auto& [name, index] : context->inputs())
      inputs.push_back(view_of(context, name, index));
    Call call(description_of(context), inputs, device, on_gpu ? cuda_stream(stream) : nullptr);
    for (const auto& [name, index] : context->outputs())
      call.outputs[index].data = view_of(context, name, index).data;

    const size_t bytes = call.workspace_bytes();
    user_op::Tensor* planned = context->Tensor4ArgNameAndIndex("tmp_buffer", 0);
    if (!bytes) return call.run(nullptr, 0);
    if (planned && size_t(planned->shape_view().elem_cnt()) >= bytes)
      return call.run(planned->mut_raw_dptr(), bytes);

    // The plan knew neither where the tensors start, nor this thread's number of CPU threads.
    void* memory = nullptr;
    if (!stream->device()->Alloc({}, &memory, bytes).IsOk())
      throw Error(POLYKERN_DEVICE_ERROR, description_of(context).operator_name + ": out of memory");
    const std::shared_ptr<void> owner(memory, [stream](void* memory) {
      (void)stream->Sync();
      stream->device()->Free({}, memory);
    });
    call.run(memory, bytes);
  }
};

/// The C++ object in an instance of one of OneFlow's pybind11 classes.
template <class T>
T& object_in(void* instance) {
  struct Instance {
    void *references, *type, *object;
  };
  return *static_cast<T*>(static_cast<Instance*>(instance)->object);
}

/// Hands an error over to Python. The message lasts until this thread's next one.
PolykernStatus take(std::optional<Error>& error, const char** message) {
  thread_local std::string text;
  if (!error) return POLYKERN_OK;
  const PolykernStatus status = error->status;
  *message = (text = error->what()).c_str();
  error.reset();
  return status;
}

}  // namespace
}  // namespace polykern_native

using namespace polykern_native;

namespace oneflow {

REGISTER_NO_GRAD_USER_OP("polykern")
    .Input("in")
    .OptionalOutput("out")
    .Attr<std::string>("description")
    .Attr<std::vector<int32_t>>("splits")
    .Attr<std::vector<int32_t>>("written")
    .Attr<int32_t>("gpu")
    .SetTensorDescInferFn(infer_shapes)
    .SetDataTypeInferFn(infer_dtypes)
    .SetGetSbpFn(list_splits)
    .SetInputArgModifyFn(mark_written);

REGISTER_USER_KERNEL("polykern")
    .SetCreateFn<polykern_native::Kernel>()
    .SetIsMatchedHob(user_op::HobTrue())
    .SetInferTmpSizeFn(infer_workspace);

}  // namespace oneflow

/// Takes Python's objects: an operator's expression, a TensorTuple of inputs, and an empty one.
extern "C" PolykernStatus polykern_oneflow_dispatch(void* expression, void* inputs, void* outputs,
                                                    int output_count, const char** message) {
  using namespace oneflow::one;
  TensorTuple& results = object_in<TensorTuple>(outputs);
  results.resize(output_count);
  refused.reset();
  try {
    OpInterpUtil::Dispatch(object_in<OpExpr>(expression), object_in<TensorTuple>(inputs), &results)
        .GetOrThrow();
    refused.reset();
  } catch (const std::exception& error) {
    if (!refused) refused = Error(POLYKERN_OTHER_ERROR, error.what());
  }
  return take(refused, message);
}

/// The first error that a kernel has met since the last call of this.
extern "C" PolykernStatus polykern_oneflow_take_error(const char** message) {
  const std::lock_guard lock(pending_mutex);
  return take(pending, message);
}

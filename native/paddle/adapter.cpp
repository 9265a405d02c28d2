// Paddle's custom operators for every call. Paddle fixes an operator's number of outputs, so there
// is one for each count: polykern_<d>_<c> has d outputs that carry gradients, and then c that
// don't. Saved models hold these names.
//
// The inputs are two lists: those that get gradients, and the rest. The gradient operator takes
// both, then every output, and then the d gradients. Descriptions count tensors in that order.
#include "../call.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

// paddle::Tensor::stream(), which only GPU builds have. Paddle declares it only beside CUDA's
// headers.
extern "C" void* current_stream(const paddle::Tensor*) __asm__("_ZNK6paddle6Tensor6streamEv")
    __attribute__((weak));

namespace polykern_native {
namespace {

using paddle::DataType;
using Shape = std::vector<int64_t>;
using Attributes = std::vector<paddle::any>;

constexpr int kMostWithGradients = 4, kMostWithout = 7;
constexpr size_t kInputLists = 2;
enum Attribute { kForward, kBackward };

constexpr DataType kPaddleTypes[] = {DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32,
                                     DataType::FLOAT64, DataType::INT8,     DataType::UINT8,
                                     DataType::INT32,   DataType::INT64,    DataType::BOOL};

/// Paddle passes on the message of its own errors, and makes these a ValueError.
template <class Body>
auto raising(const Body& body) try {
  return body();
} catch (const std::exception& error) {
  throw common::enforce::EnforceNotMet(common::errors::InvalidArgument("%s", error.what()),
                                       "polykern", 0);
}

const Description& description_in(const Attributes& attributes, Attribute which) {
  return Description::of(paddle::any_cast<const std::string&>(attributes.at(which)));
}

void* data_of(const paddle::Tensor& tensor) {
  return tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr;
}

std::vector<paddle::Tensor> inputs_of(const paddle::CustomOpKernelContext& context) {
  const auto& ranges = context.InputRange();
  const size_t outputs = description_in(context.Attrs(), kForward).outputs.size();
  std::vector<paddle::Tensor> inputs;
  for (size_t slot = 0; slot < ranges.size(); ++slot) {
    for (size_t i = ranges[slot].first; i < ranges[slot].second; ++i) {
      paddle::Tensor tensor = context.InputAt(i);
      // An absent list is one undefined tensor, and so is the gradient of an unused output.
      if (!tensor.defined() && slot < kInputLists) continue;
      if (!tensor.defined())
        tensor = paddle::experimental::full_like(context.InputAt(ranges[slot - outputs].first), 0);
      inputs.push_back(tensor);
    }
  }
  return inputs;
}

void run(const Description& description, paddle::CustomOpKernelContext& context) {
  const std::vector<paddle::Tensor> inputs = inputs_of(context);
  // An empty tensor may have no place.
  phi::Place place = phi::CPUPlace();
  DLDevice device{kDLCPU, 0};
  void* stream = nullptr;
  std::vector<Tensor> views;
  for (const paddle::Tensor& input : inputs) {
    views.push_back({data_of(input), place_of(input.dtype(), kPaddleTypes), input.shape(), {}});
    if (!input.numel()) continue;
    views.back().strides = common::vectorize(input.strides());
    if (views.size() > 1 && device.device_type != kDLCPU && input.place() != place)
      throw Error(POLYKERN_VALUE_ERROR, description.operator_name + ": tensors must share a place");
    if (input.is_cpu()) continue;
    if (!input.is_gpu() || !current_stream)
      throw Error(POLYKERN_DEVICE_ERROR, description.operator_name + ": needs a CPU or a GPU");
    place = input.place(), device = {POLYKERN_GPU_TYPE, place.GetDeviceId()};
    stream = current_stream(&input);
  }

  Call call(description, std::move(views), device, stream);
  const int64_t bytes = call.workspace_bytes();
  std::vector<paddle::Tensor> results(call.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (description.outputs[i].source != Description::Output::kMade) continue;
    Tensor& output = call.outputs[i];
    results[i] = paddle::experimental::empty(output.shape, kPaddleTypes[output.dtype], place);
    output.data = data_of(results[i]);
  }
  // Paddle's allocator orders its reuse on the stream.
  const paddle::Tensor workspace = paddle::experimental::empty({bytes}, DataType::UINT8, place);
  call.run(data_of(workspace), bytes);

  // Later outputs are gradients that nobody asked for.
  const std::vector<paddle::Tensor*>& wanted = *context.AllMutablePlainOutput();
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Description::Output& output = description.outputs.at(i);
    if (output.source == Description::Output::kAlias) results[i] = inputs[output.index];
    if (output.source == Description::Output::kCopy)
      results[i] = paddle::experimental::assign(results[output.index]);
    paddle::AssignTensorImpl(results[i], wanted[i]);
  }
}

template <Attribute which>
void kernel(paddle::CustomOpKernelContext* context) {
  raising([&] { run(description_in(context->Attrs(), which), *context); });
}

/// As they were traced. The kernel replaces its outputs with ones of the true shapes.
std::vector<Shape> shapes(const std::vector<Shape>&, const std::vector<std::vector<Shape>>&,
                          const Attributes& attributes) {
  return raising([&] {
    std::vector<Shape> shapes;
    for (const auto& output : description_in(attributes, kForward).outputs)
      shapes.push_back(output.traced.shape);
    return shapes;
  });
}

std::vector<DataType> dtypes(const std::vector<DataType>&,
                             const std::vector<std::vector<DataType>>&,
                             const Attributes& attributes) {
  std::vector<DataType> dtypes;
  for (const auto& output : description_in(attributes, kForward).outputs)
    dtypes.push_back(kPaddleTypes[output.traced.dtype]);
  return dtypes;
}

void register_operator(int with_gradients, int without) {
  using Names = std::vector<std::string>;
  const std::string name =
      "polykern_" + std::to_string(with_gradients) + "_" + std::to_string(without);
  const Names attributes{"forward: std::string", "backward: std::string"};
  Names inputs{paddle::Vec("X"), paddle::Optional(paddle::Vec("C"))}, outputs;
  for (int i = 0; i < with_gradients + without; ++i) outputs.push_back("Y" + std::to_string(i));
  paddle::OpMetaInfoBuilder(std::string(name), 0)
      .Inputs(Names(inputs))
      .Outputs(Names(outputs))
      .Attrs(Names(attributes))
      .SetKernelFn(kernel<kForward>)
      .SetInferShapeFn(shapes)
      .SetInferDtypeFn(dtypes);
  if (!with_gradients) return;

  inputs.insert(inputs.end(), outputs.begin(), outputs.end());
  for (int i = 0; i < with_gradients; ++i) inputs.push_back(paddle::Grad(outputs[i]));
  paddle::OpMetaInfoBuilder(std::string(name), 1)
      .Inputs(std::move(inputs))
      .Outputs({paddle::Grad(paddle::Vec("X"))})
      .Attrs(Names(attributes))
      .SetKernelFn(kernel<kBackward>);
}

__attribute__((constructor)) void register_operators() {
  for (int with = 0; with <= kMostWithGradients; ++with)
    for (int without = !with; without <= kMostWithout; ++without) register_operator(with, without);
}

}  // namespace
}  // namespace polykern_native

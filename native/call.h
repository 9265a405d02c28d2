// One described call on a framework's tensors, through the C ABI.
#pragma once

#include <algorithm>
#include <deque>

#include "description.h"

namespace polykern_native {

/// The place of `dtype` in a framework's list, which is in the order of kDTypes.
template <class DType>
size_t place_of(DType dtype, const DType (&all)[kDTypeCount]) {
  return std::find(all, all + kDTypeCount, dtype) - all;
}

class Call {
 public:
  /// Works out `outputs`, which have no memory yet. The inputs need none until `run`.
  Call(const Description& description, std::vector<Tensor> inputs, DLDevice device, void* stream)
      : description_(description), inputs_(std::move(inputs)), device_(device), stream_(stream) {
    if (!description.refusal.empty()) throw Error(POLYKERN_VALUE_ERROR, description.refusal);
    for (const auto& output : description.outputs) {
      outputs.push_back(output.traced);
      outputs.back().shape.resize(POLYKERN_MAX_RANK);
    }
    const PolykernCall call = bind(/*describing=*/true);
    if (has_operator()) require(polykern_describe_outputs(&call));
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (description.fields[i].source != Description::Field::kOutput) continue;
      const DLTensor& described = *arguments_[i].value.tensor;
      Tensor& output = outputs[description.fields[i].index];
      output.shape.resize(described.ndim);
      const auto matches = [&](const auto& dtype) {
        return dtype.type.code == described.dtype.code && dtype.type.bits == described.dtype.bits;
      };
      output.dtype = std::find_if(kDTypes, kDTypes + kDTypeCount, matches) - kDTypes;
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto& output = description.outputs[i];
      if (output.source == Description::Output::kAlias) outputs[i] = inputs_.at(output.index);
      if (output.source == Description::Output::kCopy) outputs[i] = outputs.at(output.index);
    }
  }

  std::vector<Tensor> outputs;

  /// This checks the arguments too.
  size_t workspace_bytes() {
    const PolykernCall call = bind(/*describing=*/false);
    size_t bytes = 0;
    if (has_operator()) require(polykern_workspace_bytes(&call, &bytes));
    return bytes;
  }

  void run(void* workspace, size_t bytes) {
    const PolykernCall call = bind(/*describing=*/false);
    if (has_operator()) require(polykern_run(&call, workspace, bytes));
  }

 private:
  bool has_operator() const { return !description_.operator_name.empty(); }

  static void require(PolykernStatus status) {
    if (status != POLYKERN_OK) throw Error(status, polykern_last_error());
  }

  PolykernCall bind(bool describing) {
    arguments_.clear(), tensors_.clear();
    for (const auto& field : description_.fields) {
      arguments_.push_back(field.argument);
      arguments_.back().name = field.name.c_str();
      if (field.source == Description::Field::kNumber) continue;
      const bool is_output = field.source == Description::Field::kOutput;
      Tensor& tensor = (is_output ? outputs : inputs_).at(field.index);
      if (tensor.dtype == kDTypeCount) {
        throw Error(POLYKERN_TYPE_ERROR, description_.operator_name + ": " + field.name +
                                             " must have a dtype that polykern supports");
      }
      const int rank = is_output && describing ? POLYKERN_UNKNOWN : int(tensor.shape.size());
      tensors_.push_back({tensor.data, device_, rank, kDTypes[tensor.dtype].type,
                          tensor.shape.data(),
                          tensor.strides.empty() ? nullptr : tensor.strides.data(), 0});
      arguments_.back().value.tensor = &tensors_.back();
    }
    return {description_.operator_name.c_str(), arguments_.data(), arguments_.size(), stream_};
  }

  const Description& description_;
  std::vector<Tensor> inputs_;
  DLDevice device_;
  void* stream_;
  std::vector<PolykernArgument> arguments_;
  std::deque<DLTensor> tensors_;
};

}  // namespace polykern_native

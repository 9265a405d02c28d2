#include "c_api/arguments.h"

#include <cstring>

#include "declaration/declaration.h"

namespace polykern::c_api {
namespace {

static_assert(POLYKERN_MAX_RANK == TensorView::kMaxRank);

const char* name_of(PolykernKind kind) {
  constexpr const char* names[] = {"an input", "an output", "a bool", "an int", "a float"};
  return unsigned(kind) < std::size(names) ? names[kind] : "an unknown kind";
}

DLDataType dlpack_type(DType dtype) {
  const auto with = [&](uint8_t code) { return DLDataType{code, uint8_t(8 * size_of(dtype)), 1}; };
  switch (dtype) {
    case DType::float16:
    case DType::float32:
    case DType::float64:
      return with(kDLFloat);
    case DType::bfloat16:
      return with(kDLBfloat);
    case DType::int8:
    case DType::int32:
    case DType::int64:
      return with(kDLInt);
    case DType::uint8:
      return with(kDLUInt);
    case DType::bool8:
      return with(kDLBool);
  }
  __builtin_unreachable();
}

TensorView view_of(DLTensor tensor, bool is_output, std::optional<int64_t> stand_in) {
  if (tensor.ndim && !tensor.shape) throw ValueError("must have a shape, got NULL");
  if (is_output && stand_in && tensor.ndim == POLYKERN_UNKNOWN) {
    tensor.ndim = 0;
    TensorView wanted = tensor.dtype.bits ? TensorView(tensor) : TensorView();
    wanted.rank = Declaration::kRequested;
    return wanted;
  }
  if (tensor.ndim < 0) throw ValueError(concat("must have an ndim, got ", tensor.ndim));
  std::vector<int64_t> shape(tensor.shape, tensor.shape + tensor.ndim);
  for (int64_t& size : shape) {
    if (size >= 0) continue;
    if (size != POLYKERN_UNKNOWN || !stand_in)
      throw ValueError(concat("must have sizes of at least 0, got ", size));
    size = *stand_in, tensor.strides = nullptr;
  }
  tensor.shape = shape.data();
  return tensor;
}

}  // namespace

std::vector<Bound> read_arguments(const PolykernCall& call, std::span<const Member> members,
                                  std::optional<int64_t> stand_in) {
  if (call.argument_count && !call.arguments)
    throw ValueError(concat(call.name, ": arguments must be an array, got NULL"));
  std::vector<Bound> tensors;
  std::vector<bool> seen(members.size());
  for (const PolykernArgument& argument : std::span(call.arguments, call.argument_count)) {
    const char* name = argument.name ? argument.name : "NULL";
    const auto subject = [&] { return concat(call.name, ": ", name, " "); };
    const auto member = std::ranges::find_if(
        members, [&](const Member& each) { return !std::strcmp(each.parameter.name, name); });
    if (member == members.end()) throw TypeError(subject() + "is not one of its parameters");
    if (seen[member - members.begin()]) throw TypeError(subject() + "must be given only once");
    seen[member - members.begin()] = true;
    if (argument.kind != member->parameter.kind) {
      throw TypeError(concat(subject(), "must be ", name_of(member->parameter.kind), ", got ",
                             name_of(argument.kind)));
    }
    if (!member->tensor) {
      member->set(member->address, argument);
    } else if (argument.value.tensor) {
      try {
        *member->tensor =
            view_of(*argument.value.tensor, argument.kind == POLYKERN_OUTPUT, stand_in);
      } catch (const TypeError& error) {
        throw TypeError(subject() + error.what());
      } catch (const ValueError& error) {
        throw ValueError(subject() + error.what());
      }
      tensors.push_back({member->parameter.name, argument.value.tensor, member->tensor});
    }
  }
  return tensors;
}

void merge_descriptions(const TensorView& first, const TensorView& second, DLTensor& output) {
  const auto agreed = [](int64_t a, int64_t b) { return a == b ? a : POLYKERN_UNKNOWN; };
  output.device = first.device, output.dtype = dlpack_type(first.dtype), output.ndim = first.rank;
  for (int axis = 0; axis < first.rank; ++axis) {
    output.shape[axis] = agreed(first.shape[axis], second.shape[axis]);
    if (output.strides) output.strides[axis] = agreed(first.strides[axis], second.strides[axis]);
  }
}

}  // namespace polykern::c_api

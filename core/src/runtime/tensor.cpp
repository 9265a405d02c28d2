#include "polykern/tensor.h"

#include <algorithm>

#include "polykern/error.h"
#include "runtime/portable.h"
#include "runtime/text.h"

namespace polykern {
namespace {

DType dtype_from(DLDataType type) {
  const auto is = [&](int code, int bits) {
    return type.code == code && type.bits == bits && type.lanes == 1;
  };
  if (is(kDLFloat, 32)) return DType::float32;
  if (is(kDLBfloat, 16)) return DType::bfloat16;
  if (is(kDLFloat, 16)) return DType::float16;
  if (is(kDLFloat, 64)) return DType::float64;
  if (is(kDLInt, 32)) return DType::int32;
  if (is(kDLInt, 64)) return DType::int64;
  if (is(kDLInt, 8)) return DType::int8;
  if (is(kDLUInt, 8)) return DType::uint8;
  if (is(kDLBool, 8)) return DType::bool8;
  const char* kind = type.code == kDLInt       ? "int"
                     : type.code == kDLUInt    ? "uint"
                     : type.code == kDLComplex ? "complex"
                                               : "float";
  throw TypeError(concat("has dtype ", kind, int{type.bits}, ", which no operator takes"));
}

DLDevice device_from(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
      return {kDLCPU, 0};
    case kDLCUDAManaged:
      return {kDLCUDA, device.device_id};
    default:
      return device;
  }
}

void set_layout(TensorView& view, int rank, const int64_t* shape, const int64_t* strides) {
  if (rank > TensorView::kMaxRank) {
    throw ValueError(concat("must have at most ", TensorView::kMaxRank, " dimensions, got ", rank));
  }
  view.rank = rank;
  int64_t contiguous = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = strides ? strides[axis] : contiguous;
    contiguous *= std::max<int64_t>(shape[axis], 1);
  }
}

}  // namespace

TensorView::TensorView(const DLTensor& tensor)
    : data(static_cast<char*>(tensor.data) + tensor.byte_offset),
      device(device_from(tensor.device)),
      dtype(dtype_from(tensor.dtype)) {
  set_layout(*this, tensor.ndim, tensor.shape, tensor.strides);
}

TensorView::TensorView(void* data, DType dtype, std::initializer_list<int64_t> shape,
                       DLDevice device)
    : data(data), device(device_from(device)), dtype(dtype) {
  set_layout(*this, static_cast<int>(shape.size()), shape.begin(), nullptr);
}

void unexpected_dtype(DType dtype) { throw TypeError(concat("no kernel takes ", dtype, " here")); }

}  // namespace polykern

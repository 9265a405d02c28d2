// How the norms' threads share a row, and what both passes do to its runs.
#pragma once

#include "gpu/runs.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "math/scalar_math.cuh"
#include "ops/norm/kernels.h"

namespace polykern::norm {

using namespace gpu;

constexpr int kMostLanes = 512;

enum class Kind { plain, centered, gated };

inline Kind kind_of(const Inputs& in) {
  return in.gate ? Kind::gated : in.centered ? Kind::centered : Kind::plain;
}

/// A thread's runs of a row. The first `Held` stay in registers, and any others are read at each
/// visit. `read(column)` loads one run of every input.
template <class Loaded, int Size, int Held>
class HeldRuns {
 public:
  template <class Read>
  __device__ __forceinline__ void load(int size, const Read& read) {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (column_of(i) < size) held_[i] = read(column_of(i));
    }
  }

  /// Holds `convert(place, column, loaded)` of the runs that `others` holds.
  template <class Other, class Convert>
  __device__ __forceinline__ void take(int size, const HeldRuns<Other, Size, Held>& others,
                                       const Convert& convert) {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (column_of(i) < size) held_[i] = convert(i, column_of(i), others.held_[i]);
    }
  }

  /// Calls `body(place, column, loaded)`, where `place` is `Held` for a run that is not held.
  template <class Read, class Body>
  __device__ __forceinline__ void visit(int size, const Read& read, const Body& body) const {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (column_of(i) < size) body(i, column_of(i), held_[i]);
    }
#pragma unroll 1
    for (int i = Held; column_of(i) < size; ++i) body(Held, column_of(i), read(column_of(i)));
  }

  __device__ __forceinline__ static int column_of(int place) {
    return (place * blockDim.x + threadIdx.x) * Size;
  }

 private:
  template <class, int, int>
  friend class HeldRuns;

  Loaded held_[Held];
};

/// Calls `body` with a pointer to the type of a total beside x's T, or to void if there is none.
template <class T, class Body>
void with_total_type(bool has_total, DType dtype, const Body& body) {
  using Wide = std::conditional_t<kIsAny<T>, T, float>;
  if (!has_total) return body(static_cast<void*>(nullptr));
  dtype == DType::float32 ? body(static_cast<Wide*>(nullptr)) : body(static_cast<T*>(nullptr));
}

struct Scale {
  Parameter weight;
  float offset;

  explicit Scale(const Inputs& in) : weight(in.weight), offset(in.offset) {}

  template <class T, int Size>
  __device__ __forceinline__ void read(int column, float (&values)[Size]) const {
#pragma unroll
    for (float& value : values) value = 0;
    if (weight) weight.read<T>(column, values);
#pragma unroll
    for (float& value : values) value += weight ? offset : 1;
  }
};

__device__ __forceinline__ auto activate_gate(const Inputs& in, float gate) {
  const auto share = math::ScalarActivations::sigmoid(gate);
  return in.gate_activation == Activation::sigmoid
             ? share
             : decltype(share){gate * share.value, share.value + gate * share.slope};
}

}  // namespace polykern::norm

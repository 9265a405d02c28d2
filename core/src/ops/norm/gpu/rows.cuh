// How the norms' threads share a row, and what both passes do to its runs.
#pragma once

#include "gpu/divisor.cuh"
#include "gpu/runs.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "math/scalar_math.cuh"
#include "ops/norm/kernels.h"

namespace polykern::norm {

using namespace gpu;

constexpr int kMostLanes = 512;

enum class Kind { plain, centered, gated, rotated };

inline Kind kind_of(const Inputs& in) {
  return in.rotation.pairs ? Kind::rotated
         : in.gate         ? Kind::gated
         : in.centered     ? Kind::centered
                           : Kind::plain;
}

/// Whether the rotation moves whole runs of `size`.
inline bool has_whole_runs(const Rotation& rotation, int size) {
  return rotation.pairs * (rotation.interleaved ? 2 : 1) % size == 0;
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
  Loaded held_[Held];
};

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

/// Applies a `Rotation` to one row.
template <int Size>
class Rotator {
 public:
  __device__ __forceinline__ Rotator(const Rotation& rotation, const WideDivisor& heads,
                                     int64_t row)
      : rotation_(rotation) {
    heads.split_off(row);
    coefficients_ = rotation.table + row * 4 * rotation.pairs;
  }

  /// Where the run's partners are. A run with none, or that holds its own, gets itself.
  __device__ __forceinline__ int partner_of(int column) const {
    const int pairs = rotation_.pairs;
    if (column >= 2 * pairs) return column;
    if (rotation_.interleaved) return column ^ (Size == 1);
    return column < pairs ? column + pairs : column - pairs;
  }

  __device__ __forceinline__ void rotate(int column, float (&values)[Size],
                                         const float (&partners)[Size]) const {
    if (column >= 2 * rotation_.pairs) return;
    constexpr int kPack = lesser(Size, 4);
    float own[Size], other[Size];
#pragma unroll
    for (int i = 0; i < Size; i += kPack) {
      Pack<float, kPack>::load(coefficients_ + column + i).unpack(own + i);
      Pack<float, kPack>::load(coefficients_ + 2 * rotation_.pairs + column + i).unpack(other + i);
    }
#pragma unroll
    for (int i = 0; i < Size; ++i)
      values[i] = values[i] * own[i] +
                  (rotation_.interleaved ? partners[(i ^ 1) % Size] : partners[i]) * other[i];
  }

 private:
  const Rotation& rotation_;
  const float* coefficients_;
};

__device__ __forceinline__ auto activate_gate(const Inputs& in, float gate) {
  const auto share = math::ScalarActivations::sigmoid(gate);
  return in.gate_activation == Activation::sigmoid
             ? share
             : decltype(share){gate * share.value, share.value + gate * share.slope};
}

}  // namespace polykern::norm

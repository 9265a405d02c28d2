// The gate's epilogues on the CPU. Each takes `count` of the F columns from `first` on, for a block
// whose rows of results are twice `count` apart.
#pragma once

#include "cpu/rows.h"
#include "math/vector_math.h"
#include "ops/experts/gating.h"

namespace polykern::experts {
namespace {

using namespace cpu;

/// Rows of one expert.
struct Block {
  int expert, first, count;
};

/// An empty tensor stays null.
template <int Rank>
POLYKERN_INLINE Strided<Rank> moved(Strided<Rank> tensor, int64_t offset) {
  if (tensor) tensor.data = static_cast<char*>(tensor.data) + offset * size_of(tensor.dtype);
  return tensor;
}

/// The two views of a row that holds `width` gates and as many ups.
struct GatesAndUps {
  Strided<1> gates, ups;

  template <int Rank>
  GatesAndUps(const Strided<Rank>& tensor, int64_t row, int width, bool interleaved) {
    const int64_t stride = tensor.inner_stride();
    gates.data = moved(tensor, row).data, gates.dtype = tensor.dtype;
    gates.strides[0] = interleaved ? 2 * stride : stride;
    ups = moved(gates, interleaved ? stride : width * stride);
  }

  template <class R>
  POLYKERN_INLINE void read(int column, int lanes, Vec<R>& gate, Vec<R>& up) const {
    gate = load_any<R>(gates, gates.offset(column), lanes);
    up = load_any<R>(ups, ups.offset(column), lanes);
  }

  template <class V>
  POLYKERN_INLINE void write(int column, int lanes, V gate, V up) const {
    store_any(gates, gates.offset(column), lanes, gate);
    store_any(ups, ups.offset(column), lanes, up);
  }
};

POLYKERN_INLINE GatesAndUps preactivation_of(const Product& pass, int row) {
  const int64_t offset =
      pass.preactivation.offset(pass.sources.tokens[row], pass.sources.choices[row], 0);
  return {pass.preactivation, offset, pass.width(), pass.gate.interleaved};
}

template <class R>
void finish_gate(const Product& pass, const Block& block, int first, int count, R* results) {
  const Gating<math::VectorMath<R>> gating(pass.gate);
  const RowsView all(results, kRealDType<R>, block.count, 2 * count, 2 * count);
  for (int row = block.first; row < block.first + block.count; ++row) {
    const GatesAndUps found(all.elements, all.offset(row - block.first), count,
                            pass.gate.interleaved);
    const GatesAndUps kept = preactivation_of(pass, row);
    for (int i = 0; i < count; i += kLanes<R>) {
      const int lanes = lanes_for<R>(count - i);
      Vec<R> gate, up;
      found.read<R>(i, lanes, gate, up);
      gating.mark(gate, up);
      if (pass.preactivation) kept.write(first + i, lanes, gate, up);
      store_any(pass.out, pass.out.offset(row, first + i), lanes, gating(gate, up).value);
    }
  }
}

template <class R>
void finish_gate_backward(const Product& pass, const Block& block, int first, int count,
                          const R* results) {
  const Gating<math::VectorMath<R>> gating(pass.gate);
  const int64_t spans = ceil_div(pass.width(), kDotSpan);
  for (int row = block.first; row < block.first + block.count; ++row, results += 2 * count) {
    const GatesAndUps kept = preactivation_of(pass, row);
    const GatesAndUps grads(pass.out, pass.out.offset(row, 0), pass.width(), pass.gate.interleaved);
    const R weight = load_one(pass.sources.weights, pass.sources.weight_offset(row));
    for (int span = 0; span < count; span += kDotSpan) {
      Vec<R> dot{};
      for (int i = span; i < lesser(count, span + kDotSpan); i += kLanes<R>) {
        const int lanes = lanes_for<R>(count - i), column = first + i;
        Vec<R> gate, up;
        kept.read<R>(column, lanes, gate, up);
        const auto hidden = gating(gate, up);
        const Vec<R> unweighted = load(results + i, 1, lanes), grad = unweighted * weight;
        dot += unweighted * hidden.value;
        grads.write(column, lanes, grad * hidden.by_gate, grad * hidden.by_up);
        if (pass.weighted)
          store_any(pass.weighted, pass.weighted.offset(row, column), lanes, hidden.value * weight);
      }
      static_cast<R*>(pass.dots)[row * spans + (first + span) / kDotSpan] = sum_of_lanes(dot);
    }
  }
}

}  // namespace
}  // namespace polykern::experts

// Reads the tokens of one head for the CPU kernels, with the norms and gates applied.
#pragma once

#include "cpu/padding.h"
#include "cpu/rows.h"
#include "math/reductions.h"
#include "math/vector_math.h"
#include "ops/kda/formulas.h"
#include "ops/kda/kernels.h"

namespace polykern::kda {
namespace {

using namespace cpu;

POLYKERN_INLINE int threads_for_pass(const Context& context, const Inputs& in) {
  const int64_t steps = in.sequences.rows * in.sequences.length + in.sequences.count;
  return threads_for(context, steps * in.value_heads * in.key_size * in.value_size / 4);
}

/// Here a sequence with no row in the pool of states is padding too.
[[maybe_unused]] void zero_padding(const Context& context, const Inputs& in,
                                   const Strided<4>& tensor, int heads, int size) {
  if (!in.may_have_padding()) return;
  cpu::zero_padding(context, in.sequences, tensor, heads, size,
                    [&](int64_t row, int64_t step) { return in.is_padding(row, step); });
}

/// Rows are a little over the largest head, so that they don't all share a few cache sets.
template <class R>
constexpr int kPitch = kKdaMaxHeadSize + 64 / sizeof(R);

template <class R>
using Row = R[kPitch<R>];

template <class R>
POLYKERN_INLINE void add_to(R* sum, Vec<R> term) {
  store(sum, load(sum) + term);
}

template <class R>
class TokenReader {
  using V = Vec<R>;

 public:
  using Math = Formulas<math::VectorMath<R>>;

  /// Having read a step, it will soon read the one that is `ahead` of it.
  TokenReader(const Inputs& in, int64_t sequence, int head, int ahead)
      : in(in),
        steps(in.span(sequence)),
        row(in.sequences.row_of(sequence)),
        head(head),
        ahead_(ahead) {
    if (in.log_rate) rate_ = __builtin_exp(load_one(in.log_rate, in.log_rate.offset(head)));
    if (in.gate_bias) read_row(in.gate_bias, in.gate_bias.offset(head, 0), gate_channels(), bias_);
  }

  /// A head's rows lie too far apart for the hardware to see the next ones coming.
  void read(const Strided<4>& tensor, int64_t step, int own_head, int first, int size,
            R* to) const {
    const int64_t offset = tensor.offset(row, step, own_head, first), soon = step + ahead_;
    if (tensor.inner_stride() == 1 && soon >= steps.begin && soon < steps.end) {
      const int64_t bytes = size_of(tensor.dtype);
      const char* next =
          static_cast<const char*>(tensor.data) + (offset + ahead_ * tensor.strides[1]) * bytes;
      for (int i = 0; i < size * bytes; i += 64) __builtin_prefetch(next + i, 0, 2);
    }
    read_row(tensor, offset, size, to);
  }

  /// Of q or k. Returns what the L2 norm multiplied it by.
  R read_normalised(const Strided<4>& tensor, int64_t step, R* to) const {
    read(tensor, step, head / in.group, 0, in.key_size, to);
    if (!in.l2norm) return 1;
    const R factor = 1 / __builtin_sqrt(dot(to, to, in.key_size) + kNormEpsilon);
    for (int i = 0; i < in.key_size; i += kLanes<R>) store(to + i, load(to + i) * factor);
    return factor;
  }

  /// Also adds the decay's logarithm to `log_sum`.
  void read_decay(int64_t step, R* to, R* log_sum) const {
    for_each_gate(step, [&](int first, const auto& gated) {
      const V log_decay = in.gate_per_head ? splat<V>(gated.log_decay[0]) : gated.log_decay;
      const V decay = math::VectorMath<R>::exp(log_decay);
      for (int i = first; i < (in.gate_per_head ? in.key_size : first + 1); i += kLanes<R>)
        store(to + i, decay), add_to(log_sum + i, log_decay);
    });
  }

  /// With its derivative by the input.
  void read_beta(int64_t step, R& beta, R& slope) const {
    beta = load_one(in.beta, in.beta.offset(row, step, head)), slope = 1;
    if (in.beta_sigmoid) {
      const auto share = Math::sigmoid(splat<V>(beta));
      beta = share.value[0], slope = share.slope[0];
    }
    beta *= in.beta_scale, slope *= in.beta_scale;
  }

  int gate_channels() const { return in.gate_per_head ? 1 : in.key_size; }

  /// Calls `body(channel, gated)` for each vector of a step's gates.
  template <class Body>
  POLYKERN_INLINE void for_each_gate(int64_t step, const Body& body) const {
    alignas(64) Row<R> gates;
    read(in.g, step, head, 0, gate_channels(), gates);
    with_gate(in.gate, [&](auto gate) {
      for (int i = 0, end = gate_channels(); i < end; i += kLanes<R>) {
        const V z = load(gates + i) + load(bias_ + i);
        body(i, Math::template gate<gate()>(z, rate_, in.lower_bound));
      }
    });
  }

  const Inputs& in;
  const Span steps;
  const int64_t row;
  const int head;

 private:
  const int ahead_;
  R rate_ = 1;
  Row<R> bias_ = {};
};

}  // namespace
}  // namespace polykern::kda

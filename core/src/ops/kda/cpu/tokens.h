// Reads a few tokens of one head for the CPU kernels, with the norms and gates applied.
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
using Row = R[kKdaMaxHeadSize + 64 / sizeof(R)];

template <class R>
struct alignas(64) Token {
  Row<R> q, k, decay, v;
  R q_factor, k_factor;  // What the L2 norm multiplied them by.
  R beta, beta_slope;
};

template <class R>
class TokenReader {
  using V = Vec<R>;
  using Math = Formulas<math::VectorMath<R>>;

 public:
  TokenReader(const Inputs& in, int64_t sequence, int head)
      : steps(in.span(sequence)), row(in.sequences.row_of(sequence)), in_(in), head_(head) {
    if (in.log_rate) rate_ = __builtin_exp(load_one(in.log_rate, in.log_rate.offset(head)));
    if (in.gate_bias) read_row(in.gate_bias, in.gate_bias.offset(head, 0), in.key_size, bias_);
  }

  void read(int64_t step, Token<R>& token) const {
    token.q_factor = read_normalised(in_.q, step, token.q);
    token.k_factor = read_normalised(in_.k, step, token.k);
    read_row(in_.v, in_.v.offset(row, step, head_, 0), in_.value_size, token.v);
    for_each_gate(step, in_.key_size, [&](int i, const auto& gated) {
      store(token.decay + i, Math::lasting_decay(gated.log_decay, step - steps.begin));
    });

    R beta = load_one(in_.beta, in_.beta.offset(row, step, head_)), slope = 1;
    if (in_.beta_sigmoid) {
      const auto share = Math::sigmoid(splat<V>(beta));
      beta = share.value[0], slope = share.slope[0];
    }
    token.beta = beta * in_.beta_scale;
    token.beta_slope = slope * in_.beta_scale;
  }

  /// Calls `body(channel, gated)` for each vector of the first `channels`.
  template <class Body>
  POLYKERN_INLINE void for_each_gate(int64_t step, int channels, const Body& body) const {
    with_gate(in_.gate, [&](auto gate) {
      for (int i = 0; i < channels; i += kLanes<R>) {
        const V g =
            load_any<R>(in_.g, in_.g.offset(row, step, head_, i), lanes_for<R>(channels - i));
        body(i, Math::template gate<gate()>(g + load(bias_ + i), rate_, in_.lower_bound));
      }
    });
  }

  const Span steps;
  const int64_t row;

 private:
  R read_normalised(const Strided<4>& tensor, int64_t step, R* to) const {
    read_row(tensor, tensor.offset(row, step, head_ / in_.group, 0), in_.key_size, to);
    if (!in_.l2norm) return 1;
    const R factor = 1 / __builtin_sqrt(dot(to, to, in_.key_size) + kNormEpsilon);
    for (int i = 0; i < in_.key_size; i += kLanes<R>) store(to + i, load(to + i) * factor);
    return factor;
  }

  const Inputs& in_;
  int head_;
  R rate_ = 1;
  Row<R> bias_ = {};
};

}  // namespace
}  // namespace polykern::kda

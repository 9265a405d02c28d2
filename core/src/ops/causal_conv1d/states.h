// What happens at the ends of sequences, for the CPU and the GPU alike. It runs after the main
// kernels.
//
// `Lanes` reads and writes some neighbouring channels as one value of `Math`.
#pragma once

#include "math/activations.h"
#include "ops/causal_conv1d/kernels.h"

namespace polykern::causal_conv1d {

/// A sequence's input at a step, which before its first comes from the state.
template <class Lanes>
POLYKERN_KERNEL_INLINE auto input_at(const Inputs& in, int64_t sequence, const Span& steps,
                                     int64_t step, const Lanes& lanes) {
  if (step >= steps.begin) return lanes.read(in.x, in.sequences.row_of(sequence), step);
  const int64_t age = step - steps.begin + in.kept;
  return in.initial_state && age >= 0 ? lanes.read(in.initial_state, in.state_row(sequence), age)
                                      : typename Lanes::Math::V{};
}

/// It may overwrite the initial state, since it never reads an age that it has written.
template <class Lanes>
POLYKERN_KERNEL_INLINE void finish_sequence(const Forward& pass, int64_t sequence,
                                            const Lanes& lanes) {
  const int64_t row = pass.state_row(sequence);
  const Span steps = pass.span(sequence);
  for (int64_t age = 0; age < pass.kept && row >= 0 && pass.final_state; ++age)
    lanes.write(pass.final_state, row, age,
                input_at(pass, sequence, steps, steps.end - pass.kept + age, lanes));
}

/// Passes the final state's gradient on, and finds the initial state's.
template <class Lanes>
POLYKERN_KERNEL_INLINE void finish_sequence(const Backward& pass, int64_t sequence,
                                            const Lanes& lanes) {
  using V = typename Lanes::Math::V;
  const int64_t row = pass.sequences.row_of(sequence);
  const Span steps = pass.span(sequence);
  const int64_t length = steps.end - steps.begin;
  const int ages = pass.width - 1;
  for (int age = greater<int64_t>(ages - length, 0); age < ages && pass.grad_final_state; ++age) {
    const int64_t step = steps.end - ages + age;
    lanes.write(
        pass.grad_x, row, step,
        lanes.read(pass.grad_x, row, step) + lanes.read(pass.grad_final_state, sequence, age));
  }
  if (!pass.grad_initial_state) return;

  V grads[kCausalConv1dMaxWidth - 1];  // Of the first steps, before their activation.
  for (int i = 0; i < ages && i < length; ++i) {
    grads[i] = lanes.read(pass.grad_y, row, steps.begin + i);
    if (!pass.silu) continue;
    V sum = lanes.bias(pass);
    for (int tap = 0; tap <= ages; ++tap)
      sum += lanes.weight(pass, tap) *
             input_at(pass, sequence, steps, steps.begin + i - ages + tap, lanes);
    grads[i] *= math::Activations<typename Lanes::Math>::with_slope(sum, Activation::silu).slope;
  }
  for (int age = 0; age < ages; ++age) {
    V sum = pass.grad_final_state && age >= length
                ? lanes.read(pass.grad_final_state, sequence, age - length)
                : V{};
    for (int i = 0; i <= age && i < length; ++i) sum += lanes.weight(pass, age - i) * grads[i];
    lanes.write(pass.grad_initial_state, sequence, age, sum);
  }
}

}  // namespace polykern::causal_conv1d

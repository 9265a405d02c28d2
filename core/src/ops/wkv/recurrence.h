// The arithmetic of wkv, once for every back end. `Math` supplies the value type (a float on the
// GPU, a vector on the CPU) and its elementary functions. docs/wkv.md derives the formulas.
#pragma once

#include <limits>

#include "runtime/portable.h"

namespace polykern::wkv {

/// The past as the sums a * e^p and b * e^p, with p = key + age * w. `key` is the key that weighs
/// most and `age` counts the steps since. Keeping them apart means that no decay is rounded away
/// beside a large key, and that rounding does not build up over a long memory.
template <class V>
struct State {
  V a, b, key, age;
};

/// The (a, b, p) that callers hold, or a gradient for it.
template <class V>
struct Triple {
  V a, b, p;
};

/// What the backward pass notes about a step on its way forward.
template <class V>
struct Step {
  V signed_weight;  // The lesser of the update's two weights; negative if the past's was 1.
  V v, y;
  V past_pull, own_pull;  // grad_y times the weight in y of the state, and of the step itself.
};

/// What a run of steps does to the gradient of the state: it scales the one that comes in from
/// later steps, then adds `added`. A scale of -1 stands for 1, with p's gradient passing too.
template <class V>
struct Transfer {
  Triple<V> added;
  V scale;
};

/// The gradients of w and u, and the derivative by w of a and b since the last `settle`. Those
/// are relative to the leading key, so one that outweighs the rest adds no large terms that cancel.
template <class V>
struct ParameterGrads {
  V w, u, a_by_w, b_by_w;
};

template <class Math>
struct Recurrence {
  using V = typename Math::Value;
  using Scalar = typename Math::Scalar;

  V w, u;

  POLYKERN_KERNEL_INLINE static Recurrence of(V time_decay, V time_first, bool decay_is_w) {
    // w stays finite, so that an age of 0 times w is 0. Any decay this strong is total.
    const V most = constant(sizeof(Scalar) == 4 ? 88 : 709), lowest = empty().key;
    if (decay_is_w) return {time_decay < lowest ? lowest : time_decay, time_first};
    return {-Math::exp(time_decay > most ? most : time_decay), time_first};
  }

  POLYKERN_KERNEL_INLINE static State<V> empty() {
    return {V{}, V{}, constant(std::numeric_limits<Scalar>::lowest()), V{}};
  }

  POLYKERN_KERNEL_INLINE static Triple<V> empty_triple() { return {V{}, V{}, constant(-1e38)}; }

  POLYKERN_KERNEL_INLINE static State<V> open(const Triple<V>& held) {
    const auto is_empty = held.b == V{};
    return {is_empty ? V{} : held.a, held.b, is_empty ? empty().key : held.p, V{}};
  }

  POLYKERN_KERNEL_INLINE Triple<V> close(const State<V>& state) const {
    const auto [p, scale] = rounded_exponent(state);
    return {state.a * scale, state.b * scale, state.b == V{} ? empty_triple().p : p};
  }

  POLYKERN_KERNEL_INLINE void advance(State<V>& state, V k, V v) const {
    absorb(state, weigh(lead(state, k) + w), k, v);
  }

  /// Returns y and advances.
  POLYKERN_KERNEL_INLINE V step(State<V>& state, V k, V v) const {
    const V ahead = lead(state, k);
    const Weights mix = weigh(ahead - u);
    const V y = (mix.past * state.a + mix.own * v) * normaliser(state, mix);
    absorb(state, weigh(ahead + w), k, v);
    return y;
  }

  /// The state after `earlier` and then `steps` more steps, which alone would leave `later`.
  POLYKERN_KERNEL_INLINE State<V> join(const State<V>& earlier, const State<V>& later,
                                       Scalar steps) const {
    const V age = earlier.age + steps;
    const Weights mix = weigh((age - later.age) * w + (earlier.key - later.key));
    const auto kept = mix.lead > V{};
    return {mix.past * earlier.a + mix.own * later.a, mix.past * earlier.b + mix.own * later.b,
            kept ? earlier.key : later.key, kept ? age : later.age};
  }

  /// The forward half of the backward pass: advances, and notes what `unwind` needs.
  POLYKERN_KERNEL_INLINE Step<V> record(State<V>& state, ParameterGrads<V>& grads, V k, V v,
                                        V grad_y) const {
    const V ahead = lead(state, k);
    const Weights mix = weigh(ahead - u);
    const V norm = normaliser(state, mix);
    const V y = (mix.past * state.a + mix.own * v) * norm;
    const V past_pull = grad_y * norm * mix.past, own_pull = grad_y * norm * mix.own;
    // This is own_pull * (v - y), in a form that does not cancel when y is close to v.
    const V by_bonus = own_pull * (mix.past * norm) * (v * state.b - state.a);
    grads.u += by_bonus;
    grads.w += past_pull * (grads.a_by_w - y * grads.b_by_w) - state.age * by_bonus;

    const Weights update = weigh(ahead + w);
    const auto kept = update.lead > V{};
    const V signed_weight = kept ? -update.own : update.past;
    const V slope = (state.age + 1) * signed_weight;
    grads.a_by_w = update.past * grads.a_by_w + slope * (kept ? v : state.a);
    grads.b_by_w = update.past * grads.b_by_w + slope * (kept ? constant(1) : state.b);
    absorb(state, update, k, v);
    return {signed_weight, v, y, past_pull, own_pull};
  }

  /// The next steps are replayed from a copy of `state` that was rounded differently. Where two
  /// keys tie, it may have the other one leading, whose age is `next_age`.
  POLYKERN_KERNEL_INLINE static void hand_over(ParameterGrads<V>& grads, const State<V>& state,
                                               V next_age) {
    grads.a_by_w += (state.age - next_age) * state.a;
    grads.b_by_w += (state.age - next_age) * state.b;
  }

  /// Ends a run of `record` calls, given the gradient of the state that they left.
  POLYKERN_KERNEL_INLINE static void settle(ParameterGrads<V>& grads, const Triple<V>& adjoint) {
    grads.w += adjoint.a * grads.a_by_w + adjoint.b * grads.b_by_w;
    grads.a_by_w = grads.b_by_w = V{};
  }

  /// Moves the gradient of the state back over one step.
  POLYKERN_KERNEL_INLINE static void move_back(Triple<V>& adjoint, const Step<V>& step) {
    const auto kept = Math::sign_bit(step.signed_weight);
    const V past = kept ? constant(1) : step.signed_weight;
    adjoint = {past * adjoint.a + step.past_pull, past * adjoint.b - step.past_pull * step.y,
               kept ? adjoint.p : V{}};
  }

  /// Likewise, and gives that step's gradients.
  POLYKERN_KERNEL_INLINE static void unwind(Triple<V>& adjoint, const Step<V>& step, V& grad_k,
                                            V& grad_v) {
    const auto kept = Math::sign_bit(step.signed_weight);
    const V own = kept ? -step.signed_weight : constant(1);
    grad_v = own * adjoint.a + step.own_pull;
    grad_k = own * (adjoint.a * step.v + adjoint.b) +
             (step.own_pull * (step.v - step.y) + (kept ? V{} : adjoint.p));
    move_back(adjoint, step);
  }

  POLYKERN_KERNEL_INLINE static Transfer<V> no_transfer() { return {{}, constant(-1)}; }

  /// Extends a transfer back over one step.
  POLYKERN_KERNEL_INLINE static void extend(Transfer<V>& transfer, const Step<V>& step) {
    move_back(transfer.added, step);
    transfer.scale = chain(transfer.scale, step.signed_weight);
  }

  POLYKERN_KERNEL_INLINE static Transfer<V> join(const Transfer<V>& later,
                                                 const Transfer<V>& earlier) {
    const V scale = Math::abs(earlier.scale);
    const V passed = Math::sign_bit(earlier.scale) ? later.added.p : V{};
    return {{scale * later.added.a + earlier.added.a, scale * later.added.b + earlier.added.b,
             passed + earlier.added.p},
            chain(later.scale, earlier.scale)};
  }

  /// The gradient of `close`. What is left for p, once a and b are held fixed, belongs to the key
  /// that p came from, and travels back until it meets it.
  POLYKERN_KERNEL_INLINE Triple<V> close_backward(const State<V>& state, const Triple<V>& grad,
                                                  ParameterGrads<V>& grads) const {
    const V scale = rounded_exponent(state).scale;
    const V a = grad.a * scale, b = grad.b * scale;
    grads.w += state.b == V{} ? V{} : grad.p * state.age;
    return {a, b, grad.p - (a * state.a + b * state.b)};
  }

  POLYKERN_KERNEL_INLINE static Triple<V> open_backward(const Triple<V>& held,
                                                        const Triple<V>& adjoint) {
    const auto is_empty = held.b == V{};
    return {is_empty ? V{} : adjoint.a, is_empty ? V{} : adjoint.b,
            is_empty ? V{} : adjoint.a * held.a + adjoint.b * held.b + adjoint.p};
  }

 private:
  /// Weights in the ratio e^lead to 1, the greater of them being 1.
  struct Weights {
    V lead, past, own;
  };

  struct Exponent {
    V p, scale;
  };

  POLYKERN_KERNEL_INLINE static V constant(Scalar value) { return value - V{}; }

  /// p - k.
  POLYKERN_KERNEL_INLINE V lead(const State<V>& state, V k) const {
    return state.age * w + (state.key - k);
  }

  POLYKERN_KERNEL_INLINE static Weights weigh(V lead) {
    const V lesser = Math::exp_of_negative(-Math::abs(lead));
    const auto past_leads = lead > V{};
    return {lead, past_leads ? constant(1) : lesser, past_leads ? lesser : constant(1)};
  }

  /// One over the sum of the weights. That is 0 while every key has been -inf, and y is then 0.
  POLYKERN_KERNEL_INLINE static V normaliser(const State<V>& state, const Weights& mix) {
    const V total = mix.past * state.b + mix.own;
    return total == V{} ? V{} : Math::reciprocal(total);
  }

  POLYKERN_KERNEL_INLINE static void absorb(State<V>& state, const Weights& update, V k, V v) {
    const auto kept = update.lead > V{};
    state = {update.past * state.a + update.own * v, update.past * state.b + update.own,
             kept ? state.key : k, kept ? state.age + 1 : V{}};
  }

  POLYKERN_KERNEL_INLINE static V chain(V later, V earlier) {
    return Math::sign_bit(earlier) ? later : Math::abs(later) * earlier;
  }

  /// p as one number, and the factor for a and b that makes up for its rounding. Over many calls
  /// those factors add up, so a b that has drifted far is steered back, and never reaches 0 or inf.
  POLYKERN_KERNEL_INLINE Exponent rounded_exponent(const State<V>& state) const {
    const auto tiny = state.b<constant(1e-4), huge = state.b> constant(1e12);
    const V decay = state.age * w;
    const V p = state.key + (decay + (tiny ? constant(-8) : huge ? constant(8) : V{}));
    const V error = (state.key - p) + decay;
    const V least = tiny ? V{} : constant(-20), most = huge ? V{} : constant(20);
    return {p, Math::exp(error > least ? (error < most ? error : most) : least)};
  }
};

}  // namespace polykern::wkv

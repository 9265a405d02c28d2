// The router's kernels, and the arguments in the compact form that they read.
#pragma once

#include "polykern/ops/moe.h"
#include "polykern/ops/routing.h"
#include "runtime/faults.h"
#include "runtime/isa.h"

namespace polykern::routing {

struct Scores {
  Strided<2> logits;
  int64_t tokens;
  int count, k;
  bool softmax, normalize;
  double scale;

  Scores(const MoeRouteInputs& op, int k);

  /// What the chosen scores are divided by, given their sum.
  template <class R>
  POLYKERN_INLINE R divisor(R sum) const {
    return normalize ? sum + R(1e-20) : 1;
  }
};

struct Forward : Scores {
  Strided<1> bias;
  int groups, top_groups, group_k;
  void* weights;
  int32_t* experts;

  explicit Forward(const MoeRoute& op);

  /// They rank as the scores do, and still differ where those have rounded to 0 or 1.
  POLYKERN_INLINE bool ranks_logits() const { return !bias && top_groups == groups; }
};

struct Backward : Scores {
  Strided<2> experts, grad_weights, grad_logits;
  Faults faults;

  explicit Backward(const MoeRouteBackward& op);

  // `mean` is the sum over a token's choices of each one's gradient times its share, which is its
  // score over the divisor.

  template <class R>
  POLYKERN_INLINE R of_other(R score, R mean) const {
    return softmax && !normalize ? -R(scale) * mean * score : 0;
  }

  template <class R>
  POLYKERN_INLINE R of_chosen(R score, R share, R grad, R mean) const {
    return R(scale) * share * (softmax || normalize ? grad - mean : grad) *
           (softmax ? 1 : 1 - score);
  }
};

template <Isa>
void run_cpu(const Forward& pass, const Context& context);
template <Isa>
void run_cpu(const Backward& pass, const Context& context);
void run_gpu(const Forward& pass, const Context& context);
void run_gpu(const Backward& pass, const Context& context);

}  // namespace polykern::routing

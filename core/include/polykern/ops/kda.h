#pragma once

#include <optional>

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

inline constexpr int kKdaMaxHeadSize = 256;
inline constexpr int kKdaMaxDrafts = 16;

/// How g becomes a log decay. z is g + dt_bias, and A is exp(A_log).
enum KdaGate : int64_t {
  kKdaGateLog,       ///< g itself.
  kKdaGateSoftplus,  ///< -A * softplus(z).
  kKdaGateSigmoid,   ///< lower_bound * sigmoid(A * z).
};

/// What every form of Kimi Delta Attention reads. Packed tensors may leave out B. States are
/// float32, or float64 beside float64 queries. N is the number of sequences.
struct KdaInputs {
  Input q, k;                   ///< [B,T,H,K].
  Input v;                      ///< [B,T,HV,V]. H divides HV.
  Input g;                      ///< [B,T,HV,K], or [B,T,HV] for one gate a head.
  Input beta;                   ///< [B,T,HV].
  OptionalInput A_log;          ///< [HV].
  OptionalInput dt_bias;        ///< [HV*K], or [HV] for one gate a head.
  OptionalInput cu_seqlens;     ///< [N+1] offsets of packed sequences.
  std::optional<double> scale;  ///< Of q. By default 1 / sqrt(K).
  bool l2norm = false;          ///< Normalise q and k.
  int64_t gate = kKdaGateLog;
  std::optional<double> lower_bound;
  bool beta_sigmoid = false;
  double beta_scale = 1;       ///< Multiplies beta, after any sigmoid.
  bool state_v_first = false;  ///< States are [N,HV,V,K], not [N,HV,K,V].
};

#define POLYKERN_KDA_OPERATOR(name, ...)                                                     \
  POLYKERN_OPERATOR(name, q, k, v, g, beta, A_log, dt_bias, cu_seqlens, scale, l2norm, gate, \
                    lower_bound, beta_sigmoid, beta_scale, state_v_first, __VA_ARGS__)

struct Kda : KdaInputs {
  using Backward = struct KdaBackward;

  OptionalInput initial_state;
  OptionalInput valid;  ///< [B,2]: the first step and the end of each padded row.
  Output out;           ///< Like v.
  OptionalOutput final_state;

  POLYKERN_KDA_OPERATOR("kda", initial_state, valid, out, final_state)
};

struct KdaDecode : KdaInputs {
  Output state;                 ///< A pool of states, which is read and updated.
  OptionalInput state_indices;  ///< [N] distinct rows of the pool. -1 marks padding.
  Output out;
  OptionalInput valid;
  /// [N,D] further rows of the pool, which get the state after each of the first D steps, or -1.
  OptionalInput draft_indices;

  POLYKERN_KDA_OPERATOR("kda_decode", state, state_indices, out, valid, draft_indices)
};

/// Needs nothing that the forward pass computed.
struct KdaBackward : KdaInputs {
  OptionalInput initial_state, valid;
  Input grad_out;
  OptionalInput grad_final_state;
  Output grad_q, grad_k, grad_v, grad_g, grad_beta;
  OptionalOutput grad_A_log, grad_dt_bias, grad_initial_state;

  KdaBackward() = default;
  KdaBackward(const Kda& forward) : KdaBackward(forward, forward.initial_state, forward.valid) {}
  KdaBackward(const KdaInputs& inputs, const TensorView& initial_state, const TensorView& valid,
              const TensorView& grad_out = {}, const TensorView& grad_final_state = {})
      : KdaInputs(inputs),
        initial_state(initial_state),
        valid(valid),
        grad_out(grad_out),
        grad_final_state(grad_final_state) {}

  POLYKERN_KDA_OPERATOR("kda_backward", initial_state, valid, grad_out, grad_final_state, grad_q,
                        grad_k, grad_v, grad_g, grad_beta, grad_A_log, grad_dt_bias,
                        grad_initial_state)
};

#undef POLYKERN_KDA_OPERATOR

}  // namespace POLYKERN_PUBLIC polykern

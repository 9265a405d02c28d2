#include "ops/wkv/kernels.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

/// The sizes that a call's tensors must agree on.
class WkvChecks {
 public:
  WkvChecks(const WkvInputs& op, const Checks& checks)
      : checks_(checks), accumulator_(accumulator_of(op.k.dtype)) {
    if (op.cu_seqlens) {
      checks.rank(op.k, 2, 3, "[total,C] or [1,total,C]");
    } else {
      checks.rank(op.k, 3, 3, "[B,T,C], or [total,C] with cu_seqlens");
    }
    checks.floating(op.k);
    checks.like(op.v, op.k);
    rows_ = op.k.size(-3);
    length_ = op.k.size(-2);
    channels_ = op.k.size(-1);
    for (const TensorView* parameter : {&op.time_decay, &op.time_first}) {
      checks.floating(*parameter);
      checks.shape(*parameter, {channels_}, "[C]");
    }
    sequences_ = check_sequences(checks, op.k, rows_, length_, op.cu_seqlens, op.valid).count;
    state(op.state);
  }

  void state(const TensorView& view) const {
    checks_.shape(view, {sequences_, 3, channels_}, "[N,3,C]");
    checks_.dtype(view, accumulator_);
  }

  void checkpoints(const TensorView& view) const {
    checks_.dense(view, accumulator_, {rows_, length_ / kWkvCheckpointSteps, 4, channels_},
                  "[B,T/64,4,C]");
  }

  void parameter_grad(const TensorView& view, bool by_row) const {
    checks_.floating(view);
    if (by_row) return checks_.shape(view, {sequences_, channels_}, "[B,C]");
    checks_.shape(view, {channels_}, "[C]");
  }

 private:
  const Checks& checks_;
  DType accumulator_;
  int64_t rows_, length_, channels_, sequences_;
};

}  // namespace

template <>
void check(const Wkv& op, Checks& checks) {
  const WkvChecks sizes(op, checks);
  checks.like(op.y, op.k);
  sizes.state(op.final_state);
  sizes.checkpoints(op.checkpoints);
}

template <>
void check(const WkvBackward& op, Checks& checks) {
  const WkvChecks sizes(op, checks);
  sizes.checkpoints(op.checkpoints);
  checks.like(op.grad_y, op.k);
  checks.like(op.grad_k, op.k);
  checks.like(op.grad_v, op.k);
  sizes.state(op.grad_final_state);
  sizes.state(op.grad_state);
  const bool by_row = op.grad_time_decay.rank == 2 && !op.cu_seqlens;
  sizes.parameter_grad(op.grad_time_decay, by_row);
  sizes.parameter_grad(op.grad_time_first, by_row);
}

POLYKERN_PLAN(Wkv, "gpu_scan", wkv::forward_gpu, wkv::forward_cpu);
POLYKERN_PLAN(WkvBackward, "gpu_scan", wkv::backward_gpu, wkv::backward_cpu);

}  // namespace polykern

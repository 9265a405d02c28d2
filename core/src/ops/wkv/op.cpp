#include "ops/wkv/kernels.h"
#include "runtime/kernel.h"
#include "runtime/sequence_checks.h"

namespace polykern {

template <>
void check(const Wkv& op, Checks& checks) {
  check_sequences(checks, op.k.size(-2), op.cu_seqlens, op.valid);
}

template <>
void check(const WkvBackward& op, Checks& checks) {
  check_sequences(checks, op.k.size(-2), op.cu_seqlens, op.valid);
}

POLYKERN_PLAN(Wkv, "gpu_scan", wkv::forward_gpu, wkv::forward_cpu);
POLYKERN_PLAN(WkvBackward, "gpu_scan", wkv::backward_gpu, wkv::backward_cpu);

}  // namespace polykern

// gradients_by_head.cuh for bfloat16 heads of 128, with a whole stretch in shared memory.
#include "ops/kda/gpu/tensor_cores/gradients_by_head.cuh"
#include "ops/kda/sm90/whole_contraction.cuh"

namespace polykern::kda::tensor_cores {

void start_whole_gradients_by_head(const Context& context, const Job& job) {
  launch_gradients_by_head<WholeContraction>(context, job);
}

}  // namespace polykern::kda::tensor_cores

// Queues the stages of job.cuh.
#include "ops/kda/gpu/tensor_cores/rounds.cuh"
#include "ops/kda/sm90/job.cuh"

namespace polykern::kda::sm90 {

template <int Size>
static void run_sized(const Context& context, const Job& job) {
  (job.gate_per_head ? records_by_head : records_by_channel)(context, job);
  scan_in_spans(context, job, start_scan<Size>);
  if (!job.backward) return;
  (job.gate_per_head ? start_gradients_by_head<Size> : start_gradients_by_channel<Size>)(context,
                                                                                         job);
}

static void take_memory(Job& job, Workspace& workspace) {
  const int64_t entries = job.round_heads * job.tokens();
  take_states(job, workspace);
  plan(job);
  if (RecordOrder& order = job.order; order.shared_rounds)
    order.rounds_done = workspace.take<uint32_t>(order.blocks * order.warps());
  job.columns = workspace.take<uint4>(entries * kColumnPieces);
  job.factors = workspace.take<float>(entries * kFactors);
  if (!job.backward) return;
  job.parts = workspace.take<Residual>(entries * kDirections * job.value_tiles());
  if (!job.initial_state && !job.grads.final_state) return;
  const int64_t crews = job.gradient_blocks() * (kMostSize / job.key_size);
  job.spare_checkpoints = workspace.take<Checkpoint>(crews * kDirections * job.checkpoints_each());
}

static void run_stages(const Context& context, const Job& job) {
  (job.key_size == kSlab ? run_sized<kSlab> : run_sized<kMostSize>)(context, job);
}

/// Context parallelism makes forward calls with twice the values.
bool takes(const Context& context, const Round& round) {
  const int size = round.key_size;
  const bool fits = (size == kSlab || size == kMostSize) &&
                    (round.value_size == size || (!round.backward && round.value_size == 2 * size));
  return fits && round.q.dtype == DType::bfloat16 && round.g.dtype != DType::float16 &&
         runs_hopper_code(context);
}

void run(const Context& context, const Round& round, const Schedule& schedule,
         Workspace& workspace) {
  run_in_rounds(context, Job(round, schedule), workspace);
}

}  // namespace polykern::kda::sm90

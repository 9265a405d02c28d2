// Queues the stages of job.cuh.
#include "ops/kda/gpu/tensor_cores/rounds.cuh"
#include "ops/kda/sm90/job.cuh"

namespace polykern::kda::sm90 {

static void take_memory(Job& job, Workspace& workspace) {
  const int64_t entries = job.round_heads * job.tokens();
  take_states(job, workspace);
  job.columns = workspace.take<uint4>(entries * kColumnPieces);
  job.factors = workspace.take<float>(entries * kFactors);
  if (job.backward) job.parts = workspace.take<Residual>(entries * kDirections * kSizeTiles);
}

static void run_stages(const Context& context, const Job& job) {
  (job.gate_per_head ? records_by_head : records_by_channel)(context, job);
  scan_in_spans(context, job, start_scan);
  if (job.backward)
    (job.gate_per_head ? start_gradients_by_head : start_gradients_by_channel)(context, job);
}

/// Context parallelism makes forward calls with twice the values.
bool takes(const Context& context, const Round& round) {
  const bool fits = round.key_size == kSize && (round.value_size == kSize ||
                                                (!round.backward && round.value_size == 2 * kSize));
  return fits && round.q.dtype == DType::bfloat16 && round.g.dtype != DType::float16 &&
         runs_hopper_code(context);
}

void run(const Context& context, const Round& round, const Schedule& schedule,
         Workspace& workspace) {
  run_in_rounds(context, Job(round, schedule), workspace);
}

}  // namespace polykern::kda::sm90

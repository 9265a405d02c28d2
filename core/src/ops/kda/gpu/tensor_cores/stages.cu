// Queues the stages of job.cuh.
#include "ops/kda/gpu/tensor_cores/rounds.cuh"

namespace polykern::kda::tensor_cores {

static void take_memory(Job& job, Workspace& workspace) {
  const int64_t entries = job.round_heads * job.tokens();
  take_states(job, workspace);
  for (int direction = 0; direction < job.directions(); ++direction)
    job.records[direction] = workspace.take<uint4>(entries * job.record_pieces(direction));
  if (!job.backward) return;
  job.norms = workspace.take<float2>(entries);
  job.residuals = workspace.take<Residuals>(entries * job.value_tiles());
}

template <int Keys>
static void run_stages(const Context& context, const Job& job) {
  job.gate_per_head ? records_by_head(context, job) : records_by_channel(context, job);
  auto scan = start_scan<Keys, false>;
  if constexpr (Keys <= 128) {
    if (job.gate_per_head && job.is_bfloat16()) scan = start_scan<Keys, true>;
  }
  scan_in_spans(context, job, scan);
  if (!job.backward) return;
  (job.gate_per_head ? start_gradients_by_head<Keys> : start_gradients_by_channel<Keys>)(context,
                                                                                         job);
}

static void run_stages(const Context& context, const Job& job) {
  with_key_size(job, [&](auto keys) {
    if constexpr (keys() <= kMostTensorCoreKeys) run_stages<keys()>(context, job);
  });
}

void run(const Context& context, const Round& round, const Schedule& schedule,
         Workspace& workspace) {
  run_in_rounds(context, Job(round, schedule), workspace);
}

}  // namespace polykern::kda::tensor_cores

// Queues the stages of job.cuh.
#include "ops/kda/gpu/copies.cuh"
#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::tensor_cores {
namespace {

/// The stages read 16 bytes at a time.
void align_inputs(const Context& context, Job& job, Workspace& workspace) {
  const auto align = [&](Strided<4>& tensor, int heads, int size) {
    if (has_aligned_rows(tensor)) return;
    tensor = copy_tokens(context, job, {tensor, heads, size}, workspace);
  };
  align(job.q, job.heads, job.key_size);
  align(job.k, job.heads, job.key_size);
  align(job.v, job.value_heads, job.value_size);
  align(job.grads.out, job.value_heads, job.value_size);
  if (!job.gate_per_head) align(job.g, job.value_heads, job.key_size);
}

void take_memory(Job& job, Workspace& workspace) {
  const int64_t entries = job.round_heads * job.tokens();
  job.spans = Spans(job.sequences, job.round_heads * job.directions(), multiprocessor_count(),
                    job.backward ? 4 : 6);
  job.take_summaries(workspace);
  for (int direction = 0; direction < job.directions(); ++direction)
    job.records[direction] = workspace.take<uint4>(entries * job.record_pieces(direction));
  if (!job.backward) return;
  job.norms = workspace.take<float2>(entries);
  job.residuals = workspace.take<Residuals>(entries * job.value_tiles());
  const int64_t boundaries = job.sequences.length > kStretch ? job.tokens() / kStretch + 1 : 0;
  job.checkpoints = workspace.take<Checkpoint>(boundaries * job.checkpoint_pitch());
}

/// Rounds save memory, and cost little as long as each one's scan fills the GPU.
int64_t count_rounds(const Job& whole) {
  constexpr int64_t kRoundBytes = 1 << 30;
  Workspace all;
  run_rounds(whole, 1, all, take_memory);
  const int64_t sweeps =
      whole.sequences.rows * whole.value_heads * whole.directions() * (whole.padded_values / kSlab);
  const int64_t full = sweeps / ceil_div(7 * multiprocessor_count(), 8);
  const int64_t bytes = greater<int64_t>(all.bytes_needed(), 1);
  return greater(lesser(ceil_div(bytes, kRoundBytes), full), ceil_div(bytes, kMostRoundBytes));
}

template <int Keys>
void run_stages(const Context& context, const Job& job) {
  job.gate_per_head ? records_by_head(context, job) : records_by_channel(context, job);
  auto scan = start_scan<Keys, false>;
  if constexpr (Keys <= 128) {
    if (job.gate_per_head && job.is_bfloat16()) scan = start_scan<Keys, true>;
  }
  scan_in_spans(context, job, scan);
  if (!job.backward) return;
#if POLYKERN_CUDA
  if (job.is_bfloat16() && job.key_size == kWholeSize && job.value_size == kWholeSize &&
      runs_hopper_code(context))
    return (job.gate_per_head ? start_whole_gradients_by_head : start_whole_gradients_by_channel)(
        context, job);
#endif
  (job.gate_per_head ? start_gradients_by_head<Keys> : start_gradients_by_channel<Keys>)(context,
                                                                                         job);
}

}  // namespace

void run(const Context& context, const Round& round, const Schedule& schedule,
         Workspace& workspace) {
  Job whole(round, schedule);
  align_inputs(context, whole, workspace);
  const bool has_parameters = whole.grads.log_rate || whole.grads.gate_bias;
  // With one gate a head, each token of a stretch has a place.
  const int width = whole.gate_per_head ? kStretch : whole.padded_keys;
  const int64_t stretches = schedule.most[Schedule::kStretches];
  if (has_parameters)
    whole.parameter_sums = workspace.take<float2>(stretches * whole.value_heads * width);

  run_rounds(whole, count_rounds(whole), workspace, [&](Job& job, Workspace& own) {
    take_memory(job, own);
    if (own.counting()) return;
    with_key_size(job, [&](auto keys) {
      if constexpr (keys() <= kMostTensorCoreKeys) run_stages<keys()>(context, job);
    });
  });
  if (has_parameters && !workspace.counting())
    sum_parameters(context, whole, width, stretches, schedule.counts);
}

}  // namespace polykern::kda::tensor_cores

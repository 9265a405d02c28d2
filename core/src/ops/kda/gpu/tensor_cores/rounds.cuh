// Takes the heads in rounds. Each kind of job brings its `take_memory` and `run_stages`.
#pragma once

#include "ops/kda/gpu/copies.cuh"
#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::tensor_cores {

/// The stages read 16 bytes at a time.
inline void align_inputs(const Context& context, Job& job, Workspace& workspace) {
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

/// What every kind of job needs.
inline void take_states(Job& job, Workspace& workspace) {
  job.spans = Spans(job.sequences, job.round_heads * job.directions(), multiprocessor_count(),
                    job.backward ? 4 : 6);
  job.take_summaries(workspace);
  if (!job.backward) return;
  const int64_t boundaries = job.sequences.length > kStretch ? job.tokens() / kStretch + 1 : 0;
  job.checkpoints = workspace.take<Checkpoint>(boundaries * job.checkpoint_pitch());
}

/// Rounds save memory, and cost little as long as each one's scan fills the GPU.
template <class Kind>
int64_t count_rounds(const Kind& whole) {
  constexpr int64_t kRoundBytes = 1 << 30;
  Workspace all;
  run_rounds(whole, 1, all, [](Kind& job, Workspace& own) { take_memory(job, own); });
  const int64_t sweeps =
      whole.sequences.rows * whole.value_heads * whole.directions() * (whole.padded_values / kSlab);
  const int64_t full = sweeps / ceil_div(7 * multiprocessor_count(), 8);
  const int64_t bytes = greater<int64_t>(all.bytes_needed(), 1);
  return greater(lesser(ceil_div(bytes, kRoundBytes), full), ceil_div(bytes, kMostRoundBytes));
}

template <class Kind>
void run_in_rounds(const Context& context, Kind whole, Workspace& workspace) {
  align_inputs(context, whole, workspace);
  const bool has_parameters = whole.grads.log_rate || whole.grads.gate_bias;
  // With one gate a head, each token of a stretch has a place.
  const int width = whole.gate_per_head ? kStretch : whole.padded_keys;
  const int64_t stretches = whole.schedule.most[Schedule::kStretches];
  if (has_parameters)
    whole.parameter_sums = workspace.take<float2>(stretches * whole.value_heads * width);

  run_rounds(whole, count_rounds(whole), workspace, [&](Kind& job, Workspace& own) {
    take_memory(job, own);
    if (!own.counting()) run_stages(context, job);
  });
  if (has_parameters && !workspace.counting())
    sum_parameters(context, whole, width, stretches, whole.schedule.counts);
}

}  // namespace polykern::kda::tensor_cores

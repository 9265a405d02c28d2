// Queues the stages of chunks.cuh.
#include "ops/kda/gpu/float32/chunks.cuh"
#include "ops/kda/gpu/schedule.cuh"

namespace polykern::kda::float32 {
namespace {

void take_memory(Job& job, Workspace& workspace) {
  const int heads = job.round_heads, kept = job.backward ? heads * kDirections : 0;
  job.spans = Spans(job.sequences, heads * job.directions(), multiprocessor_count(), 6);
  job.take_summaries(workspace);
  job.records = workspace.take<char>(job.chunks.count * heads * Record::bytes(job.padded_keys));
  job.residuals = workspace.take<StoredTile>(job.chunks.count * kept * job.value_tiles());
  job.checkpoints =
      workspace.take<StoredTile>(job.stretches.count * kept * job.key_tiles() * job.value_tiles());
}

void run_stages(const Context& context, const Job& job) {
  prepare(context, job);
  scan_in_spans(context, job, scan);
  if (!job.backward) return;
  contract(context, job);
  finish(context, job);
}

}  // namespace

void run(const Context& context, const Round& round, Workspace& workspace) {
  Job whole(round);
  const bool has_parameters = whole.grads.log_rate || whole.grads.gate_bias;
  const int64_t sums = whole.stretches.count * whole.value_heads * whole.padded_keys;
  if (has_parameters) whole.parameter_sums = workspace.take<float2>(sums);
  if (has_parameters && whole.may_have_padding() && !workspace.counting())
    fill_bytes(context, whole.parameter_sums, 0, sums * sizeof(float2));

  Workspace all;
  run_rounds(whole, 1, all, take_memory);
  // Each sequence has slots of its own, so many short ones take more rounds and no more memory.
  const int64_t tokens = whole.sequences.rows * whole.sequences.length;
  const int64_t by_tokens = 16 * sizeof(float) * tokens * whole.value_heads *
                            greater(whole.padded_keys, whole.padded_values);
  const int64_t most = clamped<int64_t>(by_tokens, 256 << 20, kMostRoundBytes);
  const int64_t parts = greater<int64_t>(ceil_div(all.bytes_needed(), most), 1);
  run_rounds(whole, parts, workspace, [&](Job& job, Workspace& own) {
    take_memory(job, own);
    if (!own.counting()) run_stages(context, job);
  });
  if (has_parameters && !workspace.counting())
    sum_parameters(context, whole, whole.padded_keys, whole.stretches.count);
}

}  // namespace polykern::kda::float32

// Shares the SMs between the records and the first scan, by an estimate of their times.
#include "ops/kda/gpu/tensor_cores/routes.cuh"
#include "ops/kda/sm90/job.cuh"

namespace polykern::kda::sm90 {
namespace {

/// Microseconds of an H100's SM for one turn of one value head. Only their ratios matter.
struct Costs {
  double record;
  double scan[2][2];  // In the forward pass or the backward one, with one slab or two.
};

Costs costs_of(const Job& job) {
  if (job.key_size == kSlab)
    return job.gate_per_head ? Costs{0.9, {{0.7}, {1}}} : Costs{1.6, {{1.6}, {1.8}}};
  return job.gate_per_head ? Costs{1, {{1, 1.6}, {1.6, 2.4}}} : Costs{2.3, {{2, 2.7}, {2.2, 2.8}}};
}

int64_t stretches_of(const Job& job) { return job.schedule.most[Schedule::kStretches]; }
int pairs_on_sm(const Job& job) {
  return (job.gate_per_head ? kWarpsByHead : kWarpsByChannel) / kStretchTurns;
}

/// The first scan, as if no row were padded.
struct Scan {
  int64_t spans = 1, blocks;
  double block_time;

  explicit Scan(const Job& job) : blocks(Routes{job}.blocks()) {
    int64_t tokens = job.sequences.length;
    if (job.summarising) {
      // The last span has no summary, and the first no linear part.
      tokens = int64_t{1} << job.spans.shift, spans = ceil_div(job.sequences.length, tokens);
      const int64_t slabs =
          ((spans - 1) * job.padded_values + (spans - 2) * job.padded_keys) / kSlab;
      blocks = job.round_heads * slabs / job.slabs;
    }
    block_time = costs_of(job).scan[job.backward][job.slabs - 1] * ceil_div(tokens, kTurn);
    // A summary has no outputs.
    if (job.summarising) block_time *= 0.8;
  }
};

/// Lets the scan start early if it leaves SMs idle. Returns the time of both stages.
double overlap(Job& job) {
  RecordOrder& order = job.order;
  const Scan scan(job);
  const int sms = multiprocessor_count();
  const int64_t waves = ceil_div(scan.blocks, sms), idle = sms - ceil_div(scan.blocks, waves);
  const double records = costs_of(job).record * stretches_of(job) * kStretchTurns * job.round_heads;
  const double rounds = double(stretches_of(job) * order.heads) / (sms * pairs_on_sm(job));

  // The first wave reads records from every round, and in the backward pass by half time. But
  // summaries read them span by span, and never the last span's.
  const double in_wave = idle * scan.block_time / records;
  const double hidden = job.summarising ? (waves - 1) * in_wave + lesser(in_wave, 1.0 / scan.spans)
                                        : in_wave / job.directions();
  const double shared = greater(std::ceil(rounds * (1 - hidden)), 1.0);
  if (shared + 1 >= rounds) return records / sms + waves * scan.block_time;
  order.blocks = sms, order.pairs = pairs_on_sm(job);
  order.staying_blocks = idle, order.shared_rounds = shared;
  return records / sms * shared / rounds + waves * scan.block_time;
}

}  // namespace

void plan(Job& job) {
  RecordOrder& order = job.order = {};
  order.heads = job.gate_per_head ? job.round_heads / job.group : job.round_heads;
  order.pairs = 1;
  // With a gate for each channel, a warp's next loads overlap its solve, so its block stays.
  const int resident = pairs_on_sm(job);
  order.blocks = order.staying_blocks =
      job.gate_per_head
          ? job.schedule.blocks_for(Schedule::kStretches, order.heads, resident)
          : lesser<int64_t>(stretches_of(job) * order.heads, resident * multiprocessor_count());
  // The host can't tell how long a packed batch's scan takes.
  if (job.schedule.listed() || order.blocks == 0) return;
  if (!job.spans.boundaries) {
    Job wider = job;
    job.slabs = 1, wider.slabs = job.key_size / kSlab;
    if (overlap(wider) < overlap(job)) job = wider;
  } else if (!job.backward && job.sequences.count == 1) {
    Job summary = job;
    summary.summarising = true;
    summary.slabs = fills_gpu_with_single_slabs(summary) ? job.key_size / kSlab : 1;
    overlap(summary);
    order = summary.order;
  }
}

}  // namespace polykern::kda::sm90

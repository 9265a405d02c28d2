// Shares the GPU between the stages of job.cuh, and queues them.
#include "ops/kda/gpu/tensor_cores/rounds.cuh"
#include "ops/kda/gpu/tensor_cores/routes.cuh"
#include "ops/kda/sm90/job.cuh"

namespace polykern::kda::sm90 {
namespace {

static double knob(const char* name, double otherwise) { const char* x = getenv(name); return x ? atof(x) : otherwise; } //KNOB

/// Microseconds of an H100's SM for one turn of one value head. Only their ratios matter.
struct Costs {
  double record;
  double scan[kDirections][2];  // In the forward pass or the backward one, by the slabs.
};

Costs costs_of(const Job& job) {
  if (job.key_size == kSlab)
    return job.gate_per_head ? Costs{0.8, {{0.7}, {0.9}}} : Costs{1.4, {{1.25}, {1.4}}};
  return job.gate_per_head ? Costs{0.96, {{0.96, 1.6}, {1.55, 2.4}}}
                           : Costs{2.23, {{1.96, 2.7}, {2.2, 2.8}}};
}

int64_t turns_of(const Job& job) { return job.schedule.most[Schedule::kStretches] * kStretchTurns; }

/// Lets the scan start early if it leaves SMs idle. Returns the time of both stages.
double overlap_records(Job& job) {
  RecordOrder& order = job.order;
  const Costs costs = costs_of(job);
  const int64_t scans = Routes{job}.blocks(), idle = order.blocks - scans;
  const double records = knob("PK_R", 1) * costs.record * turns_of(job) * job.round_heads;
  const double scan =
      costs.scan[job.backward][job.slabs - 1] * ceil_div(job.sequences.length, kTurn);
  const double rounds = double(turns_of(job) * order.heads) / (order.blocks * order.warps);
  if (8 * idle < order.blocks || rounds < 2)
    return records / order.blocks + scan * ceil_div(scans, order.blocks);

  // In the backward pass, the two directions have read every record by half time.
  const double hidden = idle * scan / job.directions() / records;
  order.staying_blocks = idle;
  order.shared_rounds = greater(std::ceil(rounds * (1 - hidden) + knob("PK_L", 0)), 1.0);
  return records / order.blocks * lesser(order.shared_rounds / rounds, 1.0) + scan;
}

void plan(Job& job) {
  job.knobs = knob("PK_K", 0), job.stagger = knob("PK_S", 0); //KNOB
  RecordOrder& order = job.order = {};
  order.heads = job.gate_per_head ? job.round_heads / job.group : job.round_heads;
  order.warps = job.gate_per_head ? knob("PK_H", kWarpsByHead) : kWarpsByChannel;
  order.blocks = order.staying_blocks =
      lesser<int64_t>(turns_of(job) * order.heads, multiprocessor_count());
  // The host can't tell how long a packed batch's scan takes.
  if (job.schedule.listed() || job.spans.boundaries || order.blocks == 0 || knob("PK_NO", 0)) return;
  job.slabs = 1;
  Job wider = job;
  wider.slabs = job.key_size / kSlab;
  if (overlap_records(wider) * knob("PK_W", 1) < overlap_records(job)) job = wider;
}

template <int Size>
void run_sized(const Context& context, const Job& job) {
  (job.gate_per_head ? records_by_head : records_by_channel)(context, job);
  scan_in_spans(context, job, start_scan<Size>);
  if (!job.backward) return;
  (job.gate_per_head ? start_gradients_by_head<Size> : start_gradients_by_channel<Size>)(context,
                                                                                         job);
}

}  // namespace

static void take_memory(Job& job, Workspace& workspace) {
  const int64_t entries = job.round_heads * job.tokens();
  take_states(job, workspace);
  plan(job);
  if (RecordOrder& order = job.order; order.staying_blocks < order.blocks)
    order.rounds_done = workspace.take<uint32_t>(order.blocks * order.warps);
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

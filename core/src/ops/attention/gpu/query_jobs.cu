// One block lists the jobs by prefix sums. In the join, a block for each split takes its share of
// the tile's rows, with a team for each row.
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "ops/attention/gpu/query_jobs.cuh"
#include "runtime/device.h"

namespace polykern::attention {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kMostWaves = 4;
/// In keys. A shorter split is not worth its trip through memory, and a longer one evens out the
/// waves less.
constexpr int kLeastSplit = 256, kUsualSplit = 2048;

struct Work : Forward {
  QueryJobs jobs;
  uint32_t* drawn;
};

__global__ void __launch_bounds__(kThreads) list_jobs(const POLYKERN_GRID_CONSTANT Work work) {
  __shared__ int64_t totals[2];
  const QueryJobs& jobs = work.jobs;
  const auto measure = [&](int sequence, int& tiles) {
    tiles = 0;
    if (sequence >= jobs.sequences()) return 0;
    const Band band(work, work.place(sequence));
    const Range keys = band.keys_of(0, band.queries - 1);
    tiles = ceil_div(band.queries * jobs.tiles.packing, jobs.tiles.rows);
    return greater(keys.end - keys.begin, 0);
  };
  float load[1] = {};
  for (int sequence = threadIdx.x, tiles; sequence < jobs.sequences(); sequence += kThreads) {
    const float keys = measure(sequence, tiles);
    load[0] += keys * tiles;
  }
  if (threadIdx.x < 2) totals[threadIdx.x] = 0;
  RowReducer().sum(load);

  // Rounding each sequence's splits down keeps the jobs within whole waves.
  const int wave = jobs.most_partials / kMostWaves;
  const int waves = clamped<float>(load[0] * jobs.heads / (wave * kUsualSplit), 1, kMostWaves);
  const float rate = fminf((waves * wave / jobs.heads + 0.01f) / load[0], 1.0f / kLeastSplit);
  for (int first = 0; first <= jobs.sequences(); first += kThreads) {
    int tiles;
    const int sequence = first + threadIdx.x, keys = measure(sequence, tiles);
    const int splits = tiles ? greater<int>(keys * rate, 1) : 1;
    const int own[] = {tiles * splits, splits > 1 ? tiles * splits : 0};
    int64_t before[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) before[i] = uint32_t(sum_before(own[i])), before[i] += totals[i];
    // Only offsets that fall can make too many.
    if (sequence <= jobs.sequences())
      jobs.entries[sequence] = {int(lesser<int64_t>(before[0], jobs.most() / jobs.heads)),
                                int(before[1]), tiles, splits};
    __syncthreads();
    if (threadIdx.x == kThreads - 1) totals[0] = before[0] + own[0], totals[1] = before[1] + own[1];
  }
  if (threadIdx.x == 0 && work.drawn) *work.drawn = 0;
}

__global__ void __launch_bounds__(kThreads) join_jobs(const POLYKERN_GRID_CONSTANT Work work) {
  const QueryJobs& jobs = work.jobs;
  const QueryJobs::Job job = jobs.find(blockIdx.x, &QueryJobs::Entry::first_partial);
  if (job.tile < 0) return;
  const Place at = work.place(job.sequence);
  const int rows = jobs.tiles.rows, packing = jobs.tiles.packing, first_row = job.tile * rows;
  const int count = lesser<int64_t>(rows, at.queries * packing - first_row);
  wait_for_last_kernel();
  for (int row = job.nth + tile_team() * job.splits; row < count;
       row += kThreads / kTileLanes * job.splits) {
    for (int channel = tile_lane() * 4; channel < jobs.partials.size; channel += 4 * kTileLanes) {
      Part whole;
#pragma unroll 16
      for (int nth = 0; nth < job.splits; ++nth)
        whole += jobs.partials.read(job.partial + (nth - job.nth) * rows + row, channel);
      whole.write(work, at.row, at.first_query + (first_row + row) / packing,
                  job.head * packing + (first_row + row) % packing, channel);
    }
  }
}

Schedule schedule_of(const Inputs& in, const QueryJobs::Tiles& tiles) {
  const int64_t cached =
      heads_in_cache(in.key_sequences, (in.size + in.value_size) * size_of(in.q.dtype));
  return {{in.query_sequences, tiles.rows, tiles.packing},
          in.heads / tiles.packing,
          cached * in.group / tiles.packing,
          2 * tiles.resident * multiprocessor_count(),
          true};
}

}  // namespace

QueryJobs::QueryJobs(const Inputs& in, const Tiles& tiles)
    : tiles(tiles), heads(in.heads / tiles.packing), schedule_(schedule_of(in, tiles)) {}

QueryJobs::QueryJobs(const Forward& pass, const Tiles& tiles, Workspace& workspace)
    : QueryJobs(pass, tiles) {
  const int wave = tiles.resident * multiprocessor_count();
  const Sequences &queries = pass.query_sequences, &keys = pass.key_sequences;
  const bool has_few_queries = queries.packed()
                                   ? keys.length > queries.length
                                   : schedule_.jobs() < 2 * wave && keys.length > kUsualSplit &&
                                         keys.length > 2 * queries.length;
  if (!has_few_queries || schedule_.jobs() == 0) return;
  most_partials = kMostWaves * wave;
  entries = workspace.take<Entry>(queries.count + 1);
  partials = Partials(int64_t{most_partials} * tiles.rows,
                      ceil_div(greater(pass.value_size, 1), 4) * 4, workspace);
}

void QueryJobs::list(const Forward& pass, const Context& context, uint32_t* drawn) const {
  if (entries) return launch(context, list_jobs, {1, kThreads}, Work{pass, *this, drawn});
  if (drawn) fill_bytes(context, drawn, 0, sizeof *drawn);
}

void QueryJobs::join(const Forward& pass, const Context& context) const {
  if (entries) launch_dependent(context, join_jobs, {most_partials, kThreads}, Work{pass, *this});
}

}  // namespace polykern::attention

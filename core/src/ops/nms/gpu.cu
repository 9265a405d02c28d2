// Greedy NMS in two launches, each drawing sorted batches as batches.cuh describes.
//   suppress  a block takes one class of one image, a wave's width of candidates at a time. Its
//             waves share out their IoUs with the survivors and with each other, and then one wave
//             walks through them in order. Each batch costs a scan of all the scores, so after one
//             with hardly any survivors, the rest are sifted for those that are suppressed already.
//   merge     a block takes one image, and reports the best of its classes' survivors.
#include "gpu/runtime/launch.cuh"
#include "ops/nms/candidates.cuh"

namespace polykern::nms {
namespace {

using gpu::Access;
using gpu::kWaveSize;
constexpr int kWaves = kThreads / kWaveSize;
/// Sifting pays if more candidates are left than this, and fewer than one in 16 survived.
constexpr int kFewLeft = 4 * kBatchSize, kPoorYield = 16;

struct alignas(16) StoredBox : Box<float> {};

struct Parameters : Call {
  // Each of these has most_survivors entries for every class of every image.
  Key* survivor_keys;
  StoredBox* survivor_boxes;
  int* survivor_counts;
  uint16_t* flags;
};

/// NaN suppresses.
__device__ float overlap(const Parameters& call, const Box<float>& candidate,
                         const Box<float>& survivor) {
  const float value = iou(candidate, survivor, call.normalized ? 0.0f : 1.0f);
  return value == value ? value : INFINITY;
}

/// One class's survivors so far. It lives in shared memory.
struct Suppression {
  int kept;
  float threshold;
  float worst_by_wave[kWaves][kWaveSize];
  float within[kWaveSize][kWaveSize];

  /// Judges `count` candidates, at most one for each lane.
  __device__ void judge(const Parameters& call, const Key* keys, const StoredBox* boxes,
                        int count) {
    const int lane = gpu::lane_index(), wave = gpu::wave_index();
    const int64_t list = int64_t{blockIdx.x} * call.most_survivors;
    const StoredBox box = boxes[lesser(lane, count - 1)];
    float worst = -INFINITY;
    for (int i = wave; i < kept; i += kWaves) {
      worst = fmaxf(worst, overlap(call, box, StoredBox(call.survivor_boxes[list + i])));
    }
    worst_by_wave[wave][lane] = worst;
    for (int i = wave; i < count; i += kWaves) within[i][lane] = overlap(call, box, boxes[i]);
    __syncthreads();

    if (wave == 0) {
      for (int other = 1; other < kWaves; ++other) worst = fmaxf(worst, worst_by_wave[other][lane]);
      float limit = threshold;
      int total = kept, own_place = -1;
      for (int next = 0; total < call.most_survivors; ++next) {
        const gpu::LaneMask allowed = gpu::ballot(next <= lane && lane < count && worst <= limit);
        if (!allowed) break;
        next = gpu::lowest_lane(allowed);
        if (lane == next) own_place = total;
        ++total;
        worst = fmaxf(worst, within[next][lane]);
        limit = tightened(limit, float(call.eta));
      }
      if (own_place >= 0) {
        call.survivor_keys[list + own_place] = keys[lane];
        call.survivor_boxes[list + own_place] = box;
      }
      gpu::sync_wave();
      if (lane == 0) kept = total, threshold = limit;
    }
    __syncthreads();
  }
};

template <class T>
__global__ __launch_bounds__(kThreads) void suppress_kernel(const Parameters call) {
  __shared__ Batch batch;
  __shared__ Suppression state;
  __shared__ StoredBox boxes[kBatchSize];
  const uint32_t image = blockIdx.x / uint32_t(call.classes),
                 label = blockIdx.x % uint32_t(call.classes);
  if (threadIdx.x == 0) state.kept = 0, state.threshold = call.iou_threshold;
  __syncthreads();

  Candidates<T> candidates(call, image, label, call.flags + blockIdx.x * flag_words(call));
  const StoredBox* const survivors =
      call.survivor_boxes + int64_t{blockIdx.x} * call.most_survivors;
  Key above = ~Key{0};
  int left = label == call.background ? 0 : call.most_candidates, sifted_by = 0;
  float sifted_at = call.iou_threshold;
  while (left > 0 && state.kept < call.most_survivors) {
    const int wanted = lesser(left, kBatchSize / 2), kept_before = state.kept;
    const int count = lesser(left, batch.take(above, wanted, candidates));
    for (int i = threadIdx.x; i < count; i += kThreads) {
      boxes[i] = {call.box<float, Access>(image, label, number_of(batch.sorted[i]))};
    }
    __syncthreads();
    for (int first = 0; first < count && state.kept < call.most_survivors; first += kWaveSize) {
      state.judge(call, batch.sorted + first, boxes + first, lesser(count - first, kWaveSize));
    }
    if (count < wanted) break;
    left -= count;
    above = batch.sorted[count - 1];

    const int kept = state.kept;
    if (left <= kFewLeft || kept == call.most_survivors ||
        (kept - kept_before) * kPoorYield > count)
      continue;
    // Dropped candidates go uncounted, so those past pre_top_k must go with the first.
    const bool cuts = sifted_by == 0 && call.most_candidates < call.boxes_per_class;
    const Key least = cuts ? batch.cut_after(above, left, candidates) : 0;
    // The threshold never rises, so whatever is suppressed now stays so.
    const float threshold = state.threshold;
    const int newest = threshold == sifted_at ? sifted_by : 0;
    candidates.drop_if([&](Key key) {
      if (key < least || key >= above) return true;
      const Box<float> box = call.box<float, Access>(image, label, number_of(key));
      for (int i = newest; i < kept; ++i) {
        if (overlap(call, box, StoredBox(survivors[i])) > threshold) return true;
      }
      return false;
    });
    sifted_by = kept, sifted_at = threshold;
  }
  if (threadIdx.x == 0) call.survivor_counts[blockIdx.x] = state.kept;
}

__global__ __launch_bounds__(kThreads) void merge_kernel(const Parameters call) {
  __shared__ Batch batch;
  const int64_t image = blockIdx.x;
  const Key* keys = call.survivor_keys + image * call.classes * call.most_survivors;
  // A survivor's place in `keys` orders ties by class, and then as its class did.
  const auto for_each_key = [&](const auto& visit) {
    constexpr int kLanesPerClass = 4, kAtOnce = 8;
    for (int label = threadIdx.x / kLanesPerClass; label < call.classes;
         label += kThreads / kLanesPerClass) {
      const int begin = label * call.most_survivors;
      const int count = call.survivor_counts[image * call.classes + label];
      for (int first = threadIdx.x % kLanesPerClass; first < count;
           first += kAtOnce * kLanesPerClass) {
        uint32_t scores[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          scores[i] = keys[begin + lesser(first + i * kLanesPerClass, count - 1)] >> 32;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int place = first + i * kLanesPerClass;
          if (place < count) visit(key_of(scores[i], begin + place));
        }
      }
    }
  };

  int reported = 0;
  for (Key above = ~Key{0}; reported < call.max_detections;) {
    const int left = call.max_detections - reported, wanted = lesser(left, kBatchSize / 2);
    const int count = lesser(left, batch.take(above, wanted, for_each_key));
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const uint32_t place = number_of(batch.sorted[i]);
      call.report<float, Access>(image, reported + i, place / call.most_survivors,
                                 number_of(keys[place]));
    }
    reported += count;
    if (count < wanted) break;
    above = batch.sorted[count - 1];
  }
  for (int row = reported + threadIdx.x; row < call.max_detections; row += kThreads) {
    call.report<float, Access>(image, row, -1, -1);
  }
  if (threadIdx.x == 0) call.counts[image] = reported;
}

}  // namespace

void run_gpu(const MulticlassNms& op, const Context& context, Workspace& workspace) {
  Parameters call{Call(op)};
  const int64_t lists = call.images * call.classes;
  call.survivor_keys = workspace.take<Key>(lists * call.most_survivors);
  call.survivor_boxes = workspace.take<StoredBox>(lists * call.most_survivors);
  call.survivor_counts = workspace.take<int>(lists);
  call.flags =
      workspace.take<uint16_t>(call.most_candidates > kFewLeft ? lists * flag_words(call) : 0);
  if (workspace.counting()) return;
  gpu::with_float_type(op.scores.dtype, [&]<class T>(T) {
    gpu::launch(context, suppress_kernel<T>, {lists, kThreads}, call);
  });
  gpu::launch(context, merge_kernel, {call.images, kThreads}, call);
}

}  // namespace polykern::nms

// The softmax of logits whose GEMM has left each span's largest value, so that no pass looks for
// the row's. A block takes a row. It sums the exponentials and keeps the row's start in shared
// memory, and then writes the gradients over the logits, beginning with what the caches hold.
#include "gpu/runs.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "math/scalar_math.cuh"
#include "ops/cross_entropy/gpu/softmax.cuh"

namespace polykern::cross_entropy {
namespace {

using namespace gpu;

constexpr int kMostLanes = 1024, kBatch = 4, kSize = 8, kRunsInSpan = gemm::kCenterSpan / kSize;
constexpr float kLog2e = std::numbers::log2e_v<float>;

struct Work : Softmax {
  float scale;
  int kept_batches;
};

template <class T>
__global__ void __launch_bounds__(kMostLanes)
    centered_kernel(const POLYKERN_GRID_CONSTANT Work work) {
  if (!work.needed.holds()) return;
  const Tokens& tokens = work.tokens;
  const int lanes = blockDim.x, classes = work.logits.size;
  T* const logits = static_cast<T*>(work.logits.elements.data) + blockIdx.x * work.logits.pitch();
  uint4* const runs = reinterpret_cast<uint4*>(logits);
  if (work.first + blockIdx.x >= tokens.survey->count) {
    for (int run = threadIdx.x; work.grads && run * kSize < classes; run += lanes) runs[run] = {};
    return;
  }

  // The last span's center may be its padding's, so a thread takes each of its logits.
  const float* const centers =
      work.centers + blockIdx.x * (work.logits.pitch() / gemm::kCenterSpan);
  const int spans = classes / gemm::kCenterSpan, count = spans * kRunsInSpan,
            last = count * kSize + threadIdx.x;
  const auto logit = [&](int column) {
    return to_float(logits[column]) + centers[column / gemm::kCenterSpan];
  };
  const int step = kBatch * lanes;
  const auto fetch_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * lanes < count) prefetch(runs + first + i * lanes);
    }
  };
  fetch_batch(threadIdx.x);
  const float loose = last < classes ? logit(last) : -INFINITY;
  float top[] = {loose};
#pragma unroll 4
  for (int span = threadIdx.x; span < spans; span += lanes) top[0] = fmaxf(top[0], centers[span]);
  const int64_t token = tokens.listed[work.first + blockIdx.x], label = tokens.label(token);
  const bool is_bad = label < 0 || label >= classes;
  const float chosen = is_bad ? NAN : logit(label);
  RowReducer reducer;
  reducer.reduce(top, [](float a, float b) { return fmaxf(a, b); });

  const float rate = work.scale * kLog2e;
  uint4* const kept = dynamic_shared<uint4>();
  const auto take_batch = [&](int first, const auto& load, const auto& body) {
    Run<T> loaded[kBatch];
    float shifts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t run = lesser(first + i * lanes, count - 1);
      loaded[i].packs[0].word = load(first + i * lanes, run),
      shifts[i] = centers[run / kRunsInSpan];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * lanes >= count) break;
      float values[kSize];
      loaded[i].unpack(values);
#pragma unroll
      for (float& value : values) value = fast_exp2(fmaf(value, rate, (shifts[i] - top[0]) * rate));
      body(first + i * lanes, loaded[i], values);
    }
  };

  const auto exponential = [&](float value) { return fast_exp2((value - top[0]) * rate); };
  const int batches = (count + step - 1) / step;
  float sum[] = {exponential(loose)};
  for (int batch = 0; batch < batches; ++batch) {
    const bool keeps = batch < work.kept_batches;
    if (threadIdx.x % 2 == 0) fetch_batch((batch + 1) * step + threadIdx.x);
    take_batch(
        batch * step + threadIdx.x, [&](int, uint32_t run) { return runs[run]; },
        [&](int run, const Run<T>& loaded, const float (&values)[kSize]) {
          if (keeps) kept[run] = loaded.packs[0].word;
#pragma unroll
          for (const float value : values) sum[0] += value;
        });
  }
  reducer.sum(sum);
  const float log_sum = logf(sum[0]), lse = top[0] * work.scale + log_sum, z_loss = tokens.z_loss;
  if (threadIdx.x == 0 && is_bad) tokens.faults.report(Fault::label, label);
  if (threadIdx.x == 0 && work.losses)
    static_cast<float*>(work.losses.elements.data)[token * work.losses.pitch()] =
        log_sum + (top[0] - chosen) * work.scale + (z_loss != 0 ? z_loss * lse * lse : 0);
  if (!work.grads) return;

  const float factor = tokens.weight_of<Access>(token) * work.headroom;
  const float share = factor * (1 + 2 * z_loss * lse) / sum[0];
  const auto write = [&](int run, const Run<T>&, float (&values)[kSize]) {
#pragma unroll
    for (float& value : values) value *= share;
    store_streaming(runs + run, Run<T>::of(values, {}).packs[0].word);
  };
  for (int batch = batches - 1; batch >= work.kept_batches; --batch)
    take_batch(
        batch * step + threadIdx.x,
        [&](int wanted, uint32_t) { return wanted < count ? runs[wanted] : uint4{}; }, write);
  for (int batch = 0; batch < work.kept_batches; ++batch)
    take_batch(
        batch * step + threadIdx.x, [&](int wanted, uint32_t) { return kept[wanted]; }, write);
  if (last < classes) round_into(logits[last], exponential(loose) * share);
  __syncthreads();
  if (threadIdx.x == 0 && !is_bad) round_into(logits[label], exponential(chosen) * share - factor);
}

}  // namespace

void softmax_centered(const Softmax& pass, const Context& context) {
  // Two blocks on a multiprocessor hide each other's reductions, if both can keep most of a row.
  const int64_t bytes = pass.logits.size * 2, room = most_shared_bytes() * 7 / 8;
  const int lanes = pass.grads && 4 * bytes > 3 * room ? kMostLanes : kMostLanes / 2;
  const int64_t batch_bytes = lanes * kBatch * sizeof(uint4);
  const int kept =
      pass.grads ? lesser(ceil_div(bytes, batch_bytes), room * lanes / kMostLanes / batch_bytes)
                 : 0;
  with_half_type(pass.logits.dtype(), [&]<class T>(T) {
    launch(context, centered_kernel<T>,
           {pass.logits.count, uint32_t(lanes), size_t(kept * batch_bytes)},
           Work{pass, float(pass.tokens.logit_scale), kept});
  });
}

}  // namespace polykern::cross_entropy

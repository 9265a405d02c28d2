// Two-pass batch norm. One launch for each stage in kernels.h, walking as walk.cuh describes. A
// thread sums at most 64 values a channel in float32, about a pivot of its own, and everything
// after that is float64 in a fixed order. `apply` runs from the end, where the sums left x in the
// L2 cache.
#include "gpu/runtime/launch.cuh"
#include "ops/batch_norm/kernels.h"
#include "ops/batch_norm/walk.cuh"

namespace polykern::batch_norm {
namespace {

constexpr int kMostValues = 64;
constexpr int kResidentBlocks = 3;
/// The items whose loads a thread has in flight at once.
template <class Pass>
constexpr int kInFlight = Pass::kBackward ? 2 : 4;

using gpu::Access;

template <class Pass>
struct Parameters {
  Pass pass;
  Walk walk;
  Sums* partials;  // [sums_a_channel, C]
  LinearMap<float>* maps;
};

/// Calls `body(item, x, grad)` for each of the thread's items that exists.
template <class Pass, class Walker, class Body>
__device__ __forceinline__ void for_each_item(const Walker& walker, bool reads_x,
                                              const Body& body) {
  constexpr int batch = kInFlight<Pass>;
#pragma unroll 1
  for (int iteration = 0; iteration < walker.walk.iterations; iteration += batch) {
    typename Walker::Item items[batch];
    typename Walker::Pack xs[batch] = {}, grads[batch] = {};
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      items[i] = walker.item(iteration + i);
      if (reads_x) xs[i] = walker.load(walker.layout.x, items[i].x, items[i]);
      if (Pass::kBackward) grads[i] = walker.load(walker.layout.grad, items[i].grad, items[i]);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (items[i].begin >= items[i].end) continue;
      float x[Walker::kWidth], grad[Walker::kWidth];
      xs[i].unpack(x);
      grads[i].unpack(grad);
      body(items[i], x, grad);
    }
  }
}

template <class T, bool AcrossChannels, class Pass>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void sum_kernel(
    const POLYKERN_GRID_CONSTANT Parameters<Pass> call) {
  using Walker = Walker<T, AcrossChannels>;
  constexpr int width = Walker::kWidth, channels = Walker::kChannels;
  const Walker walker(call.walk, blockIdx.x);
  const auto channel_pivot = [&](int i) {
    return call.pass.template pivot<float, Access>(walker.channel_at(i));
  };

  float pivots[channels] = {}, first[channels] = {}, second[channels] = {};
  int count = 0;
#pragma unroll
  for (int i = 0; Pass::kBackward && i < channels; ++i) pivots[i] = channel_pivot(i);
  const auto add = [&](const typename Walker::Item& item, float* x, const float* grad) {
    if (!Pass::kBackward && count == 0) {
#pragma unroll
      for (int i = 0; i < width; ++i) {
        if (AcrossChannels || i <= item.begin) pivots[i % channels] = x[i];
      }
    }
    if (!AcrossChannels && item.end - item.begin < width) {
#pragma unroll
      for (int i = 0; i < width; ++i) x[i] = item.begin <= i && i < item.end ? x[i] : pivots[0];
    }
    count += AcrossChannels ? 1 : item.end - item.begin;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const float distance = x[i] - pivots[i % channels];
      const float term = Pass::kBackward ? grad[i] : distance;
      first[i % channels] += term;
      second[i % channels] = fmaf(term, distance, second[i % channels]);
    }
  };
  for_each_item<Pass>(walker, true, add);

  constexpr int waves = kThreads / gpu::kWaveSize;
  __shared__ Sums by_wave[waves][AcrossChannels ? 32 * width : 1];
  const int lanes = AcrossChannels ? 1 << call.walk.lanes_shift : 1;
#pragma unroll
  for (int i = 0; i < channels; ++i) {
    Sums sums{first[i], second[i]};
    if (!Pass::kBackward) {
      const double gap = double{pivots[i]} - channel_pivot(i);
      sums = {sums.first + count * gap, sums.second + (2 * sums.first + count * gap) * gap};
    }
    for (int bit = gpu::kWaveSize / 2; bit >= lanes; bit /= 2) {
      sums += {gpu::shuffle_xor(sums.first, bit), gpu::shuffle_xor(sums.second, bit)};
    }
    if (gpu::lane_index() < lanes) by_wave[gpu::wave_index()][i * lanes + gpu::lane_index()] = sums;
  }
  __syncthreads();

  int64_t channel = walker.channel + threadIdx.x / lanes;
  if (threadIdx.x >= lanes * channels || channel >= call.walk.layout.channels) return;
  const int64_t place = AcrossChannels ? call.walk.plane.split_off(channel) : 0;
  Sums total{};
  for (int wave = 0; wave < waves; ++wave) total += by_wave[wave][threadIdx.x];
  call.partials[(walker.part * call.walk.plane.value + place) * call.pass.layout.channels +
                channel] = total;
}

constexpr int kFinishThreads = 512;

/// A block's columns are channels, and its rows share out the parts.
template <class Pass>
__global__ __launch_bounds__(kFinishThreads) void finish_kernel(const Parameters<Pass> call) {
  __shared__ Sums shared[kFinishThreads];
  const int64_t channels = call.pass.layout.channels,
                channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  Sums sums{};
  if (call.pass.needs_sums() && channel < channels) {
#pragma unroll 8
    for (int64_t part = threadIdx.y; part < call.walk.sums_a_channel(); part += blockDim.y) {
      sums += call.partials[part * channels + channel];
    }
  }
  Sums* own = shared + threadIdx.y * blockDim.x + threadIdx.x;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) *own = sums;
    __syncthreads();
    if (threadIdx.y < half) sums += own[half * blockDim.x];
  }
  if (threadIdx.y == 0 && channel < channels) {
    call.maps[channel] = call.pass.template finish<float, Access>(channel, sums);
  }
}

template <class T, bool AcrossChannels, class Pass>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void apply_kernel(
    const POLYKERN_GRID_CONSTANT Parameters<Pass> call) {
  using Walker = Walker<T, AcrossChannels>;
  const Walker walker(call.walk, gridDim.x - 1 - blockIdx.x);
  LinearMap<float> maps[Walker::kChannels];
#pragma unroll
  for (int i = 0; i < Walker::kChannels; ++i) maps[i] = call.maps[walker.channel_at(i)];

  for_each_item<Pass>(walker, call.pass.maps_x(),
                      [&](const typename Walker::Item& item, float* x, const float* grad) {
#pragma unroll
                        for (int i = 0; i < Walker::kWidth; ++i) {
                          const LinearMap<float>& map = maps[i % Walker::kChannels];
                          x[i] = fmaf(
                              x[i] - map.centre, map.by_x,
                              Pass::kBackward ? fmaf(grad[i], map.by_grad, map.shift) : map.shift);
                        }
                        walker.store(Walker::Pack::of(x), item);
                      });
}

template <class T, bool AcrossChannels, class Pass>
void run_stages(const Pass& pass, const Context& context, Workspace& workspace) {
  // Not the device's own count, so that sums round alike on every GPU.
  constexpr int64_t kBlocks = 2048;
  const Layout& layout = pass.layout;
  constexpr int batch = kInFlight<Pass>;
  constexpr int most_iterations = kMostValues / (AcrossChannels ? 1 : Walker<T, false>::kWidth);
  Parameters<Pass> call{
      pass, Walk(layout, batch, most_iterations, AcrossChannels ? kBlocks / 2 : kBlocks)};
  call.partials =
      workspace.take<Sums>(pass.needs_sums() ? call.walk.sums_a_channel() * layout.channels : 0);
  call.maps = workspace.take<LinearMap<float>>(layout.channels);
  if (workspace.counting()) return;

  const auto grid = [&] { return gpu::Grid{call.walk.groups * call.walk.parts, kThreads}; };
  if (pass.needs_sums()) gpu::launch(context, sum_kernel<T, AcrossChannels, Pass>, grid(), call);
  const uint32_t slices =
      pass.needs_sums() ? gpu::lanes_for(call.walk.sums_a_channel() / 2, kFinishThreads / 2) : 1;
  const uint32_t columns = greater(2u, 128 / slices);
  gpu::launch(context, finish_kernel<Pass>,
              {ceil_div(layout.channels, columns), dim3(columns, slices)}, call);
  if (!layout.out.data) return;
  call.walk = Walk(layout, batch, (AcrossChannels ? 4 : 2) * batch, kBlocks);
  gpu::launch(context, apply_kernel<T, AcrossChannels, Pass>, grid(), call);
}

template <class Pass>
void run(const Pass& pass, const Context& context, Workspace& workspace) {
  gpu::with_float_type(pass.layout.dtype, [&]<class T>(T) {
    (pass.layout.across_channels || has_small_planes(pass.layout)
         ? run_stages<T, true, Pass>
         : run_stages<T, false, Pass>)(pass, context, workspace);
  });
}

}  // namespace

void forward_gpu(const BatchNorm& op, const Context& context, Workspace& workspace) {
  run(Forward(op), context, workspace);
}

void backward_gpu(const BatchNormBackward& op, const Context& context, Workspace& workspace) {
  run(Backward(op), context, workspace);
}

}  // namespace polykern::batch_norm

// How the threads of batch norm's GPU kernels walk over any layout in packs of 16 bytes.
//
// If packs run across channels, a thread keeps one pack of channels and an item is a position.
// Otherwise a block keeps one channel, and an item is an aligned pack of a run of positions, so
// runs of any length and start move in whole packs but for their ends. A pack that is cut short,
// strided or misaligned in one tensor moves element by element in that tensor alone.
//
// Small planes would be mostly such ends. So where a channel's plane runs on into the next one's,
// each place in a plane is walked as a channel of its own.
#pragma once

#include <algorithm>
#include <utility>

#include "gpu/divisor.cuh"
#include "gpu/elements.cuh"
#include "gpu/wave.cuh"
#include "ops/batch_norm/layout.h"

namespace polykern::batch_norm {

constexpr int kThreads = 256;

inline bool has_small_planes(const Layout& layout) {
  const int64_t plane = layout.sizes[0], bytes = plane * size_of(layout.dtype);
  for (const Layout::Tensor* tensor : {&layout.x, &layout.grad, &layout.out}) {
    if (tensor->data && (tensor->strides[0] != 1 || tensor->channel_stride != plane)) return false;
  }
  // With few planes a channel, the sums for each place would outweigh the data.
  return plane > 1 && bytes < (bytes % 16 ? 2048 : 128) && layout.positions >= 16 * plane;
}

inline Layout with_places_as_channels(Layout layout) {
  const int64_t plane = std::exchange(layout.sizes[0], 1);
  layout.channels *= plane;
  layout.positions /= plane;
  layout.across_channels = true;
  --layout.axes;
  std::rotate(layout.sizes, layout.sizes + 1, std::end(layout.sizes));
  for (Layout::Tensor* tensor : {&layout.x, &layout.grad, &layout.out}) {
    tensor->channel_stride = 1;
    std::rotate(tensor->strides, tensor->strides + 1, std::end(tensor->strides));
  }
  return layout;
}

struct Walk {
  Layout layout;
  gpu::WideDivisor plane;                     // How many of the walk's channels make a real one.
  gpu::WideDivisor sizes[Layout::kMostAxes];  // In items.
  gpu::Divisor outer;                         // Groups if packs run across channels, else parts.
  int64_t items, groups, parts;
  int lanes_shift;  // A block is 2^this packs of channels wide.
  int iterations;   // The items that each thread takes.

  /// Takes from `least_iterations` to `most_iterations` items a thread, aiming at `blocks` in all.
  Walk(const Layout& real, int least_iterations, int most_iterations, int64_t blocks)
      : layout(has_small_planes(real) ? with_places_as_channels(real) : real),
        plane(has_small_planes(real) ? real.sizes[0] : 1) {
    const int64_t bytes = size_of(layout.dtype), width = 16 / bytes;
    int64_t run_items = layout.sizes[0];
    lanes_shift = 0;
    groups = layout.channels;
    if (layout.across_channels) {
      const int64_t packs = ceil_div(layout.channels, width);
      // The widest block that leaves few lanes idle.
      int lanes = gpu::lanes_for(packs, 32);
      while (lanes > 4 && ceil_div(packs, lanes) * lanes > packs + packs / 3) lanes /= 2;
      lanes_shift = __builtin_ctz(lanes);
      groups = ceil_div(packs, lanes);
    } else {
      int64_t starts = reinterpret_cast<uintptr_t>(layout.x.data) / bytes | layout.x.channel_stride;
      for (int axis = 1; axis < layout.axes; ++axis) starts |= layout.x.strides[axis];
      run_items = ceil_div(layout.sizes[0] + (starts % width ? width - 1 : 0), width);
    }
    items = layout.positions ? run_items * (layout.positions / layout.sizes[0]) : 0;
    for (int axis = 0; axis < Layout::kMostAxes; ++axis) {
      sizes[axis] = gpu::WideDivisor(axis ? layout.sizes[axis] : run_items);
    }

    const int64_t rounds = ceil_div(items, kThreads >> lanes_shift);
    iterations =
        least_iterations * clamped<int64_t>(ceil_div(rounds * groups, blocks * least_iterations), 1,
                                            most_iterations / least_iterations);
    parts = ceil_div(rounds, iterations);
    outer = gpu::Divisor(layout.across_channels ? groups : parts);
  }

  POLYKERN_INLINE int64_t sums_a_channel() const { return parts * plane.value; }
};

/// One thread's share of a walk.
template <class T, bool AcrossChannels>
struct Walker {
  static constexpr int kWidth = 16 / sizeof(T);
  /// How many channels the thread keeps.
  static constexpr int kChannels = AcrossChannels ? kWidth : 1;
  using Pack = gpu::Pack<T, kWidth>;

  /// A pack in each tensor, of which elements `begin` to `end` exist.
  struct Item {
    int64_t x, grad, out;
    int begin, end;
  };

  const Layout& layout;
  const Walk& walk;
  int64_t channel, first_item;
  uint32_t part;
  int item_step;

  __device__ Walker(const Walk& walk, uint32_t block) : layout(walk.layout), walk(walk) {
    const uint32_t inner = walk.outer.split_off(block);
    const int shift = AcrossChannels ? walk.lanes_shift : 0;
    part = AcrossChannels ? block : inner;
    channel = AcrossChannels
                  ? ((int64_t{inner} << shift) + (threadIdx.x & ((1 << shift) - 1))) * kWidth
                  : block;
    item_step = kThreads >> shift;
    first_item = int64_t{part} * walk.iterations * item_step + (threadIdx.x >> shift);
  }

  /// The real channel. Threads past the last one get that, so that they may read its values.
  __device__ int64_t channel_at(int i) const {
    int64_t real = lesser(channel + i, layout.channels - 1);
    if (AcrossChannels && walk.plane.value > 1) walk.plane.split_off(real);
    return real;
  }

  __device__ __forceinline__ Item item(int iteration) const {
    int64_t rest = first_item + iteration * item_step;
    const bool exists = rest < walk.items;
    Item at{channel * layout.x.channel_stride, channel * layout.grad.channel_stride,
            channel * layout.out.channel_stride};
    const auto advance = [&](int axis, int64_t steps) {
      at.x += steps * layout.x.strides[axis];
      at.grad += steps * layout.grad.strides[axis];
      at.out += steps * layout.out.strides[axis];
    };
    int64_t inner = rest;
    if (layout.axes > 1) {
      inner = walk.sizes[0].split_off(rest);
      if (layout.axes == 2) {
        advance(1, rest);
      } else {
#pragma unroll 1
        for (int axis = 1; axis < layout.axes; ++axis)
          advance(axis, walk.sizes[axis].split_off(rest));
      }
    }

    int64_t remaining = layout.channels - channel;
    if constexpr (!AcrossChannels) {
      const int misalignment =
          (reinterpret_cast<uintptr_t>(layout.x.data) / sizeof(T) + at.x) % kWidth;
      at.begin = inner == 0 ? misalignment : 0;
      inner = inner * kWidth - misalignment;
      remaining = layout.sizes[0] - inner;
    }
    advance(0, inner);
    at.end = exists ? clamped<int64_t>(remaining, 0, kWidth) : 0;
    return at;
  }

  __device__ __forceinline__ bool moves_whole(const T* pack, int64_t stride, const Item& at) const {
    return stride == 1 && at.end - at.begin == kWidth &&
           reinterpret_cast<uintptr_t>(pack) % 16 == 0;
  }

  __device__ __forceinline__ int64_t stride_of(const Layout::Tensor& tensor) const {
    return AcrossChannels ? tensor.channel_stride : tensor.strides[0];
  }

  /// Elements that don't exist are zero.
  __device__ __forceinline__ Pack load(const Layout::Tensor& tensor, int64_t offset,
                                       const Item& at) const {
    const T* from = static_cast<const T*>(tensor.data) + offset;
    const int64_t stride = stride_of(tensor);
    if (moves_whole(from, stride, at)) return Pack::load(from);
    Pack pack = {};
    if (at.begin >= at.end) return pack;
    T elements[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i, from += stride)
      elements[i] = at.begin <= i && i < at.end ? *from : T{};
    memcpy(&pack, elements, sizeof pack);
    return pack;
  }

  __device__ __forceinline__ void store(const Pack& pack, const Item& at) const {
    T* to = static_cast<T*>(layout.out.data) + at.out;
    const int64_t stride = stride_of(layout.out);
    if (moves_whole(to, stride, at)) return pack.store(to);
    T elements[kWidth];
    memcpy(elements, &pack, sizeof pack);
#pragma unroll
    for (int i = 0; i < kWidth; ++i, to += stride) {
      if (at.begin <= i && i < at.end) *to = elements[i];
    }
  }
};

}  // namespace polykern::batch_norm

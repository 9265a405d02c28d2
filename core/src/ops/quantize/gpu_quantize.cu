// Absmax quantisation. A power of two of threads share a group, and each takes eight neighbours at
// a time. One kernel takes any layout and any rule, and reads x twice. The usual ones have a kernel
// that keeps x in registers, as far as it fits, and never divides.
#include "gpu/divisor.cuh"
#include "gpu/pairs.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/tile/rows.cuh"
#include "math/reductions.cuh"
#include "ops/quantize/kernels.h"

namespace polykern::quantize {
namespace {

using namespace gpu;

constexpr int kLeastThreads = 128, kMostThreads = 1024, kKept = 4;

struct Work : Quantizing {
  WideDivisor per_row;
  int lane_bits;
  bool x_aligned, q_aligned;

  __device__ __forceinline__ int lanes() const { return 1 << lane_bits; }
  __device__ __forceinline__ int lane() const { return threadIdx.x & (lanes() - 1); }
};

template <class T>
struct Run {
  static constexpr int kWidth = kPieceWidth<T>;
  uint4 pieces[kRun / kWidth];

  __device__ __forceinline__ void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kRun; i += kWidth)
      load_pairs<kWidth>(reinterpret_cast<const T*>(pieces) + i, values + i);
  }
};

/// As integers, sizes keep their order and NaN is the largest.
__device__ __forceinline__ uint32_t largest_size(const float (&values)[kRun], uint32_t most) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) most = greater(most, __float_as_uint(values[i]) & 0x7fffffff);
  return most;
}

/// Every thread of the block calls this.
__device__ __forceinline__ float found_scale(const Work& work, uint32_t most) {
  return __uint_as_float(row_max(most, work.lanes())) / work.most;
}

/// The bytes of a run's quantised values, which `quantized_value` gives before rounding.
template <class Quantizer>
__device__ __forceinline__ uint2 encode(const float (&values)[kRun], bool nibbles,
                                        const Quantizer& quantized_value) {
  uint32_t words[2];
#pragma unroll
  for (int i = 0; i < kRun; i += 4) {
    // The sum rounds, and leaves the integer in its low bits.
    const auto bits = [&](int j) {
      return __float_as_uint(quantized_value(values[i + j]) + 0x1.8p23f);
    };
    words[i / 4] =
        pick_bytes(pick_bytes(bits(0), bits(1), 0x40), pick_bytes(bits(2), bits(3), 0x40), 0x5410);
  }
  if (!nibbles) return {words[0], words[1]};
  const uint32_t even = pick_bytes(words[0], words[1], 0x6420),
                 odd = pick_bytes(words[0], words[1], 0x7531);
  return {((even & 0x0f0f0f0f) | (odd & 0x0f0f0f0f) << 4) ^ 0x88888888, 0};
}

template <class T>
__device__ __forceinline__ float rounded(float value) {
  T stored;
  round_into(stored, value);
  return to_float(stored);
}

/// Zeros past the row's end.
template <class T>
__device__ __forceinline__ void read_any(const Work& work, const T* row, int64_t at,
                                         float (&values)[kRun]) {
  if (work.x_aligned && at < work.x.size)
    return reinterpret_cast<const Run<T>*>(row + at)->unpack(values);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values[i] = 0;
    if (at + i >= work.x.size) continue;
    values[i] = to_float(row[(at + i) * work.x.stride()]);
    if (work.shift) {
      const float shifted = rounded<T>(values[i] + load_any(work.shift, work.shift.offset(at + i)));
      values[i] = rounded<T>(shifted * load_any(work.smooth, work.smooth.offset(at + i)));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    quantize_any(const POLYKERN_GRID_CONSTANT Work work) {
  let_next_kernel_start();
  int64_t row = thread_index() >> work.lane_bits;
  const int64_t group = work.per_row.split_off(row);
  const bool live = row < work.x.count, nibbles = work.to.nibbles();
  const int64_t first = group * work.to.group + work.lane() * kRun,
                end = live ? lesser((group + 1) * work.to.group, work.to.size) : 0;
  const T* x = work.x.at<T>(live ? row : 0);
  float values[kRun], scale = work.fixed_scale;
  if (work.finds_scale()) {
    uint32_t most = 0;
    for (int64_t at = first; at < end; at += work.lanes() * kRun) {
      read_any(work, x, at, values);
      most = largest_size(values, most);
    }
    scale = found_scale(work, most);
  }
  if (!live) return;

  const RowsView &given = work.given_scale, &scales = work.to.scale;
  if (given) scale = load_any(given.elements, given.offset(row));
  if (scales.dtype() == DType::float16) scale = rounded<Float16>(scale);
  if (scales.dtype() == DType::bfloat16) scale = rounded<BFloat16>(scale);
  if (work.lane() == 0) store_any(scales.elements, scales.offset(row, group), scale);

  for (int64_t at = first; at < end; at += work.lanes() * kRun) {
    read_any(work, x, at, values);
    const uint2 quantized =
        encode(values, nibbles, [&](float x) { return work.quantized_value(x, scale); });
    uint8_t* to =
        static_cast<uint8_t*>(work.to.q.elements.data) + row * work.to.q.pitch() + (at >> nibbles);
    if (!work.q_aligned) {
      const uint64_t bytes = quantized.x | uint64_t{quantized.y} << 32;
#pragma unroll 1
      for (int i = 0; i < lesser<int64_t>(kRun, end - at) >> nibbles; ++i) to[i] = bytes >> 8 * i;
    } else if (nibbles) {
      *reinterpret_cast<uint32_t*>(to) = quantized.x;
    } else {
      *reinterpret_cast<uint2*>(to) = quantized;
    }
  }
}

/// Aligned rows that become int8 with one float32 scale, and round to even.
bool is_usual(const Work& work) {
  const Quantized& to = work.to;
  return work.x_aligned && work.q_aligned && work.x.size == to.size && to.size < INT32_MAX &&
         !to.nibbles() && to.scale.size == 1 && to.scale.dtype() == DType::float32 &&
         work.given_scale.even() && work.rounding == Rounding::even && !work.multiply &&
         !work.saturate && work.least == -work.most;
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    quantize_usual(const POLYKERN_GRID_CONSTANT Work work) {
  let_next_kernel_start();
  const int64_t row = thread_index() >> work.lane_bits;
  const int runs = row < work.x.count ? work.x.size / kRun : 0, lanes = work.lanes();
  const auto* x = reinterpret_cast<const Run<T>*>(static_cast<const T*>(work.x.elements.data) +
                                                  row * work.x.pitch());
  auto* q = reinterpret_cast<uint2*>(static_cast<int8_t*>(work.to.q.elements.data) +
                                     row * work.to.q.pitch());

  Run<T> kept[kKept] = {};
#pragma unroll
  for (int i = 0, at = work.lane(); i < kKept; ++i, at += lanes) {
#pragma unroll
    for (int j = 0; j < kRun / Run<T>::kWidth; ++j) {
      if (at < runs) kept[i].pieces[j] = load_streaming(x[at].pieces + j);
    }
  }
  float values[kRun], scale = work.fixed_scale;
  if (work.finds_scale()) {
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < kKept; ++i) kept[i].unpack(values), most = largest_size(values, most);
#pragma unroll 1
    for (int at = work.lane() + kKept * lanes; at < runs; at += lanes)
      x[at].unpack(values), most = largest_size(values, most);
    scale = found_scale(work, most);
  }
  if (row >= work.x.count) return;
  if (work.given_scale) scale = load_any(work.given_scale.elements, row * work.given_scale.pitch());
  if (work.lane() == 0)
    static_cast<float*>(work.to.scale.elements.data)[row * work.to.scale.pitch()] = scale;

  int at = work.lane();
  if (scale > 1e-25f && scale < 1e30f) {
    // A product and one correction give the quotient's bits.
    const float inverse = 1 / scale, limit = scale * work.most;
    const auto quotient = [&](float x) {
      return fmaf(fmaf(-x * inverse, scale, x), inverse, x * inverse);
    };
    const auto write_kept = [&](const auto& quantized_value) {
#pragma unroll
      for (int i = 0; i < kKept; ++i, at += lanes) {
        kept[i].unpack(values);
        if (at < runs) q[at] = encode(values, false, quantized_value);
      }
    };
    if (work.finds_scale()) {
      write_kept(quotient);
    } else {
      write_kept([&](float x) { return quotient(x == x ? fminf(fmaxf(x, -limit), limit) : 0); });
    }
  }
#pragma unroll 1
  for (; at < runs; at += lanes) {
    x[at].unpack(values);
    q[at] = encode(values, false, [&](float x) { return work.quantized_value(x, scale); });
  }
}

}  // namespace

void run_gpu(const Quantizing& pass, const Context& context) {
  const int64_t groups = pass.to.scale.size, all_groups = pass.x.count * groups;
  // A few rows are spread over more threads.
  const int per_thread = all_groups < multiprocessor_count() ? kRun : kRun * kKept;
  const int lanes = lanes_for(ceil_div(pass.to.group, per_thread), kMostThreads),
            threads = greater(lanes, kLeastThreads);
  const bool x_aligned = pass.x.aligned(16) && pass.x.size % kRun == 0 && !pass.shift;
  const Work work{pass, WideDivisor(groups), __builtin_ctz(lanes), x_aligned,
                  pass.to.has_whole_runs()};
  with_float_type(pass.x.dtype(), [&]<class T>(T) {
    launch(context, is_usual(work) ? quantize_usual<T> : quantize_any<T>,
           {ceil_div(all_groups * lanes, threads), dim3(threads)}, work);
  });
}

}  // namespace polykern::quantize

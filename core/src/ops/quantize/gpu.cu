// A thread takes eight neighbouring numbers at a time. To quantise, a power of two of threads share
// a group. They keep the first of it in registers, and read any rest again from the cache.
#include "gpu/divisor.cuh"
#include "gpu/launch.cuh"
#include "gpu/tile_rows.cuh"
#include "gpu/wave.cuh"
#include "ops/quantize/repacking.h"

namespace polykern::quantize {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kMostThreads = 1024, kRun = 8, kKept = 4;

template <class T>
struct Run {
  static constexpr int kWidth = kPieceWidth<T>;
  Pack<T, kWidth> pieces[kRun / kWidth];

  __device__ __forceinline__ void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kRun / kWidth; ++i) pieces[i].unpack(values + i * kWidth);
  }
};

struct GroupWork : Quantizing {
  WideDivisor per_row;
  int lanes;
  bool x_aligned, q_aligned;
};

template <class T>
class GroupQuantizer {
 public:
  __device__ __forceinline__ explicit GroupQuantizer(const GroupWork& work) : work_(work) {
    row_ = thread_index() >> (31 - __clz(work.lanes));
    group_ = work.per_row.split_off(row_);
    live_ = row_ < work.x.count;
    first_ = group_ * work.to.group + threadIdx.x % work.lanes * kRun;
    end_ = live_ ? lesser((group_ + 1) * work.to.group, work.to.size) : 0;
    x_ = work.x.at<T>(live_ ? row_ : 0);
    q_ = work.to.q.at<uint8_t>(live_ ? row_ : 0);
  }

  __device__ __forceinline__ void run() const {
    const int step = work_.lanes * kRun;
    Run<T> kept[kKept];
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < kKept; ++i) kept[i] = read(first_ + i * step);
    const bool finds = work_.finds_scale();
    if (finds) {
#pragma unroll
      for (int i = 0; i < kKept; ++i) most = largest_size(kept[i], most);
      for (int64_t at = first_ + kKept * step; at < end_; at += step)
        most = largest_size(read(at), most);
      most = over_group(most);
    }
    if (!live_) return;

    const RowsView& given = work_.given_scale;
    float scale = finds   ? __uint_as_float(most) / work_.most
                  : given ? load_any(given.elements, given.offset(row_))
                          : work_.fixed_scale;
    const RowsView& scales = work_.to.scale;
    if (scales.dtype() == DType::float16) scale = rounded<Float16>(scale);
    if (scales.dtype() == DType::bfloat16) scale = rounded<BFloat16>(scale);
    if (threadIdx.x % work_.lanes == 0)
      store_any(scales.elements, scales.offset(row_, group_), scale);

    int64_t at = first_;
    const bool ordinary = finds && scale > 1e-25f && scale < 1e30f &&
                          scales.dtype() == DType::float32 && work_.rounding == Rounding::even &&
                          !work_.multiply && work_.least == -work_.most;
    if (ordinary) {
      // A product and one correction give the quotient's bits, and nothing needs clamping.
      const float inverse = 1 / scale;
      const auto code = [&](float x) {
        return fmaf(fmaf(-x * inverse, scale, x), inverse, x * inverse);
      };
#pragma unroll
      for (int i = 0; i < kKept; ++i, at += step) write(at, kept[i], code);
    }
#pragma unroll 1
    for (; at < end_; at += step)
      write(at, read(at), [&](float x) { return work_.code(x, scale); });
  }

 private:
  template <class As>
  __device__ __forceinline__ static float rounded(float value) {
    As stored;
    round_into(stored, value);
    return to_float(stored);
  }

  __device__ __forceinline__ Run<T> read(int64_t at) const {
    Run<T> run = {};
    if (at >= lesser(end_, work_.x.size)) return run;
    if (!work_.x_aligned) return read_slowly(work_, x_, at);
#pragma unroll
    for (int i = 0; i < kRun; i += run.kWidth)
      run.pieces[i / run.kWidth] = Pack<T, run.kWidth>::load(x_ + at + i);
    return run;
  }

  __device__ POLYKERN_NOINLINE static Run<T> read_slowly(const GroupWork& work, const T* row,
                                                         int64_t at) {
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int64_t column = lesser(at + i, work.x.size - 1);
      float x = to_float(row[column * work.x.stride()]);
      if (work.shift) {
        x = rounded<T>(x + load_any(work.shift, work.shift.offset(column))) *
            load_any(work.smooth, work.smooth.offset(column));
      }
      values[i] = column == at + i ? x : 0;
    }
    Run<T> run;
#pragma unroll
    for (int i = 0; i < kRun; i += run.kWidth)
      run.pieces[i / run.kWidth] = Pack<T, run.kWidth>::of(values + i);
    return run;
  }

  /// As integers, sizes keep their order and NaN is the largest.
  __device__ __forceinline__ static uint32_t largest_size(const Run<T>& run, uint32_t most) {
    float values[kRun];
    run.unpack(values);
#pragma unroll
    for (int i = 0; i < kRun; ++i) most = greater(most, __float_as_uint(values[i]) & 0x7fffffff);
    return most;
  }

  __device__ __forceinline__ uint32_t over_group(uint32_t most) const {
    if (work_.lanes <= kWaveSize) {
      for (int bit = 1; bit < work_.lanes; bit *= 2) most = greater(most, shuffle_xor(most, bit));
      return most;
    }
    __shared__ uint32_t of_waves[kMostThreads / kWaveSize];
    of_waves[wave_index()] = most = wave_max(most);
    __syncthreads();
    const int waves = work_.lanes / kWaveSize;
    return wave_max(of_waves[(wave_index() & -waves) + (lane_index() & (waves - 1))]);
  }

  template <class Code>
  __device__ __forceinline__ void write(int64_t at, const Run<T>& run, const Code& code) const {
    if (at >= end_) return;
    float values[kRun];
    run.unpack(values);
    uint32_t words[2];
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      // The sum rounds, and leaves the integer in its low bits.
      const auto bits = [&](int j) { return __float_as_uint(code(values[i + j]) + 0x1.8p23f); };
      words[i / 4] = pick_bytes(pick_bytes(bits(0), bits(1), 0x40),
                                pick_bytes(bits(2), bits(3), 0x40), 0x5410);
    }
    const int nibbles = work_.to.nibbles();
    if (nibbles) {
      const uint32_t even = pick_bytes(words[0], words[1], 0x6420),
                     odd = pick_bytes(words[0], words[1], 0x7531);
      words[0] = ((even & 0x0f0f0f0f) | (odd & 0x0f0f0f0f) << 4) ^ 0x88888888;
    }
    uint8_t* to = q_ + (at >> nibbles);
    if (!work_.q_aligned) {
      const uint64_t bytes = words[0] | uint64_t{words[1]} << 32;
#pragma unroll 1
      for (int i = 0; i < lesser<int64_t>(kRun, end_ - at) >> nibbles; ++i) to[i] = bytes >> 8 * i;
    } else if (nibbles) {
      *reinterpret_cast<uint32_t*>(to) = words[0];
    } else {
      *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
    }
  }

  const GroupWork& work_;
  int64_t row_, group_, first_, end_;
  bool live_;
  const T* x_;
  uint8_t* q_;
};

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    quantize_groups(const POLYKERN_GRID_CONSTANT GroupWork work) {
  GroupQuantizer<T>(work).run();
}

struct RunWork : Dequantizing {
  WideDivisor per_row, per_group;
  bool q_aligned, out_aligned;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize_runs(const POLYKERN_GRID_CONSTANT RunWork work) {
  const Codes& from = work.from;
  int64_t row = thread_index();
  const int64_t first = work.per_row.split_off(row) * kRun;
  if (row >= work.out.count) return;
  const auto scale_at = [&](int64_t column) {
    work.per_group.split_off(column);
    return load_any(from.scale.elements, from.scale.offset(row, column));
  };
  T* to = work.out.at<T>(row, first);

  if (work.q_aligned && work.out_aligned) {
    float values[kRun];
    const float scale = scale_at(first);
    if (from.nibbles()) {
      const uint32_t word = *reinterpret_cast<uint32_t*>(from.q.at<uint8_t>(row, first / 2));
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = (int(word >> 4 * i & 15) - 8) * scale;
    } else {
      const uint64_t word = *reinterpret_cast<uint64_t*>(from.q.at<int8_t>(row, first));
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = int8_t(word >> 8 * i) * scale;
    }
#pragma unroll
    for (int i = 0; i < kRun; i += kPieceWidth<T>) store_pairs<kPieceWidth<T>>(to + i, values + i);
    return;
  }
  for (int64_t column = first; column < lesser(first + kRun, from.size); ++column) {
    const int code = from.nibbles()
                         ? (*from.q.at<uint8_t>(row, column / 2) >> column % 2 * 4 & 15) - 8
                     : from.q.dtype() == DType::int8 ? *from.q.at<int8_t>(row, column)
                                                     : *from.q.at<int32_t>(row, column);
    round_into(to[column - first], code * scale_at(column));
  }
}

__global__ void __launch_bounds__(kThreads) repack(const POLYKERN_GRID_CONSTANT Repacking pass) {
  if (thread_index() < pass.pieces()) pass.move(thread_index());
}

bool has_whole_runs(const Codes& codes) {
  return codes.q.aligned(codes.nibbles() ? kRun / 2 : kRun);
}

}  // namespace

void run_gpu(const Quantizing& pass, const Context& context) {
  const int64_t groups = pass.to.scale.size, all_groups = pass.x.count * groups;
  // A few rows are spread over more threads.
  const int per_thread = all_groups < multiprocessor_count() ? kRun : kRun * kKept;
  const int lanes = lanes_for(ceil_div(pass.to.group, per_thread), kMostThreads),
            threads = greater(lanes, kThreads);
  const bool x_aligned = pass.x.aligned(16) && pass.x.size % kRun == 0 && !pass.shift;
  const GroupWork work{pass, WideDivisor(groups), lanes, x_aligned, has_whole_runs(pass.to)};
  with_float_type(pass.x.dtype(), [&]<class T>(T) {
    launch(context, quantize_groups<T>, {ceil_div(all_groups * lanes, threads), dim3(threads)},
           work);
  });
}

void run_gpu(const Dequantizing& pass, const Context& context) {
  const Codes& from = pass.from;
  const int64_t runs = ceil_div(from.size, kRun);
  const bool q_aligned =
      has_whole_runs(from) && from.q.dtype() != DType::int32 && from.group % kRun == 0;
  const RunWork work{pass, WideDivisor(runs), WideDivisor(from.group), q_aligned,
                     pass.out.aligned(16)};
  with_float_type(pass.out.dtype(), [&]<class T>(T) {
    launch(context, dequantize_runs<T>, {ceil_div(pass.out.count * runs, kThreads), kThreads},
           work);
  });
}

void run_gpu(const Repacking& pass, const Context& context) {
  launch(context, repack, {ceil_div(pass.pieces(), kThreads), kThreads}, pass);
}

}  // namespace polykern::quantize

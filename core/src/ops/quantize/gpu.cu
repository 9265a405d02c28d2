// A thread takes eight neighbouring numbers at a time.
#include "gpu/divisor.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/tile/rows.cuh"
#include "gpu/wave.cuh"
#include "ops/quantize/repacking.h"

namespace polykern::quantize {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

struct RunWork : Dequantizing {
  WideDivisor per_row, per_group;
  bool q_aligned, out_aligned;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize_runs(const POLYKERN_GRID_CONSTANT RunWork work) {
  const Quantized& from = work.from;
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
    const int quantized_value =
        from.nibbles() ? (*from.q.at<uint8_t>(row, column / 2) >> column % 2 * 4 & 15) - 8
        : from.q.dtype() == DType::int8 ? *from.q.at<int8_t>(row, column)
                                        : *from.q.at<int32_t>(row, column);
    round_into(to[column - first], quantized_value * scale_at(column));
  }
}

__global__ void __launch_bounds__(kThreads) repack(const POLYKERN_GRID_CONSTANT Repacking pass) {
  if (thread_index() < pass.pieces()) pass.move(thread_index());
}

}  // namespace

void run_gpu(const Dequantizing& pass, const Context& context) {
  const Quantized& from = pass.from;
  const int64_t runs = ceil_div(from.size, kRun);
  const bool q_aligned =
      from.has_whole_runs() && from.q.dtype() != DType::int32 && from.group % kRun == 0;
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

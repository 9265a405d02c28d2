// Zeroes the rows of a contiguous matrix that nothing else writes. The lanes of a wave each ask
// about one row, and then zero the unused ones together.
#pragma once

#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/wave.cuh"

namespace polykern::moe {

constexpr int kThreads = 256;

template <class IsUnused>
struct ZeroRows {
  void* matrix;
  int64_t rows, words;
  int rows_per_wave;
  IsUnused is_unused;
};

template <class Word, class IsUnused>
__global__ __launch_bounds__(kThreads) void zero_rows_kernel(const ZeroRows<IsUnused> call) {
  const int lane = gpu::lane_index();
  const int64_t first = gpu::thread_index() / gpu::kWaveSize * call.rows_per_wave;
  const bool asks = lane < call.rows_per_wave && first + lane < call.rows;
  for (auto unused = gpu::ballot(asks && call.is_unused(first + lane)); unused;
       unused &= unused - 1) {
    Word* row = static_cast<Word*>(call.matrix) + (first + gpu::lowest_lane(unused)) * call.words;
    for (int64_t word = lane; word < call.words; word += gpu::kWaveSize) row[word] = Word{};
  }
}

template <class IsUnused>
void zero_rows(const Context& context, const Strided<2>& matrix, int64_t rows, int64_t width,
               const IsUnused& is_unused) {
  if (!matrix) return;
  const int64_t row_bytes = width * size_of(matrix.dtype);
  const int word_bytes = gpu::widest_pack({matrix}, width) * size_of(matrix.dtype);
  const int rows_per_wave = clamped<int64_t>((32 << 10) / row_bytes, 1, 16);
  const gpu::Grid grid{ceil_div(rows, rows_per_wave * (kThreads / gpu::kWaveSize)), kThreads};
  gpu::with_pack_width<8>(word_bytes / 2, [&]<class Halves>(Halves) {
    using Word = typename gpu::WordOf<2 * Halves::value>::type;
    gpu::launch(
        context, zero_rows_kernel<Word, IsUnused>, grid,
        ZeroRows<IsUnused>{matrix.data, rows, row_bytes / word_bytes, rows_per_wave, is_unused});
  });
}

}  // namespace polykern::moe

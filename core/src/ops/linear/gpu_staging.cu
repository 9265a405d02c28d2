// A block copies a square through shared memory, so that it can read along one axis and write
// along the other.
#include "gpu/elements.cuh"
#include "ops/linear/staging.cuh"

namespace polykern::linear {
namespace {

using namespace gpu;

constexpr int kSide = 64, kThreads = 256;

struct Copy {
  RowsView from, to;
  bool transposes;
  int across;
};

template <class Word>
__global__ void __launch_bounds__(kThreads) copy_square(const POLYKERN_GRID_CONSTANT Copy copy) {
  constexpr int kWidth = 16 / sizeof(Word), kDown = kThreads / kSide;
  __shared__ Word square[kSide][kSide + 4 / sizeof(Word)];
  const int top = blockIdx.x / copy.across * kSide, left = blockIdx.x % copy.across * kSide;
  const RowsView& from = copy.from;
  const int first = (copy.transposes ? left : top) + threadIdx.x / kSide,
            column = (copy.transposes ? top : left) + threadIdx.x % kSide;
  const auto read = [&](const auto& offset_of) {
    Word words[kSide / kDown];
#pragma unroll
    for (int i = 0; i < kSide / kDown; ++i) {
      const int row = first + i * kDown;
      words[i] = row < from.count && column < from.size
                     ? static_cast<const Word*>(from.elements.data)[offset_of(row)]
                     : 0;
    }
#pragma unroll
    for (int i = 0; i < kSide / kDown; ++i)
      square[threadIdx.x / kSide + i * kDown][threadIdx.x % kSide] = words[i];
  };
  if (from.even()) {
    read([&](int row) { return row * from.pitch() + column * from.stride(); });
  } else {
    read([&](int row) { return from.offset(row, column); });
  }
  __syncthreads();
  for (int piece = threadIdx.x; piece < kSide * kSide / kWidth; piece += kThreads) {
    const int row = piece / (kSide / kWidth), across = piece % (kSide / kWidth) * kWidth;
    if (top + row >= copy.to.count || left + across >= copy.to.size) continue;
    Word words[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      words[i] = copy.transposes ? square[across + i][row] : square[row][across + i];
    uint4 packed;
    memcpy(&packed, words, sizeof packed);
    *reinterpret_cast<uint4*>(copy.to.at<Word>(top + row, left + across)) = packed;
  }
}

constexpr int kSumColumns = 32, kSumRows = 32;

/// A block takes a few columns, and its threads every 32nd row of one.
__global__ void __launch_bounds__(kSumColumns* kSumRows)
    sum_columns(const POLYKERN_GRID_CONSTANT ColumnSums pass) {
  __shared__ float parts[kSumRows][kSumColumns];
  const RowsView& rows = pass.rows;
  const int64_t column = int64_t{blockIdx.x} * kSumColumns + threadIdx.x;
  double sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.y; row < (column < rows.size ? rows.count : 0); row += kSumRows)
    sum += SplitFloat(rows.elements, rows.offset(row, column)).value(rows.dtype());
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= rows.size) return;
  for (int i = 1; i < kSumRows; ++i) sum += parts[i][threadIdx.x];
  store_any(pass.sums, pass.sums.offset(column), sum);
}

}  // namespace

RowsView stage(const Side& given, bool terms_down, bool whole, const Context& context,
               Workspace& workspace) {
  const Side side = given.natural();
  const bool transposes = side.terms_down != terms_down;
  RowsView rows = side.rows, starts = rows;
  if (!whole) starts.size = 0;
  const bool apart =
      rows.count <= 1 || (rows.pitch() >= rows.size && rows.pitch() < int64_t{1} << 36);
  if (!transposes && starts.aligned(16) && apart) {
    if (rows.count <= 1) rows.pitches[0] = padded_size(rows);
    return rows;
  }
  if (transposes) std::swap(rows.count, rows.size);
  const int64_t pitch = padded_size(rows), bytes = size_of(rows.dtype());
  const RowsView to(workspace.take<char>(rows.count * pitch * bytes), rows.dtype(), rows.count,
                    rows.size, pitch);
  if (workspace.counting()) return to;
  const Copy copy{side.rows, to, transposes, int(ceil_div(to.size, kSide))};
  launch(context,
         bytes == 1   ? copy_square<uint8_t>
         : bytes == 2 ? copy_square<uint16_t>
                      : copy_square<uint32_t>,
         {ceil_div(to.count, kSide) * copy.across, kThreads}, copy);
  return to;
}

void sum_columns_gpu(const ColumnSums& pass, const Context& context) {
  launch(context, sum_columns, {ceil_div(pass.rows.size, kSumColumns), dim3(kSumColumns, kSumRows)},
         pass);
}

}  // namespace polykern::linear

// A block copies a square through shared memory, so that it can read along one axis and write
// along the other.
#include "gemm/gpu/staging.cuh"
#include "gpu/elements.cuh"

namespace polykern::gemm {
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

}  // namespace

RowsView stage(const Operand& given, bool mn_major, bool whole, const Context& context,
               Workspace& workspace) {
  const Operand operand = given.natural();
  const bool transposes = operand.mn_major != mn_major;
  RowsView rows = operand.rows, starts = rows;
  if (!whole) starts.size = 0;
  // Kernels may count the bytes from one row to the next in an int.
  const bool apart = rows.count <= 1 || (rows.pitch() >= rows.size && rows.pitch() < 1 << 30);
  if (!transposes && starts.aligned(16) && apart) {
    if (rows.count <= 1) rows.pitches[0] = padded_size(rows);
    return rows;
  }
  if (transposes) std::swap(rows.count, rows.size);
  const int64_t pitch = padded_size(rows), bytes = size_of(rows.dtype());
  const RowsView to(workspace.take<char>(rows.count * pitch * bytes), rows.dtype(), rows.count,
                    rows.size, pitch);
  if (workspace.counting()) return to;
  const Copy copy{operand.rows, to, transposes, int(ceil_div(to.size, kSide))};
  launch(context,
         bytes == 1   ? copy_square<uint8_t>
         : bytes == 2 ? copy_square<uint16_t>
                      : copy_square<uint32_t>,
         {ceil_div(to.count, kSide) * copy.across, kThreads}, copy);
  return to;
}

}  // namespace polykern::gemm

// Layouts of small matrices that tile.cuh reads from shared memory without bank conflicts. Each has
// `at(row, column)`, and keeps every aligned 16 bytes of a row together.
#pragma once

#include "gpu/arch/vendor.cuh"

namespace polykern::gpu {

constexpr int kTile = 16;
constexpr int kPanelColumns = 64;

template <class T, int Rows, int Columns, int PadBytes = 16>
struct alignas(16) Padded {
  T rows[Rows][Columns + PadBytes / sizeof(T)];

  __device__ __forceinline__ T* at(int row, int column) { return &rows[row][column]; }
};

/// Plain rows anywhere in memory.
struct FloatRows {
  float* data;
  int pitch;

  __device__ __forceinline__ float* at(int row, int column) const {
    return data + row * pitch + column;
  }
};

/// Calls `body(row, column)` for each of a matrix's 16-byte pieces that falls to this thread.
template <class T, int Rows, int Columns, int Threads, class Body>
__device__ __forceinline__ void for_each_piece(const Body& body) {
  constexpr int kWidth = 16 / sizeof(T), kAcross = Columns / kWidth, kDown = Threads / kAcross;
  static_assert(Threads % kAcross == 0 && Rows % kDown == 0);
#pragma unroll
  for (int first = 0; first < Rows; first += kDown) {
    body(first + threadIdx.x / kAcross, threadIdx.x % kAcross * kWidth);
  }
}

}  // namespace polykern::gpu

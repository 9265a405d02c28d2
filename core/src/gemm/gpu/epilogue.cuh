// The epilogue on a GPU.
#pragma once

#include "gemm/gemm.h"
#include "gpu/tile/rows.cuh"
#include "math/scalar_math.cuh"

namespace polykern::gemm {

using Activations = math::ScalarActivations;

constexpr int kSpanTiles = kCenterSpan / gpu::kTile;

/// What an absent tensor counts as is `otherwise`.
__device__ __forceinline__ float element_or(const Strided<1>& tensor, int64_t index,
                                            float otherwise) {
  return tensor ? gpu::load_any(tensor, tensor.offset(index)) : otherwise;
}

/// A column's scale and bias.
__device__ __forceinline__ float2 scale_and_bias(const Epilogue& last, int column) {
  const int64_t own = lesser<int64_t>(column, last.out.size - 1);
  return {element_or(last.column_scale, own, 1), element_or(last.bias, own, 0)};
}

template <class Acc>
__device__ __forceinline__ void finish_one(const Epilogue& last, int row, int column, Acc sum) {
  const int64_t offset = row * last.out.size + column;
  if (last.out.dtype() == DType::int32) {
    static_cast<int32_t*>(last.out.elements.data)[offset] = sum;
    return;
  }
  const float2 affine = scale_and_bias(last, column);
  const float x = fmaf(sum * element_or(last.row_scale, row, 1), affine.x, affine.y);
  math::with_activation<Activation::none, Activation::relu, Activation::gelu, Activation::silu>(
      last.activation, [&](auto kind) {
        gpu::store_any(last.out.elements, offset, Activations::activate(x, kind()));
      });
}

/// Writes a team's tiles that lie side by side, from the given corner on.
template <class T, int Count>
__device__ __forceinline__ void write_tiles(const RowsView& out, int row, int column,
                                            const gpu::Accumulator (&acc)[Count]) {
  const auto row_of = [&](int i) {
    const int own = row + gpu::tile_row(i);
    return own < out.count ? static_cast<T*>(out.elements.data) + own * out.size : nullptr;
  };
  T* const rows[] = {row_of(0), row_of(2)};
  const int size = out.size;
  if ((reinterpret_cast<uintptr_t>(out.elements.data) | size * sizeof(T)) % 16 == 0)
    return gpu::write_rows(rows, column, gpu::RowLayout::whole_pieces(size), acc);
#pragma unroll
  for (int j = 0; j < 8 * Count; ++j) {
    const int own = column + j / 8 * gpu::kTile + gpu::tile_column(j % 8);
    if (rows[j / 2 % 2] && own < size) gpu::round_into(rows[j / 2 % 2][own], acc[j / 8].x[j % 8]);
  }
}

/// Combines each row of a span of tiles into `results`, and stores that among the `centers`.
template <class Combine>
__device__ __forceinline__ void reduce_span(const Epilogue& last, int row, int column,
                                            const gpu::Accumulator* tiles, float (&results)[2],
                                            const Combine& combine) {
  const int spans = last.out.size / kCenterSpan, place = column / kCenterSpan;
#pragma unroll
  for (int j = 0; j < 8 * kSpanTiles; ++j)
    results[j / 2 % 2] = combine(results[j / 2 % 2], tiles[j / 8].x[j % 8]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    results[half] = combine(results[half], gpu::shuffle_xor(results[half], 1));
    results[half] = combine(results[half], gpu::shuffle_xor(results[half], 2));
    const int own = row + gpu::tile_row(2 * half);
    if (gpu::tile_lane() % 4 == 0 && own < last.out.count && place < spans)
      last.centers[int64_t{own} * spans + place] = results[half];
  }
}

template <int Count>
__device__ __forceinline__ void exponentiate(const Epilogue& last, int row, int column,
                                             gpu::Accumulator (&acc)[Count]) {
  const Exponentials& form = last.exponentials;
  const float rate = form.scale * std::numbers::log2e_v<float>;
  const int first = column + gpu::tile_column(0), present = form.columns - first;
  Pivot pivots[2];
  bool has_zeros = present < Count * gpu::kTile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    pivots[half] = form.pivots[lesser<int64_t>(row + gpu::tile_row(2 * half), last.out.count - 1)];
    has_zeros |= uint32_t(pivots[half].column -= first) < Count * gpu::kTile;
  }
#pragma unroll
  for (int j = 0; j < 8 * Count; ++j) {
    float& x = acc[j / 8].x[j % 8];
    x = gpu::fast_exp2(fmaf(x, rate, -pivots[j / 2 % 2].value * rate));
  }
  if (!has_zeros) return;
#pragma unroll
  for (int j = 0; j < 8 * Count; ++j) {
    const int own = j / 4 * 8 + j % 2;
    if (own >= present || own == pivots[j / 2 % 2].column) acc[j / 8].x[j % 8] = 0;
  }
}

/// As `write_tiles`, for an epilogue with `centers`.
template <class T, int Count>
__device__ __forceinline__ void write_centered_tiles(const Epilogue& last, int row, int column,
                                                     gpu::Accumulator (&acc)[Count]) {
  if (std::is_same_v<T, gpu::BFloat16> && last.exponentials.pivots) {
    exponentiate(last, row, column, acc);
#pragma unroll
    for (int first = 0; first < Count; first += kSpanTiles) {
      float sums[2] = {};
      reduce_span(last, row, column + first * gpu::kTile, acc + first, sums,
                  [](float a, float b) { return a + b; });
    }
    if (!last.exponentials.stored) return;
  } else {
#pragma unroll
    for (int first = 0; first < Count; first += kSpanTiles) {
      float most[2] = {-INFINITY, -INFINITY};
      reduce_span(last, row, column + first * gpu::kTile, acc + first, most,
                  [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
      for (int j = 0; j < 8 * kSpanTiles; ++j) acc[first + j / 8].x[j % 8] -= most[j / 2 % 2];
    }
  }
  write_tiles<T>(last.out, row, column, acc);
}

/// Likewise for a float32 `out`. Each element has one writer, so the additions need no order.
template <int Count>
__device__ __forceinline__ void write_wide_tiles(const Epilogue& last, int row, int column,
                                                 const gpu::Accumulator (&acc)[Count]) {
  const RowsView& out = last.out;
  if (!last.add) return write_tiles<float>(out, row, column, acc);
  const int size = out.size;
  const bool paired =
      (reinterpret_cast<uintptr_t>(out.elements.data) / sizeof(float) | size) % 2 == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = row + gpu::tile_row(2 * half);
    if (own >= out.count) continue;
    float* to = static_cast<float*>(out.elements.data) + own * out.size;
#pragma unroll
    for (int block = 0; block < 2 * Count; ++block) {
      const float* two = acc[block / 2].x + block % 2 * 4 + half * 2;
      const int place = column + block * 8 + gpu::tile_column(0);
      if (paired) {
        if (place < size) gpu::add_pair(to + place, two[0], two[1]);
      } else {
        if (place < size) to[place] += two[0];
        if (place + 1 < size) to[place + 1] += two[1];
      }
    }
  }
}

/// The whole epilogue for tiles that hold the bits of int32 accumulators. `affine` has
/// their columns' scales and biases.
template <int Count>
__device__ __forceinline__ void finish_int32_tiles(const Epilogue& last, int row, int column,
                                                   const float (&row_scales)[2],
                                                   const float2* affine,
                                                   gpu::Accumulator (&acc)[Count]) {
  const DType dtype = last.out.dtype();
  const auto update = [&](const auto& body) {
#pragma unroll
    for (int j = 0; j < 8 * Count; ++j) acc[j / 8].x[j % 8] = body(acc[j / 8].x[j % 8]);
  };
  if (dtype != DType::int32) {
#pragma unroll
    for (int j = 0; j < 8 * Count; j += 4) {
      const float4 two = *reinterpret_cast<const float4*>(affine + 2 * j + gpu::tile_column(0));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& x = acc[j / 8].x[j % 8 + i];
        x = fmaf(__float_as_int(x) * row_scales[i / 2], i % 2 ? two.z : two.x,
                 i % 2 ? two.w : two.y);
      }
    }
    if (last.activation == Activation::relu) update([](float x) { return Activations::relu(x); });
    if (last.activation == Activation::gelu) update([](float x) { return Activations::gelu(x); });
    if (last.activation == Activation::silu) update([](float x) { return Activations::silu(x); });
  }
  if (dtype == DType::bfloat16) return write_tiles<gpu::BFloat16>(last.out, row, column, acc);
  if (dtype == DType::float16) return write_tiles<gpu::Float16>(last.out, row, column, acc);
  write_tiles<float>(last.out, row, column, acc);
}

__device__ __forceinline__ float row_scale_of(const Epilogue& last, int row) {
  return element_or(last.row_scale, lesser<int64_t>(row, last.out.count - 1), 1);
}

}  // namespace polykern::gemm

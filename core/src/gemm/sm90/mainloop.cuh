// CUTLASS's persistent Hopper GEMM, with our epilogue. Two consumer warpgroups share a tile of
// 128 x 256, and clusters of two blocks multicast the right operand. Narrower tiles, without
// clusters, serve results that are too small to fill the GPU with those.
#pragma once

// The GEMM then waits for the kernel before it, as programmatic dependent launch needs.
#define CUTLASS_ENABLE_GDC_FOR_SM90

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "gemm/gpu/epilogue.cuh"
#include "gemm/gpu/staging.cuh"
#include "gpu/arch/cuda/tensor_map.cuh"
#include "polykern/error.h"
#include "runtime/text.h"

namespace polykern::gemm {

constexpr int kGemmRows = 128, kGemmColumns = 256;

using Unused = cutlass::epilogue::collective::DefaultEpilogue<
    float, cute::Stride<int64_t, cute::_1, int64_t>, cute::Stride<int64_t, cute::_1, int64_t>,
    cutlass::epilogue::thread::LinearCombination<float, 1, float, float>,
    cutlass::epilogue::NoSmemWarpSpecialized>;

template <class T>
struct Centered {
  using Element = T;
};

/// It takes the type names that CUTLASS asks of an epilogue from a plain one. `Out` is the results'
/// type, `Centered` of that, or void to scale int32 accumulators and choose it at run time.
template <class Out, int Columns>
class HopperEpilogue : public Unused {
 public:
  using Arguments = Epilogue;
  using Params = Epilogue;
  struct SharedStorage {
    alignas(16) float2 affine[2][kGemmColumns];
  };

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }
  template <class Shape, class... Rest>
  static cutlass::Status initialize_workspace(const Shape&, const Arguments&, Rest...) {
    return cutlass::Status::kSuccess;
  }

  __host__ __device__ explicit HopperEpilogue(const Params& last) : Unused({}), last_(last) {}

  template <class Shape, class TileShape, class Place, class Accumulators, class Mma, class Residue>
  __device__ __forceinline__ void operator()(Shape, TileShape, Place place,
                                             const Accumulators& accumulators, Mma, Residue,
                                             int thread, char* shared) const {
    constexpr int kTiles = Columns / gpu::kTile, kGroup = 128;
    const int row = cute::get<0>(place) * kGemmRows + thread / gpu::kTileLanes * gpu::kTile;
    const int column = cute::get<1>(place) * Columns;
    gpu::Accumulator acc[kTiles];
    if constexpr (std::is_void_v<Out>) {
      float2* affine = reinterpret_cast<SharedStorage*>(shared)->affine[thread / kGroup];
      const int own = thread % kGroup;
      const float2 loaded[] = {
          scale_and_bias(last_, column + own),
          Columns > kGroup ? scale_and_bias(last_, column + kGroup + own) : float2{}};
      const float row_scales[] = {row_scale_of(last_, row + gpu::tile_row(0)),
                                  row_scale_of(last_, row + gpu::tile_row(2))};
      cutlass::arch::NamedBarrier::sync(kGroup, thread / kGroup);
      affine[own] = loaded[0], affine[kGroup + own] = loaded[1];
      cutlass::arch::NamedBarrier::sync(kGroup, thread / kGroup);
#pragma unroll
      for (int j = 0; j < 8 * kTiles; ++j) acc[j / 8].x[j % 8] = __int_as_float(accumulators(j));
      finish_int32_tiles(last_, row, column, row_scales, affine, acc);
    } else {
#pragma unroll
      for (int j = 0; j < 8 * kTiles; ++j) acc[j / 8].x[j % 8] = float(accumulators(j));
      if constexpr (requires { typename Out::Element; }) {
        write_centered_tiles<typename Out::Element>(last_, row, column, acc);
      } else if constexpr (std::is_same_v<Out, float>) {
        write_wide_tiles(last_, row, column, acc);
      } else {
        write_tiles<Out>(last_.out, row, column, acc);
      }
    }
  }

 private:
  const Epilogue& last_;
};

template <class Kernel>
struct IfNeeded : Kernel {
  __device__ __forceinline__ void operator()(const typename Kernel::Params& params, char* shared) {
    if (params.epilogue.needed.count) {
      gpu::wait_for_last_kernel();
      if (!params.epilogue.needed.holds()) return;
    }
    Kernel::operator()(params, shared);
  }
};

/// The operands are `stage`d.
template <class Element, class Acc, class Out, bool MnMajorRight, bool MnMajorLeft = false,
          int Columns = kGemmColumns>
void run_hopper_gemm(const RowsView& left, const RowsView& right, const Epilogue& last,
                     const Context& context) {
  namespace gemm = cutlass::gemm;
  using Last = cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
      HopperEpilogue<Out, Columns>>;
  constexpr int kAlignment = 16 / sizeof(Element);
  constexpr int kCluster = Columns == kGemmColumns ? 2 : 1;
  constexpr int kStages = 4 * (kGemmRows + kGemmColumns) / (kGemmRows + Columns);
  using Loop = typename gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element,
      std::conditional_t<MnMajorLeft, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>,
      kAlignment, Element,
      std::conditional_t<MnMajorRight, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor>,
      kAlignment, Acc,
      cute::Shape<cute::Int<kGemmRows>, cute::Int<Columns>, cute::Int<8 * kAlignment>>,
      cute::Shape<cute::Int<kCluster>, cute::_1, cute::_1>, gemm::collective::StageCount<kStages>,
      gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
  using Kernel = IfNeeded<gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Loop, Last>>;

  typename Kernel::Arguments arguments{
      gemm::GemmUniversalMode::kGemm,
      {int(last.out.count), int(MnMajorRight ? right.size : right.count),
       int(MnMajorLeft ? left.count : left.size), 1}};
  arguments.mainloop.ptr_A = left.at<Element>(0);
  arguments.mainloop.ptr_B = right.at<Element>(0);
  cute::get<MnMajorLeft>(arguments.mainloop.dA) = left.pitch();
  cute::get<MnMajorRight>(arguments.mainloop.dB) = right.pitch();
  arguments.epilogue = last;
  arguments.hw_info.device_id = context.device.device_id;
  arguments.hw_info.sm_count = gpu::multiprocessor_count();
  // The scheduler rounds both sides up to a multiple of this many tiles.
  arguments.scheduler.max_swizzle_size = 8;
  const int64_t down = ceil_div(last.out.count, kCluster * kGemmRows),
                across = ceil_div(last.out.size, Columns);
  while ((down | across) % arguments.scheduler.max_swizzle_size &&
         lesser(down, across) < 8 * arguments.scheduler.max_swizzle_size)
    arguments.scheduler.max_swizzle_size /= 2;

  gpu::hopper::bind_context();
  const cutlass::Status status = gemm::device::GemmUniversalAdapter<Kernel>().run(
      arguments, nullptr, gpu::stream_of(context), nullptr, /*launch_with_pdl=*/true);
  if (status != cutlass::Status::kSuccess)
    throw DeviceError(concat("GPU error while launching a GEMM: ", cutlassGetStatusString(status)));
}

/// Calls `body` with values of CUTLASS's type and of ours for the 16-bit floating `dtype`.
template <class Body>
void with_cutlass_type(DType dtype, const Body& body) {
  gpu::with_half_type(dtype, [&]<class T>(T) {
    body(
        std::conditional_t<std::is_same_v<T, gpu::Float16>, cutlass::half_t, cutlass::bfloat16_t>{},
        T{});
  });
}

// The other forms of `multiply_floats_hopper`, each in a file of its own to keep it quick to
// compile.

void multiply_centered_hopper(const Gemm& pass, const Context& context, Workspace& workspace);
void multiply_wide_hopper(const Gemm& pass, const Context& context, Workspace& workspace);

}  // namespace polykern::gemm

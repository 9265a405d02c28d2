// wgmma, Hopper's asynchronous matrix product of a warpgroup. Each warp holds 16 rows of the
// accumulators, as tiles. Shared memory is read in panels: rows of 128 bytes in the 128-byte
// swizzle, from a multiple of 1024 bytes on.
#pragma once

#include <utility>

#include "gpu/arch/sm90/intrinsics.cuh"
#include "gpu/tile/tile.cuh"

// The host's pass must see CuTe's variables too.
#if POLYKERN_CUDA
#include <cute/arch/mma_sm90.hpp>
#endif

#if POLYKERN_HOPPER

namespace polykern::gpu::hopper {

namespace GMMA = cute::SM90::GMMA;

/// Keeps the compiler from moving uses of these registers across this point. wgmmas need that
/// before they begin, and after the wait for them.
__device__ __forceinline__ void fence_operand(Accumulator& acc) {
#pragma unroll
  for (int i = 0; i < 8; ++i) asm volatile("" : "+f"(acc.x[i])::"memory");
}
template <class T>
__device__ __forceinline__ void fence_operand(Tile<T>& tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(tile.words[i])::"memory");
}
template <class T, int Count>
__device__ __forceinline__ void fence_operand(Tile<T> (&tiles)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fence_operand(tiles[i]);
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Until all groups but the newest `Pending` are done.
template <int Pending = 0>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// A shared-memory descriptor. The operand is K-major unless `MnMajor`, and only then may it span
/// several panels, `panel_bytes` apart.
template <bool MnMajor>
struct Operand {
  static constexpr auto kMajor = MnMajor ? GMMA::Major::MN : GMMA::Major::K;
  /// The start address and the leading byte offset. Offsets then take one 32-bit addition.
  uint32_t low_word;

  __device__ __forceinline__ static Operand at(const void* corner, int panel_bytes = 1024) {
    return {shared_address(corner) / 16 % (1 << 14) | panel_bytes / 16 << 16};
  }
  __device__ __forceinline__ Operand operator+(int bytes) const { return {low_word + bytes / 16}; }

  __device__ __forceinline__ uint64_t descriptor() const {
    cute::GmmaDescriptor layout;
    layout.bitfield.stride_byte_offset_ = 1024 / 16;  // From eight rows to the next.
    layout.bitfield.layout_type_ = uint8_t(GMMA::LayoutType::B128);
    uint64_t whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low_word), "r"(layout.reg32_[1]));
    return whole;
  }
};

template <class T>
using CuteType = std::conditional_t<std::is_same_v<T, Float16>, cute::half_t, cute::bfloat16_t>;
template <int Tiles>
using WgmmaShape = cute::Shape<cute::_64, cute::Int<Tiles * kTile>, cute::_16>;

/// An atom takes its operands, and then each accumulator register as an argument of its own.
template <class Atom, int... I, class... Operands>
__device__ __forceinline__ void issue(Atom, Accumulator* c, std::integer_sequence<int, I...>,
                                      bool add, Operands... operands) {
  static_assert(sizeof(typename Atom::CRegisters) == sizeof(float[sizeof...(I)]));
  Atom::fma(operands..., c[I / 8].x[I % 8]..., GMMA::ScaleOut(add));
}

/// Starts c += a b with a K of 16, or c = a b unless `add`.
template <class T, int Tiles, bool MnMajorB>
__device__ __forceinline__ void wgmma(Accumulator* c, const TileWords& a, Operand<MnMajorB> b,
                                      bool add = true) {
  using Atom = decltype(GMMA::rs_op_selector<CuteType<T>, CuteType<T>, float, WgmmaShape<Tiles>,
                                             GMMA::Major::K, Operand<MnMajorB>::kMajor>());
  issue(Atom{}, c, std::make_integer_sequence<int, 8 * Tiles>{}, add, a[0], a[1], a[2], a[3],
        b.descriptor());
}

template <class T, int Tiles, bool MnMajorA, bool MnMajorB>
__device__ __forceinline__ void wgmma(Accumulator* c, Operand<MnMajorA> a, Operand<MnMajorB> b,
                                      bool add = true) {
  using Atom =
      decltype(GMMA::ss_op_selector<CuteType<T>, CuteType<T>, float, WgmmaShape<Tiles>,
                                    Operand<MnMajorA>::kMajor, Operand<MnMajorB>::kMajor>());
  issue(Atom{}, c, std::make_integer_sequence<int, 8 * Tiles>{}, add, a.descriptor(),
        b.descriptor());
}

}  // namespace polykern::gpu::hopper

#endif

// Who shares a task in the backward pass's last stage, and in what memory. A block has two
// warpgroups that compute and one that moves data. They make one crew for heads of 128, and two
// for heads of 64.
#pragma once

#include "ops/kda/sm90/contraction.cuh"

namespace polykern::kda::sm90 {

using StretchOrder = Interleaved<kStretch>;

template <int Size>
struct Crew {
  static constexpr int kCount = kMostSize / Size, kWarps = Size / kTile;
  static constexpr int kComputers = kWarps * kTileLanes, kMovers = Size;
  /// Two crews have no room for the next task's operands beside this one's dots.
  static constexpr bool kDotsReplaceOperands = kCount > 1;

#if POLYKERN_HOPPER
  __device__ __forceinline__ static int of_computer() { return threadIdx.x / kComputers % kCount; }
  __device__ __forceinline__ static int of_mover() { return threadIdx.x / kMovers % kCount; }

  __device__ __forceinline__ static void sync_computers() {
    hopper::named_barrier_sync(1 + of_computer(), kComputers);
  }
  /// Syncs the movers, and tells them all whether any passed true.
  __device__ __forceinline__ static bool any_mover(bool vote) {
    return hopper::named_barrier_any(3 + of_mover(), kMovers, vote);
  }
  /// The first movers, of which there is one for each token.
  __device__ __forceinline__ static void sync_describers() {
    hopper::named_barrier_sync(5 + of_mover(), kStretch);
  }
#endif
};

/// What both kinds of gate know of a task.
struct Header {
  Task task;
  StretchScales scales;
  float grad_betas[kStretch];  // Before the slopes.
};

/// A kind of `Gate` brings its `Dots`, the `Header` that it extends, and the rest of its `Own`.
template <class Gate>
class CrewMemory {
  static constexpr int kSize = Gate::kSize;
  static constexpr bool kReplaces = Crew<kSize>::kDotsReplaceOperands;
  using Dots = typename Gate::Dots;
  static_assert(sizeof(Dots) <= sizeof(Operands<kSize>));
  struct Nothing {};

  [[no_unique_address]] std::conditional_t<kReplaces, Nothing, Dots> dots_;

 public:
  Operands<kSize> operands;
  /// Raw k and q, interleaved. Their gradients take their place.
  Matrix<kStretch, kSize> tokens[kReaders];
  typename Gate::Own own;
  typename Gate::Header headers[3];
  hopper::Pipeline<1> operands_pipeline, tokens_pipeline;

  __device__ __forceinline__ Dots& dots() {
    return kReplaces ? reinterpret_cast<Dots&>(operands) : reinterpret_cast<Dots&>(dots_);
  }
  /// `fill` counts the crew's tasks.
  __device__ __forceinline__ auto& header(uint32_t fill) { return headers[fill % 3]; }
};

}  // namespace polykern::kda::sm90

// Only the headers in this folder name the GPU vendor. Kernels use what these define.
//
// A wave is the hardware's 32 or 64 lanes. A team is an aligned 32 of them, and the two teams of a
// wide wave may take different branches.
#pragma once

#if POLYKERN_HIP
#include "gpu/arch/hip/intrinsics.cuh"
#include "gpu/arch/hip/mma.cuh"
#else
#include "gpu/arch/cuda/intrinsics.cuh"
#include "gpu/arch/cuda/mma.cuh"
#endif

namespace polykern::gpu {

/// Whether kernels must take their smaller tiles.
constexpr bool kTightShared = kSharedBytes <= 64 << 10;

}  // namespace polykern::gpu

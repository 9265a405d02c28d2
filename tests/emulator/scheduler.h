// Runs a grid on the calling thread: block after block, with a fibre for each of a block's threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

constexpr int kWaveSize = POLYKERN_WAVE_SIZE, kSharedBytes = 64 << 10;

struct dim3 {
  uint32_t x, y, z;
  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;
inline int lane;
inline void* dynamic_shared;

void run_grid(const std::function<void()>& kernel, dim3 blocks, dim3 threads, size_t shared_bytes);

/// Why the last grid stopped, once, or null.
const char* take_failure();
[[noreturn]] void fail(const char* reason);

void wait_for_block();

enum class Instruction { permute, vote, barrier, matrix };

/// What the lanes that came to an instruction together brought. The others' words are all ones.
struct Meeting {
  uint64_t present;
  uint64_t words[kWaveSize][2];
};

/// Waits for this lane's team. If any of its lanes needs the `whole_wave`, it also waits for the
/// other team, unless that one has ended or stops somewhere else.
const Meeting& meet(Instruction instruction, bool whole_wave, uint64_t first = 0,
                    uint64_t second = 0);

}  // namespace emulator

#pragma once

#include <string>
#include <vector>

#include "polykern/visibility.h"

namespace POLYKERN_PUBLIC polykern {

POLYKERN_PUBLIC const char* version();

/// "cuda", "hip", or "" in a build for the CPU alone.
POLYKERN_PUBLIC const char* gpu_back_end();

struct GpuInfo {
  std::string name;
  std::string architecture;
  size_t memory_bytes;
};

struct Info {
  std::vector<std::string> back_ends;
  /// The instruction sets that this CPU and POLYKERN_ISA allow, fastest first.
  std::vector<std::string> isas;
  int threads;
  std::vector<GpuInfo> gpus;
  /// Why `gpus` is empty, if it is.
  std::string no_gpu_reason;
};

/// What this build holds and what it finds on this machine.
POLYKERN_PUBLIC Info info();

}  // namespace POLYKERN_PUBLIC polykern

#include "polykern/info.h"

#include "runtime/device.h"
#include "runtime/isa.h"

namespace polykern {

const char* version() { return POLYKERN_VERSION; }

const char* gpu_back_end() { return POLYKERN_GPU ? gpu::kBackEndName : ""; }

Info info() {
  Info info;
  info.back_ends = {"cpu"};
  if (POLYKERN_GPU) info.back_ends.push_back(gpu::kBackEndName);
  if (!why_no_amx()) info.isas.push_back("amx");
  for (const Isa isa : {Isa::avx512, Isa::avx2, Isa::baseline}) {
    if (!why_unavailable(isa)) info.isas.push_back(name_of(isa));
  }
  info.threads = default_parallel_for().threads;
  info.no_gpu_reason = gpu::list_devices(info.gpus);
  return info;
}

}  // namespace polykern

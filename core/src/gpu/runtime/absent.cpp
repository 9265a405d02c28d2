// runtime/device.h for builds without a GPU back end.
#if !POLYKERN_GPU

#include "polykern/error.h"
#include "runtime/device.h"

namespace polykern {
namespace {
constexpr const char* kAbsent = "this build has no GPU back end";
}

gpu::DeviceScope::DeviceScope(int) { throw DeviceError(kAbsent); }
gpu::DeviceScope::~DeviceScope() = default;
void gpu::copy_to_host(const Context&, void*, const void*, size_t) { throw DeviceError(kAbsent); }
void* gpu::map_host_memory(void*, size_t) { throw DeviceError(kAbsent); }
std::string gpu::list_devices(std::vector<GpuInfo>&) { return kAbsent; }

void wait(const Context& context) {
  if (context.device.device_type != kDLCPU) throw DeviceError(kAbsent);
}

}  // namespace polykern

#endif

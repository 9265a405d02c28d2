// What host code needs of the GPU runtime, with no vendor header in sight.
#pragma once

#include <string>
#include <vector>

#include "polykern/context.h"
#include "polykern/info.h"

namespace polykern::gpu {

inline constexpr DLDeviceType kDeviceType = POLYKERN_HIP ? kDLROCM : kDLCUDA;
inline constexpr const char* kBackEndName = POLYKERN_HIP ? "hip" : "cuda";

/// Makes a device current for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;

 private:
  int previous_ = -1;
};

/// Copies after the work queued on the context's stream, and waits.
void copy_to_host(const Context& context, void* host, const void* device, size_t bytes);

/// Pins host memory for good, and returns its address for the current device's kernels.
void* map_host_memory(void* host, size_t bytes);

/// Returns the reason if there are none.
std::string list_devices(std::vector<GpuInfo>& devices);

}  // namespace polykern::gpu

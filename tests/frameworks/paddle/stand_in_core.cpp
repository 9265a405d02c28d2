// Runs what the adapters share against a stand-in for the core, which prints what it is given.
#include <cstdio>

#include "call.h"

const char* polykern_last_error() { return ""; }

PolykernStatus polykern_describe_outputs(const PolykernCall* call) {
  call->arguments[2].value.tensor->ndim = 0;
  return POLYKERN_OK;
}

PolykernStatus polykern_workspace_bytes(const PolykernCall*, size_t* bytes) {
  *bytes = 64;
  return POLYKERN_OK;
}

PolykernStatus polykern_run(const PolykernCall* call, void*, size_t bytes) {
  const DLDevice device = call->arguments[2].value.tensor->device;
  std::printf("%s on %d:%d, stream %zu, %zu bytes, scale %g\n", call->name, device.device_type,
              device.device_id, size_t(call->stream), bytes, call->arguments[1].value.number);
  return POLYKERN_OK;
}

int main() {
  using namespace polykern_native;
  const auto& description =
      Description::of("1 twice; input x 0; float scale inf; output y float32");
  Call call(description, {Tensor{}}, {kDLCUDA, 3}, reinterpret_cast<void*>(77));
  call.run(nullptr, call.workspace_bytes());
}

// Each operator as a sequence of a device's steps. These are called twice, as kernels are.
#pragma once

#include "ops/experts/kernels.h"

namespace polykern::experts {

struct Device {
  const Steps& steps;
  const Context& context;
  Workspace& workspace;
  Faults faults = {};
};

void run(const GroupedMatmul& op, const Device& device);
void run(const GroupedMatmulBackward& op, const Device& device);
void run(const MoeExperts& op, const Device& device);
void run(const MoeExpertsBackward& op, const Device& device);

}  // namespace polykern::experts

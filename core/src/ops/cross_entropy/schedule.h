// The order of each operator's steps, for every device.
#pragma once

#include "ops/cross_entropy/kernels.h"

namespace polykern::cross_entropy {

void run(const Steps& steps, const CrossEntropy& op, const Faults& faults, const Context& context,
         Workspace& workspace);
void run(const Steps& steps, const CrossEntropyBackward& op, const Faults& faults,
         const Context& context, Workspace& workspace);
void run(const Steps& steps, const LinearCrossEntropy& op, const Faults& faults,
         const Context& context, Workspace& workspace);
void run(const Steps& steps, const LinearCrossEntropyBackward& op, const Faults& faults,
         const Context& context, Workspace& workspace);

}  // namespace polykern::cross_entropy

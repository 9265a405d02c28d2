#pragma once

#include "runtime/checks.h"

namespace polykern::moe {

/// An [S,k] of -1 or indices below `limit`. `what` says what they number.
void check_choices(const Checks& checks, const TensorView& view, int64_t limit, const char* what);

}  // namespace polykern::moe

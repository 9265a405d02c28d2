#pragma once

#include <cstdint>

#include "polykern/visibility.h"

namespace POLYKERN_PUBLIC polykern {

enum class Activation : int64_t { none, relu, gelu, silu, gelu_tanh, sigmoid };

}  // namespace POLYKERN_PUBLIC polykern

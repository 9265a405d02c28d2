#pragma once

#include <stdexcept>

#include "polykern/visibility.h"

namespace POLYKERN_PUBLIC polykern {

/// A wrong shape, value or index. Thrown before anything is written.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A wrong dtype or a missing tensor. Thrown before anything is written.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The GPU runtime failed, or this build has no back end for the device.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace POLYKERN_PUBLIC polykern

#pragma once

#include <optional>

#include "polykern/context.h"

namespace polykern {

/// The OpenMP runtime that something else has loaded, with the thread count set there.
///
/// A framework's OpenMP threads spin for a while after each of its operators, and a second pool
/// would compete with them for the cores. So we link no runtime and borrow theirs.
std::optional<ParallelFor> loaded_openmp();

}  // namespace polykern

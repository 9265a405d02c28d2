#pragma once

#include "ops/linear/kernels.h"

namespace polykern::linear {

/// Adds `count` matrices, each shaped like the result, in order, and applies the epilogue.
template <class Sum>
void add_partials(const Sum* partials, int count, const Epilogue& last, const Context& context);

}  // namespace polykern::linear

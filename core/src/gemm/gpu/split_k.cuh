#pragma once

#include "gemm/gemm.h"

namespace polykern::gemm {

/// Adds `count` matrices, each shaped like the result, in order, and applies the epilogue.
template <class Acc>
void add_partials(const Acc* partials, int count, const Epilogue& last, const Context& context);

/// Into how many parts the portable GEMM of floats splits K.
int count_splits(const Gemm& pass);

}  // namespace polykern::gemm

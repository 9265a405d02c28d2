// The forms that the portable kernels are built in. Each dtype has a source file of its own, to
// keep every file's build short.
#pragma once

#include "ops/attention/gpu/softmax.cuh"

namespace polykern::attention {

template <class T>
void forward_in_tiles(const Forward& pass, const Context& context, Workspace& workspace);
template <class T>
void backward_in_tiles(const Backward& pass, const Context& context, Workspace& workspace);

/// Calls `body<Size, ValueSize, Plain>()` with the least head sizes that hold the call's.
template <class T, class Body>
void with_tile_sizes(const Inputs& in, bool may_be_plain, const Body& body) {
  const int size = greater(in.size, in.value_size);
  if constexpr (sizeof(T) == 2) {
    const bool plain = may_be_plain && has_plain_scores(in);
    if (plain && size <= 64) return body.template operator()<64, 64, true>();
    if (plain && size <= 128) return body.template operator()<128, 128, true>();
    if (size > 128 && size <= 192 && in.value_size <= 128)
      return body.template operator()<192, 128, false>();
  }
  if (size <= 64) return body.template operator()<64, 64, false>();
  if (size <= 128) return body.template operator()<128, 128, false>();
  body.template operator()<256, 256, false>();
}

}  // namespace polykern::attention

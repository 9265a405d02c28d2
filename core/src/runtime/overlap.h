// Questions about which bytes strided tensors cover.
#pragma once

#include "polykern/tensor.h"

namespace polykern {

/// The addresses from a tensor's lowest byte to just past its highest.
struct Extent {
  intptr_t begin, end;
};

Extent extent_of(const TensorView& view);

/// False only if every element has an address of its own.
bool may_overlap_itself(const TensorView& view);

/// False only if no byte belongs to both. Slices of one packed tensor are told apart.
bool may_overlap(const TensorView& a, const TensorView& b);

bool same_elements(const TensorView& a, const TensorView& b);

bool is_contiguous(const TensorView& view);

}  // namespace polykern

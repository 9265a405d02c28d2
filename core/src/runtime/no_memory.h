// Planning a call whose tensors have no memory yet. Their addresses lie in the first page, where
// nothing is mapped, and nothing may read them.
#pragma once

#include "runtime/sequences.h"

namespace polykern {

/// Such an address, aligned as `data` is.
POLYKERN_INLINE void* without_memory(const void* data) {
  return reinterpret_cast<void*>(256 + reinterpret_cast<uintptr_t>(data) % 256);
}

POLYKERN_INLINE bool lacks_memory(const void* data) {
  return reinterpret_cast<uintptr_t>(data) / 256 == 1;
}

/// If not, a kernel must ask for the workspace of the worst ones.
POLYKERN_INLINE bool has_known_lengths(const Sequences& sequences) {
  return !lacks_memory(sequences.offsets.data) && !lacks_memory(sequences.valid.data);
}

}  // namespace polykern

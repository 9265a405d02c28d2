#pragma once

#include "runtime/portable.h"

namespace polykern {

/// A kernel's scratch memory. Each kernel is called twice: first with a workspace that only
/// counts, when it returns right after its `take` calls, and then with the real one.
class Workspace {
 public:
  /// Enough for any vector access, and keeps pieces on cache lines of their own.
  static constexpr uintptr_t kAlignment = 128;

  Workspace() = default;
  explicit Workspace(void* memory)
      : start_(align(reinterpret_cast<uintptr_t>(memory))), counting_(false) {}

  template <class T>
  POLYKERN_INLINE T* take(int64_t count) {
    const uintptr_t address = start_ + used_;
    used_ += align(count * sizeof(T));
    return reinterpret_cast<T*>(address);
  }

  POLYKERN_INLINE bool counting() const { return counting_; }
  size_t bytes_needed() const { return used_ ? used_ + kAlignment : 0; }

 private:
  POLYKERN_INLINE static uintptr_t align(uintptr_t bytes) {
    return (bytes + kAlignment - 1) & ~(kAlignment - 1);
  }

  uintptr_t start_ = 0;
  uintptr_t used_ = 0;
  bool counting_ = true;
};

}  // namespace polykern

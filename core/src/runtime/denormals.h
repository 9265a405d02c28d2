// Decays drive values through the denormal range, where many CPUs take a hundred times as long.
#pragma once

#include <cstdint>

namespace polykern {

/// Gives this thread a floating-point control word for as long as it lives.
class FloatMode {
 public:
  static uint64_t current();

  explicit FloatMode(uint64_t mode);
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;

 private:
  uint64_t previous_;
};

/// Denormals count as zero, here and in the tasks that this thread hands out.
struct FlushDenormals : FloatMode {
  FlushDenormals();
  ~FlushDenormals();
};

}  // namespace polykern

#include "runtime/denormals.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace polykern {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlush = 1 << 15 | 1 << 6;  // MXCSR's FTZ and DAZ.
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr uint64_t kFlush = 1 << 24;  // FPCR's FZ.
uint64_t read_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode)); }
#else
constexpr uint64_t kFlush = 0;
uint64_t read_mode() { return 0; }
void write_mode(uint64_t) {}
#endif

}  // namespace

uint64_t FloatMode::current() { return read_mode(); }
FloatMode::FloatMode(uint64_t mode) : previous_(read_mode()) { write_mode(mode); }
FloatMode::~FloatMode() { write_mode(previous_); }

FlushDenormals::FlushDenormals() : FloatMode(read_mode() | kFlush) {}
FlushDenormals::~FlushDenormals() = default;

}  // namespace polykern

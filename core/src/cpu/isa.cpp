#include "runtime/isa.h"

#include <cstdlib>
#include <string_view>

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "polykern/error.h"
#include "runtime/text.h"

namespace polykern {
namespace {

Isa best_supported() {
#if defined(__x86_64__)
  // These also ask whether the operating system saves the registers. AVX2 CPUs all have F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

/// POLYKERN_ISA, which may name AMX beside the sets that whole kernels are compiled for.
std::string_view ceiling() {
  const char* setting = std::getenv("POLYKERN_ISA");
  return setting && *setting ? setting : "amx";
}

Isa best_allowed() {
  if (ceiling() == "amx") return Isa::avx512;
  for (const Isa isa : {Isa::baseline, Isa::avx2, Isa::avx512}) {
    if (ceiling() == name_of(isa)) return isa;
  }
  throw ValueError(concat("POLYKERN_ISA must be baseline, avx2, avx512 or amx, got ", ceiling()));
}

/// Linux grants them only where the CPU has them, and every such CPU has their products of int8
/// and bfloat16, and AVX-512 BF16.
bool request_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

const char* name_of(Isa isa) {
  constexpr const char* names[] = {"baseline", "avx2", "avx512"};
  return names[static_cast<int>(isa)];
}

const char* why_unavailable(Isa isa) {
  static const Isa supported = best_supported(), allowed = best_allowed();
  if (isa > supported) return "this CPU lacks the instructions";
  return isa > allowed ? "POLYKERN_ISA rules it out" : nullptr;
}

const char* why_no_vnni() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni")) return why_unavailable(Isa::avx512);
#endif
  return "this CPU lacks the instructions";
}

const char* why_no_amx() {
  static const char* const reason = []() -> const char* {
    if (const char* lacking = why_no_vnni()) return lacking;
    if (ceiling() != "amx") return "POLYKERN_ISA rules it out";
    return request_tiles() ? nullptr : "this CPU lacks the instructions, or Linux withholds them";
  }();
  return reason;
}

bool prefers_bfloat16_pairs() {
#if defined(__x86_64__)
  // With AVX-512 BF16, AMD's cores do twice the work. No gain has been measured on Intel's.
  return !why_no_amx() || (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16"));
#else
  return false;
#endif
}

}  // namespace polykern

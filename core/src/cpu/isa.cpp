#include "runtime/isa.h"

#include <cstdlib>
#include <string_view>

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

Isa best_allowed() {
  const char* setting = std::getenv("POLYKERN_ISA");
  if (!setting || !*setting) return Isa::avx512;
  for (const Isa isa : {Isa::baseline, Isa::avx2, Isa::avx512}) {
    if (std::string_view(setting) == name_of(isa)) return isa;
  }
  throw ValueError(concat("POLYKERN_ISA must be baseline, avx2 or avx512, got ", setting));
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

bool prefers_bfloat16_pairs() {
#if defined(__x86_64__)
  // AMD's cores do twice the work that way. No gain has been measured on Intel's.
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace polykern

#pragma once

namespace polykern {

/// The instruction sets that CPU kernels are compiled for, slowest first.
enum class Isa { baseline, avx2, avx512 };

const char* name_of(Isa isa);

/// Null if this CPU, its operating system and POLYKERN_ISA all allow `isa`.
const char* why_unavailable(Isa isa);
/// Likewise for AVX-512 with its products of bytes.
const char* why_no_vnni();
/// Likewise for AMX. The first call asks Linux for the tile registers, for the whole process.
const char* why_no_amx();
/// Whether this CPU has products of bfloat16 pairs, and is faster with them than in float32.
bool prefers_bfloat16_pairs();

}  // namespace polykern

// The AMD instructions that the vendor headers use, under the compiler's names for them.
#pragma once

#include <array>
#include <bit>

#include "scheduler.h"

inline int __lane_id() { return emulator::lane; }

inline int __builtin_amdgcn_ds_bpermute(int byte, int word) {
  using namespace emulator;
  const int source = byte / 4 & (kWaveSize - 1);
  return meet(Instruction::permute, source / 32 != lane / 32, word).words[source][0];
}

inline int __builtin_amdgcn_readlane(int word, int source) {
  return emulator::meet(emulator::Instruction::permute, true, word).words[source][0];
}

inline uint64_t __ballot(bool vote) {
  using namespace emulator;
  const Meeting& meeting = meet(Instruction::vote, true, vote);
  uint64_t votes = 0;
  for (int i = 0; i < kWaveSize; ++i) votes |= (meeting.words[i][0] & 1) << i;
  return votes & meeting.present;
}

inline void __builtin_amdgcn_wave_barrier() {
  emulator::meet(emulator::Instruction::barrier, true);
}
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_s_sleep(int) { emulator::fail("a block waits for a later one"); }
inline float __builtin_amdgcn_rcpf(float x) { return 1 / x; }

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t places) {
  const auto bytes = std::bit_cast<std::array<uint8_t, 8>>(uint64_t{high} << 32 | low);
  uint32_t word = 0;
  for (int bit = 0; bit < 32; bit += 8) word |= uint32_t{bytes.at(places >> bit & 255)} << bit;
  return word;
}

namespace emulator {

template <class Sum>
Sum dot_of_four(uint64_t a, uint64_t b, Sum (*element)(uint64_t, int)) {
  Sum sum = 0;
  for (int i = 0; i < 4; ++i) sum += element(a, i) * element(b, i);
  return sum;
}

inline int int8_at(uint64_t word, int i) { return int8_t(word >> 8 * i); }
inline float float16_at(uint64_t word, int i) {
  return std::bit_cast<_Float16>(uint16_t(word >> 16 * i));
}
inline float bfloat16_at(uint64_t word, int i) {
  return std::bit_cast<float>(uint32_t(word >> 16 * i) << 16);
}

/// The 16 x 16 x 16 products. Lane 16g + p holds terms 4g to 4g + 3 of row p of a and of column p
/// of b, and rows 4g to 4g + 3 of column p of the sums.
template <auto element, class Sums>
Sums multiply_matrices(uint64_t a, uint64_t b, Sums sums) {
  const Meeting& meeting = meet(Instruction::matrix, true, a, b);
  if (meeting.present != ~uint64_t{0}) fail("a matrix instruction lacks some of its 64 lanes");
  for (int i = 0; i < 4; ++i) {
    for (int first = 0; first < kWaveSize; first += 16)
      sums[i] += dot_of_four(meeting.words[first + lane / 16 * 4 + i][0],
                             meeting.words[first + lane % 16][1], element);
  }
  return sums;
}

}  // namespace emulator

inline int __builtin_amdgcn_sdot4(uint32_t a, uint32_t b, int sum, bool) {
  return sum + emulator::dot_of_four(a, b, emulator::int8_at);
}

float __builtin_amdgcn_fdot2(auto a, auto b, float sum, bool) {
  return sum + float(a[0]) * float(b[0]) + float(a[1]) * float(b[1]);
}

auto __builtin_amdgcn_mfma_i32_16x16x16i8(uint32_t a, uint32_t b, auto sums, int, int, int) {
  return emulator::multiply_matrices<emulator::int8_at>(a, b, sums);
}

auto __builtin_amdgcn_mfma_f32_16x16x16f16(auto a, auto b, auto sums, int, int, int) {
  return emulator::multiply_matrices<emulator::float16_at>(std::bit_cast<uint64_t>(a),
                                                           std::bit_cast<uint64_t>(b), sums);
}

auto __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(auto a, auto b, auto sums, int, int, int) {
  return emulator::multiply_matrices<emulator::bfloat16_at>(std::bit_cast<uint64_t>(a),
                                                            std::bit_cast<uint64_t>(b), sums);
}

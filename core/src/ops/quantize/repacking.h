// Where each weight lies in the interleaved layouts, for the CPU and the GPU alike. Both store
// q + 2^(bits - 1), and count positions in weights, the low bits of a byte first.
#pragma once

#include <cstring>

#include "ops/quantize/kernels.h"

namespace polykern::quantize {

struct Repacking {
  const uint8_t* from;
  uint8_t* to;
  int64_t channels, size;
  int bits;
  bool sm_70, interleave, aligned;

  explicit Repacking(const RepackWeight& op)
      : from(static_cast<const uint8_t*>(op.weight.data)),
        to(static_cast<uint8_t*>(op.repacked.data)),
        channels(op.interleave ? op.weight.size(0) : op.repacked.size(0)),
        size(op.interleave ? op.repacked.size(1) : op.weight.size(1)),
        bits(op.bits),
        sm_70(op.sm_70),
        interleave(op.interleave),
        aligned((reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % 16 == 0) {}

  /// Of 16 bytes each.
  POLYKERN_INLINE int64_t pieces() const { return channels * size * bits / 128; }

  POLYKERN_INLINE void move(int64_t piece) const {
    if (sm_70) return bits == 8 ? gather_for_sm_70<8>(piece) : gather_for_sm_70<4>(piece);
    if (bits == 8) return interleave ? shuffle<8, true>(piece) : shuffle<8, false>(piece);
    interleave ? shuffle<4, true>(piece) : shuffle<4, false>(piece);
  }

 private:
  struct alignas(16) Piece {
    uint32_t words[4];
  };
  template <int Bits>
  static constexpr uint32_t kMask = (1 << Bits) - 1;
  /// Our 8-bit weights are signed.
  template <int Bits>
  static constexpr uint32_t kSigns = Bits == 8 ? 0x80808080 : 0;

  /// A few channels alternate in runs of 64 weights, and each piece is shuffled within itself.
  template <int Bits, bool Interleave>
  POLYKERN_INLINE void shuffle(int64_t piece) const {
    constexpr int kCount = 128 / Bits, kTogether = 16 / Bits, kPerWord = 32 / Bits;
    const int64_t plain = piece * kCount, n = plain / size, k = plain % size;
    const int64_t mixed =
        n / kTogether * kTogether * size + k / 64 * 64 * kTogether + n % kTogether * 64 + k % 64;
    const uint8_t* source = from + (Interleave ? plain : mixed) * Bits / 8;
    uint8_t* target = to + (Interleave ? mixed : plain) * Bits / 8;
    Piece in, out = {};
    aligned ? memcpy(&in, __builtin_assume_aligned(source, 16), 16) : memcpy(&in, source, 16);
    for (int r = 0; r < kCount; ++r) {
      const int moved = kCount / 4 * (r % 8 / 2) + kCount / 8 * (r % 2) + r / 8;
      const int a = Interleave ? r : moved, b = Interleave ? moved : r;
      out.words[b / kPerWord] |=
          ((in.words[a / kPerWord] ^ kSigns<Bits>) >> a % kPerWord * Bits & kMask<Bits>)
          << b % kPerWord * Bits;
    }
    aligned ? memcpy(__builtin_assume_aligned(target, 16), &out, 16) : memcpy(target, &out, 16);
  }

  /// The layout is [K,N], and each word has its even weights before its odd ones.
  template <int Bits>
  POLYKERN_INLINE void gather_for_sm_70(int64_t piece) const {
    constexpr int kPerByte = 8 / Bits, kPerWord = 32 / Bits, kHalf = kPerWord / 2;
    for (int64_t byte = piece * 16; byte < piece * 16 + 16; ++byte) {
      uint32_t value = 0;
      for (int i = 0; i < kPerByte; ++i) {
        int64_t at = byte * kPerByte + i;
        if (interleave) {
          const int r = at % kPerWord;
          at += r % kHalf * 2 + r / kHalf - r;
          at = at % channels * size + at / channels;
        } else {
          at = at % size * channels + at / size;
          const int r = at % kPerWord;
          at += r / 2 + r % 2 * kHalf - r;
        }
        value |= (from[at / kPerByte] >> at % kPerByte * Bits & kMask<Bits>) << i * Bits;
      }
      to[byte] = value ^ kSigns<Bits>;
    }
  }
};

}  // namespace polykern::quantize

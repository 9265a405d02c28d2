// Which weights dropout keeps. It is a hash of the seed, sequence, head, query and key alone, so
// every kernel can find the same mask in any order.
#pragma once

#include "runtime/portable.h"

namespace polykern::attention {

POLYKERN_INLINE uint64_t stir(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

POLYKERN_INLINE uint64_t row_secret(uint64_t seed, int64_t sequence, int64_t head, int64_t query) {
  return stir(stir(stir(stir(seed) + sequence) + head) + query) | 1;
}

POLYKERN_INLINE uint32_t key_secret(uint32_t key) {
  uint32_t x = key * 0x9e3779b9u;
  x = (x ^ x >> 16) * 0x7feb352du;
  return x ^ x >> 15;
}

/// Only a draw's high 24 bits count.
POLYKERN_INLINE uint32_t dropout_threshold(double dropout) {
  return static_cast<uint32_t>(dropout * (1 << 24)) << 8;
}

/// Dietzfelbinger's multiply-add-shift hash, which takes one instruction for each weight. A weight
/// is dropped if this is below the threshold. `Word` is uint32_t or a vector of them, and holds the
/// halves of the row's secret.
template <class Word>
POLYKERN_INLINE Word draw(Word low, Word high, uint32_t key) {
  return low * key_secret(key) + high;
}

}  // namespace polykern::attention

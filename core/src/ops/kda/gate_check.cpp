// Looks for positive log gates before the CPU kernels write anything. It compares bits as integers,
// which order positive floats of every width, and which compilers vectorise for any CPU.
#include <atomic>
#include <bit>
#include <cmath>

#include "ops/kda/kernels.h"
#include "runtime/parallel.h"

namespace polykern::kda {
namespace {

/// NaN, whose bits lie above `infinity`, does not count.
template <class Bits>
int64_t greatest_bits(const Inputs& in, const Context& context, Bits infinity) {
  const int64_t length = in.sequences.length, stride = in.g.inner_stride();
  const int channels = in.gate_per_head ? 1 : in.key_size;
  std::atomic<int64_t> greatest = 0;
  const auto scan = [&](int64_t begin, int64_t end) {
    Bits own = 0;
    const auto visit = [&](Bits bits) { own = greater<Bits>(own, bits > infinity ? 0 : bits); };
    for (int64_t token = begin; token < end; ++token) {
      if (in.is_padding(token / length, token % length)) continue;
      for (int head = 0; head < in.value_heads; ++head) {
        const Bits* gates = in.g.at<Bits>(token / length, token % length, head, 0);
        if (stride == 1) {
          for (int i = 0; i < channels; ++i) visit(gates[i]);
        } else {
          for (int i = 0; i < channels; ++i) visit(gates[i * stride]);
        }
      }
    }
    for (int64_t seen = greatest; seen < own;) greatest.compare_exchange_weak(seen, own);
  };
  parallel_ranges(context, in.sequences.rows * length, in.value_heads * channels / 4, scan);
  return greatest;
}

}  // namespace

double greatest_gate(const Inputs& in, const Context& context) {
  if (!in.g) return 0;
  if (in.g.dtype == DType::float64)
    return std::bit_cast<double>(greatest_bits<int64_t>(in, context, int64_t{0x7ff} << 52));
  if (in.g.dtype == DType::float32)
    return std::bit_cast<float>(int32_t(greatest_bits<int32_t>(in, context, 0x7f800000)));
  if (in.g.dtype == DType::bfloat16)
    return std::bit_cast<float>(int32_t(greatest_bits<int16_t>(in, context, 0x7f80) << 16));
  if (in.g.dtype != DType::float16) unexpected_dtype(in.g.dtype);
  const int bits = greatest_bits<int16_t>(in, context, 0x7c00), exponent = bits >> 10;
  if (exponent == 31) return INFINITY;
  return exponent ? std::ldexp(1024 + bits % 1024, exponent - 25) : std::ldexp(bits, -24);
}

}  // namespace polykern::kda

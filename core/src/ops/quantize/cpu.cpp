// Absmax quantisation. Threads share out the rows. A group is read once for its largest size, and
// again from the cache.
#include "cpu/rows.h"
#include "ops/quantize/decode.h"
#include "ops/quantize/repacking.h"

namespace polykern::quantize {
namespace {

using namespace cpu;

template <class T>
class RowQuantizer {
  using R = Real<T>;
  using V = Vec<T>;

 public:
  RowQuantizer(const Quantizing& pass, int64_t row)
      : pass_(pass), row_(row), x_(pass.x.at<T>(row)) {}

  void run() const {
    const Quantized& to = pass_.to;
    for (int64_t group = 0; group < to.scale.size; ++group) {
      const int64_t begin = group * to.group, end = lesser(begin + to.group, to.size);
      const int64_t at = to.scale.offset(row_, group);
      store_one(to.scale.elements, at, scale_of(begin, end));
      const R scale = load_one(to.scale.elements, at);
      for (int64_t i = begin; i < end; i += kLanes<T>)
        write(i, lanes_for<T>(end - i), pass_.quantized_value(read(i), scale));
    }
  }

 private:
  POLYKERN_INLINE V read(int64_t i) const {
    const int count = lanes_for<T>(greater<int64_t>(pass_.x.size - i, 0));
    const V x = load(x_ + i * pass_.x.stride(), pass_.x.stride(), count);
    if (!pass_.shift) return x;
    const auto rounded = [](V value) { return widen<T>(narrow<T>(value)); };
    const V shifted = rounded(x + load_any<R>(pass_.shift, pass_.shift.offset(i), count));
    return rounded(shifted * load_any<R>(pass_.smooth, pass_.smooth.offset(i), count));
  }

  R scale_of(int64_t begin, int64_t end) const {
    if (pass_.has_fixed_scale) return pass_.fixed_scale;
    if (pass_.given_scale)
      return load_one(pass_.given_scale.elements, pass_.given_scale.offset(row_));
    // As integers, sizes keep their order and NaN is the largest.
    using Bits = BitsOf<V>;
    Bits most{};
    for (int64_t i = begin; i < end; i += kLanes<T>) {
      const Bits size = Bits(read(i)) & ~Bits(splat<V>(-0.0));
      most = size > most ? size : most;
    }
    int largest = 0;
    for (int lane = 1; lane < kLanes<T>; ++lane)
      largest = most[lane] > most[largest] ? lane : largest;
    return V(most)[largest] / R(pass_.most);
  }

  POLYKERN_INLINE void write(int64_t i, int count, V quantized) const {
    const auto whole =
        __builtin_convertvector(quantized, typename VectorOf<int32_t, kLanes<T>>::type);
    const auto bytes = __builtin_convertvector(whole, typename VectorOf<int8_t, kLanes<T>>::type);
    uint8_t* to = pass_.to.q.at<uint8_t>(row_);
    if (pass_.to.nibbles()) {
      for (int j = 0; j < count; j += 2) to[(i + j) / 2] = (bytes[j] + 8) | (bytes[j + 1] + 8) << 4;
    } else {
      count == kLanes<T> ? std::memcpy(to + i, &bytes, sizeof bytes)
                         : std::memcpy(to + i, &bytes, count);
    }
  }

  const Quantizing& pass_;
  const int64_t row_;
  const T* const x_;
};

}  // namespace

template <Isa>
void run_cpu(const Quantizing& pass, const Context& context) {
  with_float_type(pass.x.dtype(), [&]<class T>(T) {
    parallel_ranges(context, pass.x.count, pass.x.size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) RowQuantizer<T>(pass, row).run();
    });
  });
}

template <Isa>
void run_cpu(const Dequantizing& pass, const Context& context) {
  constexpr int kBatch = 512;
  const RowsView& out = pass.out;
  with_real_type(out.dtype(), [&]<class R>(R) {
    parallel_ranges(context, out.count, out.size, [&](int64_t begin, int64_t end) {
      R values[kBatch] = {};
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t first = 0; first < out.size; first += kBatch) {
          const int count = lesser<int64_t>(kBatch, out.size - first);
          decode(pass.from, row, first, count, values);
          write_row(out.elements, out.offset(row, first), count, values);
        }
      }
    });
  });
}

template <Isa>
void run_cpu(const Repacking& pass, const Context& context) {
  parallel_ranges(context, pass.pieces(), 32, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) pass.move(piece);
  });
}

template void run_cpu<kIsa>(const Quantizing&, const Context&);
template void run_cpu<kIsa>(const Dequantizing&, const Context&);
template void run_cpu<kIsa>(const Repacking&, const Context&);

}  // namespace polykern::quantize

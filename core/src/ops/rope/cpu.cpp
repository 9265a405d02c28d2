// RoPE. A task takes a range of tokens. It works out each token's coefficients once, for a window
// of pairs that fits on the stack, and then streams every head of q, k and v past them.
#include <utility>

#include "cpu/math.h"
#include "ops/rope/kernels.h"
#include "runtime/parallel.h"

namespace polykern::rope {
namespace {

using namespace cpu;

constexpr int kWindowPairs = 256;

/// The coefficients of up to kWindowPairs pairs of one token, in the order of their channels.
template <class R, bool Interleaved>
class Window {
 public:
  Window(const Call& call, int64_t first)
      : call_(call), first_(first), pairs_(lesser<int64_t>(call.pairs - first, kWindowPairs)) {
    if (call.tables) return;
    const double ratio = __builtin_pow(call.base, -1.0 / call.pairs);
    double rate = first ? __builtin_pow(call.base, -double(first) / call.pairs) : 1;
    for (int i = 0; i < ceil_div(pairs_, kLanes<double>) * kLanes<double>; ++i, rate *= ratio) {
      revolutions_per_step_[i] = rate * (std::numbers::inv_pi / 2);
    }
  }

  void fill(int64_t row, int64_t position) {
    alignas(64) R cos[2 * kWindowPairs], sin[2 * kWindowPairs];
    const bool one_column_a_pair = !call_.tables || call_.half_tables;
    if (call_.tables) {
      read_table(call_.cos, row, position, cos);
      read_table(call_.sin, row, position, sin);
    } else {
      generate(position, cos, sin);
    }
    const auto spread = [&, transposed = call_.transposed](auto column_a, auto column_b) {
      for (int i = 0; i < pairs_; ++i) {
        const int a = column_a(i), b = column_b(i);
        const auto rotation = Rotation<R>::of(cos[a], sin[a], cos[b], sin[b], transposed);
        own_[slot_a(i)] = rotation.own_a;
        own_[slot_b(i)] = rotation.own_b;
        other_[slot_a(i)] = rotation.other_a;
        other_[slot_b(i)] = rotation.other_b;
      }
    };
    if (one_column_a_pair) {
      spread([](int i) { return i; }, [](int i) { return i; });
    } else {
      spread([](int i) { return slot_a(i); }, [](int i) { return slot_b(i); });
    }
  }

  /// Rotates this window of one head. Two vectors always hold whole pairs, so it works in place.
  template <class T>
  POLYKERN_INLINE void rotate(const T* in, int64_t in_stride, T* out, int64_t out_stride) const {
    constexpr int lanes = kLanes<T>;
    for (int i = 0; i < pairs_; i += lanes) {
      const int count = lanes_for<T>(pairs_ - i);
      const int slot[2] = {slot_a(i), Interleaved ? 2 * i + lanes : slot_b(i)};
      const int64_t start = Interleaved ? 2 * (first_ + i) : first_ + i;
      const int64_t channel[2] = {start, start + (Interleaved ? lanes : call_.pairs)};
      const int counts[2] = {Interleaved ? lesser(2 * count, lanes) : count,
                             Interleaved ? greater(2 * count - lanes, 0) : count};
      const Vec<T> x[2] = {load(in + channel[0] * in_stride, in_stride, counts[0]),
                           load(in + channel[1] * in_stride, in_stride, counts[1])};
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Vec<T> partner =
            Interleaved ? swap_neighbours(x[half], std::make_index_sequence<lanes>{}) : x[1 - half];
        store(out + channel[half] * out_stride, out_stride, counts[half],
              x[half] * load(own_ + slot[half], 1, counts[half]) +
                  partner * load(other_ + slot[half], 1, counts[half]));
      }
    }
  }

 private:
  static constexpr int slot_a(int pair) { return Interleaved ? 2 * pair : pair; }
  static constexpr int slot_b(int pair) { return Interleaved ? 2 * pair + 1 : kWindowPairs + pair; }

  template <size_t... Lane>
  POLYKERN_INLINE static Vec<R> swap_neighbours(Vec<R> x, std::index_sequence<Lane...>) {
    return __builtin_shufflevector(x, x, (Lane ^ 1)...);
  }

  void read_table(const Strided<3>& table, int64_t row, int64_t position, R* to) const {
    const auto copy = [&](int64_t column, int count, R* run) {
      for (int i = 0; i < count; i += kLanes<R>) {
        const int64_t offset = table.offset(row, position, column + i);
        store(run + i, load_any<R>(table, offset, lanes_for<R>(count - i)));
      }
    };
    if (Interleaved && !call_.half_tables) return copy(2 * first_, 2 * pairs_, to);
    copy(first_, pairs_, to);
    if (!call_.half_tables) copy(call_.pairs + first_, pairs_, to + kWindowPairs);
  }

  /// In double, because float32 would keep only 3 bits of the angle at position 2^20.
  void generate(int64_t position, R* cos, R* sin) const {
    using Narrowed = typename VectorOf<R, kLanes<double>>::type;
    for (int i = 0; i < pairs_; i += kLanes<double>) {
      Vec<double> wide_cos, wide_sin;
      cos_sin_of_revolutions(load(revolutions_per_step_ + i) * double(position), wide_cos,
                             wide_sin);
      const Narrowed narrow_cos = __builtin_convertvector(wide_cos, Narrowed);
      const Narrowed narrow_sin = __builtin_convertvector(wide_sin, Narrowed);
      std::memcpy(cos + i, &narrow_cos, sizeof narrow_cos);
      std::memcpy(sin + i, &narrow_sin, sizeof narrow_sin);
    }
  }

  const Call& call_;
  int64_t first_;
  int pairs_;
  alignas(64) double revolutions_per_step_[kWindowPairs];
  alignas(64) R own_[2 * kWindowPairs], other_[2 * kWindowPairs];
};

template <class T>
POLYKERN_INLINE void copy_unrotated(const Call& call, const T* in, int64_t in_stride, T* out,
                                    int64_t out_stride) {
  const int64_t first = 2 * call.pairs;
  if (first == call.width || in == out) return;
  copy(in + first * in_stride, in_stride, out + first * out_stride, out_stride, call.width - first);
}

template <class T, bool Interleaved>
void rotate_tokens(const Call& call, int64_t begin, int64_t end) {
  for (int64_t first = 0; first == 0 || first < call.pairs; first += kWindowPairs) {
    Window<Real<T>, Interleaved> window(call, first);
    for (int64_t token = begin; token < end; ++token) {
      const int64_t row = token / call.length, step = token % call.length;
      window.fill(row, call.position(row, step));
      for (const Call::Tensor& tensor : call.tensors) {
        const int64_t in_stride = tensor.in.inner_stride(), out_stride = tensor.out.inner_stride();
        for (int64_t head = 0; head < tensor.heads; ++head) {
          const T* in = tensor.in.at<T>(row, step, head, 0);
          T* out = tensor.out.at<T>(row, step, head, 0);
          if (in_stride == 1 && out_stride == 1) {
            window.rotate(in, 1, out, 1);
          } else {
            window.rotate(in, in_stride, out, out_stride);
          }
          if (first == 0) copy_unrotated(call, in, in_stride, out, out_stride);
        }
      }
    }
  }
}

}  // namespace

template <Isa>
void run_cpu(const Rope& op, const Context& context, Workspace& workspace) {
  if (workspace.counting()) return;
  const Call call(op);
  with_float_type(op.q.dtype, [&]<class T>(T) {
    const auto rotate = call.interleaved ? rotate_tokens<T, true> : rotate_tokens<T, false>;
    parallel_ranges(context, call.batch * call.length, call.heads() * call.width,
                    [&](int64_t begin, int64_t end) { rotate(call, begin, end); });
  });
}

template void run_cpu<kIsa>(const Rope&, const Context&, Workspace&);

}  // namespace polykern::rope

// Two-pass batch norm. A task takes a group of channels (one, or a slab if vectors run across
// them) over one part of the positions. Parts depend on the shape alone and their float64 sums are
// added in order, so threads change no bits. Given enough channels, a task takes one through all
// three stages instead, while it is still in the cache.
#include "cpu/vector.h"
#include "ops/batch_norm/kernels.h"
#include "runtime/parallel.h"

namespace polykern::batch_norm {
namespace {

using namespace cpu;

constexpr int kSlabChannels = 256;

/// A vector's lanes as float64, which takes two vectors for float32.
template <class R>
struct Wide {
  static constexpr int kHalves = sizeof(double) / sizeof(R);
  Vec<double> halves[kHalves] = {};

  Wide() = default;
  POLYKERN_INLINE explicit Wide(Vec<R> value) {
    const auto wide = __builtin_convertvector(value, typename VectorOf<double, kLanes<R>>::type);
    std::memcpy(halves, &wide, sizeof wide);
  }
  double operator[](int lane) const { return halves[lane / kLanes<double>][lane % kLanes<double>]; }
};

template <class R, bool IsBackward>
struct LaneSums {
  Wide<R> first, second;

  POLYKERN_INLINE void add(Vec<R> x, Vec<R> pivot, Vec<R> grad) {
    const Wide<R> wide_x(x), wide_pivot(pivot), wide_grad(grad);
    for (int i = 0; i < Wide<R>::kHalves; ++i) {
      const Vec<double> distance = wide_x.halves[i] - wide_pivot.halves[i];
      const Vec<double> term = IsBackward ? wide_grad.halves[i] : distance;
      first.halves[i] += term;
      second.halves[i] += term * distance;
    }
  }
};

template <class T, class Pass>
class Stages {
  using R = Real<T>;
  using V = Vec<T>;
  static constexpr int kSlabVectors = kSlabChannels / kLanes<T>;

 public:
  Stages(const Pass& pass, Workspace& workspace)
      : pass_(pass),
        layout_(pass.layout),
        group_size_(layout_.across_channels ? kSlabChannels : 1),
        groups_(ceil_div(layout_.channels, group_size_)),
        parts_(lesser<int64_t>(ceil_div(layout_.positions, layout_.across_channels ? 256 : 1 << 15),
                               128)),
        partials_(workspace.take<Sums>(pass.needs_sums() ? parts_ * layout_.channels : 0)),
        maps_(workspace.take<LinearMap<R>>(layout_.channels)) {}

  void run(const Context& context) const {
    const int threads = threads_for(context, layout_.channels * (layout_.positions + 16));
    if (groups_ >= 4 * threads) {
      return parallel_for(context, threads, groups_, [&](int64_t group) {
        for (int64_t part = 0; part < parts_; ++part) sum(group, part);
        finish(group);
        for (int64_t part = 0; part < parts_; ++part) apply(group, part);
      });
    }
    const int64_t tasks = groups_ * parts_;
    parallel_for(context, threads, tasks,
                 [&](int64_t task) { sum(task % groups_, task / groups_); });
    parallel_for(context, threads, groups_, [&](int64_t group) { finish(group); });
    // From the end, which the sums left in the cache.
    parallel_for(context, threads, tasks,
                 [&](int64_t task) { apply(task % groups_, parts_ - 1 - task / groups_); });
  }

 private:
  /// Where a run of positions starts in each tensor.
  struct Cursor {
    T *x, *grad, *out;
  };

  /// Calls `body(cursor, count)` for each run of the part along the innermost axis.
  template <class Body>
  POLYKERN_INLINE void for_each_run(int64_t channel, int64_t part, const Body& body) const {
    const int64_t end = layout_.positions * (part + 1) / parts_;
    for (int64_t position = layout_.positions * part / parts_; position < end;) {
      const auto start = [&](const Layout::Tensor& tensor) {
        return static_cast<T*>(tensor.data) + channel * tensor.channel_stride;
      };
      Cursor cursor{start(layout_.x), start(layout_.grad), start(layout_.out)};
      int64_t rest = position;
      for (int axis = 0; axis < layout_.axes; rest /= layout_.sizes[axis++]) {
        advance(cursor, axis, rest % layout_.sizes[axis]);
      }
      const int64_t count = lesser(layout_.sizes[0] - position % layout_.sizes[0], end - position);
      body(cursor, count);
      position += count;
    }
  }

  POLYKERN_INLINE void advance(Cursor& cursor, int axis, int64_t steps) const {
    cursor.x += steps * layout_.x.strides[axis];
    cursor.grad += steps * layout_.grad.strides[axis];
    cursor.out += steps * layout_.out.strides[axis];
  }

  /// Calls `body(index, lanes, x, grad, write)` for each vector of `count` elements at the cursor.
  template <class Body>
  POLYKERN_INLINE void for_each_vector(const Cursor& at, int64_t count, bool reads_x,
                                       const Body& body) const {
    const auto visit = [&](int64_t i, int lanes, int64_t x_stride, int64_t grad_stride,
                           int64_t out_stride) __attribute__((always_inline)) {
      const V x = reads_x ? load(at.x + i * x_stride, x_stride, lanes) : V{};
      const V grad = Pass::kBackward ? load(at.grad + i * grad_stride, grad_stride, lanes) : V{};
      body(i / kLanes<T>, lanes, x, grad,
           [&](V out) { store(at.out + i * out_stride, out_stride, lanes, out); });
    };
    const int64_t x = layout_.vector_stride(layout_.x), grad = layout_.vector_stride(layout_.grad);
    const int64_t out = layout_.vector_stride(layout_.out);
    int64_t i = 0;
    if (x == 1 && (!Pass::kBackward || grad == 1) && (!layout_.out.data || out == 1)) {
      for (; i + kLanes<T> <= count; i += kLanes<T>) visit(i, kLanes<T>, 1, 1, 1);
    }
    for (; i < count; i += kLanes<T>) visit(i, lanes_for<T>(count - i), x, grad, out);
  }

  int channels_in(int64_t group) const {
    return lesser(layout_.channels - group * group_size_, group_size_);
  }

  void sum(int64_t group, int64_t part) const {
    if (!pass_.needs_sums()) return;
    Sums* out = partials_ + part * layout_.channels + group * group_size_;
    layout_.across_channels ? sum_slab(group, part, out) : sum_channel(group, part, out);
  }

  void sum_channel(int64_t channel, int64_t part, Sums* out) const {
    const V pivot = splat<V>(pass_.template pivot<R, Access>(channel));
    V lane_numbers;
    for (int lane = 0; lane < kLanes<T>; ++lane) lane_numbers[lane] = lane;
    LaneSums<R, Pass::kBackward> sums;
    for_each_run(channel, part, [&](const Cursor& cursor, int64_t count) {
      for_each_vector(cursor, count, true, [&](int64_t, int lanes, V x, V grad, auto) {
        sums.add(lanes == kLanes<T> ? x : lane_numbers < R(lanes) ? x : pivot, pivot, grad);
      });
    });
    *out = {};
    for (int lane = 0; lane < kLanes<T>; ++lane) *out += {sums.first[lane], sums.second[lane]};
  }

  void sum_slab(int64_t group, int64_t part, Sums* out) const {
    const int64_t first = group * group_size_;
    const int channels = channels_in(group);
    V pivots[kSlabVectors] = {};
    for (int i = 0; i < channels; ++i) {
      pivots[i / kLanes<T>][i % kLanes<T>] = pass_.template pivot<R, Access>(first + i);
    }
    LaneSums<R, Pass::kBackward> sums[kSlabVectors];
    for_each_run(first, part, [&](Cursor cursor, int64_t count) {
      for (; count > 0; --count, advance(cursor, 0, 1)) {
        for_each_vector(cursor, channels, true, [&](int64_t i, int, V x, V grad, auto) {
          sums[i].add(x, pivots[i], grad);
        });
      }
    });
    for (int i = 0; i < channels; ++i) {
      out[i] = {sums[i / kLanes<T>].first[i % kLanes<T>],
                sums[i / kLanes<T>].second[i % kLanes<T>]};
    }
  }

  void finish(int64_t group) const {
    for (int64_t channel = group * group_size_, end = channel + channels_in(group); channel < end;
         ++channel) {
      Sums total{};
      for (int64_t part = 0; pass_.needs_sums() && part < parts_; ++part) {
        total += partials_[part * layout_.channels + channel];
      }
      maps_[channel] = pass_.template finish<R, Access>(channel, total);
    }
  }

  struct VectorMap {
    V centre, by_x, by_grad, shift;

    POLYKERN_INLINE void set(int lane, const LinearMap<R>& map) {
      centre[lane] = map.centre, by_x[lane] = map.by_x;
      by_grad[lane] = map.by_grad, shift[lane] = map.shift;
    }
    POLYKERN_INLINE V operator()(V x, V grad) const {
      return (x - centre) * by_x + (Pass::kBackward ? grad * by_grad + shift : shift);
    }
  };

  void apply(int64_t group, int64_t part) const {
    if (layout_.out.data)
      layout_.across_channels ? apply_slab(group, part) : apply_channel(group, part);
  }

  void apply_channel(int64_t channel, int64_t part) const {
    const LinearMap<R> scalars = maps_[channel];
    const VectorMap map{splat<V>(scalars.centre), splat<V>(scalars.by_x), splat<V>(scalars.by_grad),
                        splat<V>(scalars.shift)};
    for_each_run(channel, part, [&](const Cursor& cursor, int64_t count) {
      for_each_vector(cursor, count, pass_.maps_x(),
                      [&](int64_t, int, V x, V grad, auto write) { write(map(x, grad)); });
    });
  }

  void apply_slab(int64_t group, int64_t part) const {
    const int64_t first = group * group_size_;
    const int channels = channels_in(group);
    VectorMap maps[kSlabVectors] = {};
    for (int i = 0; i < channels; ++i) maps[i / kLanes<T>].set(i % kLanes<T>, maps_[first + i]);
    for_each_run(first, part, [&](Cursor cursor, int64_t count) {
      for (; count > 0; --count, advance(cursor, 0, 1)) {
        for_each_vector(cursor, channels, pass_.maps_x(),
                        [&](int64_t i, int, V x, V grad, auto write) { write(maps[i](x, grad)); });
      }
    });
  }

  const Pass& pass_;
  const Layout& layout_;
  int64_t group_size_, groups_, parts_;
  Sums* partials_;  // [parts, C]
  LinearMap<R>* maps_;
};

template <class Pass>
void run(const Pass& pass, const Context& context, Workspace& workspace) {
  with_float_type(pass.layout.dtype, [&]<class T>(T) {
    const Stages<T, Pass> stages(pass, workspace);
    if (!workspace.counting()) stages.run(context);
  });
}

}  // namespace

template <Isa>
void forward_cpu(const BatchNorm& op, const Context& context, Workspace& workspace) {
  run(Forward(op), context, workspace);
}

template <Isa>
void backward_cpu(const BatchNormBackward& op, const Context& context, Workspace& workspace) {
  run(Backward(op), context, workspace);
}

template void forward_cpu<kIsa>(const BatchNorm&, const Context&, Workspace&);
template void backward_cpu<kIsa>(const BatchNormBackward&, const Context&, Workspace&);

}  // namespace polykern::batch_norm

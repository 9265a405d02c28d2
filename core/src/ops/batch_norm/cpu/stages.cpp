// Two-pass batch norm. A task takes a group of channels over one part of the positions. Parts
// depend on the shape alone and their float64 sums are added in order, so threads change no bits.
// Given enough groups, a task takes one through all three stages instead, while it is still in the
// cache.
#include "ops/batch_norm/cpu/across_channels.h"
#include "ops/batch_norm/cpu/along_positions.h"
#include "runtime/parallel.h"

namespace polykern::batch_norm {
namespace {

/// `Vectors` is `AlongPositions` or `AcrossChannels`.
template <template <class, class> class Vectors, class T, class Pass>
void run_stages(const Pass& pass, const Context& context, Workspace& workspace) {
  using R = Real<T>;
  const Layout& layout = pass.layout;
  if (layout.channels == 0) return;
  const Vectors<T, Pass> vectors(pass);
  const int64_t size = vectors.group_size, groups = ceil_div(layout.channels, size);
  const int64_t parts = vectors.parts, summed = pass.needs_sums() ? parts : 0;
  Sums* const partials = workspace.take<Sums>(summed * layout.channels);
  LinearMap<R>* const maps = workspace.take<LinearMap<R>>(layout.channels);
  if (workspace.counting()) return;

  const auto channels_in = [&](int64_t group) {
    return lesser(layout.channels - group * size, size);
  };
  const auto sum = [&](int64_t group, int64_t part) {
    vectors.sum(group * size, channels_in(group), part,
                partials + part * layout.channels + group * size);
  };
  const auto finish = [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      Sums total{};
      for (int64_t part = 0; part < summed; ++part)
        total += partials[part * layout.channels + channel];
      maps[channel] = pass.template finish<R, Access>(channel, total);
    }
  };
  const auto apply = [&](int64_t group, int64_t part) {
    if (layout.out.data) vectors.apply(group * size, channels_in(group), part, maps + group * size);
  };

  const int threads = threads_for(context, layout.channels * (layout.positions + 16));
  if (groups >= 4 * threads) {
    return parallel_for(context, threads, groups, [&](int64_t group) {
      for (int64_t part = 0; part < summed; ++part) sum(group, part);
      finish(group * size, group * size + channels_in(group));
      // Neighbouring groups start apart, since two that first touch one huge page both clear it.
      for (int64_t part = 0; part < parts; ++part) apply(group, (part + group) % parts);
    });
  }
  // Each thread has one share of the tasks, and applies it from the end that its cache still holds.
  const auto start_of = [&](int64_t share) { return groups * parts * share / threads; };
  parallel_for(context, threads, summed ? threads : 0, [&](int64_t share) {
    for (int64_t task = start_of(share); task < start_of(share + 1); ++task)
      sum(task % groups, task / groups);
  });
  parallel_ranges(context, layout.channels, 64 + 4 * summed, finish);
  parallel_for(context, threads, threads, [&](int64_t share) {
    for (int64_t task = start_of(share + 1); task-- > start_of(share);)
      apply(task % groups, task / groups);
  });
}

template <class Pass>
void run(const Pass& pass, const Context& context, Workspace& workspace) {
  with_float_type(pass.layout.dtype, [&]<class T>(T) {
    pass.layout.across_channels ? run_stages<AcrossChannels, T>(pass, context, workspace)
                                : run_stages<AlongPositions, T>(pass, context, workspace);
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

// Group-limited top-k routing in one launch. A wave takes a token, keeps its scores in shared
// memory, and finds its best experts one at a time.
#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "math/scalar_math.cuh"
#include "ops/routing/kernels.h"

namespace polykern::routing {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kWaves = kThreads / kWaveSize;
/// The key of an expert that is taken, or in a group that was not chosen. That of NaN is 1.
constexpr uint32_t kClosed = 0;

__device__ __forceinline__ uint32_t key_of(float value) {
  return value == value ? sort_key(value) : 1;
}

/// A lane writes those of every wave-th expert from its own on, and may read them at once.
__device__ __forceinline__ void find_scores(const Scores& pass, int64_t token, float* scores) {
  float most = -INFINITY, sum = 0;
#pragma unroll 4
  for (int i = lane_index(); i < pass.count; i += kWaveSize) {
    const float logit = load_any(pass.logits, pass.logits.offset(token, i));
    scores[i] = pass.softmax ? logit : math::ScalarActivations::sigmoid(logit).value;
    most = fmaxf(most, logit);
  }
  if (!pass.softmax) return;
  for (int bit = 1; bit < kWaveSize; bit *= 2) most = fmaxf(most, shuffle_xor(most, bit));
  for (int i = lane_index(); i < pass.count; i += kWaveSize)
    sum += scores[i] = math::ScalarMath::exp(scores[i] - most);
  sum = wave_sum(sum);
  for (int i = lane_index(); i < pass.count; i += kWaveSize) scores[i] /= sum;
}

/// A lane takes a group, and ranks it by counting those that beat it.
template <class Value>
__device__ __forceinline__ void close_worse_groups(const Forward& pass, uint32_t* keys,
                                                   uint32_t* group_keys, const Value& value_of) {
  const int size = pass.count / pass.groups;
  for (int group = lane_index(); group < pass.groups; group += kWaveSize) {
    int best = group * size, second = -1;
    for (int i = best + 1; i < (group + 1) * size; ++i) {
      if (keys[i] > keys[best]) {
        second = best, best = i;
      } else if (second < 0 || keys[i] > keys[second]) {
        second = i;
      }
    }
    group_keys[group] = key_of(value_of(best) + (pass.group_k == 2 ? value_of(second) : 0));
  }
  sync_wave();
  for (int group = lane_index(); group < pass.groups; group += kWaveSize) {
    const uint32_t own = group_keys[group];
    int rank = 0;
    for (int other = 0; other < pass.groups; ++other)
      rank += group_keys[other] > own || (group_keys[other] == own && other < group);
    for (int i = 0; i < size && rank >= pass.top_groups; ++i) keys[group * size + i] = kClosed;
  }
  sync_wave();
}

__global__ void __launch_bounds__(kThreads) route(const Forward pass) {
  const int64_t token = thread_index() / kWaveSize;
  if (token >= pass.tokens) return;
  const int lane = lane_index();
  float* scores = dynamic_shared<float>() + wave_index() * (2 * pass.count + pass.groups);
  uint32_t* keys = reinterpret_cast<uint32_t*>(scores + pass.count);
  find_scores(pass, token, scores);
  const auto value_of = [&](int i) {
    if (pass.ranks_logits()) return load_any(pass.logits, pass.logits.offset(token, i));
    return scores[i] + (pass.bias ? load_any(pass.bias, pass.bias.offset(i)) : 0);
  };
#pragma unroll 4
  for (int i = lane; i < pass.count; i += kWaveSize) keys[i] = key_of(value_of(i));
  sync_wave();
  if (pass.top_groups < pass.groups) close_worse_groups(pass, keys, keys + pass.count, value_of);

  int32_t* experts = pass.experts + token * pass.k;
  float sum = 0;
  for (int choice = 0; choice < pass.k; ++choice) {
    uint32_t best = kClosed;
    int own = 0;
    for (int i = lane; i < pass.count; i += kWaveSize) {
      if (keys[i] > best) best = keys[i], own = i;
    }
    const int expert = ~wave_max(best == wave_max(best) ? ~own : 0);
    if (lane == expert % kWaveSize) keys[expert] = kClosed;
    if (lane == choice % kWaveSize) experts[choice] = expert;
    sum += scores[expert];
  }
  float* weights = static_cast<float*>(pass.weights) + token * pass.k;
  for (int choice = lane; choice < pass.k; choice += kWaveSize)
    weights[choice] = scores[experts[choice]] / pass.divisor(sum) * float(pass.scale);
}

__global__ void __launch_bounds__(kThreads) route_backward(const Backward pass) {
  const int64_t token = thread_index() / kWaveSize;
  if (token >= pass.tokens) return;
  float* scores = dynamic_shared<float>() + wave_index() * pass.count;
  find_scores(pass, token, scores);
  sync_wave();
  const auto for_own_choices = [&](const auto& body) {
    for (int choice = lane_index(); choice < pass.k; choice += kWaveSize) {
      const int64_t expert = pass.experts.integer(token, choice);
      if (expert < -1 || expert >= pass.count) pass.faults.report(Fault::expert, expert);
      if (expert >= 0 && expert < pass.count)
        body(expert, load_any(pass.grad_weights, pass.grad_weights.offset(token, choice)));
    }
  };
  const auto write = [&](int expert, float grad) {
    store_any(pass.grad_logits, pass.grad_logits.offset(token, expert), grad);
  };
  float sum = 0, mean = 0;
  for_own_choices([&](int expert, float) { sum += scores[expert]; });
  const float divisor = pass.divisor(wave_sum(sum));
  for_own_choices([&](int expert, float grad) { mean += grad * (scores[expert] / divisor); });
  mean = wave_sum(mean);
  for (int i = lane_index(); i < pass.count; i += kWaveSize)
    write(i, pass.of_other(scores[i], mean));
  sync_wave();
  for_own_choices([&](int expert, float grad) {
    write(expert, pass.of_chosen(scores[expert], scores[expert] / divisor, grad, mean));
  });
}

Grid grid_for(const Scores& pass, int words) {
  return {ceil_div(pass.tokens, kWaves), kThreads, kWaves * words * sizeof(float)};
}

}  // namespace

void run_gpu(const Forward& pass, const Context& context) {
  launch(context, route, grid_for(pass, 2 * pass.count + pass.groups), pass);
}

void run_gpu(const Backward& pass, const Context& context) {
  launch(context, route_backward, grid_for(pass, pass.count), pass);
}

}  // namespace polykern::routing

// Group-limited top-k routing. Threads share out the tokens, and keep a token's scores on the
// stack.
#include "cpu/rows.h"
#include "math/vector_math.h"
#include "ops/moe/top_k.h"
#include "ops/routing/kernels.h"

namespace polykern::routing {
namespace {

using namespace cpu;

/// A number for each expert, and room to read a whole vector from any of them.
template <class R>
using ByExpert = R[kMoeMaxExperts + kLanes<R>];

template <class R>
void find_scores(const Scores& pass, int64_t token, R* logits, R* scores) {
  read_row(pass.logits, pass.logits.offset(token, 0), pass.count, logits);
  if (!pass.softmax) {
    for (int i = 0; i < pass.count; i += kLanes<R>)
      store(scores + i, math::VectorActivations<R>::sigmoid(load(logits + i)).value);
    return;
  }
  R most = logits[0];
  for (int i = 1; i < pass.count; ++i) most = greater(most, logits[i]);
  Vec<R> sums{};
  for (int i = 0; i < pass.count; i += kLanes<R>) {
    const Vec<R> powers = first_lanes<R>(exp(load(logits + i) - most), pass.count - i);
    store(scores + i, powers);
    sums += powers;
  }
  const R sum = sum_of_lanes(sums);
  for (int i = 0; i < pass.count; i += kLanes<R>) store(scores + i, load(scores + i) / sum);
}

template <class R>
void choose(const R* values, int count, int k, int32_t* chosen) {
  moe::top_k<R>(count, k, chosen,
                [&](int first, int lanes) { return load(values + first, 1, lanes); });
}

/// Moves the best groups' values to the front, in their order, and notes which groups they are.
template <class R>
void keep_best_groups(const Forward& pass, R* values, int32_t* kept) {
  const int size = pass.count / pass.groups;
  ByExpert<R> sums;
  for (int group = 0; group < pass.groups; ++group) {
    const R* own = values + group * size;
    int32_t best[2];
    choose(own, size, pass.group_k, best);
    sums[group] = pass.group_k == 2 ? own[best[0]] + own[best[1]] : own[best[0]];
  }
  choose(sums, pass.groups, pass.top_groups, kept);
  bool is_kept[kMoeMaxExperts] = {};
  for (int i = 0; i < pass.top_groups; ++i) is_kept[kept[i]] = true;
  for (int group = 0, place = 0; group < pass.groups; ++group) {
    if (!is_kept[group]) continue;
    std::memmove(values + place * size, values + group * size, size * sizeof(R));
    kept[place++] = group;
  }
}

template <class R>
void route(const Forward& pass, int64_t token, int64_t end) {
  ByExpert<R> bias = {}, ranked, scores;
  if (pass.bias) read_row(pass.bias, 0, pass.count, bias);
  for (; token < end; ++token) {
    find_scores(pass, token, ranked, scores);
    for (int i = 0; i < pass.count && !pass.ranks_logits(); i += kLanes<R>)
      store(ranked + i, load(scores + i) + load(bias + i));

    int32_t* experts = pass.experts + token * pass.k;
    const int size = pass.count / pass.groups;
    const bool limited = pass.top_groups < pass.groups;
    int32_t kept[kMoeMaxExperts];
    if (limited) keep_best_groups(pass, ranked, kept);
    choose(ranked, pass.top_groups * size, pass.k, experts);
    R sum = 0;
    for (int j = 0; j < pass.k; ++j) {
      if (limited) experts[j] = kept[experts[j] / size] * size + experts[j] % size;
      sum += scores[experts[j]];
    }
    R* weights = static_cast<R*>(pass.weights) + token * pass.k;
    for (int j = 0; j < pass.k; ++j)
      weights[j] = scores[experts[j]] / pass.divisor(sum) * R(pass.scale);
  }
}

template <class R>
void route_backward(const Backward& pass, int64_t token) {
  ByExpert<R> row, scores;
  find_scores(pass, token, row, scores);
  const auto for_each_choice = [&](const auto& body) {
    for (int j = 0; j < pass.k; ++j) {
      if (const int64_t expert = pass.experts.integer(token, j); expert >= 0)
        body(expert, R(load_one(pass.grad_weights, pass.grad_weights.offset(token, j))));
    }
  };
  R sum = 0, mean = 0;
  for_each_choice([&](int expert, R) { sum += scores[expert]; });
  const R divisor = pass.divisor(sum);
  for_each_choice([&](int expert, R grad) { mean += grad * (scores[expert] / divisor); });
  for (int i = 0; i < pass.count; ++i) row[i] = pass.of_other(scores[i], mean);
  for_each_choice([&](int expert, R grad) {
    row[expert] = pass.of_chosen(scores[expert], scores[expert] / divisor, grad, mean);
  });
  write_row(pass.grad_logits, pass.grad_logits.offset(token, 0), pass.count, row);
}

}  // namespace

template <Isa>
void run_cpu(const Forward& pass, const Context& context) {
  with_real_type(pass.logits.dtype, [&]<class R>(R) {
    parallel_ranges(context, pass.tokens, 8 * pass.count,
                    [&](int64_t begin, int64_t end) { route<R>(pass, begin, end); });
  });
}

template <Isa>
void run_cpu(const Backward& pass, const Context& context) {
  with_real_type(pass.logits.dtype, [&]<class R>(R) {
    parallel_ranges(context, pass.tokens, 4 * pass.count, [&](int64_t token, int64_t end) {
      for (; token < end; ++token) route_backward<R>(pass, token);
    });
  });
}

template void run_cpu<kIsa>(const Forward&, const Context&);
template void run_cpu<kIsa>(const Backward&, const Context&);

}  // namespace polykern::routing

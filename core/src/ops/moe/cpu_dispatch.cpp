// Top-k and a counting sort. Threads share out the tokens to choose experts and, later, to copy. In
// between, one thread hands out the rows in order, which is a few instructions a choice.
#include "ops/moe/kernels.h"
#include "ops/moe/top_k.h"
#include "runtime/parallel.h"

namespace polykern::moe {
namespace {

using namespace cpu;

template <class R>
void select_experts(const Selection& call, int64_t begin, int64_t end) {
  constexpr int lanes = kLanes<R>;
  Vec<R> bias[kMoeMaxExperts / lanes];
  for (int first = 0; first < call.num_experts; first += lanes) {
    const int count = lanes_for<R>(call.num_experts - first);
    bias[first / lanes] =
        call.bias ? load_any<R>(call.bias, call.bias.offset(first), count) : Vec<R>{};
  }

  for (int64_t token = begin; token < end; ++token) {
    int32_t* experts = call.experts + token * call.k;
    top_k<R>(call.num_experts, call.k, experts, [&](int first, int count) {
      return load_any<R>(call.gates, call.gates.offset(token, first), count) + bias[first / lanes];
    });
    for (int choice = 0; choice < call.k; ++choice) {
      store_one(call.weights, call.weights.offset(token, choice),
                load_one(call.gates, call.gates.offset(token, experts[choice])));
    }
  }
}

/// Expert e's rows start at `starts[e]`, and the last entry is the end of y.
void assign_rows(const Placement& call, int* starts) {
  int queued[kMoeMaxExperts] = {};
  const auto for_each_choice = [&](const auto& body) {
    for (int outer = 0; outer < (call.padded ? call.k : call.tokens); ++outer) {
      for (int inner = 0; inner < (call.padded ? call.tokens : call.k); ++inner) {
        const int token = call.padded ? inner : outer, choice = call.padded ? outer : inner;
        body(token, choice, call.experts.integer(token, choice));
      }
    }
  };
  for_each_choice([&](int, int, int expert) {
    if (expert >= 0) ++queued[expert];
  });

  call.offsets[0] = 0;
  for (int expert = 0, total = 0; expert < call.num_experts; ++expert) {
    starts[expert] = call.padded ? expert * call.capacity : total;
    total += queued[expert];
    call.offsets[expert + 1] = call.offsets[expert] + lesser(queued[expert], call.capacity);
    if (call.choice_ends) call.choice_ends[expert] = total;
    queued[expert] = 0;
  }
  starts[call.num_experts] = call.y_rows;

  for_each_choice([&](int token, int choice, int expert) {
    const bool kept = expert >= 0 && queued[expert] < call.capacity;
    call.assign(token, choice, kept ? starts[expert] + queued[expert]++ : -1);
    if (!kept && call.weights) store_one(call.weights, call.weights.offset(token, choice), 0);
  });
}

void place_tokens(const Placement& call, const Context& context) {
  int starts[kMoeMaxExperts + 1];
  assign_rows(call, starts);
  if (!call.y) return;

  with_float_type(call.y.dtype, [&]<class T>(T) {
    parallel_ranges(context, call.tokens, call.k * call.width, [&](int64_t token, int64_t end) {
      for (; token < end; ++token) {
        for (int choice = 0; choice < call.k; ++choice) {
          const int row = call.rows[token * call.k + choice];
          if (row < 0) continue;
          copy(call.x.at<T>(token, 0), call.x.inner_stride(), call.y.at<T>(row, 0), 1, call.width);
        }
      }
    });

    const int64_t unused = call.y_rows - call.offsets[call.num_experts];
    parallel_for(
        context, threads_for(context, unused * call.width), call.num_experts, [&](int64_t e) {
          const int first = starts[e] + (call.offsets[e + 1] - call.offsets[e]);
          std::memset(call.y.at<T>(first, 0), 0, (starts[e + 1] - first) * call.width * sizeof(T));
        });
  });
}

}  // namespace

template <Isa>
void dispatch_cpu(const MoeDispatch& op, const Context& context, Workspace& workspace) {
  if (workspace.counting()) return;
  const Selection selection(op);
  const auto select =
      op.gates.dtype == DType::float64 ? select_experts<double> : select_experts<float>;
  parallel_ranges(context, selection.tokens, 4 * selection.num_experts,
                  [&](int64_t begin, int64_t end) { select(selection, begin, end); });
  place_tokens(Placement(op), context);
}

template <Isa>
void permute_cpu(const MoePermute& op, const Context& context, Workspace& workspace) {
  if (!workspace.counting()) place_tokens(Placement(op), context);
}

template void dispatch_cpu<kIsa>(const MoeDispatch&, const Context&, Workspace&);
template void permute_cpu<kIsa>(const MoePermute&, const Context&, Workspace&);

}  // namespace polykern::moe

// Token by token, with vectors along the keys. A task takes one query head of one sequence, and its
// value heads in turn. A first sweep keeps the state before every segment of tokens. The sweep back
// replays each segment, a few value columns at a time, and then walks it in reverse.
#include "math/reductions.h"
#include "ops/kda/cpu/tokens.h"
#include "runtime/no_memory.h"

namespace polykern::kda {
namespace {

constexpr int kSegment = 32;
constexpr int kColumns = 4;

template <class R>
struct alignas(64) TokenGrads {
  // Of the normalised q, of k where it reads the state, of beta * k, and of the log decay.
  Row<R> q, k, write, log_decay;
  Row<R> out, v;
};

/// One value head's share in the gradients of dt_bias and A_log, by channel.
struct ParameterSums {
  double bias[kKdaMaxHeadSize], log_rate[kKdaMaxHeadSize];
};

template <class R>
struct Scratch {
  using V = Vec<R>;

  Scratch(const Inputs& in, int64_t longest, Workspace& workspace)
      : key_vectors(ceil_div(in.key_size, kLanes<R>)),
        state_vectors(ceil_div(in.value_size, kColumns) * kColumns * key_vectors),
        tokens(workspace.take<Token<R>>(kSegment)),
        grads(workspace.take<TokenGrads<R>>(kSegment)),
        history(workspace.take<V>(kSegment * kColumns * key_vectors)),
        state_grad(workspace.take<V>(state_vectors)),
        checkpoints(
            workspace.take<V>(greater<int64_t>(ceil_div(longest, kSegment), 1) * state_vectors)),
        group_sums(workspace.take<V>(in.group > 1 ? longest * 2 * key_vectors : 0)) {}

  int key_vectors, state_vectors;
  Token<R>* tokens;
  TokenGrads<R>* grads;
  // States are [column / kColumns, key vector, column % kColumns].
  V *history, *state_grad, *checkpoints;
  V* group_sums;  // [step, q or k, key vector], over the value heads so far.
};

template <class R>
class HeadBackward {
  using V = Vec<R>;
  using Columns = V[kColumns];

 public:
  HeadBackward(const Backward& pass, int64_t sequence, int head, const Scratch<R>& scratch,
               ParameterSums* sums)
      : pass_(pass),
        reader_(pass, sequence, head),
        sequence_(sequence),
        head_(head),
        vectors_(scratch.key_vectors),
        scratch_(scratch),
        sums_(sums) {}

  void run() {
    const int64_t segments = ceil_div(reader_.steps.end - reader_.steps.begin, kSegment);
    const auto checkpoint = [&](int64_t segment, int column) {
      return at_column(scratch_.checkpoints + segment * scratch_.state_vectors, column);
    };
    read_state(pass_.initial_state, scratch_.checkpoints);
    for (int64_t segment = 0; segment + 1 < segments; ++segment) {
      read_segment(segment);
      for (int column = 0; column < pass_.value_size; column += kColumns) {
        replay(column, checkpoint(segment, column), checkpoint(segment + 1, column), 0);
        finish_replay(checkpoint(segment + 1, column));
      }
    }

    if (sums_) *sums_ = {};
    read_state(pass_.grads.final_state, scratch_.state_grad);
    for (int64_t segment = segments - 1; segment >= 0; --segment) {
      read_segment(segment);
      start_grads();
      for (int column = 0; column < pass_.value_size; column += kColumns) {
        replay(column, checkpoint(segment, column), at_column(scratch_.history, 0), vectors_);
        for (int t = count_ - 1; t >= 0; --t) reverse(column, t);
      }
      for (int t = 0; t < count_; ++t) write_grads(t);
    }
    const Strided<4>& result = pass_.grads.initial_state;
    for_each_vector(result, scratch_.state_grad, [&](V vector, R* at, int lanes) {
      store(at, result.strides[2], lanes, vector);
    });
  }

 private:
  Columns* at_column(V* state, int column) const {
    return reinterpret_cast<Columns*>(state + column * vectors_);
  }

  template <class Body>
  void for_each_vector(const Strided<4>& tensor, V* state, const Body& body) const {
    for (int i = 0; tensor && i < vectors_; ++i) {
      for (int column = 0; column < pass_.value_size; ++column) {
        body(at_column(state, column / kColumns * kColumns)[i][column % kColumns],
             tensor.at<R>(sequence_, head_, i * kLanes<R>, column),
             lanes_for<R>(pass_.key_size - i * kLanes<R>));
      }
    }
  }

  void read_state(const Strided<4>& tensor, V* state) const {
    std::memset(state, 0, scratch_.state_vectors * sizeof(V));
    for_each_vector(tensor, state, [&](V& vector, const R* at, int lanes) {
      vector = load(at, tensor.strides[2], lanes);
    });
  }

  void read_segment(int64_t segment) {
    first_step_ = reader_.steps.begin + segment * kSegment;
    count_ = lesser<int64_t>(kSegment, reader_.steps.end - first_step_);
    for (int t = 0; t < count_; ++t) {
      std::memset(scratch_.tokens[t].v, 0, sizeof(Row<R>));
      reader_.read(first_step_ + t, scratch_.tokens[t]);
    }
  }

  void start_grads() const {
    const Strided<4>& out = pass_.grads.out;
    std::memset(scratch_.grads, 0, count_ * sizeof(TokenGrads<R>));
    for (int t = 0; t < count_; ++t) {
      R* row = scratch_.grads[t].out;
      read_row(out, out.offset(reader_.row, first_step_ + t, head_, 0), pass_.value_size, row);
      for (int i = 0; i < pass_.value_size; i += kLanes<R>) {
        store(row + i, load(row + i) * R(pass_.scale));
      }
    }
  }

  /// Leaves each token's residual, and its decayed state before the write, `stride` apart in `to`.
  void replay(int column, const Columns* from, Columns* to, int stride) {
    R change[kColumns] = {};
    for (int t = 0; t < count_; ++t, from = to, to += stride) {
      const Token<R>&token = scratch_.tokens[t], &last = scratch_.tokens[greater(t - 1, 0)];
      Columns recalled = {};
      for (int i = 0; i < vectors_; ++i) {
        const V last_k = load(last.k + i * kLanes<R>), k = load(token.k + i * kLanes<R>);
        const V decay = load(token.decay + i * kLanes<R>);
        for (int c = 0; c < kColumns; ++c) {
          const V decayed = (from[i][c] + last_k * change[c]) * decay;
          to[i][c] = decayed;
          recalled[c] += decayed * k;
        }
      }
      for (int c = 0; c < kColumns; ++c) {
        residuals_[t][c] = token.v[column + c] - sum_of_lanes(recalled[c]);
        change[c] = residuals_[t][c] * token.beta;
      }
    }
  }

  /// Adds the last token's write.
  void finish_replay(Columns* state) const {
    const Token<R>& token = scratch_.tokens[count_ - 1];
    for (int i = 0; i < vectors_; ++i) {
      for (int c = 0; c < kColumns; ++c) {
        state[i][c] += load(token.k + i * kLanes<R>) * (residuals_[count_ - 1][c] * token.beta);
      }
    }
  }

  POLYKERN_INLINE static void add_to(R* sum, V term) { store(sum, load(sum) + term); }

  void reverse(int column, int t) const {
    const Token<R>& token = scratch_.tokens[t];
    TokenGrads<R>& grads = scratch_.grads[t];
    const Columns* decayed = at_column(scratch_.history, 0) + t * vectors_;
    Columns* state_grad = at_column(scratch_.state_grad, column);
    R out[kColumns], residual[kColumns], change_times_out = 0;
    for (int c = 0; c < kColumns; ++c) {
      out[c] = grads.out[column + c], residual[c] = residuals_[t][c];
      change_times_out += residual[c] * token.beta * out[c];
    }

    Columns by_change = {};
    for (int i = 0, key = 0; i < vectors_; ++i, key += kLanes<R>) {
      const V q = load(token.q + key), k = load(token.k + key);
      V by_q = k * change_times_out, by_write{};
      for (int c = 0; c < kColumns; ++c) {
        const V grad = state_grad[i][c] += q * out[c];
        by_change[c] += grad * k;
        by_write += grad * residual[c];
        by_q += decayed[i][c] * out[c];
      }
      add_to(grads.q + key, by_q);
      add_to(grads.write + key, by_write);
    }

    R by_v[kColumns];
    for (int c = 0; c < kColumns; ++c) {
      grads.v[column + c] = by_v[c] = sum_of_lanes(by_change[c]) * token.beta;
    }
    for (int i = 0, key = 0; i < vectors_; ++i, key += kLanes<R>) {
      const V k = load(token.k + key), decay = load(token.decay + key);
      V by_k{}, by_log_decay{};
      for (int c = 0; c < kColumns; ++c) {
        const V grad = state_grad[i][c] - k * by_v[c], state = decayed[i][c];
        by_k -= state * by_v[c];
        by_log_decay += state * grad;
        state_grad[i][c] = grad * decay;
      }
      add_to(grads.k + key, by_k);
      add_to(grads.log_decay + key, by_log_decay);
    }
  }

  void write_grads(int t) const {
    const Token<R>& token = scratch_.tokens[t];
    TokenGrads<R>& grads = scratch_.grads[t];
    const Gradients& to = pass_.grads;
    const int64_t step = first_step_ + t;
    write_row(to.v, to.v.offset(reader_.row, step, head_, 0), pass_.value_size, grads.v);
    store_one(to.beta, to.beta.offset(reader_.row, step, head_, 0),
              dot(token.k, grads.write, pass_.key_size) * token.beta_slope);
    for (int key = 0; key < pass_.key_size; key += kLanes<R>) {
      add_to(grads.k + key, load(grads.write + key) * token.beta);
    }
    write_shared(to.q, step, 0, token.q, token.q_factor, grads.q);
    write_shared(to.k, step, 1, token.k, token.k_factor, grads.k);
    write_gate_grad(step, grads.log_decay);
  }

  /// The gradient of q or k, which is summed over the value heads and passes through the norm.
  void write_shared(const Strided<4>& to, int64_t step, int which, const R* normalised, R factor,
                    R* grad) const {
    const int member = head_ % pass_.group;
    if (pass_.group > 1) {
      V* sum = scratch_.group_sums + ((step - reader_.steps.begin) * 2 + which) * vectors_;
      for (int i = 0; i < vectors_; ++i) {
        if (member > 0) add_to(grad + i * kLanes<R>, sum[i]);
        sum[i] = load(grad + i * kLanes<R>);
      }
    }
    if (member + 1 < pass_.group) return;
    const R along = pass_.l2norm ? dot(normalised, grad, pass_.key_size) : 0;
    for (int key = 0; pass_.l2norm && key < pass_.key_size; key += kLanes<R>) {
      store(grad + key, (load(grad + key) - load(normalised + key) * along) * factor);
    }
    write_row(to, to.offset(reader_.row, step, head_ / pass_.group, 0), pass_.key_size, grad);
  }

  void write_gate_grad(int64_t step, R* grad) const {
    const int channels = pass_.gate_per_head ? 1 : pass_.key_size;
    if (pass_.gate_per_head) {
      V sum{};
      for (int key = 0; key < pass_.key_size; key += kLanes<R>) sum += load(grad + key);
      grad[0] = sum_of_lanes(sum);
    }
    reader_.for_each_gate(step, channels, [&](int key, const auto& gated) {
      const V by_input = load(grad + key) * gated.by_input;
      const V by_log_rate = load(grad + key) * gated.by_log_rate;
      store(grad + key, by_input);
      for (int lane = 0; sums_ && lane < kLanes<R>; ++lane) {
        sums_->bias[key + lane] += by_input[lane];
        sums_->log_rate[key + lane] += by_log_rate[lane];
      }
    });
    const Strided<4>& to = pass_.grads.g;
    write_row(to, to.offset(reader_.row, step, head_, 0), channels, grad);
  }

  const Backward& pass_;
  TokenReader<R> reader_;
  int64_t sequence_;
  int head_, vectors_;
  const Scratch<R>& scratch_;
  ParameterSums* sums_;
  int64_t first_step_ = 0;
  int count_ = 0;
  R residuals_[kSegment][kColumns];
};

void write_parameter_grads(const Backward& pass, const ParameterSums* sums) {
  const Gradients& to = pass.grads;
  for (int head = 0; head < pass.value_heads; ++head) {
    double log_rate = 0;
    for (int key = 0; key < (pass.gate_per_head ? 1 : pass.key_size); ++key) {
      double bias = 0;
      for (int64_t sequence = 0; sequence < pass.sequences.count; ++sequence) {
        bias += sums[sequence * pass.value_heads + head].bias[key];
        log_rate += sums[sequence * pass.value_heads + head].log_rate[key];
      }
      if (to.gate_bias) store_one(to.gate_bias, to.gate_bias.offset(head, key), bias);
    }
    if (to.log_rate) store_one(to.log_rate, to.log_rate.offset(head), log_rate);
  }
}

}  // namespace

template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace) {
  const Gradients& to = pass.grads;
  const int64_t tasks = pass.sequences.count * pass.heads;
  const int workers = clamped<int64_t>(tasks, 1, threads_for_pass(context, pass));
  const bool known = has_known_lengths(pass.sequences);
  int64_t longest = known ? 0 : pass.sequences.length;
  for (int64_t sequence = 0; known && sequence < pass.sequences.count; ++sequence) {
    longest = greater(longest, pass.span(sequence).end - pass.span(sequence).begin);
  }

  with_real_type(pass.q.dtype, [&]<class R>(R) {
    const bool has_parameters = to.log_rate || to.gate_bias;
    ParameterSums* sums = workspace.take<ParameterSums>(has_parameters ? tasks * pass.group : 0);
    Workspace counter;
    (void)Scratch<R>(pass, longest, counter);
    const size_t scratch_bytes = counter.bytes_needed();
    char* memory = workspace.take<char>(workers * scratch_bytes);
    if (workspace.counting()) return;

    zero_padding(context, pass, to.q, pass.heads, pass.key_size);
    zero_padding(context, pass, to.k, pass.heads, pass.key_size);
    zero_padding(context, pass, to.v, pass.value_heads, pass.value_size);
    zero_padding(context, pass, to.g, pass.value_heads, pass.gate_per_head ? 1 : pass.key_size);
    zero_padding(context, pass, to.beta, pass.value_heads, 1);
    for_each_task(context, workers, tasks, [&](int64_t worker, int64_t task) {
      Workspace own(memory + worker * scratch_bytes);
      const Scratch<R> scratch(pass, longest, own);
      for (int64_t head = task * pass.group; head < (task + 1) * pass.group; ++head) {
        HeadBackward<R>(pass, head / pass.value_heads, head % pass.value_heads, scratch,
                        has_parameters ? sums + head : nullptr)
            .run();
      }
    });
    if (has_parameters) write_parameter_grads(pass, sums);
  });
}

template void run_cpu<kIsa>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::kda

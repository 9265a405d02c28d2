// The gradients of one segment of one value head. It replays the segment's chunks from the state
// before them, and then walks them in reverse from the gradient of the state after them.
#pragma once

#include "cpu/transpose.h"
#include "ops/kda/cpu/chunk.h"

namespace polykern::kda {
namespace {

constexpr int kSegmentChunks = 4, kSegment = kSegmentChunks * kChunk;

/// One value head's share in the gradients of dt_bias and A_log, by channel.
struct ParameterSums {
  double bias[kKdaMaxHeadSize], log_rate[kKdaMaxHeadSize];
};

template <class R>
struct SegmentScratch {
  Chunk<R> chunks[kSegmentChunks];
  Row<R> residuals[kSegmentChunks][kChunk], writes[kSegmentChunks][kChunk];
  TwoRows<R> rows;
  // Transposed, with tokens along the vectors, so that a state can be a GEMM's left operand.
  R rows_across[kKdaMaxHeadSize][2 * kChunk], writes_across[kKdaMaxHeadSize][kChunk];
  R product[kKdaMaxHeadSize][2 * kChunk];
  // The gradients of `recall` and then of `reading`.
  R pair_grads[2 * kChunk][kChunk];
  // Those of `from_start` and `to_end`, which become those of the log decay, q and k.
  TwoRows<R> start_grads;
  Row<R> end_grads[kChunk], whole_grad;
  Row<R> group_sums[kSegment][2];  // Of q and k, over the value heads so far.
};

template <class R>
class SegmentBackward {
  using V = Vec<R>;

 public:
  /// `history` has room for the states between the chunks.
  SegmentBackward(const Backward& pass, const TokenReader<R>& reader, SegmentScratch<R>& scratch,
                  R* history, ParameterSums* sums)
      : pass_(pass),
        reader_(reader),
        columns_(pass),
        own_(scratch),
        history_(history),
        sums_(sums) {}

  /// `state_grad` becomes the gradient of `state`.
  void run(int64_t segment, const R* state, R* state_grad) const {
    const int64_t first_step = reader_.steps.begin + segment * kSegment;
    const int chunks = ceil_div(lesser<int64_t>(kSegment, reader_.steps.end - first_step), kChunk);
    const auto after = [&](int n) { return history_ + n * columns_.state_size(); };
    const auto before = [&](int n) { return n ? after(n - 1) : state; };
    for (int n = 0; n < chunks; ++n) {
      Chunk<R>& chunk = own_.chunks[n];
      chunk.prepare(reader_, first_step + n * kChunk, true);
      chunk.solve(reader_, columns_, before(n), own_.residuals[n], own_.writes[n], false);
      if (n + 1 < chunks) chunk.advance(columns_, own_.writes[n], before(n), after(n));
    }
    for (int n = chunks - 1; n >= 0; --n) {
      const Chunk<R>& chunk = own_.chunks[n];
      R beta_grads[kChunk];
      chunk.solve_back(reader_, pass_, columns_, state_grad, own_.rows, own_.residuals[n],
                       beta_grads);
      sum_over_values(chunk, own_.writes[n], before(n), state_grad);
      chunk.retreat(columns_, own_.rows, state_grad, state_grad);
      for (int c = 0; c < pass_.key_size; c += kLanes<R>) through_decays(chunk, c);
      for (int i = 0; i < chunk.count; ++i) write_grads(chunk, i, beta_grads[i]);
    }
  }

 private:
  void sum_over_values(const Chunk<R>& chunk, const Row<R>* writes, const R* state,
                       const R* state_grad) const {
    const int count = chunk.count, keys = pass_.key_size, values = pass_.value_size;
    transpose(own_.rows[0], kPitch<R>, 2 * count, values, own_.rows_across[0], 2 * kChunk);
    transpose(writes[0], kPitch<R>, count, values, own_.writes_across[0], kChunk);
    const auto times_transposed = [&](const R* left, const R* across, int pitch, int tokens,
                                      Row<R>* to) {
      MicroGemm<R>{left,       columns_.pitch, 1,    across, pitch, own_.product[0],
                   2 * kChunk, values,         false}
          .run(keys, ceil_div(tokens, kLanes<R>));
      transpose(own_.product[0], 2 * kChunk, keys, tokens, to[0], kPitch<R>);
    };
    times_transposed(state, own_.rows_across[0], 2 * kChunk, 2 * count, own_.start_grads);
    times_transposed(state_grad, own_.writes_across[0], kChunk, count, own_.end_grads);
    MicroGemm<R>{own_.rows[0], kPitch<R>, 1,    own_.writes_across[0], kChunk, own_.pair_grads[0],
                 kChunk,       values,    false}
        .run(2 * count, ceil_div(count, kLanes<R>));
    for (int c = 0; c < ceil_div(keys, kLanes<R>) * kLanes<R>; ++c) {
      const int at = c * columns_.pitch;
      own_.whole_grad[c] = c < keys ? dot(state + at, state_grad + at, values) : 0;
    }
  }

  /// For one vector of key channels. A step's gradient for its log decay sums the pairs that lie on
  /// either side of it, so each term holds that decay, and nothing has to cancel.
  void through_decays(const Chunk<R>& chunk, int c) const {
    const int count = chunk.count;
    V decay[kChunk], k[kChunk], from_start[kChunk], as_writer[kChunk];
    V product = splat<V>(1);
    for (int i = 0; i < count; ++i) {
      decay[i] = load(chunk.decay[i] + c), k[i] = load(chunk.k[i] + c);
      from_start[i] = product *= decay[i];
    }
    product = splat<V>(1);
    for (int j = count - 1; j >= 0; product *= decay[j--])
      as_writer[j] = load(own_.end_grads[j] + c) * product;

    V over_start = load(chunk.whole + c) * load(own_.whole_grad + c);
    for (int i = count - 1; i >= 0; --i) {
      const R *by_recall = own_.pair_grads[i], *by_reading = own_.pair_grads[count + i];
      const V q = load(chunk.q[i] + c), key = k[i];
      V q_grad = load(own_.start_grads[count + i] + c) * from_start[i];
      V as_reader = load(own_.start_grads[i] + c) * from_start[i];
      over_start += q * q_grad - key * as_reader;
      V log_decay_grad = over_start, between = decay[i];
      for (int j = i - 1; j >= 0; between *= decay[j--]) {
        const V earlier = k[j] * between;
        q_grad += earlier * by_reading[j];
        as_reader += earlier * by_recall[j];
        as_writer[j] += (q * by_reading[j] - key * by_recall[j]) * between;
        log_decay_grad += k[j] * as_writer[j];
      }
      store(own_.start_grads[i] + c, log_decay_grad);
      store(own_.start_grads[count + i] + c, q_grad + key * by_reading[i]);
      store(own_.end_grads[i] + c, as_writer[i] + q * by_reading[i] - as_reader);
    }
  }

  void write_grads(const Chunk<R>& chunk, int i, R beta_grad) const {
    const Gradients& to = pass_.grads;
    const int64_t row = reader_.row, step = chunk.first_step + i;
    write_row(to.v, to.v.offset(row, step, reader_.head, 0), pass_.value_size, own_.rows[i]);
    store_one(to.beta, to.beta.offset(row, step, reader_.head, 0), beta_grad * chunk.beta_slope[i]);
    Row<R>* const sums = own_.group_sums[(step - reader_.steps.begin) % kSegment];
    write_shared(to.q, step, sums[0], chunk.q[i], chunk.q_factor[i],
                 own_.start_grads[chunk.count + i]);
    write_shared(to.k, step, sums[1], chunk.k[i], chunk.k_factor[i], own_.end_grads[i]);
    write_gate_grad(step, own_.start_grads[i]);
  }

  /// The gradient of q or k, which is summed over the value heads and passes through the norm.
  void write_shared(const Strided<4>& to, int64_t step, R* sum, const R* normalised, R factor,
                    R* grad) const {
    const int member = reader_.head % pass_.group;
    for (int c = 0; pass_.group > 1 && c < pass_.key_size; c += kLanes<R>) {
      if (member > 0) add_to(grad + c, load(sum + c));
      store(sum + c, load(grad + c));
    }
    if (member + 1 < pass_.group) return;
    const R along = pass_.l2norm ? dot(normalised, grad, pass_.key_size) : 0;
    for (int c = 0; pass_.l2norm && c < pass_.key_size; c += kLanes<R>)
      store(grad + c, (load(grad + c) - load(normalised + c) * along) * factor);
    write_row(to, to.offset(reader_.row, step, reader_.head / pass_.group, 0), pass_.key_size,
              grad);
  }

  POLYKERN_INLINE static void add_widened(double* sums, V terms) {
    const auto wide = __builtin_convertvector(terms, typename VectorOf<double, kLanes<R>>::type);
    Vec<double> parts[sizeof wide / sizeof(V)];
    std::memcpy(parts, &wide, sizeof wide);
    for (const Vec<double>& part : parts) add_to(sums, part), sums += kLanes<double>;
  }

  void write_gate_grad(int64_t step, R* grad) const {
    if (pass_.gate_per_head) {
      V sum{};
      for (int c = 0; c < pass_.key_size; c += kLanes<R>) sum += load(grad + c);
      store(grad, V{sum_of_lanes(sum)});
    }
    reader_.for_each_gate(step, [&](int c, const auto& gated) {
      const V by_input = load(grad + c) * gated.by_input;
      const V by_log_rate = load(grad + c) * gated.by_log_rate;
      store(grad + c, by_input);
      if (sums_)
        add_widened(sums_->bias + c, by_input), add_widened(sums_->log_rate + c, by_log_rate);
    });
    const Strided<4>& to = pass_.grads.g;
    write_row(to, to.offset(reader_.row, step, reader_.head, 0), reader_.gate_channels(), grad);
  }

  const Backward& pass_;
  const TokenReader<R>& reader_;
  const Columns<R> columns_;
  SegmentScratch<R>& own_;
  R* const history_;
  ParameterSums* const sums_;
};

}  // namespace
}  // namespace polykern::kda

// The chunked delta rule's gradients. A first sweep keeps the state before every segment of 64
// tokens. With enough heads, a task takes one query head of one sequence, and walks its segments in
// reverse. With few, a second sweep keeps the state's gradient after every segment too, and then
// each segment is a task. Both ways give the same bits.
#include "ops/kda/cpu/segment_backward.h"
#include "runtime/no_memory.h"

namespace polykern::kda {
namespace {

int64_t segments_in(int64_t steps) { return greater<int64_t>(ceil_div(steps, kSegment), 1); }

int64_t segments_of(const Inputs& in, int64_t sequence) {
  return segments_in(in.span(sequence).end - in.span(sequence).begin);
}

void add_sums(ParameterSums& total, const ParameterSums& part) {
  for (int c = 0; c < kKdaMaxHeadSize; ++c)
    total.bias[c] += part.bias[c], total.log_rate[c] += part.log_rate[c];
}

template <class R>
class BackwardPass {
 public:
  BackwardPass(const Backward& pass, const Context& context, Workspace& workspace)
      : pass_(pass),
        context_(context),
        all_(pass),
        state_size_(all_.state_size()),
        tasks_(pass.sequences.count * pass.heads),
        threads_(threads_for_pass(context, pass)) {
    const bool known = has_known_lengths(pass.sequences);
    segments_ = segments_in(known ? 0 : pass.sequences.length);
    for (int64_t sequence = 0; known && sequence < pass.sequences.count; ++sequence)
      segments_ = greater(segments_, segments_of(pass, sequence));
    // The second sweep adds about two fifths to the work.
    is_by_segment_ = segments_ > 1 && 7 * tasks_ < 5 * threads_;
    workers_ = is_by_segment_ ? threads_ : clamped<int64_t>(tasks_, 1, threads_);

    const int64_t heads = (is_by_segment_ ? tasks_ : workers_) * pass.group;
    const bool has_parameters = pass.grads.log_rate || pass.grads.gate_bias;
    scratch_ = workspace.take<SegmentScratch<R>>(workers_);
    history_ = workspace.take<R>(workers_ * (kSegmentChunks - 1) * state_size_);
    states_ = workspace.take<R>(heads * segments_ * state_size_);
    state_grads_ = workspace.take<R>(heads * (is_by_segment_ ? segments_ : 1) * state_size_);
    if (has_parameters) {
      totals_ = workspace.take<ParameterSums>(tasks_ * pass.group);
      if (is_by_segment_) segment_sums_ = workspace.take<ParameterSums>(heads * segments_);
    }
  }

  void run() const {
    if (totals_) std::memset(totals_, 0, tasks_ * pass_.group * sizeof *totals_);
    is_by_segment_ ? run_by_segment() : run_by_head();
    if (totals_) write_parameter_grads();
  }

 private:
  // Below, `head` counts the value heads of all sequences.

  void run_by_head() const {
    for_each_task(context_, workers_, tasks_, [&](int64_t worker, int64_t task) {
      const int64_t first = task * pass_.group, sequence = first / pass_.value_heads;
      const auto slot = [&](int64_t head) { return worker * pass_.group + head - first; };
      for (int64_t head = first; head < first + pass_.group; ++head) {
        keep_states(worker, head, all_, state(states_, slot(head), 0));
        all_.read(pass_.grads.final_state, sequence, head % pass_.value_heads,
                  state_grads_ + slot(head) * state_size_);
      }
      for (int64_t segment = segments_of(pass_, sequence) - 1; segment >= 0; --segment) {
        for (int64_t head = first; head < first + pass_.group; ++head) {
          ParameterSums sums;
          run_segment(worker, head, segment, state(states_, slot(head), segment),
                      state_grads_ + slot(head) * state_size_, totals_ ? &sums : nullptr);
          if (totals_) add_sums(totals_[head], sums);
        }
      }
    });
  }

  void run_by_segment() const {
    const int64_t heads = tasks_ * pass_.group;
    const int parts = Columns<R>::parts_for(pass_, 2 * heads, threads_);
    for_each_task(context_, workers_, 2 * heads * parts, [&](int64_t worker, int64_t task) {
      const int64_t head = task / parts % heads;
      const Columns<R> columns(pass_, task % parts, parts);
      task < heads* parts ? keep_state_grads(worker, head, columns, state(state_grads_, head, 0))
                          : keep_states(worker, head, columns, state(states_, head, 0));
    });
    for_each_task(context_, workers_, tasks_ * segments_, [&](int64_t worker, int64_t task) {
      const int64_t first = task / segments_ * pass_.group,
                    segment = segments_ - 1 - task % segments_;
      if (segment >= segments_of(pass_, first / pass_.value_heads)) return;
      for (int64_t head = first; head < first + pass_.group; ++head) {
        run_segment(worker, head, segment, state(states_, head, segment),
                    state(state_grads_, head, segment),
                    totals_ ? segment_sums_ + head * segments_ + segment : nullptr);
      }
    });
    for (int64_t head = 0; totals_ && head < heads; ++head) {
      for (int64_t n = segments_of(pass_, head / pass_.value_heads) - 1; n >= 0; --n)
        add_sums(totals_[head], segment_sums_[head * segments_ + n]);
    }
  }

  R* state(R* all, int64_t slot, int64_t segment) const {
    return all + (slot * segments_ + segment) * state_size_;
  }

  TokenReader<R> reader_of(int64_t head, int ahead) const {
    return {pass_, head / pass_.value_heads, int(head % pass_.value_heads), ahead};
  }

  void keep_states(int64_t worker, int64_t head, const Columns<R>& columns, R* kept) const {
    const TokenReader<R> reader = reader_of(head, kChunk);
    const int64_t sequence = head / pass_.value_heads;
    SegmentScratch<R>& own = scratch_[worker];
    columns.read(pass_.initial_state, sequence, reader.head, kept);
    for (int64_t n = 0; n < (segments_of(pass_, sequence) - 1) * kSegmentChunks; ++n) {
      const R* from = kept;
      if (n % kSegmentChunks == 0) kept += state_size_;
      own.chunks[0].prepare(reader, reader.steps.begin + n * kChunk, false);
      own.chunks[0].solve(reader, columns, from, own.rows, own.writes[0], false);
      own.chunks[0].advance(columns, own.writes[0], from, kept);
    }
  }

  void keep_state_grads(int64_t worker, int64_t head, const Columns<R>& columns, R* kept) const {
    const TokenReader<R> reader = reader_of(head, -kChunk);
    const int64_t sequence = head / pass_.value_heads;
    const int64_t chunks = ceil_div(reader.steps.end - reader.steps.begin, kChunk);
    SegmentScratch<R>& own = scratch_[worker];
    kept += (segments_of(pass_, sequence) - 1) * state_size_;
    columns.read(pass_.grads.final_state, sequence, reader.head, kept);
    for (int64_t n = chunks - 1; n >= kSegmentChunks; --n) {
      const R* from = kept;
      if (n + 1 == chunks || (n + 1) % kSegmentChunks == 0) kept -= state_size_;
      own.chunks[0].prepare(reader, reader.steps.begin + n * kChunk, true);
      own.chunks[0].solve_back(reader, pass_, columns, from, own.rows);
      own.chunks[0].retreat(columns, own.rows, from, kept);
    }
  }

  void run_segment(int64_t worker, int64_t head, int64_t segment, const R* before, R* state_grad,
                   ParameterSums* sums) const {
    const TokenReader<R> reader = reader_of(head, -kSegment);
    if (sums) *sums = {};
    SegmentBackward<R>(pass_, reader, scratch_[worker],
                       history_ + worker * (kSegmentChunks - 1) * state_size_, sums)
        .run(segment, before, state_grad);
    if (segment == 0)
      all_.write(pass_.grads.initial_state, head / pass_.value_heads, reader.head, state_grad);
  }

  void write_parameter_grads() const {
    const Gradients& to = pass_.grads;
    for (int head = 0; head < pass_.value_heads; ++head) {
      double log_rate = 0;
      for (int key = 0; key < (pass_.gate_per_head ? 1 : pass_.key_size); ++key) {
        double bias = 0;
        for (int64_t sequence = 0; sequence < pass_.sequences.count; ++sequence) {
          bias += totals_[sequence * pass_.value_heads + head].bias[key];
          log_rate += totals_[sequence * pass_.value_heads + head].log_rate[key];
        }
        if (to.gate_bias) store_one(to.gate_bias, to.gate_bias.offset(head, key), bias);
      }
      if (to.log_rate) store_one(to.log_rate, to.log_rate.offset(head), log_rate);
    }
  }

  const Backward& pass_;
  const Context& context_;
  const Columns<R> all_;
  const int64_t state_size_, tasks_;
  const int threads_;
  int64_t segments_;  // Of the longest sequence.
  bool is_by_segment_;
  int workers_;
  SegmentScratch<R>* scratch_;
  R *history_, *states_, *state_grads_;
  ParameterSums *totals_ = nullptr, *segment_sums_ = nullptr;
};

}  // namespace

template <Isa>
void run_cpu(const Backward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    const BackwardPass<R> backward(pass, context, workspace);
    if (workspace.counting()) return;
    const Gradients& to = pass.grads;
    zero_padding(context, pass, to.q, pass.heads, pass.key_size);
    zero_padding(context, pass, to.k, pass.heads, pass.key_size);
    zero_padding(context, pass, to.v, pass.value_heads, pass.value_size);
    zero_padding(context, pass, to.g, pass.value_heads, pass.gate_per_head ? 1 : pass.key_size);
    zero_padding(context, pass, to.beta, pass.value_heads, 1);
    backward.run();
  });
}

template void run_cpu<kIsa>(const Backward&, const Context&, Workspace&);

}  // namespace polykern::kda

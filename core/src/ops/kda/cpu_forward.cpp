// Token by token. A task takes one head of one sequence, or some of its value columns if heads are
// few. The state is cut into strips of columns, which are independent. Each strip goes through a
// batch of tokens while it is in the first-level cache, in one pass for each token.
#include "ops/kda/tokens.h"

namespace polykern::kda {
namespace {

constexpr int kBatch = 16;
constexpr int kStripVectors = kIsa == Isa::avx512 ? 4 : 2;

template <class R>
class HeadForward {
  using V = Vec<R>;
  using StripRow = V[kStripVectors];

 public:
  static constexpr int kStripColumns = kStripVectors * kLanes<R>;

  struct Scratch {
    Token<R> tokens[kBatch];
  };

  HeadForward(const Forward& pass, int64_t sequence, int head, Scratch& scratch, V* state)
      : pass_(pass),
        reader_(pass, sequence, head),
        state_row_(pass.state_row(sequence)),
        head_(head),
        tokens_(scratch.tokens),
        state_(reinterpret_cast<StripRow*>(state)) {}

  void run(int first_strip, int end_strip) const {
    if (state_row_ < 0) return;
    for (int strip = first_strip; strip < end_strip; ++strip) {
      for_each_vector(pass_.initial_state, strip, [&](V& vector, R* at, int64_t stride, int lanes) {
        vector = at ? load(at, stride, lanes) : V{};
      });
    }
    for (int64_t step = reader_.steps.begin; step < reader_.steps.end; step += kBatch) {
      const int count = lesser<int64_t>(kBatch, reader_.steps.end - step);
      for (int t = 0; t < count; ++t) {
        std::memset(tokens_[t].v, 0, sizeof(Row<R>));
        reader_.read(step + t, tokens_[t]);
      }
      for (int strip = first_strip; strip < end_strip; ++strip) advance(strip, step, count);
    }
    for (int strip = first_strip; strip < end_strip; ++strip) {
      for_each_vector(pass_.final_state, strip, [&](V& vector, R* at, int64_t stride, int lanes) {
        if (at) store(at, stride, lanes, vector);
      });
    }
  }

 private:
  /// Calls `body(vector, address, stride, lanes)`. The address is null where `states` has nothing.
  template <class Body>
  void for_each_vector(const Strided<4>& states, int strip, const Body& body) const {
    for (int key = 0; key < pass_.key_size; ++key) {
      for (int i = 0; i < kStripVectors; ++i) {
        const int column = strip * kStripColumns + i * kLanes<R>;
        const bool present = states && column < pass_.value_size;
        body(state_[strip * pass_.key_size + key][i],
             present ? states.at<R>(state_row_, head_, key, column) : nullptr,
             states.inner_stride(), lanes_for<R>(pass_.value_size - column));
      }
    }
  }

  /// Between tokens the state is kept already decayed for the next, and `recalled` is what that
  /// token's key reads from it.
  void advance(int strip, int64_t first_step, int count) const {
    StripRow* state = state_ + strip * pass_.key_size;
    StripRow recalled = {};
    for (int key = 0; key < pass_.key_size; ++key) {
      for (int i = 0; i < kStripVectors; ++i) {
        state[key][i] *= tokens_[0].decay[key];
        recalled[i] += state[key][i] * tokens_[0].k[key];
      }
    }
    for (int t = 0; t + 1 < count; ++t) write<true>(strip, first_step + t, tokens_ + t, recalled);
    write<false>(strip, first_step + count - 1, tokens_ + count - 1, recalled);
  }

  template <bool HasNext>
  POLYKERN_INLINE void write(int strip, int64_t step, const Token<R>* token,
                             StripRow& recalled) const {
    const int keys = pass_.key_size, first_column = strip * kStripColumns;
    StripRow* __restrict state = state_ + strip * keys;
    StripRow change, out = {};
    for (int i = 0; i < kStripVectors; ++i) {
      change[i] = (load(token->v + first_column + i * kLanes<R>) - recalled[i]) * token->beta;
      recalled[i] = V{};
    }
    for (int key = 0; key < keys; ++key) {
      const R q = token->q[key], k = token->k[key];
      const R next_decay = token[HasNext].decay[key], next_k = token[HasNext].k[key];
      for (int i = 0; i < kStripVectors; ++i) {
        V vector = state[key][i] + change[i] * k;
        out[i] += vector * q;
        if constexpr (HasNext) {
          vector *= next_decay;
          recalled[i] += vector * next_k;
        }
        state[key][i] = vector;
      }
    }
    R scaled[kStripColumns];
    for (int i = 0; i < kStripVectors; ++i) store(scaled + i * kLanes<R>, out[i] * R(pass_.scale));
    write_row(pass_.out, pass_.out.offset(reader_.row, step, head_, first_column),
              lesser(kStripColumns, pass_.value_size - first_column), scaled);
  }

  const Forward& pass_;
  TokenReader<R> reader_;
  int64_t state_row_;
  int head_;
  Token<R>* tokens_;
  StripRow* state_;  // [strip, key]
};

}  // namespace

template <Isa>
void forward_cpu(const Forward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    using Head = HeadForward<R>;
    const int64_t heads = pass.sequences.count * pass.value_heads;
    const int strips = ceil_div(pass.value_size, Head::kStripColumns);
    const int threads = threads_for_pass(context, pass);
    const int parts = heads ? lesser<int64_t>(strips, ceil_div(threads, heads)) : 0;
    const int workers = clamped<int64_t>(heads * parts, 1, threads);
    const int64_t state_vectors = strips * pass.key_size * kStripVectors;
    auto* scratch = workspace.take<typename Head::Scratch>(workers);
    auto* states = workspace.take<Vec<R>>(workers * state_vectors);
    if (workspace.counting()) return;

    zero_padding(context, pass, pass.out, pass.value_heads, pass.value_size);
    for_each_task(context, workers, heads * parts, [&](int64_t worker, int64_t task) {
      const int64_t head = task / parts, part = task % parts;
      Head(pass, head / pass.value_heads, head % pass.value_heads, scratch[worker],
           states + worker * state_vectors)
          .run(strips * part / parts, strips * (part + 1) / parts);
    });
  });
}

template void forward_cpu<kIsa>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::kda

// Token by token. A task takes one head of one sequence, or some of its value columns if heads are
// few. The state is cut into slabs of columns, which are independent. Each slab goes through a
// batch of tokens while it is in the first-level cache, in one pass for each token.
#include "ops/kda/cpu/tokens.h"

namespace polykern::kda {
namespace {

constexpr int kBatch = 16;
constexpr int kSlabVectors = kIsa == Isa::avx512 ? 4 : 2;

template <class R>
class HeadForward {
  using V = Vec<R>;
  using SlabRow = V[kSlabVectors];

 public:
  static constexpr int kSlabColumns = kSlabVectors * kLanes<R>;

  struct Scratch {
    Token<R> tokens[kBatch];
  };

  HeadForward(const Forward& pass, int64_t sequence, int head, Scratch& scratch, V* state)
      : pass_(pass),
        reader_(pass, sequence, head),
        state_row_(pass.state_row(sequence)),
        head_(head),
        tokens_(scratch.tokens),
        state_(reinterpret_cast<SlabRow*>(state)) {}

  void run(int first_strip, int end_strip) const {
    if (state_row_ < 0) return;
    for (int slab = first_strip; slab < end_strip; ++slab) {
      for_each_vector(pass_.initial_state, slab, [&](V& vector, R* at, int64_t stride, int lanes) {
        vector = at ? load(at, stride, lanes) : V{};
      });
    }
    for (int64_t step = reader_.steps.begin; step < reader_.steps.end; step += kBatch) {
      const int count = lesser<int64_t>(kBatch, reader_.steps.end - step);
      for (int t = 0; t < count; ++t) {
        std::memset(tokens_[t].v, 0, sizeof(Row<R>));
        reader_.read(step + t, tokens_[t]);
      }
      for (int slab = first_strip; slab < end_strip; ++slab) advance(slab, step, count);
    }
    for (int slab = first_strip; slab < end_strip; ++slab) {
      for_each_vector(pass_.final_state, slab, [&](V& vector, R* at, int64_t stride, int lanes) {
        if (at) store(at, stride, lanes, vector);
      });
    }
  }

 private:
  /// Calls `body(vector, address, stride, lanes)`. The address is null where `states` has nothing.
  template <class Body>
  void for_each_vector(const Strided<4>& states, int slab, const Body& body) const {
    for (int key = 0; key < pass_.key_size; ++key) {
      for (int i = 0; i < kSlabVectors; ++i) {
        const int column = slab * kSlabColumns + i * kLanes<R>;
        const bool present = states && column < pass_.value_size;
        body(state_[slab * pass_.key_size + key][i],
             present ? states.at<R>(state_row_, head_, key, column) : nullptr,
             states.inner_stride(), lanes_for<R>(pass_.value_size - column));
      }
    }
  }

  /// Between tokens the state is kept already decayed for the next, and `recalled` is what that
  /// token's key reads from it.
  void advance(int slab, int64_t first_step, int count) const {
    SlabRow* state = state_ + slab * pass_.key_size;
    SlabRow recalled = {};
    for (int key = 0; key < pass_.key_size; ++key) {
      for (int i = 0; i < kSlabVectors; ++i) {
        state[key][i] *= tokens_[0].decay[key];
        recalled[i] += state[key][i] * tokens_[0].k[key];
      }
    }
    for (int t = 0; t + 1 < count; ++t) write<true>(slab, first_step + t, tokens_ + t, recalled);
    write<false>(slab, first_step + count - 1, tokens_ + count - 1, recalled);
  }

  template <bool HasNext>
  POLYKERN_INLINE void write(int slab, int64_t step, const Token<R>* token,
                             SlabRow& recalled) const {
    const int keys = pass_.key_size, first_column = slab * kSlabColumns;
    SlabRow* __restrict state = state_ + slab * keys;
    SlabRow change, out = {};
    for (int i = 0; i < kSlabVectors; ++i) {
      change[i] = (load(token->v + first_column + i * kLanes<R>) - recalled[i]) * token->beta;
      recalled[i] = V{};
    }
    for (int key = 0; key < keys; ++key) {
      const R q = token->q[key], k = token->k[key];
      const R next_decay = token[HasNext].decay[key], next_k = token[HasNext].k[key];
      for (int i = 0; i < kSlabVectors; ++i) {
        V vector = state[key][i] + change[i] * k;
        out[i] += vector * q;
        if constexpr (HasNext) {
          vector *= next_decay;
          recalled[i] += vector * next_k;
        }
        state[key][i] = vector;
      }
    }
    R scaled[kSlabColumns];
    for (int i = 0; i < kSlabVectors; ++i) store(scaled + i * kLanes<R>, out[i] * R(pass_.scale));
    write_row(pass_.out, pass_.out.offset(reader_.row, step, head_, first_column),
              lesser(kSlabColumns, pass_.value_size - first_column), scaled);
  }

  const Forward& pass_;
  TokenReader<R> reader_;
  int64_t state_row_;
  int head_;
  Token<R>* tokens_;
  SlabRow* state_;  // [slab, key]
};

}  // namespace

template <Isa>
void run_cpu(const Forward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    using Head = HeadForward<R>;
    const int64_t heads = pass.sequences.count * pass.value_heads;
    const int slabs = ceil_div(pass.value_size, Head::kSlabColumns);
    const int threads = threads_for_pass(context, pass);
    const int parts = heads ? lesser<int64_t>(slabs, ceil_div(threads, heads)) : 0;
    const int workers = clamped<int64_t>(heads * parts, 1, threads);
    const int64_t state_vectors = slabs * pass.key_size * kSlabVectors;
    auto* scratch = workspace.take<typename Head::Scratch>(workers);
    auto* states = workspace.take<Vec<R>>(workers * state_vectors);
    if (workspace.counting()) return;

    zero_padding(context, pass, pass.out, pass.value_heads, pass.value_size);
    for_each_task(context, workers, heads * parts, [&](int64_t worker, int64_t task) {
      const int64_t head = task / parts, part = task % parts;
      Head(pass, head / pass.value_heads, head % pass.value_heads, scratch[worker],
           states + worker * state_vectors)
          .run(slabs * part / parts, slabs * (part + 1) / parts);
    });
  });
}

template void run_cpu<kIsa>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::kda

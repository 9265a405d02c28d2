// How the CPU kernels divide their work. A band is a run of tiles that share each read of a block
// of keys: one tile alone can spend as long waiting for its keys as multiplying them.
#pragma once

#include <optional>

#include "ops/attention/cpu/floats.h"

#if defined(__AVX512F__)
#include "ops/attention/cpu/pairs.h"
#endif

namespace polykern::attention {
namespace {

POLYKERN_INLINE Span overlap(Span a, Span b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

/// Calls `body` with a value of the type that does the products. Few GQA rows stay in floats, so
/// that their backward pass finds the scores that split-KV did.
template <class Body>
POLYKERN_INLINE void with_products(const Inputs& in, const Body& body) {
#if defined(__AVX512F__)
  if (in.q.dtype == DType::bfloat16 && !has_few_gqa_rows(in) && prefers_bfloat16_pairs())
    return body(InPairs{});
#endif
  with_real_type(in.q.dtype, [&]<class R>(R) { body(InFloats<R>{}); });
}

template <class Products>
struct KeyBlock {
  typename Products::Block k, v;
};

template <class Products>
class Band {
  using R = typename Products::Real;

 public:
  /// `height` is the number of tiles in every band but the last.
  Band(const Inputs& in, const Place& at, int64_t key_head, int height, int64_t index)
      : size(lesser<int64_t>(height, QueryTile<R>::count(in, at) - index * height)),
        in_(in),
        at_(at),
        head_(key_head) {
    for (int i = 0; i < size; ++i) tiles_[i].emplace(in, at, key_head, index * height + i);
  }

  static int64_t count(const Inputs& in, const Place& at, int height) {
    return ceil_div(QueryTile<R>::count(in, at), height);
  }

  /// The greatest height that leaves each worker several bands. It changes no result.
  static int height_for(const Inputs& in, int workers) {
    const int64_t rows = in.query_sequences.rows * in.query_sequences.length * in.heads,
                  fair = rows / (kTileRows<R> * 4 * workers),
                  whole = ceil_div(in.query_sequences.length * in.group, kTileRows<R>);
    return clamped<int64_t>(lesser(fair, whole), 1, Products::kMostTiles);
  }

  const QueryTile<R>& operator[](int i) const { return *tiles_[i]; }

  /// Calls `body(i, keys)` for each block in `range`, with the part of it that tile i sees.
  template <class Body>
  void sweep(Span range, KeyBlock<Products>& block, bool backward, const Body& body) const {
    const Span all =
        overlap(range, {(*this)[0].seen_by_any.begin, (*this)[size - 1].seen_by_any.end});
    for (int64_t first = all.begin, end; first < all.end; first = end) {
      end = lesser((first / kKeyBlock + 1) * kKeyBlock, all.end);
      const Keys keys{first, int(end - first)};
      const auto in = [&](const Strided<4>& tokens) {
        return [&](int64_t key) { return in_.key_offset(tokens, at_, key, head_); };
      };
      block.k.read(in_.k, in_.size, keys, in(in_.k), true, backward);
      block.v.read(in_.v, in_.value_size, keys, in(in_.v), backward, !backward);
      for (int i = 0; i < size; ++i) {
        const Span seen = overlap({first, end}, (*this)[i].seen_by_any);
        if (seen.begin < seen.end) body(i, Keys{seen.begin, int(seen.end - seen.begin)});
      }
    }
  }

  const int size;

 private:
  const Inputs& in_;
  const Place at_;
  const int64_t head_;
  std::optional<QueryTile<R>> tiles_[Products::kMostTiles];
};

/// Numbers the parts of every key head of every sequence, so that threads can share them out.
class Tasks {
 public:
  struct Task {
    Place at;
    int64_t key_head, part;
  };

  Tasks(const Inputs& in, Workspace& workspace)
      : in_(in), ends_(workspace.take<int64_t>(in.query_sequences.count)) {}

  /// Calls `body(worker, task)`, with `parts_of(place)` parts for each head.
  template <class Parts, class Body>
  void run(const Context& context, int workers, const Parts& parts_of, const Body& body) const {
    const int64_t sequences = in_.query_sequences.count;
    int64_t total = 0;
    for (int64_t n = 0; n < sequences; ++n)
      ends_[n] = total += parts_of(in_.place(n)) * in_.key_heads;
    for_each_task(context, workers, total, [&](int64_t worker, int64_t number) {
      int64_t low = 0;
      for (int64_t high = sequences - 1; low < high;) {
        const int64_t middle = (low + high) / 2;
        ends_[middle] > number ? high = middle : low = middle + 1;
      }
      // From the end, where causal tiles are longest, so that the threads finish together.
      const Place at = in_.place(low);
      const int64_t left = ends_[low] - 1 - number, parts = parts_of(at);
      body(worker, Task{at, left / parts, left % parts});
    });
  }

 private:
  const Inputs& in_;
  int64_t* ends_;
};

}  // namespace
}  // namespace polykern::attention

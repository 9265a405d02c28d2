// The int8 GEMM, with four values of K to a lane. The instruction wants one operand unsigned, so
// that one gets 128 added, and 128 times the other's sum is taken off again. Accumulators may wrap
// on the way.
//
// A task packs a panel of one operand's lines across the lanes, and takes it past lines of the
// other one, which are read as they lie. With a few tokens nothing is packed, since reading is all.
#include "gemm/cpu/mainloop.h"

namespace polykern::gemm {
namespace {

constexpr int kWordLanes = kLanes<float>, kPanel = 4 * kWordLanes, kBlock = 48, kFewTokens = 4;
constexpr uint32_t kOffset = 0x80808080;

POLYKERN_INLINE Words load_words(const int8_t* from) {
  Words words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

/// `count` bytes, and then zeros.
POLYKERN_INLINE Words load_words(const int8_t* from, int64_t count) {
  if (count >= kVectorBytes) return load_words(from);
  Words words{};
  if (count > 0) std::memcpy(&words, from, count);
  return words;
}

POLYKERN_INLINE Words repeat_word(const int8_t* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return word + Words{};
}

using Shorts = VectorOf<int16_t, 2 * kWordLanes>::type;
using UnsignedShorts = VectorOf<uint16_t, 2 * kWordLanes>::type;

/// Each lane's two products of 16-bit numbers, summed.
POLYKERN_INLINE Words pair_dots(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__aarch64__)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  using Ints = VectorOf<int32_t, kWordLanes>::type;
  const Words products = Words(a * b);
  return Words((Ints(products << 16) >> 16) + (Ints(products) >> 16));
#endif
}

/// Adds each lane's four products of unsigned and signed bytes.
template <bool Vnni>
POLYKERN_INLINE void add_dots(Words& acc, Words offset, Words plain) {
  if constexpr (Vnni) {
    // Written out, so that the compiler can't use VNNI elsewhere in this file.
    asm("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(offset), "v"(plain));
  } else {
    const UnsignedShorts a = UnsignedShorts(offset), b = UnsignedShorts(plain);
    acc +=
        pair_dots(Shorts(a & 255), Shorts(b << 8) >> 8) + pair_dots(Shorts(a >> 8), Shorts(b) >> 8);
  }
}

template <bool Vnni>
uint32_t excess_of(const int8_t* line, int64_t size_k) {
  Words acc[2] = {};
  for (int64_t k = 0; k < size_k; k += 2 * kVectorBytes) {
    add_dots<Vnni>(acc[0], kOffset + Words{}, load_words(line + k, size_k - k));
    add_dots<Vnni>(acc[1], kOffset + Words{},
                   load_words(line + k + kVectorBytes, size_k - k - kVectorBytes));
  }
  return sum_of_lanes(acc[0] + acc[1]);
}

/// Turns four rows of a panel's bytes into words of four values along K, with the offset. Column c
/// goes to `scattered(c)`.
POLYKERN_INLINE void gather_along_k(const RowsView& rows, int64_t k0, int64_t first,
                                    Words (&to)[4]) {
  Words r[4];
  const int8_t* from = rows.at<int8_t>(0, first);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i)
    r[i] = load_words(from + lesser(k0 + i, rows.count - 1) * rows.pitch(), rows.size - first);
  const auto mix = [](uint32_t mask, Words in, Words out) { return (in & mask) | (out & ~mask); };
  const Words even[] = {mix(0x00ff00ff, r[0], r[1] << 8), mix(0x00ff00ff, r[2], r[3] << 8)};
  const Words odd[] = {mix(0x00ff00ff, r[0] >> 8, r[1]), mix(0x00ff00ff, r[2] >> 8, r[3])};
  to[0] = mix(0xffff, even[0], even[1] << 16) ^ kOffset;
  to[1] = mix(0xffff, odd[0], odd[1] << 16) ^ kOffset;
  to[2] = mix(0xffff, even[0] >> 16, even[1]) ^ kOffset;
  to[3] = mix(0xffff, odd[0] >> 16, odd[1]) ^ kOffset;
}

POLYKERN_INLINE int scattered(int column) { return column % 4 * kWordLanes + column / 4; }

/// The operand as contiguous K-major rows, of which a multiple of `step` may be read. Any
/// that are added are zeros.
RowsView along_rows(const Operand& operand, int step, const Context& context,
                    Workspace& workspace) {
  const RowsView& rows = operand.rows;
  if (!operand.mn_major && rows.even() && rows.stride() == 1 && rows.size % step == 0) return rows;
  const int64_t size_k = operand.size_k(), pitch = ceil_div(size_k, step) * step;
  const RowsView copied(workspace.take<int8_t>(operand.size_mn() * pitch), DType::int8,
                        operand.size_mn(), size_k, pitch);
  if (workspace.counting()) return copied;
  parallel_ranges(context, copied.count, size_k, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      int8_t* to = copied.at<int8_t>(line);
      if (!operand.mn_major) copy(rows.at<int8_t>(line), rows.stride(), to, 1, size_k);
      for (int64_t k = 0; k < size_k && operand.mn_major; ++k) to[k] = *rows.at<int8_t>(k, line);
      std::memset(to + size_k, 0, pitch - size_k);
    }
  });
  return copied;
}

template <bool Vnni>
class Multiplier {
  static constexpr int kRows = Vnni ? 6 : 4, kVectors = kGemmVectors;
  using Quad = Words[4];
  using Block = int32_t[kBlock][kPanel];

 public:
  Multiplier(const Gemm& pass, const Context& context, Workspace& workspace)
      : last_(pass.epilogue),
        context_(context),
        size_k_(pass.left.size_k()),
        few_(pass.left.size_mn() <= kFewTokens) {
    const Operand left = pass.left.natural(), right = pass.right.natural();
    down_ = right.mn_major && right.rows.stride() == 1;
    swapped_ = !down_ && !few_;
    plain_ = along_rows(swapped_ ? right : left, few_ ? kVectorBytes : 4, context, workspace);
    offset_ =
        down_ ? right.rows : along_rows(swapped_ ? left : right, few_ ? 1 : 4, context, workspace);
    workers_ = threads_for_gemm(context, left.size_mn(), right.size_mn(), size_k_);
    excess_ = workspace.take<uint32_t>(plain_.count);
    panels_ = workspace.take<Quad>(few_ ? 0 : workers_ * ceil_div(size_k_, 4));
  }

  void run() const {
    parallel_ranges(context_, plain_.count, size_k_ / 8, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line)
        excess_[line] = excess_of<Vnni>(plain_.at<int8_t>(line), size_k_);
    });
    if (!few_) {
      run_panels();
    } else if (plain_.count > 0) {
      down_ ? run_few_down() : run_few_along();
    }
  }

 private:
  void run_panels() const {
    const int64_t lines = down_ ? offset_.size : offset_.count, panels = ceil_div(lines, kPanel),
                  blocks = ceil_div(plain_.count, kBlock);
    const int64_t parts = lesser(blocks, ceil_div(4 * workers_, greater<int64_t>(panels, 1)));
    for_each_task(context_, workers_, panels * parts, [&](int64_t worker, int64_t task) {
      Quad* panel = panels_ + worker * ceil_div(size_k_, 4);
      const int64_t first = task % panels * kPanel, part = task / panels;
      const int width = lesser<int64_t>(kPanel, lines - first);
      pack(first, width, panel);
      for (int64_t block = blocks * part / parts; block < blocks * (part + 1) / parts; ++block)
        run_block(panel, first, width, block * kBlock);
    });
  }

  void pack(int64_t first, int width, Quad* panel) const {
    constexpr int kAhead = 16;
    for (int64_t k = 0; k < size_k_ && down_; k += 4) {
      for (int i = 0; i < 4; ++i) __builtin_prefetch(offset_.at<int8_t>(k + kAhead + i, first));
      gather_along_k(offset_, k, first, panel[k / 4]);
    }
    for (int64_t k = 0; k < size_k_ && !down_; k += kVectorBytes) {
      const int words = ceil_div(lesser<int64_t>(kVectorBytes, size_k_ - k), 4);
      for (int line = 0; line < width; ++line) {
        const Words own = load_words(offset_.at<int8_t>(first + line, k), 4 * words) ^ kOffset;
        for (int i = 0; i < words; ++i)
          panel[k / 4 + i][line / kWordLanes][line % kWordLanes] = own[i];
      }
    }
  }

  void run_block(const Quad* panel, int64_t first, int width, int64_t top) const {
    alignas(64) Block acc;
    const int rows = lesser<int64_t>(kBlock, plain_.count - top),
              vectors = down_ ? 4 : ceil_div(width, kWordLanes);
    for (int row = 0; row < rows; row += kRows) {
      int vector = 0;
      for (; vector + kVectors <= vectors; vector += kVectors)
        multiply<kVectors>(panel, vector, top + row, acc + row);
      for (; vector < vectors; ++vector) multiply<1>(panel, vector, top + row, acc + row);
    }
    for (int i = 0; i < width && swapped_; ++i)
      finish_gathered<kBlock>(last_, first + i, top, rows, acc[0] + i, kPanel);
    for (int i = 0; i < rows && !swapped_; ++i) finish_scattered(top + i, first, width, acc[i]);
  }

  template <int Vectors>
  __attribute__((noinline)) void multiply(const Quad* panel, int vector, int64_t top,
                                          int32_t (*to)[kPanel]) const {
    const int8_t* lines[kRows];
    Words acc[kRows * Vectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * Vectors; ++i) {
      const int64_t line = lesser(top + i / Vectors, plain_.count - 1);
      lines[i / Vectors] = plain_.at<int8_t>(line);
      acc[i] = Words{} - excess_[line];
    }
    const Words* packed = panel[0] + vector;
    for (int64_t k = 0, end = size_k_; k < end; k += 4, packed += 4) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const Words plain = repeat_word(lines[i] + k);
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) add_dots<Vnni>(acc[i * Vectors + j], packed[j], plain);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * Vectors; ++i) {
      const Words own = acc[i];
      std::memcpy(to[i / Vectors] + (vector + i % Vectors) * kWordLanes, &own, sizeof own);
    }
  }

  void finish_scattered(int64_t row, int64_t first, int width, const void* acc) const {
    int32_t given[kPanel], ordered[kPanel];
    std::memcpy(given, acc, sizeof given);
    for (int i = 0; i < kPanel; ++i) ordered[i] = given[scattered(i)];
    finish(last_, row, first, width, ordered);
  }

  void run_few_along() const {
    for_each_task(context_, workers_, ceil_div(offset_.count, kBlock), [&](int64_t, int64_t task) {
      int32_t acc[kFewTokens][kBlock];
      const int rows = lesser<int64_t>(kBlock, offset_.count - task * kBlock);
      for (int row = 0; row < rows; row += 4) {
        for (int token = 0; token < plain_.count; ++token)
          dot_four(task * kBlock + row, token, acc[token] + row);
      }
      for (int token = 0; token < plain_.count; ++token)
        finish(last_, token, task * kBlock, rows, acc[token]);
    });
  }

  void dot_four(int64_t top, int token, int32_t* to) const {
    const int8_t *x = plain_.at<int8_t>(token), *lines[4];
    for (int i = 0; i < 4; ++i) lines[i] = offset_.at<int8_t>(lesser(top + i, offset_.count - 1));
    const int64_t ahead = 4 * offset_.pitch();
    Words acc[4] = {};
    const auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        __builtin_prefetch(lines[i] + k + ahead, 0, 2);  // L1 would drop the lines in use.
        add_dots<Vnni>(acc[i], load_words(lines[i] + k, count) ^ kOffset, load_words(x + k));
      }
    };
    const int64_t whole = size_k_ / kVectorBytes * kVectorBytes;
    for (int64_t k = 0; k < whole; k += kVectorBytes) add(k, kVectorBytes);
    if (whole < size_k_) add(whole, size_k_ - whole);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[i] = sum_of_lanes(acc[i]) - excess_[token];
  }

  /// A task takes a run of columns down all of the rows, with its accumulators in the cache.
  void run_few_down() const {
    constexpr int kMostPanels = 2048 / kPanel, kAtOnce = 8;
    const int64_t panels = ceil_div(offset_.size, kPanel);
    const int64_t each = clamped<int64_t>(ceil_div(panels, workers_), 1, kMostPanels);
    for_each_task(context_, workers_, ceil_div(panels, each), [&](int64_t, int64_t task) {
      const RowsView rows = offset_;
      const int count = lesser(each, panels - task * each), tokens = plain_.count;
      Quad acc[kFewTokens][kMostPanels];
      for (int i = 0; i < tokens * count * 4; ++i)
        acc[i / 4 / count][i / 4 % count][i % 4] = Words{} - excess_[i / 4 / count];
      for (int64_t k = 0; k < size_k_; k += kAtOnce) {
        Words x[kFewTokens][2];
        for (int i = 0; i < 2 * tokens; ++i)
          x[i / 2][i % 2] = repeat_word(plain_.at<int8_t>(i / 2, k + i % 2 * 4));
        for (int panel = 0; panel < count; ++panel) {
          Quad upper, lower;
          gather_along_k(rows, k, (task * each + panel) * kPanel, upper);
          gather_along_k(rows, k + 4, (task * each + panel) * kPanel, lower);
          for (int token = 0; token < tokens; ++token) {
#pragma GCC unroll 4
            for (int j = 0; j < 4; ++j) {
              Words sum = acc[token][panel][j];
              add_dots<Vnni>(sum, upper[j], x[token][0]);
              add_dots<Vnni>(sum, lower[j], x[token][1]);
              acc[token][panel][j] = sum;
            }
          }
        }
      }
      for (int i = 0; i < tokens * count; ++i) {
        const int64_t first = (task * each + i % count) * kPanel;
        finish_scattered(i / count, first, lesser<int64_t>(kPanel, rows.size - first),
                         acc[i / count][i % count]);
      }
    });
  }

  const Epilogue& last_;
  const Context& context_;
  const int64_t size_k_;
  const bool few_;
  /// The operand that keeps its signs, and the one that gets the offset. The first is the left one
  /// unless `swapped_`, and the second is MN-major if `down_`.
  RowsView plain_, offset_;
  bool swapped_, down_;
  int workers_;
  uint32_t* excess_;
  Quad* panels_;
};

}  // namespace

template <Isa>
void multiply_int8_cpu(const Gemm& pass, const Context& context, Workspace& workspace) {
  const Multiplier<false> multiplier(pass, context, workspace);
  if (!workspace.counting()) multiplier.run();
}

template void multiply_int8_cpu<kIsa>(const Gemm&, const Context&, Workspace&);

#if defined(__AVX512F__)
template <>
void multiply_int8_vnni<kIsa>(const Gemm& pass, const Context& context, Workspace& workspace) {
  const Multiplier<true> multiplier(pass, context, workspace);
  if (!workspace.counting()) multiplier.run();
}

/// Tiles multiply signed bytes as they are, so they go through the shared main loop.
template <>
void multiply_int8_amx<kIsa>(const Gemm& pass, const Context& context, Workspace& workspace) {
  if (pass.left.size_mn() <= kFewTokens) return multiply_int8_vnni<kIsa>(pass, context, workspace);
  multiply_as(InWords<int8_t>{}, DenseSource{pass.left.natural()},
              DenseSource{pass.right.natural()}, pass.epilogue, context, workspace);
}
#endif

}  // namespace polykern::gemm

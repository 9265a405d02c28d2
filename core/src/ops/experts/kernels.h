// The steps that the experts' operators are made of, and their arguments. Rows are sorted by
// expert, and each expert's run of them is a group.
#pragma once

#include "polykern/ops/experts.h"
#include "polykern/ops/moe.h"
#include "runtime/faults.h"
#include "runtime/isa.h"
#include "runtime/workspace.h"

namespace polykern::experts {

struct Groups {
  const int32_t* offsets;  ///< [count + 1]. They start at 0, and never fall.
  int count;
  int most_rows;  ///< The last offset is at most this.

  /// Of tiles that hold up to `height` rows of one group.
  POLYKERN_INLINE int64_t most_tiles(int height) const {
    return lesser<int64_t>(most_rows, most_rows / height + count);
  }
};

/// Where the sorted rows came from.
struct Sources {
  int32_t *tokens, *choices;  ///< For each row.
  Strided<2> weights;
  int k;

  POLYKERN_INLINE int64_t weight_offset(int row) const {
    return weights.offset(tokens[row], choices[row]);
  }
};

/// A matrix whose row r is row `picks[r]` of the tensor, or without picks row r.
struct Rows {
  Strided<2> elements;
  int count, size;  ///< Of the tensor.
  const int32_t* picks = nullptr;

  POLYKERN_INLINE int64_t offset(int row) const {
    return elements.offset(picks ? picks[row] : row, 0);
  }
};

/// [E,N,K], where 4 bits pack two neighbours along K into an element.
struct Stack {
  Strided<3> values, scale;
  int rows, size;
  int group;  ///< Of neighbours that share a scale, or 0 if a whole row does.

  Stack(const TensorView& stack, const TensorView& scale);

  POLYKERN_INLINE bool nibbles() const { return values.dtype == DType::uint8; }
  POLYKERN_INLINE bool quantized() const { return nibbles() || values.dtype == DType::int8; }
};

/// The options of `MoeExperts` that act between the products. Without a limit, it is infinite.
struct Gate {
  Activation activation;
  bool interleaved;
  double alpha, up_offset, limit;
};

enum class Epilogue {
  /// `out` takes the product and the bias.
  plain,
  /// They are the gates and ups. `out` takes the hidden values, and `preactivation` those two.
  gate,
  /// The product is the hidden values' gradient, but for the routing weights. `out` takes that of
  /// the gates and ups, `weighted` the hidden values times the routing weights, and `dots` the
  /// parts of those weights' gradients.
  gate_backward
};

/// The columns that share one of the `dots`.
constexpr int kDotSpan = 64;

/// Each group of x times its matrix's transpose, or times the matrix if `backward`.
struct Product {
  Groups groups;
  Rows x;
  Stack stack;
  bool backward;
  Strided<2> out;  ///< Contiguous, as `weighted` is.
  Strided<2> bias = {};
  Epilogue epilogue = Epilogue::plain;

  Gate gate = {};
  Sources sources = {};
  Strided<3> preactivation = {};
  Strided<2> weighted = {};
  void* dots = nullptr;  ///< [rows,spans], in the dtype of sums.

  POLYKERN_INLINE int columns() const { return backward ? stack.size : stack.rows; }
  /// F, beside a gate.
  POLYKERN_INLINE int width() const { return columns() / (epilogue == Epilogue::gate ? 2 : 1); }
};

/// out[e] is the transpose of group e of `left`, times that of `right`.
struct StackGradient {
  Groups groups;
  Rows left, right;
  Strided<3> out;
};

/// out[e] is the sum of group e's rows, times their routing weights if `weighted`.
struct BiasGradient {
  Groups groups;
  Rows rows;
  Strided<2> out;
  bool weighted = false;
  Sources sources = {};
};

/// Adds up the `dots` of each choice, and the dot product of `grad_out` with its expert's bias.
struct WeightGradients {
  const int32_t* rows;  ///< [S,k].
  int tokens, k, spans;
  const void* dots;
  Rows grad_out;
  Strided<2> experts, bias, out;
};

/// Fills in the sources from `placing`'s rows, and zeroes the rows of `zeroed` that are no
/// choice's.
struct Sorting {
  MoePermute placing;
  Sources sources;
  Strided<2> zeroed;  ///< Contiguous, with a row for each choice.
  int zeroed_size;
  Faults faults;
};

/// Copies a caller's offsets, and zeroes the rows of `zeroed` after the last group.
struct Grouping {
  Strided<1> given;
  int32_t* offsets;
  int count, most_rows;
  Strided<2> zeroed;  ///< Contiguous.
  int zeroed_size;
  Faults faults;
};

/// What a device does for the operators. A step with a workspace is called twice, as kernels are.
struct Steps {
  void (*sort)(const Sorting&, const Context&, Workspace&);
  void (*group)(const Grouping&, const Context&);
  /// Copies the groups' rows to a contiguous matrix. It is null if the other steps follow picks.
  void (*gather)(const Groups&, const Rows&, const Strided<2>& to, const Context&);
  void (*multiply)(const Product&, const Context&, Workspace&);
  void (*find_stack_gradient)(const StackGradient&, const Context&, Workspace&);
  void (*find_bias_gradient)(const BiasGradient&, const Context&);
  void (*find_weight_gradients)(const WeightGradients&, const Context&);
  void (*combine)(const MoeCombine&, const Context&, Workspace&);
};

template <Isa>
const Steps& cpu_steps();
template <Isa>
void multiply_cpu(const Product& pass, const Context& context, Workspace& workspace);
template <Isa>
void find_stack_gradient_cpu(const StackGradient& pass, const Context& context,
                             Workspace& workspace);

const Steps& portable_steps();
void multiply_portable(const Product& pass, const Context& context, Workspace& workspace);
void find_stack_gradient_portable(const StackGradient& pass, const Context& context,
                                  Workspace& workspace);
/// For the forward products of a few rows, where only the reading of the weights counts.
bool suits_strips(const Product& pass);
void multiply_in_strips(const Product& pass, const Context& context);

// For 16-bit stacks and results whose rows are aligned to 16 bytes.
void multiply_hopper(const Product& pass, const Context& context, Workspace& workspace);
void find_stack_gradient_hopper(const StackGradient& pass, const Context& context,
                                Workspace& workspace);

}  // namespace polykern::experts

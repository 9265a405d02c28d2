// rope's kernels, and the arguments in the compact form that they read.
//
// Every kernel computes out[c] = x[c] * own[c] + x[partner of c] * other[c]. The pairing, the
// direction and the kind of table only change how a token's coefficients are filled in.
#pragma once

#include "polykern/ops/rope.h"
#include "runtime/isa.h"
#include "runtime/workspace.h"

namespace polykern::rope {

struct Call {
  struct Tensor {
    Strided<4> in, out;  // [B,S,H,D]
    int64_t heads;       // 0 if absent.
  };

  Tensor tensors[3];
  Strided<3> cos, sin;   // [B,row,W]
  Strided<2> positions;  // [B,S]
  int64_t batch, length, width, pairs, table_rows;
  double base;
  bool interleaved, transposed;
  bool tables, half_tables;  // Half tables have one column for each pair.

  explicit Call(const Rope& op);

  POLYKERN_INLINE int64_t heads() const {
    return tensors[0].heads + tensors[1].heads + tensors[2].heads;
  }

  POLYKERN_INLINE int64_t position(int64_t row, int64_t step) const {
    return positions ? positions.integer(row, step) : step;
  }
};

/// The coefficients of a pair of channels (a, b), from the table's entries for those two.
template <class R>
struct Rotation {
  R own_a, other_a, own_b, other_b;

  POLYKERN_INLINE static Rotation of(R cos_a, R sin_a, R cos_b, R sin_b, bool transposed) {
    return {cos_a, transposed ? sin_b : -sin_a, cos_b, transposed ? -sin_a : sin_b};
  }
};

template <Isa>
void run_cpu(const Rope& op, const Context& context, Workspace& workspace);

const char* decline_gpu_vector(const Rope& op);
void run_gpu_vector(const Rope& op, const Context& context, Workspace& workspace);
void run_gpu_strided(const Rope& op, const Context& context, Workspace& workspace);

}  // namespace polykern::rope

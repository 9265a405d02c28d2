// A wave takes one token, or one row of a tensor's last axis.
#include <algorithm>

#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/wave.cuh"
#include "ops/kda/gpu/copies.cuh"

namespace polykern::kda {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

Grid wave_for_each(int64_t count) { return {ceil_div(count, kThreads / kWaveSize), kThreads}; }

struct Padding : Inputs {
  TokenTensor tensors[5];
};

__device__ void check_drafts(const Inputs& in, int64_t sequence) {
  for (int step = 0; step < in.drafts; ++step) {
    const int64_t row = in.draft_indices.integer(sequence, step);
    if (row < -1 || row >= in.pool_size) return in.faults.report(Fault::draft_index, row);
    for (int64_t other = lane_index(); row >= 0 && other < in.sequences.count; other += kWaveSize) {
      int uses = in.state_indices.integer(other) == row;
      for (int i = 0; i < in.drafts; ++i) uses += in.draft_indices.integer(other, i) == row;
      if (uses > (other == sequence)) in.faults.report(Fault::shared_draft, row);
    }
  }
}

/// A wave also checks the sequence of its token's number.
__global__ void zero_tokens(const POLYKERN_GRID_CONSTANT Padding in) {
  const int64_t token = thread_index() / kWaveSize;
  if (token < in.sequences.count) {
    in.check(token, in.faults, lane_index(), kWaveSize);
    check_drafts(in, token);
  }
  if (in.sequences.length == 0) return;
  const int64_t row = token / in.sequences.length, step = token % in.sequences.length;
  if (row >= in.sequences.rows || !in.is_padding(row, step)) return;
  for (const auto& [tensor, heads, size] : in.tensors) {
    for (int head = 0; head < heads; ++head) {
      for (int i = lane_index(); i < size; i += kWaveSize) {
        store_any(tensor, tensor.offset(row, step, head, i), 0);
      }
    }
  }
}

struct Copy : Inputs {
  Strided<4> from;
  int64_t shape[4];
  void* to;
};

template <class Word>
__global__ void copy_rows(const POLYKERN_GRID_CONSTANT Copy copy) {
  const int64_t row = thread_index() / kWaveSize, plane = row / copy.shape[2];
  const int64_t outer = plane / copy.shape[1];
  if (outer >= copy.shape[0]) return;
  for (int i = lane_index(); i < copy.shape[3]; i += kWaveSize) {
    static_cast<Word*>(copy.to)[row * copy.shape[3] + i] =
        *copy.from.at<Word>(outer, plane % copy.shape[1], row % copy.shape[2], i);
  }
}

Strided<4> run_copy(const Context& context, Copy copy, Workspace& workspace) {
  const auto [outer, middle, inner, last] = copy.shape;
  const int64_t rows = outer * middle * inner, bytes = size_of(copy.from.dtype);
  copy.to = workspace.take<char>(rows * last * bytes);
  if (!workspace.counting()) {
    launch(context, bytes == 2 ? copy_rows<uint16_t> : copy_rows<uint32_t>, wave_for_each(rows),
           copy);
  }
  return TensorView(copy.to, copy.from.dtype, {outer, middle, inner, last});
}

}  // namespace

void zero_padding(const Context& context, const Inputs& in,
                  std::initializer_list<TokenTensor> tensors) {
  if (!in.may_have_padding()) return;
  Padding padding{in, {}};
  std::ranges::copy(tensors, padding.tensors);
  launch(context, zero_tokens,
         wave_for_each(greater(in.sequences.rows * in.sequences.length, in.sequences.count)),
         padding);
}

Strided<4> copy_tokens(const Context& context, const Inputs& in, const TokenTensor& from,
                       Workspace& workspace) {
  const Sequences& batch = in.sequences;
  return run_copy(context, {in, from.tensor, {batch.rows, batch.length, from.heads, from.size}},
                  workspace);
}

}  // namespace polykern::kda

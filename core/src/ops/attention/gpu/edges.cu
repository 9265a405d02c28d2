// To append, a wave takes one head of one token. To zero, a thread takes 16 bytes at a time.
#include "gpu/divisor.cuh"
#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/tile/rows.cuh"
#include "gpu/wave.cuh"
#include "ops/attention/gpu/edges.cuh"

namespace polykern::attention {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kWaves = kThreads / kWaveSize;

struct Padding {
  Sequences sequences;
  Strided<4> tensor;
  RowLayout layout;
  int64_t heads;
  Sequences queries, keys;  // To check.
  Faults faults;
  Strided<3> statistics[2];
  int blocks_per_row;
  WideDivisor pieces, per_step;
};

template <class Word>
__global__ void zero_steps(const POLYKERN_GRID_CONSTANT Padding in) {
  for (int64_t i = thread_index(); i < in.keys.count; i += int64_t{gridDim.x} * kThreads) {
    in.queries.check(i, in.faults, Fault::cu_seqlens_q);
    in.keys.check(i, in.faults, Fault::cu_seqlens_k);
  }
  const Sequences& batch = in.sequences;
  const int64_t row = blockIdx.x / in.blocks_per_row;
  const Span used = batch.used(row);
  const int64_t unused = batch.length - (used.end - used.begin);
  for (int64_t i = blockIdx.x % in.blocks_per_row * kThreads + threadIdx.x;
       i < unused * in.heads * in.pieces.value; i += in.blocks_per_row * kThreads) {
    int64_t nth = i;
    const int piece = in.pieces.split_off(nth);
    const int64_t head = in.per_step.split_off(nth);
    const int64_t step = nth < used.begin ? nth : nth - used.begin + used.end;
    write_piece(in.tensor.at<Word>(row, step, head, 0), piece * kPieceWidth<Word>, in.layout, {});
#pragma unroll
    for (const Strided<3>& statistic : in.statistics) {
      if (piece == 0 && statistic) *statistic.at<float>(row, head, step) = 0;
    }
  }
}

void zero(Padding padding, const Context& context) {
  const Sequences& batch = padding.sequences;
  if ((!batch.packed() && !batch.valid) || batch.rows == 0) return;
  padding.pieces = WideDivisor(ceil_div(padding.layout.size * size_of(padding.tensor.dtype), 16));
  padding.per_step = WideDivisor(padding.heads);
  padding.blocks_per_row =
      lesser(ceil_div(batch.length * padding.heads * padding.pieces.value, kThreads),
             ceil_div(4 * multiprocessor_count(), batch.rows));
  launch(context, size_of(padding.tensor.dtype) == 2 ? zero_steps<uint16_t> : zero_steps<uint32_t>,
         {batch.rows * padding.blocks_per_row, kThreads}, padding);
}

/// The new tokens of a row that fall into one page, which is the `nth` that they touch.
struct PageRun {
  int64_t page;
  Span slots;

  __device__ PageRun(const Forward& pass, int64_t row, int64_t nth) : page(-1), slots{} {
    const int64_t before = pass.cache_seqlens.integer(row), length = pass.key_sequences.length;
    if (before < 0 || before >= length) return;
    const uint32_t column = uint32_t(before) / uint32_t(pass.page_size) + nth;
    const int64_t start = column * pass.page_size;
    if (start >= lesser(before + pass.appended, length)) return;
    page = pass.block_table.integer(row, column);
    slots = {greater<int64_t>(before - start, 0),
             lesser(before + pass.appended - start, pass.page_size)};
  }
};

/// The waves of a run's first token, one for each head, compare it with all the runs before it.
__device__ void check_for_shared_slots(const Forward& pass, int64_t row, int64_t nth,
                                       int64_t head) {
  const PageRun own(pass, row, nth);
  const uint32_t per_row =
      uint32_t(pass.appended + pass.page_size - 2) / uint32_t(pass.page_size) + 1;
  for (uint32_t i = head * kWaveSize + lane_index(); i < row * per_row + nth;
       i += pass.key_heads * kWaveSize) {
    const PageRun other(pass, i / per_row, i % per_row);
    if (other.page == own.page && other.slots.begin < own.slots.end &&
        own.slots.begin < other.slots.end)
      pass.faults.report(Fault::shared_slot, own.page);
  }
}

/// A token with a bad length or page is dropped, so that it overwrites no other. `check_row`
/// reports the lengths.
template <class Word>
__global__ void append(const POLYKERN_GRID_CONSTANT Forward pass) {
  const int64_t index = thread_index() / kWaveSize, token = index / pass.key_heads;
  const int64_t head = index % pass.key_heads, row = token / pass.appended,
                step = token % pass.appended;
  if (row >= pass.query_sequences.rows) return;
  const int64_t before = pass.cache_seqlens.integer(row);
  if (before < 0 || before >= pass.key_sequences.length - step) return;
  int64_t page = row, key = before + step;
  if (pass.block_table) {
    page = pass.block_table.integer(row, key / pass.page_size), key %= pass.page_size;
    if (!pass.check_page(page)) return;
  }
#pragma unroll 4
  for (int i = lane_index(); i < pass.size + pass.value_size; i += kWaveSize) {
    const bool of_key = i < pass.size;
    const int channel = of_key ? i : i - pass.size;
    *(of_key ? pass.k : pass.v).at<Word>(page, key, head, channel) =
        *(of_key ? pass.new_k : pass.new_v).at<Word>(row, step, head, channel);
  }
  if (pass.block_table && (step == 0 || key == 0))
    check_for_shared_slots(pass, row, (before + step) / pass.page_size - before / pass.page_size,
                           head);
}

/// A block takes a sequence, and its threads the pages.
__global__ void check_each_row(const POLYKERN_GRID_CONSTANT Forward pass) {
  if (threadIdx.x == 0) pass.check_row(blockIdx.x);
  const int64_t keys = pass.block_table ? pass.place(blockIdx.x).keys : 0;
  for (int64_t i = threadIdx.x; i * pass.page_size < keys; i += kThreads)
    pass.check_page(pass.block_table.integer(blockIdx.x, i));
}

}  // namespace

void check_rows(const Forward& pass, const Context& context) {
  if (!pass.key_sequences.valid && !pass.cache_seqlens && !pass.page_size) return;
  launch(context, check_each_row, {pass.query_sequences.count, kThreads}, pass);
}

void prepare_forward(const Forward& pass, const Context& context) {
  const int64_t added = pass.query_sequences.rows * pass.appended * pass.key_heads;
  launch(context, size_of(pass.q.dtype) == 2 ? append<uint16_t> : append<uint32_t>,
         {ceil_div(added, kWaves), kThreads}, pass);
  zero({pass.query_sequences,
        pass.out,
        {pass.out, pass.value_size},
        pass.heads,
        pass.query_sequences,
        pass.key_sequences,
        pass.faults,
        {pass.lse, pass.lse_rest}},
       context);
}

void zero_padding(const Inputs& in, const Sequences& sequences, const Strided<4>& tensor,
                  int64_t heads, int size, const Context& context) {
  zero({sequences, tensor, {tensor, size}, heads, in.query_sequences, in.key_sequences, in.faults},
       context);
}

}  // namespace polykern::attention

// A wave takes one head of one token at a time.
#include "gpu/elements.cuh"
#include "gpu/launch.cuh"
#include "gpu/tile_rows.cuh"
#include "gpu/wave.cuh"
#include "ops/attention/edges.cuh"

namespace polykern::attention {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kWaves = kThreads / kWaveSize;

struct Padding {
  Sequences sequences;
  Strided<4> tensor;
  RowLayout layout;
  int64_t heads;
  Strided<3> statistics[2];
  int blocks_per_row;
};

template <class Word>
__global__ void zero_steps(const POLYKERN_GRID_CONSTANT Padding in) {
  const Sequences& batch = in.sequences;
  const int64_t row = blockIdx.x / in.blocks_per_row;
  const Span used =
      batch.packed()
          ? Span{0, clamped<int64_t>(batch.offsets.integer(batch.count), 0, batch.length)}
          : batch.span(row);
  const int64_t unused = batch.length - (used.end - used.begin);
  for (int64_t i = blockIdx.x % in.blocks_per_row * kWaves + wave_index(); i < unused * in.heads;
       i += in.blocks_per_row * kWaves) {
    const int64_t nth = i / in.heads, head = i % in.heads;
    const int64_t step = nth < used.begin ? nth : nth - used.begin + used.end;
    for (int column = lane_index() * kPieceWidth<Word>; column < in.layout.size;
         column += kWaveSize * kPieceWidth<Word>) {
      write_piece(in.tensor.at<Word>(row, step, head, 0), column, in.layout, {});
    }
    if (lane_index() < 2 && in.statistics[lane_index()])
      *in.statistics[lane_index()].at<float>(row, head, step) = 0;
  }
}

void zero(Padding padding, const Context& context) {
  const Sequences& batch = padding.sequences;
  if ((!batch.packed() && !batch.valid) || batch.rows == 0) return;
  padding.blocks_per_row = lesser(ceil_div(batch.length * padding.heads, kWaves),
                                  ceil_div(4 * multiprocessor_count(), batch.rows));
  launch(context, size_of(padding.tensor.dtype) == 2 ? zero_steps<uint16_t> : zero_steps<uint32_t>,
         {batch.rows * padding.blocks_per_row, kThreads}, padding);
}

/// A token with a bad length or page is dropped, so that it overwrites no other.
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
    if (page < 0 || page >= pass.pages) return;
  }
#pragma unroll 4
  for (int i = lane_index(); i < pass.size + pass.value_size; i += kWaveSize) {
    const bool of_key = i < pass.size;
    const int channel = of_key ? i : i - pass.size;
    *(of_key ? pass.k : pass.v).at<Word>(page, key, head, channel) =
        *(of_key ? pass.new_k : pass.new_v).at<Word>(row, step, head, channel);
  }
}

}  // namespace

void prepare_forward(const Forward& pass, const Context& context) {
  const int64_t added = pass.query_sequences.rows * pass.appended * pass.key_heads;
  launch(context, size_of(pass.q.dtype) == 2 ? append<uint16_t> : append<uint32_t>,
         {ceil_div(added, kWaves), kThreads}, pass);
  zero({pass.query_sequences,
        pass.out,
        {pass.out, pass.value_size},
        pass.heads,
        {pass.lse, pass.lse_rest}},
       context);
}

void zero_padding(const Sequences& sequences, const Strided<4>& tensor, int64_t heads, int size,
                  const Context& context) {
  zero({sequences, tensor, {tensor, size}, heads}, context);
}

}  // namespace polykern::attention

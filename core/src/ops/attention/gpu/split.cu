// The split kernels' entry, and the kernel that joins their splits.
#include "gpu/runtime/launch.cuh"
#include "ops/attention/gpu/split.cuh"

namespace polykern::attention {
namespace split {
namespace {

constexpr int kMostJoinThreads = 1024;

/// A block takes a GQA row. Its threads each take four channels of every few splits, and then join
/// what they have in pairs.
__global__ void __launch_bounds__(kMostJoinThreads)
    join_splits(const POLYKERN_GRID_CONSTANT Split pass) {
  Part* parts = dynamic_shared<Part>();
  const int gqa_row = blockIdx.x % pass.gqa_rows,
            key_head = blockIdx.x / pass.gqa_rows % int(pass.key_heads);
  const int sequence = blockIdx.x / pass.gqa_rows / int(pass.key_heads);
  wait_for_last_kernel(), let_next_kernel_start();
  const Splits splits = pass.splits[sequence];
  if (splits.count == 1) return;

  const int size = pass.partials.size, across = size / 4, channel = threadIdx.x % across * 4;
  Part own;
#pragma unroll 4
  for (int nth = threadIdx.x / across; nth < splits.count; nth += blockDim.x / across)
    own += pass.partials.read(pass.partial(splits.first + nth, key_head, gqa_row), channel);
  for (int half = blockDim.x / 2; half >= across; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) parts[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x < half) own += parts[threadIdx.x + half];
  }
  if (threadIdx.x >= across) return;

  uint32_t query = gqa_row;
  const int head = key_head * pass.group + pass.per_query.split_off(query);
  own.write(pass, sequence, query, head, channel);
}

}  // namespace

void join(const Split& pass, const Context& context) {
  const int64_t sequences = pass.query_sequences.count;
  const int64_t side_by_side = greater<int64_t>(pass.spare_splits / (4 * sequences + 1), 4);
  const int threads = lanes_for(side_by_side * pass.partials.size / 4, kMostJoinThreads);
  launch_dependent(
      context, join_splits,
      {sequences * pass.key_heads * pass.gqa_rows, dim3(threads), threads * sizeof(Part)}, pass);
}

}  // namespace split

const char* why_not_split(const Inputs& in) {
  constexpr int kMostGqaRows = 32;
  if (in.query_sequences.packed()) return "the sequences are packed";
  const bool few = in.query_sequences.length * in.group <= kMostGqaRows;
  return few ? nullptr : "a key head has over 32 rows of q";
}

void forward_split(const Forward& pass, const Context& context, Workspace& workspace) {
  gpu::with_float_type(pass.q.dtype,
                       [&]<class T>(T) { split::forward<T>(pass, context, workspace); });
}

}  // namespace polykern::attention

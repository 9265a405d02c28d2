// rope with a head norm, in one pass. A small kernel first writes each token's coefficients. A
// group of lanes then takes a few heads of one token, with a run of each in every lane, and gets
// that run's partners by a shuffle. The blocks are persistent. Backward, a last kernel adds
// their shares of the weight's gradient in order.
#include "gpu/divisor.cuh"
#include "math/column_sums.h"
#include "ops/norm/gpu/rows.cuh"
#include "ops/rope/angles.cuh"
#include "ops/rope/normed.h"

namespace polykern::rope {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kBatch = 4, kResidentBlocks = 2;

struct Angles : Call {
  float* table;  ///< [tokens, own and other, 2 * pairs]
  double log2_rate;
  WideDivisor by_pairs, by_length;
  Faults faults;
};

__global__ void __launch_bounds__(kThreads)
    write_coefficients(const POLYKERN_GRID_CONSTANT Angles work) {
  int64_t token = thread_index();
  const int64_t pair = work.by_pairs.split_off(token);
  int64_t row = token;
  const int64_t step = work.by_length.split_off(row);
  if (row >= work.batch) return;
  const int64_t position = work.position(row, step);
  const int64_t a = work.interleaved ? 2 * pair : pair, b = a + (work.interleaved ? 1 : work.pairs);
  const auto entry = [&](const Strided<3>& table, int64_t channel) {
    return gpu::load_any(table, table.offset(row, position, work.half_tables ? pair : channel));
  };
  Rotation<float> by{NAN, NAN, NAN, NAN};
  if (!work.tables) {
    by = generated_rotation(position, pair, work.log2_rate, work.transposed);
  } else if (position >= 0 && position < work.table_rows) {
    by = Rotation<float>::of(entry(work.cos, a), entry(work.sin, a), entry(work.cos, b),
                             entry(work.sin, b), work.transposed);
  } else {
    work.faults.report(Fault::positions, position);
  }
  float *own = work.table + token * 4 * work.pairs, *other = own + 2 * work.pairs;
  own[a] = by.own_a, own[b] = by.own_b, other[a] = by.other_a, other[b] = by.other_b;
}

/// One tensor's share of the grid. An item is `kBatch` heads of one token.
struct Part {
  RowsView x, from, to;
  norm::Scale scale{{}};
  WideDivisor batches;
  int64_t items = 0, first_block = 0, blocks = 0;
  int heads = 0;
};

struct Work {
  Part parts[3];
  const float* table;
  float* partials;  ///< [blocks, D]
  int width, pairs;
  float eps;
  bool interleaved;
};

/// One lane's run of channels, and how it is rotated.
template <class T>
class Lane {
 public:
  static constexpr int kSize = kRunSize<T>;
  using Values = float[kSize];

  __device__ __forceinline__ explicit Lane(const Work& work) : work_(work) {
    column = threadIdx.x * kSize;
    const bool moves = column < 2 * work.pairs && !work.interleaved;
    partner = !moves ? column : column < work.pairs ? column + work.pairs : column - work.pairs;
  }

  __device__ __forceinline__ void read_coefficients(int64_t token) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) own[i] = 1, other[i] = 0;
    if (column >= 2 * work_.pairs) return;
    const float* from = work_.table + token * 4 * work_.pairs + column;
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      Pack<float, 4>::load(from + i).unpack(own + i);
      Pack<float, 4>::load(from + 2 * work_.pairs + i).unpack(other + i);
    }
  }

  /// The whole wave calls it.
  __device__ __forceinline__ void rotate(const Run<T>& run, const Values& values,
                                         Values& out) const {
    const int source =
        (threadIdx.y * blockDim.x + threadIdx.x) % kWaveSize + (partner - column) / kSize;
    const uint4 word = run.packs[0].word;
    Run<T> moved;
    moved.packs[0].word = {shuffle(word.x, source), shuffle(word.y, source),
                           shuffle(word.z, source), shuffle(word.w, source)};
    Values partners;
    moved.unpack(partners);
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      out[i] = values[i] * own[i] + (work_.interleaved ? values[i ^ 1] : partners[i]) * other[i];
  }

  int column, partner;
  Values own, other;

 private:
  const Work& work_;
};

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    normed_kernel(const POLYKERN_GRID_CONSTANT Work work) {
  constexpr int kSize = kRunSize<T>;
  const Part& part = work.parts[(blockIdx.x >= work.parts[1].first_block) +
                                (blockIdx.x >= work.parts[2].first_block)];
  Lane<T> lane(work);
  const bool inside = lane.column < work.width;
  const float share = 1.0f / work.width;
  float scale[kSize] = {}, partners_scale[kSize] = {}, shares[kSize] = {};
  if (inside) part.scale.read<T>(lane.column, scale);
  if (inside && !Backward) part.scale.read<T>(lane.partner, partners_scale);

  for (int64_t first = (blockIdx.x - part.first_block) * blockDim.y; first < part.items;
       first += part.blocks * blockDim.y) {
    int64_t token = lesser(first + threadIdx.y, part.items - 1);
    const int head = part.batches.split_off(token) * kBatch;
    const int count = inside && first + threadIdx.y < part.items ? part.heads - head : 0;
    const int64_t row = token * part.heads + head;
    Run<T> xs[kBatch] = {}, grads[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= count) continue;
      xs[i] = Run<T>::load(part.x.elements, offset_of<T>(part.x, row + i), lane.column);
      if (Backward)
        grads[i] = Run<T>::load(part.from.elements, offset_of<T>(part.from, row + i), lane.column);
    }
    lane.read_coefficients(token);
#pragma unroll
    for (int c = 0; c < kSize && !Backward; ++c)
      lane.own[c] *= scale[c], lane.other[c] *= work.interleaved ? scale[c ^ 1] : partners_scale[c];

#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float x[kSize], grad[kSize], y[kSize], sums[1 + Backward] = {};
      xs[i].unpack(x), grads[i].unpack(grad);
      lane.rotate(Backward ? grads[i] : xs[i], Backward ? grad : x, y);
#pragma unroll
      for (int c = 0; c < kSize; ++c) {
        sums[0] += x[c] * x[c];
        if constexpr (Backward) sums[1] += x[c] * y[c] * scale[c];
      }
      RowReducer().sum(sums);
      if (i >= count) continue;
      const float factor = rsqrtf(sums[0] * share + work.eps),
                  along = sums[Backward] * share * factor;
#pragma unroll
      for (int c = 0; c < kSize; ++c) {
        const float normal = x[c] * factor;
        shares[c] += y[c] * normal;
        y[c] = (Backward ? y[c] * scale[c] - normal * along : y[c]) * factor;
      }
      store_run<T>(part.to.elements, offset_of<T>(part.to, row + i), lane.column, y);
    }
  }

  if constexpr (Backward) {
    let_next_kernel_start();
    __shared__ float of_threads[kThreads * kSize];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    memcpy(of_threads + thread * kSize, shares, sizeof shares);
    __syncthreads();
    for (int column = thread; column < work.width; column += kThreads) {
      float sum = 0;
      for (int other = 0; other < blockDim.y; ++other)
        sum += of_threads[other * blockDim.x * kSize + column];
      work.partials[int64_t{blockIdx.x} * work.width + column] = sum;
    }
  }
}

/// Whether a head is whole runs that one wave can hold, and the rotation moves whole runs.
bool can_fuse(const Normed& pass, const Call& call, int size) {
  bool whole = call.width <= size * kWaveSize && call.pairs * (1 + call.interleaved) % size == 0;
  for (const auto& [inputs, from, to, _] : pass.tensors)
    whole &=
        has_whole_runs(inputs.x, size) && has_whole_runs(from, size) && has_whole_runs(to, size);
  return whole && call.width > 0 && call.heads() <= INT32_MAX;
}

void run_fused(const Normed& pass, const Call& call, const Context& context, Workspace& workspace) {
  const DType dtype = pass.rotation.q.dtype;
  const int lanes = lanes_for(call.width * size_of(dtype) / 16, kWaveSize),
            groups = kThreads / lanes;
  const int64_t tokens = call.batch * call.length, pairs = tokens * call.pairs;
  const int64_t resident = int64_t{multiprocessor_count()} * kResidentBlocks;
  Work work{.width = int(call.width),
            .pairs = int(call.pairs),
            .eps = float(pass.tensors[0].inputs.eps),
            .interleaved = call.interleaved};
  int64_t blocks = 0;
  for (int i = 0; i < 3; ++i) {
    const auto& [inputs, from, to, _] = pass.tensors[i];
    const int64_t heads = to.size ? call.tensors[i].heads : 0, batches = ceil_div(heads, kBatch);
    const int64_t own =
        lesser(ceil_div(tokens * batches, groups),
               greater<int64_t>(resident * heads / greater<int64_t>(call.heads(), 1), 1));
    work.parts[i] = {inputs.x,         from,   to,  norm::Scale(inputs), WideDivisor(batches),
                     tokens * batches, blocks, own, int(heads)};
    blocks += own;
  }
  float* table = workspace.take<float>(4 * pairs);
  work.table = table, work.partials = workspace.take<float>(call.transposed * blocks * call.width);
  if (workspace.counting()) return;

  launch(context, write_coefficients, {ceil_div(pairs, kThreads), kThreads},
         Angles{call, table, log2_rate_of(call), WideDivisor(call.pairs), WideDivisor(call.length),
                pass.faults});
  with_float_type(dtype, [&]<class T>(T) {
    launch(context, call.transposed ? normed_kernel<T, true> : normed_kernel<T, false>,
           {blocks, dim3(lanes, groups)}, work);
  });
  for (int i = 0; i < 3; ++i) {
    const Part& part = work.parts[i];
    const RowsView each(work.partials + part.first_block * call.width, DType::float32, part.blocks,
                        call.width, call.width);
    if (const Strided<1>& sums = pass.tensors[i].grad_weight)
      math::sum_columns_gpu({each, sums}, context);
  }
}

}  // namespace

void run_normed_gpu(const Normed& pass, const Context& context, Workspace& workspace) {
  const Call call(pass.rotation);
  if (can_fuse(pass, call, 16 / size_of(pass.rotation.q.dtype)))
    return run_fused(pass, call, context, workspace);
  run_in_turn(
      pass,
      [&](const Rope& op) {
        (decline_gpu_vector(op) ? run_gpu_strided : run_gpu_vector)(op, context, workspace);
      },
      [&]<class Pass>(const Pass& one) {
        if constexpr (std::is_same_v<Pass, norm::Backward>) {
          norm::run_gpu(one, context, workspace);
        } else if (!workspace.counting()) {
          norm::run_gpu(one, context);
        }
      });
}

}  // namespace polykern::rope

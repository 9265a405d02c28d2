// RoPE. A slot is two packs of a head that hold whole pairs, or two packs of unrotated channels. A
// thread takes one slot in a run of neighbouring heads. A block takes a few tokens of one batch
// row, with all their heads of q, k and v, and a window of slots. Its threads start their loads,
// work out the tokens' coefficients together in shared memory meanwhile, and then rotate and store.
#include <cmath>

#include "gpu/divisor.cuh"
#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "ops/rope/angles.cuh"
#include "polykern/error.h"
#include "runtime/faults.h"

namespace polykern::rope {
namespace {

constexpr int kThreads = 128;
constexpr int kRunHeads = 4;
/// The most slots of coefficients in a block, over all its tokens.
constexpr int kMostCoefficientSlots = 256;

/// `own` then `other`, for both packs. The padding spreads neighbouring slots over the banks.
template <int Width>
struct alignas(16) Coefficients {
  float own[2 * Width], other[2 * Width], padding[4];
};

struct Parameters : Call {
  gpu::Divisor window_slots, runs, windows, rows;
  uint32_t first_run[3];  // Of q, k and v.
  int group_tokens;
  int64_t rotated_slots, slots;
  double log2_rate;
  Faults faults;
};

/// The first channel of each pack of a slot.
template <int Width>
__device__ __forceinline__ void locate(const Parameters& call, int64_t slot, int64_t* channels) {
  // Packs of two or more hold neighbours together, so both pairings read the same way.
  const bool adjacent = slot >= call.rotated_slots || (Width == 1 && call.interleaved);
  channels[0] = adjacent ? 2 * slot * Width : slot * Width;
  channels[1] = channels[0] + (adjacent ? Width : call.pairs);
}

/// The part of the tensors that one block covers.
struct Block {
  int64_t row, first_step, first_slot;
  int tokens;

  __device__ explicit Block(const Parameters& call) {
    uint32_t index = blockIdx.x;
    first_slot = int64_t{call.windows.split_off(index)} * call.window_slots.value;
    // Rows come next, so that those which share a part of the table find it in the cache.
    row = call.rows.split_off(index);
    first_step = int64_t{index} * call.group_tokens;
    tokens = lesser<int64_t>(call.length - first_step, call.group_tokens);
  }
};

/// The coefficients of one pair of one token, on their way to shared memory.
template <int Width>
struct PairOfToken {
  int index;  // Counts the block's pairs; negative if there is nothing to fill in.
  bool inside_table;
  int64_t position, pair;
  gpu::AnyFloat cos[2], sin[2];

  /// The places of the pair's two channels in their slot.
  __device__ int place(const Parameters& call, int which) const {
    return call.interleaved ? 2 * (index % Width) + which : index % Width + which * Width;
  }

  __device__ __forceinline__ void load(const Parameters& call, const Block& block, uint32_t nth) {
    index = -1;
    uint32_t token = nth / Width;
    const int64_t slot = block.first_slot + call.window_slots.split_off(token);
    if (token >= block.tokens || slot >= call.rotated_slots) return;
    index = nth;
    int64_t packs[2];
    locate<Width>(call, slot, packs);
    const int64_t a = (place(call, 0) < Width ? packs[0] : packs[1]) + place(call, 0) % Width;
    pair = call.interleaved ? a / 2 : a;
    position = call.position(block.row, block.first_step + token);
    inside_table = call.tables && position >= 0 && position < call.table_rows;
    if (!inside_table) return;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int64_t column =
          call.half_tables ? pair : a + which * (call.interleaved ? 1 : call.pairs);
      cos[which] = gpu::AnyFloat(call.cos, call.cos.offset(block.row, position, column));
      sin[which] = gpu::AnyFloat(call.sin, call.sin.offset(block.row, position, column));
    }
  }

  __device__ __forceinline__ Rotation<float> rotation(const Parameters& call) const {
    if (inside_table) {
      const DType dtype = call.cos.dtype;
      return Rotation<float>::of(cos[0].value(dtype), sin[0].value(dtype), cos[1].value(dtype),
                                 sin[1].value(dtype), call.transposed);
    }
    if (call.tables) {
      call.faults.report(Fault::positions, position);
      return {NAN, NAN, NAN, NAN};
    }
    return generated_rotation(position, pair, call.log2_rate, call.transposed);
  }

  __device__ __forceinline__ void store(const Parameters& call, Coefficients<Width>* shared) const {
    if (index < 0) return;
    const Rotation<float> by = rotation(call);
    Coefficients<Width>& to = shared[index / Width];
    to.own[place(call, 0)] = by.own_a;
    to.own[place(call, 1)] = by.own_b;
    to.other[place(call, 0)] = by.other_a;
    to.other[place(call, 1)] = by.other_b;
  }
};

/// One slot of a run of heads, between its load and its store.
template <class T, int Width>
struct Run {
  using Pack = gpu::Pack<T, Width>;
  Pack packs[kRunHeads][2];
  T* out;
  int64_t head_stride, gap;  // In the output. `gap` leads to the second pack, and is 0 without one.
  int heads;
  int coefficients;  // Negative for unrotated channels.

  __device__ __forceinline__ void load(const Parameters& call, const Block& block, uint32_t nth) {
    heads = 0;
    const uint32_t window_slot = call.window_slots.split_off(nth), run = call.runs.split_off(nth);
    const uint32_t token = nth;
    const int64_t slot = block.first_slot + window_slot, step = block.first_step + token;
    if (token >= block.tokens || slot >= call.slots) return;

    const int which = (run >= call.first_run[1]) + (run >= call.first_run[2]);
    const Call::Tensor& tensor = call.tensors[which];
    const int64_t head = int64_t{run - call.first_run[which]} * kRunHeads;
    heads = lesser<int64_t>(tensor.heads - head, kRunHeads);
    int64_t channels[2];
    locate<Width>(call, slot, channels);
    const int64_t second = channels[1] < call.width ? channels[1] - channels[0] : 0;
    const int64_t in_stride = Width > 1 ? 1 : tensor.in.inner_stride();
    const int64_t out_stride = Width > 1 ? 1 : tensor.out.inner_stride();
    const T* in = tensor.in.at<T>(block.row, step, head, 0) + channels[0] * in_stride;
#pragma unroll
    for (int i = 0; i < kRunHeads; ++i, in += tensor.in.strides[2]) {
      if (i >= heads) break;
      packs[i][0] = Pack::load(in);
      packs[i][1] = Pack::load(in + second * in_stride);
    }
    out = tensor.out.at<T>(block.row, step, head, 0) + channels[0] * out_stride;
    head_stride = tensor.out.strides[2];
    gap = second * out_stride;
    coefficients =
        slot < call.rotated_slots ? int(token * call.window_slots.value + window_slot) : -1;
  }

  /// Channel i's partner is i ^ PartnerBit. With 0, nothing is rotated.
  template <int PartnerBit>
  __device__ __forceinline__ void store(const Coefficients<Width>* shared) {
    Coefficients<Width> by;
    if constexpr (PartnerBit != 0) by = shared[coefficients];
#pragma unroll
    for (int i = 0; i < kRunHeads; ++i, out += head_stride) {
      if (i >= heads) break;
      if constexpr (PartnerBit != 0) {
        float x[2 * Width], y[2 * Width];
        packs[i][0].unpack(x);
        packs[i][1].unpack(x + Width);
#pragma unroll
        for (int c = 0; c < 2 * Width; ++c)
          y[c] = fmaf(x[c], by.own[c], x[c ^ PartnerBit] * by.other[c]);
        packs[i][0] = Pack::of(y);
        packs[i][1] = Pack::of(y + Width);
      }
      packs[i][0].store(out);
      packs[i][1].store(out + gap);
    }
  }

  __device__ __forceinline__ void finish(const Parameters& call,
                                         const Coefficients<Width>* shared) {
    if (heads == 0) return;
    if (coefficients < 0) return store<0>(shared);
    call.interleaved ? store<1>(shared) : store<Width>(shared);
  }
};

template <class T, int Width>
__global__ __launch_bounds__(kThreads,
                             5) void rope_kernel(const POLYKERN_GRID_CONSTANT Parameters call) {
  auto* coefficients = gpu::dynamic_shared<Coefficients<Width>>();
  const Block block(call);
  const uint32_t token_slots = block.tokens * call.window_slots.value;

  PairOfToken<Width> pair;
  Run<T, Width> run;
  pair.load(call, block, threadIdx.x);
  run.load(call, block, threadIdx.x);
  pair.store(call, coefficients);
#pragma unroll 1
  for (uint32_t nth = threadIdx.x + blockDim.x; nth < token_slots * Width; nth += blockDim.x) {
    pair.load(call, block, nth);
    pair.store(call, coefficients);
  }
  __syncthreads();

  for (uint32_t nth = threadIdx.x;;) {
    run.finish(call, coefficients);
    nth += blockDim.x;
    if (nth >= token_slots * call.runs.value) break;
    run.load(call, block, nth);
  }
}

int widest_pack(const Call& call) {
  const auto& [q, k, v] = call.tensors;
  return gpu::widest_pack({q.in, q.out, k.in, k.out, v.in, v.out}, call.pairs | call.width);
}

template <class T, int Width>
void launch(const Call& call, const Context& context) {
  bool in_place = true;
  for (const Call::Tensor& tensor : call.tensors) in_place &= tensor.in.data == tensor.out.data;
  const int64_t slots = ceil_div(in_place ? 2 * call.pairs : call.width, 2 * Width);
  const int64_t tokens = call.batch * call.length;
  if (tokens == 0 || call.heads() == 0 || slots == 0) return;

  Parameters parameters{call};
  int64_t runs = 0;
  for (int which = 0; which < 3; ++which) {
    parameters.first_run[which] = runs;
    runs += ceil_div(call.tensors[which].heads, kRunHeads);
  }
  if (runs > 1 << 30) throw ValueError("rope: q, k and v must have at most 2^32 heads on a GPU");
  // A block's runs are counted in 31 bits.
  const int64_t windows = ceil_div(slots, lesser<int64_t>((1 << 30) / runs, kMostCoefficientSlots));
  const int64_t window_slots = ceil_div(slots, windows);
  // As many tokens as the threads take in one go, unless that would leave multiprocessors idle.
  const int64_t spare = tokens / (2 * gpu::multiprocessor_count());
  const int group_tokens =
      clamped<int64_t>(lesser(kThreads / (runs * window_slots), spare), 1, call.length);

  parameters.window_slots = gpu::Divisor(window_slots);
  parameters.runs = gpu::Divisor(runs);
  parameters.windows = gpu::Divisor(windows);
  parameters.rows = gpu::Divisor(call.batch);
  parameters.group_tokens = group_tokens;
  parameters.rotated_slots = call.pairs / Width;
  parameters.slots = slots;
  parameters.faults = Faults::of<Rope>(context);
  parameters.log2_rate = log2_rate_of(call);

  const int64_t work = group_tokens * window_slots * runs;
  const int64_t iterations = ceil_div(work, kThreads);
  const gpu::Grid grid{call.batch * ceil_div(call.length, group_tokens) * windows,
                       uint32_t(ceil_div(work, iterations * gpu::kWaveSize) * gpu::kWaveSize),
                       group_tokens * window_slots * sizeof(Coefficients<Width>)};
  gpu::launch(context, rope_kernel<T, Width>, grid, parameters);
}

void run(const Call& call, int width, const Context& context) {
  gpu::with_float_pack(call.tensors[0].in.dtype, width, [&]<class T, class Width>(T, Width) {
    launch<T, Width::value>(call, context);
  });
}

}  // namespace

const char* decline_gpu_vector(const Rope& op) {
  return widest_pack(Call(op)) > 1
             ? nullptr
             : "needs contiguous channels, and an even D, rotary_dim / 2, start and strides";
}

void run_gpu_vector(const Rope& op, const Context& context, Workspace& workspace) {
  if (workspace.counting()) return;
  const Call call(op);
  run(call, widest_pack(call), context);
}

void run_gpu_strided(const Rope& op, const Context& context, Workspace& workspace) {
  if (!workspace.counting()) run(Call(op), 1, context);
}

}  // namespace polykern::rope

// A slot is two packs of one head that hold whole pairs, or two packs of unrotated channels.
// A block takes a few tokens of one batch row, with all their heads of q, k and v, and a window of
// slots. Its threads start their loads, work out the tokens' coefficients together in shared
// memory while those are in flight, and then rotate and store.
#include <cmath>

#include "gpu/divisor.cuh"
#include "gpu/elements.cuh"
#include "gpu/launch.cuh"
#include "ops/rope/kernels.h"

#ifndef TUNE_ROPE_THREADS
#define TUNE_ROPE_THREADS 256
#endif
#ifndef TUNE_ROPE_SLOTS
#define TUNE_ROPE_SLOTS 4
#endif

namespace polykern::rope {
namespace {

constexpr int kThreads = TUNE_ROPE_THREADS;
constexpr int kSlotsInFlight = TUNE_ROPE_SLOTS;
constexpr int kBlockSlots = kThreads * kSlotsInFlight;
/// The most slots of coefficients in a block, over all its tokens.
constexpr int kMostCoefficientSlots = 256;

/// `own` then `other`, for both packs. The padding spreads neighbouring slots over the banks.
template <int Width>
struct alignas(16) Coefficients {
  float own[2 * Width], other[2 * Width], padding[4];
};

struct Parameters : Call {
  gpu::Divisor window_slots, all_heads, windows, token_groups;
  int group_tokens;
  int64_t rotated_slots, slots;
  double log2_rate;  // Pair i turns by 2^(i * log2_rate) radians a step.
};

/// The first channel of each pack of a slot.
template <int Width>
__device__ __forceinline__ void locate(const Parameters& call, int64_t slot, int64_t* channels) {
  // Packs of two or more hold neighbours together, so both pairings read the same way.
  const bool adjacent = slot >= call.rotated_slots || (Width == 1 && call.interleaved);
  channels[0] = adjacent ? 2 * slot * Width : slot * Width;
  channels[1] = channels[0] + (adjacent ? Width : call.pairs);
}

/// `a` and `b` are the two channels of `pair`.
__device__ Rotation<float> rotation_of(const Parameters& call, int64_t row, int64_t step,
                                       int64_t pair, int64_t a, int64_t b) {
  const int64_t position = call.position(row, step);
  if (!call.tables) {
    // In double, because float32 would keep only 3 bits of the angle at position 2^20.
    const double turns = position * (exp2(pair * call.log2_rate) * 0.15915494309189535);
    float sin, cos;
    sincospif(float(2 * (turns - rint(turns))), &sin, &cos);
    return Rotation<float>::of(cos, sin, cos, sin, call.transposed);
  }
  if (position < 0 || position >= call.table_rows) return {NAN, NAN, NAN, NAN};
  const auto entry = [&](const Strided<3>& table, int64_t channel) {
    return gpu::load_any(table, table.offset(row, position, call.half_tables ? pair : channel));
  };
  return Rotation<float>::of(entry(call.cos, a), entry(call.sin, a), entry(call.cos, b),
                             entry(call.sin, b), call.transposed);
}

/// The part of the tensors that one block covers.
struct Block {
  int64_t row, first_step, first_slot;
  int tokens;

  __device__ explicit Block(const Parameters& call) {
    uint32_t index = blockIdx.x;
    first_slot = int64_t{call.windows.split_off(index)} * call.window_slots.value;
    first_step = int64_t{call.token_groups.split_off(index)} * call.group_tokens;
    row = index;
    tokens = lesser<int64_t>(call.length - first_step, call.group_tokens);
  }
};

template <int Width>
__device__ void fill_coefficients(const Parameters& call, const Block& block,
                                  Coefficients<Width>* coefficients) {
  const int count = block.tokens * call.window_slots.value * Width;
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    uint32_t token = index / Width;
    const int64_t slot = block.first_slot + call.window_slots.split_off(token);
    if (slot >= call.rotated_slots) continue;
    int64_t packs[2];
    locate<Width>(call, slot, packs);
    const int nth = index % Width;
    const int a = call.interleaved ? 2 * nth : nth, b = a + (call.interleaved ? 1 : Width);
    const int64_t channel_a = (a < Width ? packs[0] : packs[1]) + a % Width;
    const int64_t channel_b = channel_a + (call.interleaved ? 1 : call.pairs);
    const Rotation<float> rotation =
        rotation_of(call, block.row, block.first_step + token,
                    call.interleaved ? channel_a / 2 : channel_a, channel_a, channel_b);
    Coefficients<Width>& to = coefficients[index / Width];
    to.own[a] = rotation.own_a;
    to.own[b] = rotation.own_b;
    to.other[a] = rotation.other_a;
    to.other[b] = rotation.other_b;
  }
}

/// One slot of one head, between its load and its store.
template <class T, int Width>
struct Item {
  using Pack = gpu::Pack<T, Width>;
  Pack packs[2];
  T* out;
  int64_t gap;       // From the first pack to the second in the output; 0 if there is only one.
  int coefficients;  // Negative for unrotated channels.

  __device__ __forceinline__ void load(const Parameters& call, const Block& block, uint32_t index) {
    out = nullptr;
    const uint32_t window_slot = call.window_slots.split_off(index);
    int head = call.all_heads.split_off(index);
    const int64_t slot = block.first_slot + window_slot;
    if (index >= block.tokens || slot >= call.slots) return;

    int which = 0;
    for (; which < 2 && head >= call.tensors[which].heads; ++which) head -= call.tensors[which].heads;
    const Call::Tensor& tensor = call.tensors[which];
    int64_t channels[2];
    locate<Width>(call, slot, channels);
    const int64_t second = channels[1] < call.width ? channels[1] - channels[0] : 0;
    const int64_t in_stride = Width > 1 ? 1 : tensor.in.inner_stride();
    const int64_t out_stride = Width > 1 ? 1 : tensor.out.inner_stride();
    const int64_t step = block.first_step + index;
    const T* in = tensor.in.at<T>(block.row, step, head, 0) + channels[0] * in_stride;
    packs[0] = Pack::load(in);
    packs[1] = Pack::load(in + second * in_stride);
    out = tensor.out.at<T>(block.row, step, head, 0) + channels[0] * out_stride;
    gap = second * out_stride;
    coefficients = slot < call.rotated_slots ? int(index * call.window_slots.value + window_slot) : -1;
  }

  template <int PartnerBit>
  __device__ __forceinline__ void rotate(const Coefficients<Width>& shared) {
    const Coefficients<Width> by = shared;
    float x[2 * Width], y[2 * Width];
    packs[0].unpack(x);
    packs[1].unpack(x + Width);
#pragma unroll
    for (int i = 0; i < 2 * Width; ++i) y[i] = fmaf(x[i], by.own[i], x[i ^ PartnerBit] * by.other[i]);
    packs[0] = Pack::of(y);
    packs[1] = Pack::of(y + Width);
  }

  __device__ __forceinline__ void finish(const Parameters& call, const Coefficients<Width>* shared) {
    if (!out) return;
    if (coefficients >= 0) {
      call.interleaved ? rotate<1>(shared[coefficients]) : rotate<Width>(shared[coefficients]);
    }
    packs[0].store(out);
    packs[1].store(out + gap);
  }
};

template <class T, int Width>
__global__ __launch_bounds__(kThreads) void rope_kernel(const __grid_constant__ Parameters call) {
  extern __shared__ float4 shared[];
  auto* coefficients = reinterpret_cast<Coefficients<Width>*>(shared);
  const Block block(call);
  const uint32_t count = block.tokens * call.all_heads.value * call.window_slots.value;
  for (uint32_t first = 0; first < count; first += kSlotsInFlight * blockDim.x) {
    Item<T, Width> items[kSlotsInFlight];
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      items[i].load(call, block, first + i * blockDim.x + threadIdx.x);
    }
    if (first == 0) {
      fill_coefficients(call, block, coefficients);
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) items[i].finish(call, coefficients);
  }
}

/// The most elements that every pack of the call can hold, up to 16 bytes.
int widest_pack(const Call& call) {
  const int64_t bytes = size_of(call.tensors[0].in.dtype);
  int64_t multiples = 16 / bytes | call.pairs | call.width;
  for (const Call::Tensor& tensor : call.tensors) {
    if (tensor.heads == 0) continue;
    for (const Strided<4>& view : {tensor.in, tensor.out}) {
      if (view.inner_stride() != 1) return 1;
      multiples |= reinterpret_cast<uintptr_t>(view.data) / bytes;
      multiples |= view.strides[0] | view.strides[1] | view.strides[2];
    }
  }
  return multiples & -multiples;
}

template <class T, int Width>
void launch(const Call& call, const Context& context) {
  bool in_place = true;
  for (const Call::Tensor& tensor : call.tensors) in_place &= tensor.in.data == tensor.out.data;
  const int64_t slots = ceil_div(in_place ? 2 * call.pairs : call.width, 2 * Width);
  const int64_t tokens = call.batch * call.length;
  if (tokens == 0 || call.heads() == 0 || slots == 0) return;

  // A token's slots in one window are counted in 31 bits.
  const int64_t most_slots = clamped<int64_t>((1 << 30) / call.heads(), 1, kMostCoefficientSlots);
  const int64_t windows = ceil_div(slots, most_slots), window_slots = ceil_div(slots, windows);
  // As many tokens as the threads take in one go, unless that would leave multiprocessors idle.
  const int64_t fitting = lesser(kBlockSlots / call.heads(), int64_t{kMostCoefficientSlots});
  const int64_t spare = tokens / (2 * gpu::multiprocessor_count());
  const int group_tokens = clamped<int64_t>(lesser(fitting / window_slots, spare), 1, call.length);
  const int64_t groups = ceil_div(call.length, group_tokens);

  const Parameters parameters{call,
                              gpu::Divisor(window_slots),
                              gpu::Divisor(call.heads()),
                              gpu::Divisor(windows),
                              gpu::Divisor(groups),
                              group_tokens,
                              call.pairs / Width,
                              slots,
                              -std::log2(call.base) / greater<int64_t>(call.pairs, 1)};
  const int64_t count = group_tokens * call.heads() * window_slots;
  const int64_t turns = ceil_div(count, kBlockSlots) * kSlotsInFlight;
  const uint32_t threads = ceil_div(count, turns * gpu::kWaveSize) * gpu::kWaveSize;
  const gpu::Grid grid{call.batch * groups * windows, threads,
                       group_tokens * window_slots * sizeof(Coefficients<Width>)};
  gpu::launch(context, rope_kernel<T, Width>, grid, parameters);
}

void run(const Call& call, int width, const Context& context) {
  gpu::with_float_type(call.tensors[0].in.dtype, [&]<class T>(T) {
    gpu::with_pack_width<16 / sizeof(T)>(
        width, [&](auto constant) { launch<T, decltype(constant)::value>(call, context); });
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

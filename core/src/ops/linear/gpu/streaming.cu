// The portable kernel for quantised weights, unless the tokens are few enough for strips.cu. A
// block takes 128 channels and up to 64 tokens through one split of K, and each of its four
// teams 32 of the channels. Weights are the left operand of the MMAs, with K in
// whichever order they come out of their words. If there are several parts, a second
// kernel adds them in order.
//
// float32 tokens are split into three bfloat16 tokens each, which that kernel adds too.
#include "gemm/gpu/epilogue.cuh"
#include "gemm/gpu/split_k.cuh"
#include "gemm/gpu/staging.cuh"
#include "gpu/wave.cuh"
#include "ops/linear/gpu/dequantize.cuh"
#include "ops/linear/gpu/strips.cuh"

namespace polykern::linear {
namespace {

using namespace gpu;

constexpr int kThreads = 128, kChannels = 128, kDown = 2;
constexpr int kFloat32Pieces = 3;

struct Work : StagedGemm {
  int token_tiles, parts, steps;
  int summands;  ///< For each result. With one, there are no `partials`.
  void* partials;
};

/// X is the tokens' type: a 16-bit float, or int8.
template <class X, int Bits, int Tokens>
struct Stage {
  static constexpr bool kIntegers = sizeof(X) == 1;
  static constexpr int kTileK =
      (Bits == 4 && Tokens <= 32 ? 256 : 128) / (kTightShared && Tokens >= 32 ? 2 : 1);
  static constexpr int kSubgroups = kTileK / kSubgroup;
  using Acc = std::conditional_t<kIntegers, int32_t, float>;

  Padded<uint8_t, kChannels, kTileK * Bits / 8> weight;
  /// Padded so that no two lanes of an access share a bank.
  Padded<X, Tokens, kTileK, kIntegers ? 16 : 256 / Bits> x;
  float scales[kIntegers ? 1 : kSubgroups][kChannels];
};

template <class S>
constexpr int kStages = lesser<int>(4, kSharedBytes / sizeof(S));

/// A team's MMAs for the 32 bytes of its weights from `byte` on.
template <class X, int Bits, int Tokens, class Acc>
__device__ __forceinline__ void multiply(Stage<X, Bits, Tokens>& stage, int byte, int group_shift,
                                         Acc (&acc)[kDown][Tokens / 8][4]) {
  const int lane = tile_lane(), top = tile_team() * kDown * kTile;
  TileWords quantized[kDown];
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    load_matrix<false>(quantized[i], [&](int row) {
      return stage.weight.at(top + i * kTile + row % 16, byte + row / 16 * 16);
    });
  }

  if constexpr (sizeof(X) == 1) {
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) {
      const auto* x =
          reinterpret_cast<const uint32_t*>(stage.x.at(j * 8 + lane / 4, byte)) + lane % 4;
      const uint32_t right[] = {x[0], x[4]};
#pragma unroll
      for (int i = 0; i < kDown; ++i) multiply_add_eight<X>(acc[i][j], quantized[i], right);
    }
  } else {
#pragma unroll
    for (int nth = 0; nth < 8 / Bits; ++nth) {
      const int subgroup = byte * 8 / Bits / kSubgroup + nth;
      TileWords left[kDown][2];
      float scales[kDown][2];
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        convert_subgroup<X, Bits>(
            left[i], [&](int word, int half) { return quantized[i][2 * (nth + word) + half]; });
        const float* own = stage.scales[subgroup >> group_shift] + top + i * kTile + lane / 4;
        scales[i][0] = own[0], scales[i][1] = own[8];
      }
#pragma unroll
      for (int j = 0; j < Tokens / 8; ++j) {
        uint32_t right[4];
        const X* x = stage.x.at(j * 8 + lane / 4, subgroup * kSubgroup + lane % 4 * 32 / Bits);
        if constexpr (Bits == 8) {
          const uint2 halves[] = {*reinterpret_cast<const uint2*>(x),
                                  *reinterpret_cast<const uint2*>(x + 16)};
          memcpy(right, halves, sizeof right);
        } else {
          const uint4 whole = *reinterpret_cast<const uint4*>(x);
          memcpy(right, &whole, sizeof right);
        }
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          float plain[4] = {};
          multiply_add_eight<X>(plain, left[i][0], right);
          multiply_add_eight<X>(plain, left[i][1], right + 2);
#pragma unroll
          for (int e = 0; e < 4; ++e) acc[i][j][e] += plain[e] * scales[i][e / 2];
        }
      }
    }
  }
}

template <class X, int Bits, int Tokens>
__global__ void __launch_bounds__(kThreads, 2)
    stream_weights(const POLYKERN_GRID_CONSTANT Work work) {
  using S = Stage<X, Bits, Tokens>;
  using Acc = typename S::Acc;
  constexpr int kDepth = kStages<S>, kBytes = S::kTileK * Bits / 8;
  S* stages = dynamic_shared<S>();
  let_next_kernel_start();
  const int token = blockIdx.x % work.token_tiles * Tokens,
            part = blockIdx.x / work.token_tiles % work.parts;
  const int channel = blockIdx.x / work.token_tiles / work.parts * kChannels;
  const int tokens = work.x.count - token, channels = work.weight.count - channel;
  const int begin = int64_t{work.steps} * part / work.parts,
            end = int64_t{work.steps} * (part + 1) / work.parts;

  const auto start = [&](int step, S& stage) {
    if (step < end) {
      const RowsView &weight = work.weight, &x = work.x;
      start_rows<kThreads, Tokens <= 32>(stage.weight, 0, channels,
                                         RowLayout::whole_pieces(weight.size - step * kBytes),
                                         static_cast<const uint8_t*>(weight.elements.data) +
                                             channel * weight.pitch() + step * kBytes,
                                         weight.pitch());
      start_rows<kThreads>(
          stage.x, 0, tokens, RowLayout::whole_pieces(x.size - step * S::kTileK),
          static_cast<const X*>(x.elements.data) + token * x.pitch() + step * S::kTileK, x.pitch());
      if constexpr (!S::kIntegers) {
        const RowsView& scale = work.scale;
        const int first = step * S::kSubgroups >> work.group_shift;
        const float* own = static_cast<const float*>(scale.elements.data) +
                           (channel + threadIdx.x) * scale.pitch();
        for (int i = 0; i <= (S::kSubgroups - 1) >> work.group_shift; ++i)
          start_float_copy(&stage.scales[i][threadIdx.x], own + (first + i) * scale.stride(),
                           int(threadIdx.x) < channels && first + i < scale.size);
      }
    }
    group_copies();
  };
  wait_for_last_kernel();
#pragma unroll 1
  for (int i = 0; i < kDepth - 1; ++i) start(begin + i, stages[i]);

  Acc acc[kDown][Tokens / 8][4] = {};
  for (int step = begin, own = 0, spare = kDepth - 1; step < end;
       ++step, spare = own, own = (own + 1) % kDepth) {
    wait_for_copies<kDepth - 2>();
    __syncthreads();
    start(step + kDepth - 1, stages[spare]);
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += 32)
      multiply(stages[own], byte, work.group_shift, acc);
  }

  __syncthreads();
  auto& results = *dynamic_shared<Padded<Acc, Tokens, kChannels>>();
#pragma unroll
  for (int i = 0; i < kDown * Tokens / 2; ++i) {
    const int tile = i / (Tokens / 2), eight = i / 4 % (Tokens / 8), e = i % 4;
    *results.at(eight * 8 + tile_column(e), (tile_team() * kDown + tile) * kTile + tile_row(e)) =
        acc[tile][eight][e];
  }
  __syncthreads();
  if (int(threadIdx.x) >= channels) return;
#pragma unroll 2
  for (int i = 0; i < lesser(Tokens, tokens); ++i) {
    const Acc sum = *results.at(i, threadIdx.x);
    if (work.summands == 1) {
      finish_one(work.epilogue, token + i, channel + threadIdx.x, sum);
    } else {
      static_cast<Acc*>(work.partials)[(part * work.x.count + token + i) * work.weight.count +
                                       channel + threadIdx.x] = sum;
    }
  }
}

struct Splitting {
  RowsView from, to;
};

__global__ void __launch_bounds__(kThreads)
    split_floats(const POLYKERN_GRID_CONSTANT Splitting work) {
  const int across = (int(work.to.pitch()) + kThreads - 1) / kThreads;
  const int row = blockIdx.x / across, column = blockIdx.x % across * kThreads + threadIdx.x;
  if (column >= work.to.pitch()) return;
  float rest = column < work.from.size ? *work.from.at<float>(row, column) : 0;
  for (int i = 0; i < kFloat32Pieces; ++i) {
    // Cut off and not rounded, which could overflow. The three pieces hold all 24 bits.
    const float piece = rest == rest ? __uint_as_float(__float_as_uint(rest) & 0xffff0000) : rest;
    round_into(*work.to.at<BFloat16>(i * work.from.count + row, column), piece);
    rest = isinf(rest) ? 0 : rest - piece;
  }
}

template <class X, int Bits, int Tokens>
void run_tiles(Work work, const Context& context, Workspace& workspace) {
  using S = Stage<X, Bits, Tokens>;
  const RowsView& out = work.epilogue.out;
  work.token_tiles = ceil_div(work.x.count, Tokens);
  work.steps = ceil_div(work.x.size, S::kTileK);
  const int64_t tiles = work.token_tiles * ceil_div(out.size, kChannels);
  work.parts = clamped<int64_t>(2 * multiprocessor_count() / tiles, 1, greater(work.steps / 2, 1));
  work.summands = work.parts * (work.x.count / out.count);
  work.partials =
      workspace.take<typename S::Acc>(work.summands > 1 ? work.summands * out.count * out.size : 0);
  if (workspace.counting()) return;
  launch_dependent(context, stream_weights<X, Bits, Tokens>,
                   {tiles * work.parts, kThreads, kStages<S> * sizeof(S)}, work);
  if (work.summands > 1)
    add_partials(static_cast<typename S::Acc*>(work.partials), work.summands, work.epilogue,
                 context);
}

template <class X, int Bits>
void run(const StagedGemm& work, const Context& context, Workspace& workspace) {
  if (!work.epilogue.out) return;
  if (suits_strips(work)) return workspace.counting() ? void() : multiply_in_strips(work, context);
  if constexpr (Bits == 4) {
    if (work.x.count <= 16) return run_tiles<X, Bits, 16>({work}, context, workspace);
  }
  (work.x.count <= 32 ? run_tiles<X, Bits, 32> : run_tiles<X, Bits, 64>)({work}, context,
                                                                         workspace);
}

RowsView split(const RowsView& x, const Context& context, Workspace& workspace) {
  const int64_t count = kFloat32Pieces * x.count, pitch = ceil_div(x.size, 8) * 8;
  const RowsView to(workspace.take<BFloat16>(count * pitch), DType::bfloat16, count, x.size, pitch);
  if (!workspace.counting())
    launch(context, split_floats, {x.count * ceil_div(pitch, kThreads), kThreads},
           Splitting{x, to});
  return to;
}

}  // namespace

void multiply_int8_portable(const Gemm& pass, const Context& context, Workspace& workspace) {
  const RowsView x = stage(pass.left, false, true, context, workspace);
  run<int8_t, 8>({x, stage(pass.right, false, true, context, workspace), {}, pass.epilogue},
                 context, workspace);
}

void multiply_weight_portable(const WeightOnly& pass, const Context& context,
                              Workspace& workspace) {
  const quantize::Quantized& weight = pass.weight;
  const RowsView x = pass.x.dtype() == DType::float32
                         ? split(pass.x, context, workspace)
                         : stage({pass.x}, false, true, context, workspace);
  const StagedGemm work{x, stage({weight.q}, false, true, context, workspace), weight.scale,
                        pass.epilogue,
                        weight.scale.size > 1 ? __builtin_ctz(weight.group / kSubgroup) : 30};
  with_half_type(x.dtype(), [&]<class X>(X) {
    (weight.nibbles() ? run<X, 4> : run<X, 8>)(work, context, workspace);
  });
}

}  // namespace polykern::linear

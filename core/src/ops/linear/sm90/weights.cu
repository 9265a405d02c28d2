// A mixed-input GEMM for quantised weights, as a persistent kernel. A block takes tiles of 128
// channels, and the two blocks of a cluster share the tokens by multicast. Two producer warps load
// by TMA. Two consumer warpgroups each dequantise 64 channels into wgmma's A operand, in registers,
// while the wgmmas of the step before still run. tiling.h chooses the tiles.
#include "gemm/gpu/epilogue.cuh"
#include "gemm/gpu/split_k.cuh"
#include "gemm/gpu/staging.cuh"
#include "gemm/gpu/tile_order.cuh"
#include "gpu/arch/sm90/panels.cuh"
#include "ops/linear/gpu/dequantize.cuh"
#include "ops/linear/kernels.h"
#include "ops/linear/sm90/tiling.h"

namespace polykern::linear {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kChannels = kPairChannels / 2, kTileK = kPanelColumns;

struct Work {
  RowsView scale;
  Epilogue epilogue;
  TileOrder order;
  int first_channel, parts, stages, group_shift;
  float* partials;
  bool out_aligned;
  TensorMap x_map, weight_map, out_map;
};

template <class T, int Tokens>
struct Shared {
  static constexpr int kTokenStages = Tokens == 256 ? 4 : 8, kWeightStages = Tokens == 256   ? 2
                                                                             : Tokens == 128 ? 4
                                                                                             : 8;
  Panels<T, Tokens, kTileK> x[kTokenStages];
  Panels<T, Tokens, kChannels> out;
  uint8_t weight[kWeightStages][kChannels][kPanelRowBytes];
  Pipeline<kTokenStages> x_pipeline;
  Pipeline<kWeightStages> weight_pipeline;
};

/// The steps that a stage of weights lasts.
template <int Bits>
constexpr int kStepsPerStage = kPanelRowBytes * 8 / Bits / kTileK;

#if POLYKERN_HOPPER

/// One split of a tile's K.
struct Item {
  int token, channel, part, first_stage, end_stage;
};

template <int Tokens, class Body>
__device__ __forceinline__ void for_each_item(const Work& work, const Body& body) {
  const uint32_t parts = work.parts;
  for (uint32_t n = blockIdx.x / 2; n < work.order.count() * parts; n += gridDim.x / 2) {
    const TileOrder::Place place = work.order.place(n / parts);
    const int part = n % parts, strip = 2 * place.column + block_in_cluster();
    body(Item{place.row * Tokens, work.first_channel + strip * kChannels, part,
              int(work.stages * part / parts), int(work.stages * (part + 1) / parts)});
  }
}

template <class T, int Tokens>
__device__ __forceinline__ void produce_weights(const Work& work, Shared<T, Tokens>& shared) {
  uint32_t fill = 0;
  for_each_item<Tokens>(work, [&](const Item& item) {
#pragma unroll 1
    for (int stage = item.first_stage; stage < item.end_stage; ++stage, ++fill) {
      shared.weight_pipeline.producer_acquire(fill);
      // With more under way, the tokens would queue behind them.
      if (fill >= 2) shared.weight_pipeline.consumer_wait(fill - 2);
      uint64_t& full = shared.weight_pipeline.full_barrier(fill);
      arrive_expect_tx(full, sizeof shared.weight[0]);
      tma_load(shared.weight[fill % shared.kWeightStages], &work.weight_map,
               {stage * kPanelRowBytes, item.channel}, full, work.order.down == 1);
    }
  });
}

/// Each block fetches half of the tokens for both.
template <int Steps, class T, int Tokens>
__device__ __forceinline__ void produce_tokens(const Work& work, Shared<T, Tokens>& shared) {
  const int row = block_in_cluster() * Tokens / 2;
  uint32_t fill = 0;
  for_each_item<Tokens>(work, [&](const Item& item) {
#pragma unroll 1
    for (int step = item.first_stage * Steps; step < item.end_stage * Steps; ++step, ++fill) {
      shared.x_pipeline.producer_acquire(fill);
      uint64_t& full = shared.x_pipeline.full_barrier(fill);
      arrive_expect_tx(full, sizeof shared.x[0]);
      tma_load_multicast(shared.x[fill % shared.kTokenStages].rows[0][row], &work.x_map,
                         {step * kTileK, item.token + row}, full);
    }
  });
}

template <class T, int Bits, int Tokens, bool Grouped>
class Consumer {
  static constexpr int kTiles = kTileK / kTile, kSubgroups = kTileK / kSubgroup,
                       kSteps = kStepsPerStage<Bits>;
  /// A group's scale is often too small for float16, but not once it is as large as its weights.
  static constexpr int kShift = Grouped && std::is_same_v<T, Float16> ? Bits - 2 : 0;

 public:
  __device__ __forceinline__ Consumer(const Work& work, Shared<T, Tokens>& shared, int warp)
      : work_(work), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for_each_item<Tokens>(work_, [&](const Item& item) {
      const float bias[] = {scale_and_bias(work_.epilogue, item.channel + row_of(0)).y,
                            scale_and_bias(work_.epilogue, item.channel + row_of(1)).y};
      multiply(item);
#pragma unroll
      for (Accumulator& tile : acc_) fence_operand(tile);
      work_.parts > 1 ? write_partials(item) : write(item, bias);
      sync_wave();
    });
    wait_for_bulk_reads();
  }

 private:
  __device__ __forceinline__ int row_of(int half) const {
    return warp_ * kTile + tile_row(2 * half);
  }

  /// Four lanes share a row, and each takes the scale of one of the four subgroups from `step` on.
  __device__ __forceinline__ void load_scales(int step, bool looks_ahead) {
    const uint32_t group = (step * kSubgroups + tile_lane() % 4) >> work_.group_shift;
    const auto offset_of = [&](uint32_t group) {
      return lesser<uint32_t>(group, work_.scale.size - 1) * work_.scale.stride();
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = __ldg(scale_rows_[half] + offset_of(group));
      if (looks_ahead) prefetch(scale_rows_[half] + offset_of(group + 8));
    }
  }

  /// The nearest T to a scale, and then the nearest to what is left.
  __device__ __forceinline__ static uint32_t split(float scale) {
    float rounded[2];
    scale *= 1 << kShift;
    unpack_pair<T>(pack_pair<T>(scale, scale), rounded);
    return pack_pair<T>(scale, scale - rounded[0]);
  }

  /// Each weight is rounded to T once, nearly as if it had been dequantised.
  __device__ __forceinline__ static void rescale(uint32_t (&pairs)[4], uint32_t split_scale) {
    const uint32_t most = first_twice<T>(split_scale), rest = second_twice<T>(split_scale);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = multiply_add_pairs<T>(pairs[i], most, multiply_add_pairs<T>(pairs[i], rest, 0));
  }

  /// Starts to read this lane's quantised values for the `nth` step of a stage.
  __device__ __forceinline__ void load_quantized(uint32_t stage, int nth) {
    const int quad = tile_lane() % 4, swizzle = tile_lane() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* row = shared_.weight[stage % shared_.kWeightStages][row_of(half)];
#pragma unroll
      for (int subgroup = 0; subgroup < kSubgroups; ++subgroup) {
        TileWords& quantized = quantized_[half][subgroup];
        if constexpr (Bits == 8) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint8_t* piece = row + ((nth * 4 + subgroup * 2 + i / 2) ^ swizzle) * 16;
            quantized[i] = reinterpret_cast<const uint16_t*>(piece)[i % 2 * 4 + quad];
          }
        } else {
          const uint4 piece =
              *reinterpret_cast<const uint4*>(row + ((nth * 2 + subgroup) ^ swizzle) * 16);
          memcpy(quantized, &piece, sizeof quantized);
        }
      }
    }
  }

  /// Hands out the scales of the `nth` step of a stage.
  __device__ __forceinline__ void share_scales(int stage, int nth) {
    if (!Grouped) return;
    if (nth % 2 == 0) {
      own_scales_[0] = split(scales_[0]), own_scales_[1] = split(scales_[1]);
      load_scales(stage * kSteps + nth + 2, nth == 0);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSubgroups; ++i)
      subgroup_scales_[i % 2][i / 2] =
          shuffle(own_scales_[i % 2], (tile_lane() & ~3) + nth % 2 * 2 + i / 2);
  }

  __device__ __forceinline__ void convert(Tile<T> (&tiles)[kTiles]) const {
#pragma unroll
    for (int subgroup = 0; subgroup < kSubgroups; ++subgroup) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const TileWords& quantized = quantized_[half][subgroup];
        const uint32_t own = 0x40 + tile_lane() % 4 * 0x11;
        const uint32_t bytes = pick_bytes(pick_bytes(quantized[0], quantized[1], own),
                                          pick_bytes(quantized[2], quantized[3], own), 0x5410);
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i] = Bits == 8 ? pair_of_bytes<T, kShift>(quantized[i], 0)
                               : pair_of_nibbles<T, kShift>(bytes, i);
        if constexpr (Grouped) rescale(pairs, subgroup_scales_[half][subgroup]);
#pragma unroll
        for (int i = 0; i < 4; ++i) tiles[subgroup * 2 + i / 2].words[i % 2 * 2 + half] = pairs[i];
      }
    }
  }

  __device__ __forceinline__ void multiply(const Item& item) {
    const RowsView& scale = work_.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale_rows_[half] = static_cast<const float*>(scale.elements.data) +
                          lesser<int>(item.channel + row_of(half), scale.count - 1) * scale.pitch();
      asm("" : "+l"(scale_rows_[half]));  // Or the compiler works it out again at every load.
    }
    load_scales(item.first_stage * kSteps, Grouped);
    shared_.weight_pipeline.consumer_wait(stages_);
    load_quantized(stages_, 0), share_scales(item.first_stage, 0);

    Tile<T> weights[2][kTiles];
    for (int stage = item.first_stage; stage < item.end_stage; ++stage, ++stages_) {
#pragma unroll
      for (int nth = 0; nth < kSteps; ++nth, ++steps_) {
        Tile<T>(&own)[kTiles] = weights[nth % 2];
        convert(own);
        fence_operand(own);
        if (nth + 1 < kSteps) {
          load_quantized(stages_, nth + 1), share_scales(stage, nth + 1);
        } else {
          shared_.weight_pipeline.consumer_release(stages_);
          if (stage + 1 < item.end_stage) {
            shared_.weight_pipeline.consumer_wait(stages_ + 1);
            load_quantized(stages_ + 1, 0);
          }
          share_scales(stage + 1, 0);
        }
        shared_.x_pipeline.consumer_wait(steps_);
        const auto x = shared_.x[steps_ % shared_.kTokenStages].k_major();
        const bool follows = nth > 0 || stage > item.first_stage;
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kTiles; ++i)
          wgmma<T, Tokens / kTile>(acc_, own[i].words, x + i * kTile * sizeof(T), follows || i > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (follows) shared_.x_pipeline.consumer_release_in_cluster(steps_ - 1);
      }
    }
    wgmma_wait();
    shared_.x_pipeline.consumer_release_in_cluster(steps_ - 1);
  }

  __device__ __forceinline__ float result(int tile, int i) const {
    return acc_[tile].x[i] * (Grouped ? 1 : scales_[i / 2 % 2]);
  }

  __device__ __forceinline__ void write_partials(const Item& item) const {
    const RowsView& out = work_.epilogue.out;
    const int row = item.token + tile_column(0), column = item.channel + row_of(0);
    const int rows = out.count - row, columns = out.size - column;
    float* to = work_.partials + (item.part * out.count + row) * out.size + column;
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j, to += 8 * out.size) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (8 * j + i % 2 < rows && i / 2 * 8 < columns)
          to[i % 2 * out.size + i / 2 * 8] = result(j / 2, j % 2 * 4 + i);
      }
    }
  }

  /// Through shared memory, from where TMA takes it while the next tile begins.
  __device__ __forceinline__ void write(const Item& item, const float (&bias)[2]) const {
    const int group = warp_ / 4, first = item.channel + group * kWarpgroupRows;
    wait_for_bulk_reads();
    named_barrier_sync(1 + group, kWarpgroupThreads);
#pragma unroll
    for (int j = 0; j < Tokens / kTile; ++j) {
      Accumulator results;
#pragma unroll
      for (int i = 0; i < 8; ++i) results.x[i] = result(j, i) + bias[i / 2 % 2];
      shared_.out.store_transposed(Tile<T>::of(results), j * kTile, warp_ * kTile);
    }
    fence_async_proxy();
    named_barrier_sync(1 + group, kWarpgroupThreads);

    const auto& panel = shared_.out.rows[group];
    const int thread = threadIdx.x % kWarpgroupThreads;
    if (work_.out_aligned) {
      if (thread == 0) tma_store(&work_.out_map, {first, item.token}, panel);
      return;
    }
    const RowsView& out = work_.epilogue.out;
    const int column = thread % kWarpgroupRows;
    const int rows = first + column < out.size ? lesser<int>(out.count - item.token, Tokens) : 0;
    T* to = static_cast<T*>(out.elements.data) + item.token * out.size + first + column;
#pragma unroll 4
    for (int row = thread / kWarpgroupRows; row < rows; row += kWarpgroupThreads / kWarpgroupRows)
      to[row * out.size] = panel[row][column ^ row % 8 * 8];
  }

  const Work& work_;
  Shared<T, Tokens>& shared_;
  const int warp_;
  uint32_t steps_ = 0, stages_ = 0;
  const float* scale_rows_[2];
  float scales_[2];
  uint32_t own_scales_[2], subgroup_scales_[2][kSubgroups];
  TileWords quantized_[2][kSubgroups];
  Accumulator acc_[Tokens / kTile];
};

#endif

template <class T, int Bits, int Tokens, bool Grouped>
__global__ void __cluster_dims__(2) __launch_bounds__(kHopperThreads, 1)
    multiply_on_hopper(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  auto& shared = *dynamic_shared<Shared<T, Tokens>>();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    shared.x_pipeline.prepare(1, 2 * kConsumerWarps);
    shared.weight_pipeline.prepare(1, kConsumerWarps);
  }
  if (threadIdx.x == 32) {
    prefetch_tensor_map(&work.x_map), prefetch_tensor_map(&work.weight_map);
    if (work.out_aligned) prefetch_tensor_map(&work.out_map);
  }
  cluster_sync();
  wait_for_last_kernel();
  const int warp = uniform_warp();
  if (warp < 4) {
    if constexpr (Tokens == 256) deallocate_registers<40>();
    if (warp == 0 && elect_one()) produce_weights(work, shared);
    if (warp == 1 && elect_one()) produce_tokens<kStepsPerStage<Bits>>(work, shared);
    sync_wave();
  } else {
    if constexpr (Tokens == 256) allocate_registers<232>();
    Consumer<T, Bits, Tokens, Grouped>(work, shared, warp - 4).run();
  }
  // The other block may still arrive at this one's barriers.
  cluster_sync_relaxed();
#endif
}

TensorMap map_rows(const RowsView& rows, int box_rows) {
  const int bytes = size_of(rows.dtype());
  return describe({rows.elements.data,
                   bytes,
                   {uint64_t(rows.size), uint64_t(rows.count), 1, 1, 1},
                   {uint64_t((rows.count > 1 ? rows.pitch() : padded_size(rows)) * bytes)},
                   uint32_t(box_rows)});
}

template <class T, int Bits>
void run(const Work& work, int tokens, int pairs, const Context& context) {
  const auto run_with = [&]<int Tokens>(std::integral_constant<int, Tokens>) {
    if (tokens != Tokens) return;
    launch_dependent(context,
                     work.scale.size > 1 ? multiply_on_hopper<T, Bits, Tokens, true>
                                         : multiply_on_hopper<T, Bits, Tokens, false>,
                     {2 * lesser<int64_t>(work.order.count() * work.parts, pairs), kHopperThreads,
                      sizeof(Shared<T, Tokens>)},
                     work);
  };
  run_with(std::integral_constant<int, 32>{}), run_with(std::integral_constant<int, 64>{});
  run_with(std::integral_constant<int, 128>{}), run_with(std::integral_constant<int, 256>{});
}

}  // namespace

void multiply_weight_hopper(const WeightOnly& pass, const Context& context, Workspace& workspace) {
  const quantize::Quantized& quantized = pass.weight;
  const RowsView x = stage({pass.x}, false, false, context, workspace);
  const RowsView weight = stage({quantized.q}, false, false, context, workspace);
  const int pairs = greater(multiprocessor_count() / 2, 1);
  const std::vector<WeightPass> plan = plan_weight_passes(x.count, weight.count, x.size, pairs);
  const int parts = plan[0].parts;
  float* partials = workspace.take<float>(parts > 1 ? parts * x.count * weight.count : 0);
  if (workspace.counting()) return;

  const RowsView& out = pass.epilogue.out;
  const bool out_aligned = parts == 1 && out.aligned(16);
  for (const WeightPass& own : plan) {
    const Work work{quantized.scale,
                    pass.epilogue,
                    {x.count, own.tokens, own.channels, kPairChannels},
                    int(own.first_channel),
                    parts,
                    int(ceil_div(weight.size, kPanelRowBytes)),
                    quantized.scale.size > 1 ? __builtin_ctz(quantized.group / kSubgroup) : 30,
                    partials,
                    out_aligned,
                    map_rows(x, own.tokens / 2),
                    map_rows(weight, kChannels),
                    out_aligned ? map_rows(out, own.tokens) : TensorMap{}};
    with_half_type(x.dtype(), [&]<class T>(T) {
      (quantized.nibbles() ? run<T, 4> : run<T, 8>)(work, own.tokens, pairs, context);
    });
  }
  if (parts > 1) add_partials(partials, parts, pass.epilogue, context);
}

}  // namespace polykern::linear

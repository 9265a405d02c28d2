// Quantised weights with many tokens on Hopper. A block stays on its multiprocessor and takes tiles
// of 128 tokens. One thread feeds it through the copy engine. Two groups of warps each turn one or
// two strips of 64 channels into the left side of products, in registers, while the products of
// the strip before are still running.
#include "gpu/hopper_panels.cuh"
#include "ops/linear/codes.cuh"
#include "ops/linear/epilogue.cuh"
#include "ops/linear/staging.cuh"
#include "ops/linear/tile_order.cuh"

namespace polykern::linear {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kTokens = 128, kTerms = kPanelColumns, kUnit = 32, kTokenStages = 6,
              kWeightStages = 3;

struct Work {
  RowsView scale;
  Epilogue epilogue;
  TileOrder order;
  int steps, group_shift;
  TensorMap x_map, weight_map;
};

template <class T, int Strips>
struct Shared {
  static constexpr int kChannels = Strips * kWorkerGroups * kGroupRows;
  Panels<T, kTokens, kTerms> x[kTokenStages];
  uint8_t weight[kWeightStages][kChannels][kPanelRowBytes];
  Ring<kTokenStages> x_ring;
  Ring<kWeightStages> weight_ring;
};

/// The steps that a stage of weights lasts.
template <int Bits>
constexpr int kStepsPerStage = kPanelRowBytes * 8 / Bits / kTerms;

#if POLYKERN_HOPPER

template <int Bits, class T, int Strips>
__device__ __forceinline__ void feed(const Work& work, Shared<T, Strips>& shared) {
  uint32_t steps = 0, stages = 0;
  for (int tile = blockIdx.x; tile < work.order.count(); tile += gridDim.x) {
    const TileOrder::Place place = work.order.place(tile);
    for (int step = 0; step < work.steps; ++step, ++steps) {
      if (step % kStepsPerStage<Bits> == 0) {
        shared.weight_ring.wait_for_room(stages);
        uint64_t& arrivals = shared.weight_ring.arrivals(stages);
        arrive_expecting(arrivals, sizeof shared.weight[0]);
        start_box_copy(shared.weight[stages++ % kWeightStages], &work.weight_map,
                       {step * kTerms * Bits / 8, place.column * shared.kChannels}, arrivals);
      }
      shared.x_ring.wait_for_room(steps);
      arrive_expecting(shared.x_ring.arrivals(steps), sizeof shared.x[0]);
      start_box_copy(&shared.x[steps % kTokenStages], &work.x_map,
                     {step * kTerms, place.row * kTokens}, shared.x_ring.arrivals(steps));
    }
  }
}

template <class T, int Bits, int Strips, bool Grouped>
class Worker {
  static constexpr int kTiles = kTerms / kTile, kSteps = kStepsPerStage<Bits>;

 public:
  __device__ __forceinline__ Worker(const Work& work, Shared<T, Strips>& shared, int warp)
      : work_(work), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (int tile = blockIdx.x; tile < work_.order.count(); tile += gridDim.x) {
      const TileOrder::Place place = work_.order.place(tile);
      channel_ = place.column * shared_.kChannels;
      multiply();
      write(place.row * kTokens);
      sync_wave();
    }
  }

 private:
  __device__ __forceinline__ int row_of(int strip, int half) const {
    return (strip * kWorkerWarps + warp_) * kTile + tile_row(2 * half);
  }

  /// Four lanes share a row, and each takes the scale of one of the four units from `step` on.
  __device__ __forceinline__ void load_scales(int step, float (&to)[Strips][2]) const {
    const RowsView& scale = work_.scale;
    const int group =
        lesser<int>((step * kTerms / kUnit + tile_lane() % 4) >> work_.group_shift, scale.size - 1);
#pragma unroll
    for (int i = 0; i < 2 * Strips; ++i) {
      const int channel = lesser<int>(channel_ + row_of(i / 2, i % 2), scale.count - 1);
      to[i / 2][i % 2] = static_cast<const float*>(
          scale.elements.data)[channel * scale.pitch() + group * scale.stride()];
    }
  }

  /// `nth` is the step's place in its stage.
  __device__ __forceinline__ void convert(int strip, int nth, Tile<T> (&tiles)[kTiles]) const {
    const int quad = tile_lane() % 4, swizzle = tile_lane() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* row = shared_.weight[stages_ % kWeightStages][row_of(strip, half)];
#pragma unroll
      for (int unit = 0; unit < kTerms / kUnit; ++unit) {
        uint32_t pairs[4];
        if constexpr (Bits == 8) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint8_t* piece = row + ((nth * 4 + unit * 2 + i / 2) ^ swizzle) * 16;
            pairs[i] =
                pair_of_bytes<T>(reinterpret_cast<const uint16_t*>(piece)[i % 2 * 4 + quad], 0);
          }
        } else {
          const uint4 piece =
              *reinterpret_cast<const uint4*>(row + ((nth * 2 + unit) ^ swizzle) * 16);
          const uint32_t own = 0x40 + quad * 0x11;
          const uint32_t bytes = pick_bytes(pick_bytes(piece.x, piece.y, own),
                                            pick_bytes(piece.z, piece.w, own), 0x5410);
#pragma unroll
          for (int i = 0; i < 4; ++i) pairs[i] = pair_of_nibbles<T>(bytes, i);
        }
        if constexpr (Grouped)
          rescale(pairs, shuffle(scales_[strip][half], (tile_lane() & ~3) + nth % 2 * 2 + unit));
#pragma unroll
        for (int i = 0; i < 4; ++i) tiles[unit * 2 + i / 2].words[i % 2 * 2 + half] = pairs[i];
      }
    }
  }

  /// Each weight is rounded to T once, nearly as if it had been dequantised.
  __device__ __forceinline__ static void rescale(uint32_t (&pairs)[4], float scale) {
    float values[2];
    if constexpr (std::is_same_v<T, BFloat16>) {
      const uint32_t most = pack_pair<T>(scale, scale);
      unpack_pair<T>(most, values);
      const uint32_t rest = pack_pair<T>(scale - values[0], scale - values[0]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = multiply_add_pairs<T>(pairs[i], most, multiply_add_pairs<T>(pairs[i], rest, 0));
    } else {
      // Scales are often too small for float16.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        unpack_pair<T>(pairs[i], values);
        pairs[i] = pack_pair<T>(values[0] * scale, values[1] * scale);
      }
    }
  }

  __device__ __forceinline__ void multiply() {
    float next_scales[Strips][2];
    load_scales(0, next_scales);
    Tile<T> weights[2][kTiles];
    for (int first = 0; first < work_.steps; first += kSteps, ++stages_) {
      shared_.weight_ring.wait_for(stages_);
#pragma unroll
      for (int nth = 0; nth < kSteps; ++nth, ++steps_) {
        if (Grouped && nth % 2 == 0) {
          memcpy(scales_, next_scales, sizeof scales_);
          load_scales(first + nth + 2, next_scales);
        }
#pragma unroll
        for (int strip = 0; strip < Strips; ++strip) {
          Tile<T>(&own)[kTiles] = weights[(nth * Strips + strip) % 2];
          convert(strip, nth, own);
          if (strip == 0) shared_.x_ring.wait_for(steps_);
          const auto x = shared_.x[steps_ % kTokenStages].along();
          pin(own);
          begin_products();
#pragma unroll
          for (int i = 0; i < kTiles; ++i)
            start_product<T, kTokens / kTile>(sums_[strip], own[i].words, x + i * kTile * sizeof(T),
                                              first + nth + i > 0);
          group_products();
          wait_for_products<1>();
          if (strip == 0 && first + nth > 0) shared_.x_ring.release(steps_ - 1);
        }
      }
      shared_.weight_ring.release(stages_);
    }
    wait_for_products();
    shared_.x_ring.release(steps_ - 1);
    if (!Grouped) memcpy(scales_, next_scales, sizeof scales_);
  }

  __device__ __forceinline__ void write(int token) {
    const RowsView& out = work_.epilogue.out;
    const bool aligned =
        (reinterpret_cast<uintptr_t>(out.elements.data) | out.size * sizeof(T)) % 16 == 0;
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      pin(sums_[strip]);
      const float bias[] = {column_terms(work_.epilogue, channel_ + row_of(strip, 0)).y,
                            column_terms(work_.epilogue, channel_ + row_of(strip, 1)).y};
      const int column =
          channel_ + (strip * kWorkerWarps + warp_) * kTile + Tile<T>::piece_column();
#pragma unroll
      for (int j = 0; j < kTokens / kTile; ++j) {
        Sums results;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          results.x[i] =
              sums_[strip][j].x[i] * (Grouped ? 1 : scales_[strip][i / 2 % 2]) + bias[i / 2 % 2];
        const uint4 piece = Tile<T>::of(results).transposed_piece();
        const int row = token + j * kTile + Tile<T>::piece_row();
        uint16_t* to = static_cast<uint16_t*>(out.elements.data) + row * out.size + column;
        const int count = row < out.count ? out.size - column : 0;
        if (aligned) {
          if (count > 0) *reinterpret_cast<uint4*>(to) = piece;
        } else {
          const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (i < count) to[i] = words[i / 2] >> i % 2 * 16;
          }
        }
      }
    }
  }

  const Work& work_;
  Shared<T, Strips>& shared_;
  const int warp_;
  int channel_;
  uint32_t steps_ = 0, stages_ = 0;
  float scales_[Strips][2];
  Sums sums_[Strips][kTokens / kTile];
};

#endif

template <class T, int Bits, int Strips, bool Grouped>
__global__ void __launch_bounds__(kHopperThreads, 1)
    multiply_on_hopper(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  auto& shared = *dynamic_shared<Shared<T, Strips>>();
  if (threadIdx.x == 0) {
    shared.x_ring.prepare(1, kWorkerWarps);
    shared.weight_ring.prepare(1, kWorkerWarps);
  }
  __syncthreads();
  const int warp = uniform_warp();
  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && is_elected()) feed<Bits>(work, shared);
  } else {
    grow_registers<240>();
    Worker<T, Bits, Strips, Grouped>(work, shared, warp - 4).run();
  }
#endif
}

TensorMap map_rows(const RowsView& rows, int box_rows) {
  const int bytes = size_of(rows.dtype());
  return describe({rows.elements.data,
                   bytes,
                   {uint64_t(rows.size), uint64_t(rows.count), 1, 1, 1},
                   {uint64_t(rows.pitch() * bytes)},
                   uint32_t(box_rows)});
}

template <class T, int Bits, int Strips>
void run(const WeightOnly& pass, const RowsView& x, const RowsView& weight,
         const Context& context) {
  constexpr int kChannels = Shared<T, Strips>::kChannels, kSteps = kStepsPerStage<Bits>;
  const bool grouped = pass.weight.scale.size > 1;
  const Work work{pass.weight.scale,
                  pass.epilogue,
                  {x.count, kTokens, weight.count, kChannels},
                  int(ceil_div(x.size, kTerms * kSteps) * kSteps),
                  grouped ? __builtin_ctz(pass.weight.group / kUnit) : 30,
                  map_rows(x, kTokens),
                  map_rows(weight, kChannels)};
  launch(context,
         grouped ? multiply_on_hopper<T, Bits, Strips, true>
                 : multiply_on_hopper<T, Bits, Strips, false>,
         {lesser<int64_t>(work.order.count(), multiprocessor_count()), kHopperThreads,
          sizeof(Shared<T, Strips>)},
         work);
}

/// Whether wide tiles finish sooner, though there are fewer to share out.
bool prefers_two_strips(const RowsView& out) {
  const auto rounds = [&](int strips) {
    const TileOrder order(out.count, kTokens, out.size, strips * kWorkerGroups * kGroupRows);
    return ceil_div(order.count(), multiprocessor_count());
  };
  return 7 * rounds(2) <= 4 * rounds(1);
}

}  // namespace

void multiply_weight_hopper(const WeightOnly& pass, const Context& context, Workspace& workspace) {
  const RowsView x = stage({pass.x}, false, false, context, workspace);
  const RowsView weight = stage({pass.weight.q}, false, false, context, workspace);
  if (workspace.counting()) return;
  const bool two = prefers_two_strips(pass.epilogue.out);
  const auto run_as = [&]<class T>(T) {
    (pass.weight.nibbles() ? (two ? run<T, 4, 2> : run<T, 4, 1>)
                           : (two ? run<T, 8, 2> : run<T, 8, 1>))(pass, x, weight, context);
  };
  x.dtype() == DType::float16 ? run_as(Float16{}) : run_as(BFloat16{});
}

}  // namespace polykern::linear

// Each group of rows times its expert's matrix, on the Hopper grouped GEMM. A tile has up to 128
// rows of one expert, and its second consumer rests if it has no more than 64. Beside a gate, the
// tile's columns are 128 gates and their ups.
#include "ops/experts/sm90/epilogue.cuh"

namespace polykern::experts {
namespace {

constexpr int kHalf = kTileColumns / 2;

struct Work {
  TensorMap x_map, stack_map;
  Product pass;
  int* drawn;
  int tile_pitch, half_pitch;  // In columns, from a tile to the next, and from its first half.
};

template <class T, bool MnMajor>
struct Memory : GemmMemory<T, false, MnMajor, TileResults<T>> {
  Pipeline<1> handover;
  int offsets[kMoeMaxExperts + 1], tiles_before[kMoeMaxExperts + 1];
  RowFacts facts[kTileRows];
  alignas(8) float bias[kConsumerWarpgroups][kTileColumns];
};

#if POLYKERN_HOPPER
template <class T, bool MnMajor>
class Products {
 public:
  static constexpr bool kHasEpilogue = true;
  static constexpr int kStepsAimed = 4;

  __device__ __forceinline__ Products(const Work& work, Memory<T, MnMajor>& memory)
      : work_(work), pass_(work.pass), memory_(memory) {
    if (threadIdx.x == 0)
      memory.handover.prepare(kConsumerWarpgroups * kWarpgroupThreads, kEpilogueThreads);
    constexpr int kEach = kMoeMaxExperts / kHopperThreads + 1;
    const Groups& groups = pass_.groups;
    const int first = kEach * threadIdx.x;
    int offsets[kEach + 1], tiles[kEach + 1] = {};
#pragma unroll
    for (int i = 0; i <= kEach; ++i) {
      offsets[i] = groups.offsets[lesser(first + i, groups.count)];
      if (i) tiles[i] = tiles[i - 1] + (offsets[i] - offsets[i - 1] + kTileRows - 1) / kTileRows;
    }
    const int before = sum_before(tiles[kEach]);
#pragma unroll
    for (int i = 0; i < kEach && first + i <= kMoeMaxExperts; ++i)
      memory.offsets[first + i] = offsets[i], memory.tiles_before[first + i] = before + tiles[i];
  }

  __device__ __forceinline__ bool gathers() const { return pass_.x.picks; }
  __device__ __forceinline__ uint32_t pairs() const { return pairs_before(kMoeMaxExperts); }
  __device__ __forceinline__ int steps(const Job&) const {
    return (pass_.x.size + kTileDepth - 1) / kTileDepth;
  }

  __device__ __forceinline__ Job job(int pair) const {
    const int row = 2u * pair / across();
    int expert = 0;
    for (int step = kMoeMaxExperts / 2; step > 0; step /= 2) {
      if (memory_.tiles_before[expert + step] <= row) expert += step;
    }
    PairedTile tile(pair - pairs_before(expert), down(expert), across(),
                    memory_.tiles_before[expert] & across() & 1);
    // A tile left over pairs with the first of the next odd row of tiles, or else with nothing.
    if (tile.column == across()) {
      const int last = expert;
      do ++expert;
      while (expert < pass_.groups.count && down(expert) % 2 == 0);
      if (expert == pass_.groups.count) return {last};
      tile.row = down(expert) - 1, tile.column = 0;
    }
    const int first = memory_.offsets[expert] + tile.row * kTileRows;
    const int count = lesser(kTileRows, memory_.offsets[expert + 1] - first);
    return {expert, first, count, 0, tile.column, tile.shares};
  }

  using Gathered = Gather<T, kTileRows, kTileDepth, gathering_warps(kHasEpilogue)>;
  __device__ __forceinline__ void choose(Gathered& rows, const Job& job) const {
    rows.choose(pass_.x.picks + job.first, [&](int row) { return row < job.count; });
  }
  __device__ __forceinline__ void aim(Gathered& rows, const Job&, int step) const {
    rows.aim(pass_.x, step * kTileDepth);
  }

  template <class Stage>
  __device__ __forceinline__ void gather(Stage& stage, const Job& job, int, int i,
                                         const Gathered& rows) const {
    rows.start(stage.a, i * kTileDepth, [&](int row) { return row < job.count; });
  }

  template <class Stage>
  __device__ __forceinline__ void load(Stage& stage, const Job& job, int step,
                                       uint64_t& full) const {
    constexpr int kBox = MnMajor ? kPanelColumns : kHalf;
    const int k = step * kTileDepth;
    arrive_expect_tx(full, sizeof stage.b + (gathers() ? 0 : sizeof stage.a));
#pragma unroll
    for (int left = 0; left < kTileColumns; left += kBox) {
      const int column = first_column(job, left / kHalf) + left % kHalf;
      load_right(reinterpret_cast<char*>(&stage.b) + left * kPanelRowBytes, work_.stack_map,
                 {MnMajor ? column : k, MnMajor ? k : column, job.expert}, left / kBox, job, full);
    }
    if (!gathers()) tma_load(&stage.a, &work_.x_map, {k, job.first}, full);
  }

  __device__ __forceinline__ void multiply(const Job& job, uint32_t turn, uint32_t fill) const {
    find_results(job, fill, [&] { memory_.handover.producer_acquire(turn); });
    arrive(memory_.handover.full_barrier(turn));
  }

  __device__ __forceinline__ void finish(const Job& job, uint32_t turn) const {
    const auto wait = [&] { memory_.handover.consumer_wait(turn); };
    if (pass_.epilogue == Epilogue::gate) {
      finish_gate(pass_, job, memory_.results, memory_.facts, wait);
    } else if (pass_.epilogue == Epilogue::gate_backward) {
      finish_gate_backward(pass_, job, memory_.results, memory_.facts, wait);
    } else {
      wait(), finish_plain(pass_, job, memory_.results);
    }
    memory_.handover.consumer_release_alone(turn);
  }

 private:
  /// It calls `wait` before it stores them.
  template <class Wait>
  __device__ __forceinline__ void find_results(const Job& job, uint32_t fill,
                                               const Wait& wait) const {
    const uint32_t begin = fill, end = fill + steps(job);
    const int half = consumer_half();
    if (half * kWarpgroupRows >= shuffle(job.count, 0)) {
      for (; fill != end; ++fill)
        memory_.loads.consumer_wait(fill), memory_.loads.consumer_release_in_cluster(fill);
      return wait();
    }
    const int thread = threadIdx.x % kWarpgroupThreads;
    AnyFloat bias[2];
#pragma unroll
    for (int i = 0; i < 2 && pass_.bias; ++i) {
      const int column = lesser(first_column(job, i) + thread, pass_.columns() - 1);
      bias[i] = AnyFloat(pass_.bias, pass_.bias.offset(job.expert, column));
    }
    TileAccumulators acc;
#pragma unroll 1
    do {
      memory_.loads.consumer_wait(fill);
      if (gathers()) fence_async_proxy();
      multiply_stage<false, MnMajor, T>(acc, memory_.stages[fill % kStages], half, fill != begin);
      memory_.loads.consumer_release_in_cluster(fill);
    } while (++fill != end);

    wait();
    const bool marks = pass_.epilogue == Epilogue::gate && isfinite(pass_.gate.limit);
    if (pass_.bias || marks) return store_adjusted(acc, bias, marks);
    const int top = consumer_warp() * kTile;
#pragma unroll
    for (int j = 0; j < kTileColumns / kTile; ++j)
      memory_.results.store(Tile<T>::of(acc[j]), top, j * kTile);
  }

  __device__ __forceinline__ int across() const { return ceil_div(pass_.columns(), kTileColumns); }
  __device__ __forceinline__ int down(int expert) const {
    return memory_.tiles_before[expert + 1] - memory_.tiles_before[expert];
  }
  __device__ __forceinline__ uint32_t pairs_before(int expert) const {
    return (uint32_t(memory_.tiles_before[expert]) * across() + 1) / 2;
  }

  /// The product's column that starts a half of the tile.
  __device__ __forceinline__ int first_column(const Job& job, int half) const {
    return job.column * work_.tile_pitch + half * work_.half_pitch;
  }

  /// The bias and the limit come before the rounding. Each thread has read two of the biases.
  __device__ __forceinline__ void store_adjusted(const TileAccumulators& acc,
                                                 const AnyFloat (&own)[2], bool marks) const {
    const int half = consumer_half(), top = consumer_warp() * kTile;
    float* const bias = memory_.bias[half];
    named_barrier_sync(1 + half, kWarpgroupThreads);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      bias[i * kHalf + threadIdx.x % kWarpgroupThreads] = own[i].value(pass_.bias.dtype);
    named_barrier_sync(1 + half, kWarpgroupThreads);
    const ScalarGating gating(pass_.gate);
#pragma unroll
    for (int left = 0; left < kHalf; left += kTile) {
      Accumulator tiles[] = {acc[left / kTile], acc[(kHalf + left) / kTile]};
#pragma unroll
      for (int i = 0; i < 16; ++i)
        tiles[i / 8].x[i % 8] += bias[i / 8 * kHalf + left + tile_column(i % 8)];
      if (marks && pass_.gate.interleaved) {
#pragma unroll
        for (int i = 0; i < 16; i += 2)
          gating.mark(tiles[i / 8].x[i % 8], tiles[i / 8].x[i % 8 + 1]);
      } else if (marks) {
#pragma unroll
        for (int i = 0; i < 8; ++i) gating.mark(tiles[0].x[i], tiles[1].x[i]);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        memory_.results.store(Tile<T>::of(tiles[i]), top, i * kHalf + left);
    }
  }

  const Work& work_;
  const Product& pass_;
  Memory<T, MnMajor>& memory_;
};
#endif

template <class T, bool MnMajor>
__global__ void __cluster_dims__(2) __launch_bounds__(kHopperThreads, 1)
    multiply_groups(const POLYKERN_GRID_CONSTANT Work work) {
#if POLYKERN_HOPPER
  run_grouped_gemm<Products<T, MnMajor>>(work, *dynamic_shared<Memory<T, MnMajor>>());
#endif
}

TensorMap map_stack(const Stack& stack, int count, bool transposed, bool mn_major) {
  const int64_t* strides = stack.values.strides;
  const uint64_t inner = transposed ? stack.rows : stack.size;
  const uint64_t outer = transposed ? stack.size : stack.rows;
  return describe({stack.values.data,
                   2,
                   {inner, outer, uint64_t(count), 1, 1},
                   {2 * uint64_t(strides[transposed ? 2 : 1]), 2 * uint64_t(strides[0])},
                   uint32_t(mn_major ? kTileDepth : kHalf)});
}

TensorMap map_rows(const Rows& rows) {
  return describe({rows.elements.data,
                   2,
                   {uint64_t(rows.size), uint64_t(rows.count), 1, 1, 1},
                   {2 * uint64_t(rows.elements.strides[0])},
                   kTileRows});
}

}  // namespace

void multiply_hopper(const Product& given, const Context& context, Workspace& workspace) {
  Work work{.pass = given};
  Product& pass = work.pass;
  pass.x = staged(given.x, context, workspace);
  if (suits_strips(pass)) return workspace.counting() ? void() : multiply_in_strips(pass, context);
  work.drawn = take_counter(context, workspace);
  if (workspace.counting()) return;
  const bool transposed = pass.stack.values.strides[2] != 1, mn_major = pass.backward != transposed;
  work.stack_map = map_stack(pass.stack, pass.groups.count, transposed, mn_major);
  if (!pass.x.picks) work.x_map = map_rows(pass.x);
  const bool apart = pass.epilogue == Epilogue::gate && !pass.gate.interleaved;
  work.tile_pitch = apart ? kHalf : kTileColumns, work.half_pitch = apart ? pass.width() : kHalf;
  const int64_t most = pass.groups.most_tiles(kTileRows) * ceil_div(pass.columns(), kTileColumns);
  with_half_type(pass.out.dtype, [&]<class T>(T) {
    static_assert(sizeof(Memory<T, true>) == sizeof(Memory<T, false>));
    launch(context, mn_major ? multiply_groups<T, true> : multiply_groups<T, false>,
           {blocks_for_pairs(ceil_div(most, 2)), kHopperThreads, sizeof(Memory<T, true>)}, work);
  });
}

}  // namespace polykern::experts

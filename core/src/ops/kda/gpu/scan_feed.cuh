// Brings a span's records and values to scan.cuh, through a ring of stages in shared memory.
#pragma once

#include "gpu/tile/team_pipeline.cuh"
#include "ops/kda/gpu/chunks.cuh"

namespace polykern::kda {

/// The chunks of a span, in the order of the turns that take them.
struct Course {
  int64_t begin;
  int chunks, last_tokens;
  bool ahead;

  __device__ __forceinline__ Course(const Span& steps, bool ahead)
      : begin(steps.begin),
        chunks(ceil_div(steps.end - steps.begin, kChunk)),
        last_tokens((steps.end - steps.begin - 1) % kChunk + 1),
        ahead(ahead) {}

  __device__ __forceinline__ int chunk_at(int turn) const {
    return ahead ? turn : chunks - 1 - turn;
  }
  __device__ __forceinline__ int64_t step_at(int turn) const {
    return begin + int64_t{chunk_at(turn)} * kChunk;
  }
  __device__ __forceinline__ int tokens_at(int turn) const {
    return chunk_at(turn) + 1 == chunks ? last_tokens : kChunk;
  }
};

template <class T, int Keys>
struct ScanMemory {
  struct alignas(POLYKERN_CUDA ? 1024 : 16) Stage {
    Panel<T> panels[Keys / kSlab * kOperands];
    float decays[Keys];
    StoredTile<T> mixes[kMixes];
    Padded<T, kChunk, kSlab> values;  // v or dO. Beside float16 operands, in their own dtype.
  };
  static constexpr int kStages =
      lesser<int>(kScaled<T> ? 4 : 2, (kSharedBytes - 1024) / sizeof(Stage));

  Stage stages[kStages];
  uint64_t barriers[kStages];
};

template <class T, int Keys, bool ReadsQuery>
class ScanFeed {
  using Memory = ScanMemory<T, Keys>;
  using Pipeline = TeamPipeline<T>;
  static constexpr int kStages = Memory::kStages;
  /// Teams that each copy one run of a record's bytes: the mixes, the decays, or some slabs.
  static constexpr int kCopiers = Keys == kSlab ? 3 : 4;

 public:
  using Stage = typename Memory::Stage;

  __device__ __forceinline__ ScanFeed(const Job& job, const Course& course, Record<T>& first,
                                      const Strided<4>& values, int64_t row, int head, int column)
      : course_(course),
        values_(values),
        memory_(*dynamic_shared<Memory>()),
        // The shuffle tells the compiler that the team's lanes agree.
        team_(team_shuffle(tile_team(), 0)),
        columns_(job.value_size - column),
        record_pitch_(int64_t{job.round_heads} * Record<T>::bytes(Keys)),
        corner_(values.offset(row, course.step_at(0), head, column)) {
    const auto set_run = [&](const void* from, int place, int bytes) {
      source_ = static_cast<const char*>(from) + course.chunk_at(0) * record_pitch_;
      place_ = place, bytes_ = bytes;
    };
    if (team_ == 0) {
      set_run(first.mixes, offsetof(Stage, mixes),
              (ReadsQuery ? kMixes : 1) * sizeof(StoredTile<T>));
    } else if (team_ == 1) {
      set_run(first.decays(), offsetof(Stage, decays), sizeof(Stage::decays));
    } else {
      constexpr int kEach = Keys / kSlab * kOperands / (kCopiers - 2), kSkipped = !ReadsQuery;
      const int panel = (team_ - 2) * kEach + kSkipped;
      set_run(first.panels(Keys) + panel, panel * sizeof(Panel<T>),
              (kEach - kSkipped) * sizeof(Panel<T>));
    }
  }

  __device__ __forceinline__ void start() {
    if (threadIdx.x < kStages) Pipeline::prepare(memory_.barriers[threadIdx.x], kCopiers);
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < kStages - 1; ++turn) fetch(turn);
  }

  __device__ __forceinline__ Stage& wait(uint32_t turn) {
    if constexpr (kStages == 1) {
      __syncthreads();
      fetch(turn);
    }
    wait_for_copies<greater(kStages - 2, 0)>();
    __syncthreads();
    Pipeline::wait_for_stage(memory_.barriers[turn % kStages], turn / kStages);
    return memory_.stages[turn % kStages];
  }

  /// Follows `wait`, and reuses the stage of the turn before.
  __device__ __forceinline__ void refill(int turn) {
    if constexpr (kStages > 1) fetch(turn + kStages - 1);
  }

 private:
  __device__ __forceinline__ void fetch(uint32_t turn) {
    if (turn < course_.chunks) {
      Stage& stage = memory_.stages[turn % kStages];
      if (team_ < kCopiers) {
        Pipeline::start_copy(reinterpret_cast<char*>(&stage) + place_, source_, bytes_,
                             memory_.barriers[turn % kStages]);
      }
      fetch_values(stage, course_.tokens_at(turn));
      source_ += course_.ahead ? record_pitch_ : -record_pitch_;
      corner_ += values_.strides[1] * (course_.ahead ? kChunk : -kChunk);
    }
    group_copies();
  }

  __device__ __forceinline__ void fetch_values(Stage& stage, int tokens) const {
    start_token_copy<T, kChunk, kSlab>(stage.values, values_, corner_, tokens, columns_);
  }

  const Course course_;
  const Strided<4>& values_;
  Memory& memory_;
  const int team_, columns_;
  const int64_t record_pitch_;
  int64_t corner_;
  const char* source_;
  int place_, bytes_;
};

}  // namespace polykern::kda

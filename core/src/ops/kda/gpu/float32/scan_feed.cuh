// Brings a span's records and values to scan.cuh, through a ring of stages in shared memory.
#pragma once

#include "ops/kda/gpu/float32/chunks.cuh"

namespace polykern::kda::float32 {

template <int Keys>
struct ScanMemory {
  struct alignas(16) Stage {
    Panel panels[Keys / kSlab * kOperands];
    float decays[Keys];
    StoredTile mixes[kMixes];
    Padded<float, kChunk, kSlab> values;  // v or dO.
  };
  static constexpr int kStages = lesser<int>(2, (kSharedBytes - 1024) / sizeof(Stage));

  Stage stages[kStages];
};

template <int Keys, bool ReadsQuery>
class ScanFeed {
  using Memory = ScanMemory<Keys>;
  static constexpr int kStages = Memory::kStages;
  /// Teams that each copy one run of a record's bytes: the mixes, the decays, or some slabs.
  static constexpr int kCopiers = Keys == kSlab ? 3 : 4;

 public:
  using Stage = typename Memory::Stage;

  __device__ __forceinline__ ScanFeed(const Job& job, const Course<>& course, Record& first,
                                      const Strided<4>& values, int64_t row, int head, int column)
      : course_(course),
        values_(values),
        memory_(*dynamic_shared<Memory>()),
        // The shuffle tells the compiler that the team's lanes agree.
        team_(team_shuffle(tile_team(), 0)),
        columns_(job.value_size - column),
        record_pitch_(int64_t{job.round_heads} * Record::bytes(Keys)),
        corner_(values.offset(row, course.step_at(0), head, column)) {
    const auto set_run = [&](const void* from, int place, int bytes) {
      source_ = static_cast<const char*>(from) + course.chunk_at(0) * record_pitch_;
      place_ = place, bytes_ = bytes;
    };
    if (team_ == 0) {
      set_run(first.mixes, offsetof(Stage, mixes), (ReadsQuery ? kMixes : 1) * sizeof(StoredTile));
    } else if (team_ == 1) {
      set_run(first.decays(), offsetof(Stage, decays), sizeof(Stage::decays));
    } else {
      constexpr int kEach = Keys / kSlab * kOperands / (kCopiers - 2), kSkipped = !ReadsQuery;
      const int panel = (team_ - 2) * kEach + kSkipped;
      set_run(first.panels(Keys) + panel, panel * sizeof(Panel),
              (kEach - kSkipped) * sizeof(Panel));
    }
  }

  __device__ __forceinline__ void start() {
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
        start_team_copy(reinterpret_cast<char*>(&stage) + place_, source_, bytes_);
      }
      fetch_values(stage, course_.tokens_at(turn));
      source_ += course_.ahead ? record_pitch_ : -record_pitch_;
      corner_ += values_.strides[1] * (course_.ahead ? kChunk : -kChunk);
    }
    group_copies();
  }

  __device__ __forceinline__ void fetch_values(Stage& stage, int tokens) const {
    start_token_copy(stage.values, values_, corner_, tokens, columns_);
  }

  const Course<> course_;
  const Strided<4>& values_;
  Memory& memory_;
  const int team_, columns_;
  const int64_t record_pitch_;
  int64_t corner_;
  const char* source_;
  int place_, bytes_;
};

}  // namespace polykern::kda::float32

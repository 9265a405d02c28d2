// Loads a team's 16 value columns of the state before a span, stores them after it, and finds where
// their checkpoints start.
#pragma once

#include "ops/kda/gpu/tensor_cores/routes.cuh"

namespace polykern::kda::tensor_cores {

/// The first that a route's turns reach between two of the sequence's stretches.
struct Boundary {
  int turn;
  Checkpoint* checkpoint;

  template <int Chunk>
  __device__ __forceinline__ Boundary(const Job& job, const Route& route,
                                      const Course<Chunk>& course) {
    constexpr int kTurns = kStretch / Chunk;
    const Direction way = course.ahead ? kForward : kReverse;
    turn = route.leg.has_boundary(way) ? 0
           : course.ahead              ? kTurns
                                       : (course.chunks - 1) % kTurns + 1;
    const int64_t step = course.step_at(turn) + (course.ahead ? 0 : Chunk);
    checkpoint = job.checkpoint(route.head, job.token_at(route.leg.row, step), way);
  }
};

/// The state is transposed. A lane's two rows of a tile are `value` and the one `Apart` from it.
template <int Keys, bool Outputs, int Apart>
struct SpanEnds {
  static constexpr int kTiles = Keys / kTile;
  using State = Accumulator[kTiles];

  const Job& job;
  const Route& route;
  int value;

  __device__ __forceinline__ void start(State& state) const {
    const StateView entry = job.entry_of(route.leg, route.head, way(), job.summarising);
    if (entry.data && value < job.padded_values) {
      return for_each_element(state, entry, [](float& element, const float* from, bool inside) {
        element = inside ? *from : 0;
      });
    }
    const int diagonal = value - job.padded_values - tile_column(0);
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i)
      state[i / 8].x[i % 8] = may_be_linear() && diagonal == i / 4 * 8 + i % 2 - i / 2 % 2 * Apart;
  }

  /// The linear part of a span's map in reverse is the transpose of the forward one.
  __device__ __forceinline__ void stop(State& state) const {
    const Leg& leg = route.leg;
    const bool linear = value >= job.padded_values;
    const bool mirrors = may_be_linear() && job.backward && leg.has_boundary(0);
    const int copies = !linear ? 1 : may_be_linear() && job.summarising ? 1 + mirrors : 0;
    StateView to = job.exit_of(leg, route.head, way(), job.summarising);
#pragma unroll 1
    for (int copy = 0; copy < copies && to.data; ++copy) {
      if (copy > 0) {
        to = job.summary(leg.boundary(0), route.head, kReverse).from(0, job.padded_values);
        to = {to.data - job.padded_values, Keys, 1, Keys, job.padded_values + Keys};
      }
      for_each_element(state, to, [](float element, float* address, bool inside) {
        if (inside) *address = element;
      });
    }
  }

 private:
  __device__ __forceinline__ Direction way() const { return Outputs ? kForward : route.way; }
  __device__ __forceinline__ bool may_be_linear() const { return !Outputs && way() == kForward; }

  /// Calls `body(element, address, whether that is inside)` for this lane's part of a state.
  template <class Body>
  __device__ __forceinline__ void for_each_element(State& state, const StateView& whole,
                                                   const Body& body) const {
    const StateView own = whole.from(tile_column(0), value);
    // A lane has all of a block of four or none, since sizes are multiples of 8 and of 2 `Apart`.
    const int keys = own.values > 0 ? own.keys : 0;
    const int64_t below = Apart * own.value_pitch;
    float* corner = own.data;
#pragma unroll
    for (int block = 0; block < 2 * kTiles; ++block, corner += 8 * own.key_pitch) {
      float* elements = state[block / 2].x + block % 2 * 4;
      body(elements[0], corner, 8 * block < keys);
      body(elements[1], corner + own.key_pitch, 8 * block < keys);
      body(elements[2], corner + below, 8 * block < keys);
      body(elements[3], corner + own.key_pitch + below, 8 * block < keys);
    }
  }
};

}  // namespace polykern::kda::tensor_cores

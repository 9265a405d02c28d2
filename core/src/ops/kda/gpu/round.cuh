// What the chunked GPU kernels share, in float32 and on tensor cores. docs/kda_design.md derives
// them.
#pragma once

#include <bit>

#include "gpu/runtime/launch.cuh"
#include "gpu/tile/tile.cuh"
#include "ops/kda/gpu/math.cuh"
#include "ops/kda/gpu/spans.cuh"

namespace polykern::kda {

using namespace gpu;

constexpr int kChunk = kTile;
/// The backward pass keeps the state and its gradient between stretches of this many chunks.
constexpr int kStretchChunks = 4, kStretch = kChunk * kStretchChunks;
/// Keys and values are padded to whole slabs of this many channels.
constexpr int kSlab = kPanelColumns, kSlabTiles = kSlab / kTile;
constexpr int kSlabThreads = kSlabTiles * kTileLanes;

/// The state runs forward, and its gradient in reverse.
enum Direction { kForward, kReverse, kDirections };

/// One head's state, or its gradient, anywhere in memory. It is all zeros if `data` is null.
struct StateView {
  float* data = nullptr;
  int64_t key_pitch = 0, value_pitch = 0;
  int keys = 0, values = 0;

  /// Null outside it.
  __device__ __forceinline__ float* at(int key, int value) const {
    return key < keys && value < values ? data + key * key_pitch + value * value_pitch : nullptr;
  }
  /// From this element on.
  __device__ __forceinline__ StateView from(int key, int value) const {
    return {data + key * key_pitch + value * value_pitch, key_pitch, value_pitch, keys - key,
            values - value};
  }
};

/// One run of the kernels, over a range of value heads.
struct Round : Inputs {
  Strided<4> out = {}, final_state = {};
  Gradients grads = {};
  bool backward = false, in_place = false;

  int padded_keys, padded_values;
  int first_head = 0, round_heads = 0;
  Spans spans = {};
  bool summarising = false;

  /// [boundary, head, direction, value and then key, key]. Each is the affine map of the span that
  /// leads to the boundary: first its offset, and then its linear part.
  float* summaries = nullptr;
  float2* parameter_sums = nullptr;  // [stretch, value head, channel]: of dt_bias and A_log.

  explicit Round(const Inputs& in)
      : Inputs(in),
        padded_keys(std::bit_ceil<unsigned>(greater(in.key_size, kSlab))),
        padded_values(greater<int>(ceil_div(in.value_size, kSlab), 1) * kSlab) {}

  explicit Round(const Forward& pass) : Round(static_cast<const Inputs&>(pass)) {
    out = pass.out, final_state = pass.final_state, in_place = pass.in_place;
  }

  explicit Round(const Backward& pass) : Round(static_cast<const Inputs&>(pass)) {
    grads = pass.grads, backward = true;
  }

  POLYKERN_INLINE int key_tiles() const { return padded_keys / kTile; }
  POLYKERN_INLINE int value_tiles() const { return padded_values / kTile; }
  POLYKERN_INLINE int directions() const { return backward ? 2 : 1; }

  void take_summaries(Workspace& workspace) {
    summaries = workspace.take<float>(spans.boundaries * round_heads * summaries_each() *
                                      (padded_values + padded_keys) * padded_keys);
  }

  __device__ __forceinline__ StateView summary(int64_t boundary, int head, int direction) const {
    const int rows = padded_values + padded_keys;
    const int64_t index =
        (boundary * round_heads + (head - first_head)) * summaries_each() + direction;
    return {summaries + index * (rows * padded_keys), 1, padded_keys, padded_keys, rows};
  }

  /// A pool's last span overwrites what its first one starts from, so `compose` copies that here.
  __device__ __forceinline__ StateView copy_of_start(const Leg& leg, int head) const {
    return summary(leg.first_boundary + 1, head, kReverse);
  }

  __device__ __forceinline__ StateView view(const Strided<4>& states, int64_t sequence,
                                            int head) const {
    const int64_t row = state_row(sequence);
    if (!states || row < 0) return {};
    return {states.at<float>(row, head, 0, 0), states.strides[2], states.strides[3], key_size,
            value_size};
  }

  /// What a sequence's scan starts from.
  __device__ __forceinline__ StateView given(int64_t sequence, int head, int direction) const {
    return view(direction == kForward ? initial_state : grads.final_state, sequence, head);
  }

  __device__ __forceinline__ StateView entry_of(const Leg& leg, int head, Direction way,
                                                bool summarising) const {
    if (leg.has_boundary(way)) {
      return summarising ? StateView{} : summary(leg.boundary(way), head, way);
    }
    if (in_place && leg.count > 1 && !summarising) return copy_of_start(leg, head);
    return given(leg.sequence, head, way);
  }

  __device__ __forceinline__ StateView exit_of(const Leg& leg, int head, Direction way,
                                               bool summarising) const {
    if (summarising) return summary(leg.boundary(!way), head, way);
    if (leg.has_boundary(!way)) return {};
    return view(way == kForward ? final_state : grads.initial_state, leg.sequence, head);
  }

 private:
  POLYKERN_INLINE int summaries_each() const { return backward || in_place ? 2 : 1; }
};

/// The chunks of a span, in the order of the turns that take them.
template <int Chunk = kChunk>
struct Course {
  int64_t begin;
  int chunks, last_tokens;
  bool ahead;

  __device__ __forceinline__ Course(const Span& steps, bool ahead)
      : begin(steps.begin),
        chunks(ceil_div(steps.end - steps.begin, Chunk)),
        last_tokens((steps.end - steps.begin - 1) % Chunk + 1),
        ahead(ahead) {}

  __device__ __forceinline__ int chunk_at(int turn) const {
    return ahead ? turn : chunks - 1 - turn;
  }
  __device__ __forceinline__ int64_t step_at(int turn) const {
    return begin + int64_t{chunk_at(turn)} * Chunk;
  }
  __device__ __forceinline__ int tokens_at(int turn) const {
    return chunk_at(turn) + 1 == chunks ? last_tokens : Chunk;
  }
};

/// Where a channel's decay lies, so that those of a lane's columns in a tile are together.
__device__ __forceinline__ int decay_place(int channel) {
  return (channel & ~14) | (channel & 6) << 1 | (channel & 8) >> 2;
}

/// Returns `number % count`, and leaves the quotient in `number`.
__device__ __forceinline__ int split_off(uint32_t& number, uint32_t count) {
  const uint32_t whole = number;
  number /= count;
  return whole - number * count;
}

/// Calls `body` with the padded key size as a constant.
template <class Body>
void with_key_size(const Round& round, const Body& body) {
  if (round.padded_keys == 64) return body(std::integral_constant<int, 64>{});
  if (round.padded_keys == 128) return body(std::integral_constant<int, 128>{});
  body(std::integral_constant<int, 256>{});
}

/// Shares the query heads out between `parts` rounds, which take turns with the rest of the
/// workspace. `run(round, workspace)` takes a round's memory, and queues it unless that counts.
template <class Job, class Run>
void run_rounds(const Job& whole, int64_t parts, Workspace& workspace, const Run& run) {
  const Workspace shared = workspace;
  parts = lesser<int64_t>(parts, whole.heads);
  for (int64_t part = 0; part < parts; ++part) {
    Job round = whole;
    round.first_head = whole.heads * part / parts * whole.group;
    round.round_heads = whole.heads * (part + 1) / parts * whole.group - round.first_head;
    Workspace own = shared;
    run(round, own);
    if (own.bytes_needed() > workspace.bytes_needed()) workspace = own;
  }
}

/// No round needs much more than this.
constexpr int64_t kMostRoundBytes = int64_t{4} << 30;

/// Turns the spans' summaries into the states at their boundaries.
void compose(const Context& context, const Round& round);

/// If there are spans, it first summarises and composes them.
template <class Job>
void scan_in_spans(const Context& context, Job job, void (*scan)(const Context&, const Job&)) {
  if (job.spans.boundaries) {
    job.summarising = true;
    scan(context, job);
    compose(context, job);
    job.summarising = false;
  }
  scan(context, job);
}

/// Adds up `parameter_sums`, which has `width` channels for so many stretches, or for as many as
/// `counted` holds.
void sum_parameters(const Context& context, const Round& round, int width, int64_t stretches,
                    const uint32_t* counted = nullptr);

}  // namespace polykern::kda

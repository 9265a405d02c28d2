// Before the float16 kernels, `survey` finds the magnitudes that set their units: 32 lanes take one
// chunk of one head, or 16 rows of a state. After them, `judge` marks the heads that need float32.
#include "gpu/wave.cuh"
#include "ops/kda/gpu/chunks.cuh"

namespace polykern::kda {
namespace {

constexpr int kTeams = 8;

__device__ __forceinline__ void raise_to(uint32_t& peak, uint32_t bits) {
  if (tile_lane() == 0 && bits) atomicMax(&peak, bits);
}

/// Over a chunk of a 16-bit tensor with aligned rows.
__device__ __forceinline__ uint32_t largest_in(const Strided<4>& tensor, const Piece& chunk,
                                               int head, int size) {
  constexpr int kAcross = 8, kDown = kTileLanes / kAcross;
  const uint16_t* first = tensor.at<uint16_t>(chunk.row, chunk.begin, head, 0);
  uint32_t largest = 0;
#pragma unroll 2
  for (int column = tile_lane() % kAcross * 8; column < size; column += kAcross * 8) {
    uint4 pieces[kChunk / kDown];
#pragma unroll
    for (int i = 0; i < kChunk / kDown; ++i) {
      const int token = lesser(i * kDown + tile_lane() / kAcross, chunk.tokens - 1);
      pieces[i] = *reinterpret_cast<const uint4*>(first + token * tensor.strides[1] + column);
    }
#pragma unroll
    for (const uint4& piece : pieces) {
      const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (const uint32_t word : words) largest = greater(largest, greater(word << 1, word << 17));
    }
  }
  const uint32_t bits = team_max(largest) >> 17;
  return tensor.dtype == DType::bfloat16 ? bits << 16
                                         : magnitude_bits(to_float(float16_of_bits(bits)));
}

__global__ void __launch_bounds__(kTeams* kTileLanes)
    survey_tokens(const POLYKERN_GRID_CONSTANT Job job) {
  uint32_t slot = blockIdx.x * kTeams + tile_team();
  const int head = split_off(slot, job.value_heads);
  const Piece chunk = job.chunks.find(job, slot);
  if (chunk.tokens == 0) return;
  Survey& survey = job.survey(chunk.sequence, head);

  const int64_t step = chunk.begin + lesser(tile_lane(), chunk.tokens - 1);
  const AnyFloat beta(job.beta, job.beta.offset(chunk.row, step, head));
  const uint32_t value = largest_in(job.v, chunk, head, job.value_size);
  if (job.backward)
    raise_to(survey.grad_out, largest_in(job.grads.out, chunk, head, job.value_size));
  if (!job.l2norm) {
    raise_to(survey.query, largest_in(job.q, chunk, head / job.group, job.key_size));
    raise_to(survey.key, largest_in(job.k, chunk, head / job.group, job.key_size));
  }
  raise_to(survey.value, value);
  raise_to(survey.faintest_value, value ? ~value : 0);
  raise_to(survey.beta,
           team_max(magnitude_bits(activate_beta(job, beta.value(job.beta.dtype)).value)));
}

__device__ __forceinline__ uint32_t largest_in(const Job& job, const Strided<4>& states,
                                               int64_t sequence, int head, int first_key) {
  uint32_t largest = 0;
  for (int column = tile_lane(); states && column < job.value_size; column += kTileLanes) {
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      const int key = lesser(first_key + i, job.key_size - 1);
      largest = greater(largest, magnitude_bits(*states.at<float>(sequence, head, key, column)));
    }
  }
  return team_max(largest);
}

__global__ void __launch_bounds__(kTeams* kTileLanes)
    survey_states(const POLYKERN_GRID_CONSTANT Job job) {
  uint32_t sequence = blockIdx.x * kTeams + tile_team();
  const int first_key = split_off(sequence, job.key_tiles()) * kTile;
  const int head = split_off(sequence, job.value_heads);
  if (sequence >= job.sequences.count) return;
  Survey& survey = job.survey(sequence, head);
  raise_to(survey.state, largest_in(job, job.initial_state, sequence, head, first_key));
  raise_to(survey.grad_state, largest_in(job, job.grads.final_state, sequence, head, first_key));
}

struct Verdicts : Round {
  uint8_t* written_marks;
  int* written_any;
};

/// Past these limits, float16's rounding would show beside that of the inputs' own dtype.
__device__ bool needs_float32(const Round& round, int64_t sequence, int head) {
  const Survey& survey = round.survey(sequence, head);
  const Units units(round, survey);
  const float faintest = __uint_as_float(~survey.faintest_value) / units.value;
  if (survey.out_of_range || (survey.faintest_value && faintest < 0x1p-10f)) return true;

  const Span steps = round.span(sequence);
  const float whole = Survey::kOne * (steps.end - steps.begin);
  const bool coarse = round.q.dtype == DType::bfloat16;
  return survey.key_likeness > whole * (coarse ? 0.6f : 0.25f) ||
         (round.backward && survey.query_cancelled > whole * (coarse ? 0.99f : 0.95f));
}

__global__ void judge_heads(const POLYKERN_GRID_CONSTANT Verdicts round) {
  const int64_t index = thread_index();
  if (index >= round.sequences.count * round.heads) return;
  bool marked = false;
  for (int member = 0; member < round.group; ++member) {
    marked |= needs_float32(round, index / round.heads, index % round.heads * round.group + member);
  }
  round.written_marks[index] = marked;
  if (marked) atomicMax(round.written_any, 1);
}

}  // namespace

void survey(const Context& context, const Round& round) {
  const auto run = [&](void (*kernel)(Job), int64_t for_each_head) {
    const int64_t blocks = ceil_div(for_each_head * round.value_heads, kTeams);
    launch_job(context, kernel, round, blocks, kTeams * kTileLanes);
  };
  run(survey_tokens, round.chunks.count);
  if (round.initial_state || round.grads.final_state) {
    run(survey_states, round.sequences.count * round.key_tiles());
  }
}

void judge(const Context& context, const Round& round, uint8_t* marks, int* any_marked) {
  constexpr int kThreads = 128;
  launch(context, judge_heads, {ceil_div(round.sequences.count * round.heads, kThreads), kThreads},
         Verdicts{round, marks, any_marked});
}

}  // namespace polykern::kda

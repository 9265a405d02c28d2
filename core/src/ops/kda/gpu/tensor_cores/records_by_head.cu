// The decayed Gram matrices of a chunk with one gate a head. Such a gate commutes with the sum over
// channels, so a team takes one chunk of one key head, multiplies raw q and k once on tensor cores,
// and then decays the 16 x 16 results for each value head in turn.
#include "math/reductions.cuh"
#include "ops/kda/gpu/tensor_cores/grams.cuh"
#include "ops/kda/gpu/tensor_cores/head_gate.cuh"
#include "ops/kda/gpu/tensor_cores/records.cuh"

namespace polykern::kda::tensor_cores {
namespace {

constexpr int kThreads = kStretchChunks * kTileLanes, kResident = 4;

struct TeamMemory {
  ChunkDots dots;
  float squares[kChunk], decays[kChunk];
};

class ChunkGrams {
 public:
  __device__ __forceinline__ ChunkGrams(const Job& job, int64_t sequence, int64_t step, int tokens,
                                        TeamMemory& memory)
      : job_(job),
        row_(job.sequences.row_of(sequence)),
        step_(step),
        number_((step - job.span(sequence).begin) / kChunk),
        tokens_(tokens),
        memory_(memory) {}

  __device__ __forceinline__ void run(int key_head) const {
    const int token = tile_lane() % kChunk, reader = tile_lane() / kChunk;
    const int first = key_head * job_.group, end = first + job_.group;
    const int64_t step = step_ + lesser(token, tokens_ - 1);
    HeadGate next(job_, row_, step, first);
    multiply(key_head);
    float column[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) column[i] = memory_.dots.rows[reader][i][token];
    TokenTerms terms = {memory_.squares[token], memory_.dots.rows[kKeys][token][token]};

#pragma unroll 1
    for (int head = first; head < end; ++head) {
      const HeadGate gate = next;
      next = HeadGate(job_, row_, step, lesser(head + 1, end - 1));
      const float log_decay = token < tokens_ ? gate.with_slopes(job_).log_decay : 0;
      check_log_decay(job_, log_decay);
      if (reader == 0) memory_.decays[token] = ScalarMath::exp(log_decay);
      terms.raw_beta = gate.raw_beta(job_);
      terms.whole = Math::lasting_decay(wave_sum(log_decay, kChunk), number_);
      terms.since_start = terms.to_end = 1;
      sync_wave();
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float decay = memory_.decays[i];
        terms.since_start *= i <= token ? decay : 1, terms.to_end *= i > token ? decay : 1;
        memory_.dots.rows[reader][i][token] = column[i] * terms.to_end;
      }
      write_records(job_, head, job_.token_at(row_, step_), tokens_, memory_.dots, terms);
    }
  }

 private:
  __device__ __forceinline__ void multiply(int key_head) const {
    Accumulator dots[kReaders] = {}, squares = {};
    const TokenRows::Source queries(job_, job_.q, row_, step_, tokens_, key_head);
    const TokenRows::Source keys(job_, job_.k, row_, step_, tokens_, key_head);
#pragma unroll 1
    for (int first = 0; first < job_.key_size; first += 2 * kSlab) {
      const auto rows = [&](const TokenRows::Source& from, int i) {
        return TokenRows(from, 0, first + i * TokenRows::kChannels);
      };
      const TokenRows q[] = {rows(queries, 0), rows(queries, 1), rows(queries, 2),
                             rows(queries, 3)};
      const TokenRows k[] = {rows(keys, 0), rows(keys, 1), rows(keys, 2), rows(keys, 3)};
      with_input_type(job_, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          k[i].add_dots<T>(dots[kKeys], k[i]), q[i].add_dots<T>(dots[kQueries], k[i]);
          q[i].add_dots<T>(squares, q[i]);
        }
      });
    }
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader)
      dots[reader].store(FloatRows{memory_.dots.rows[reader][0], kChunk + 4});
    for_diagonal(squares, [&](int token, float sum) { memory_.squares[token] = sum; });
    sync_wave();
  }

  const Job& job_;
  const int64_t row_, step_;
  const uint32_t number_;
  const int tokens_;
  TeamMemory& memory_;
};

__global__ void __launch_bounds__(kThreads, kResident)
    chunk_records_by_head(const POLYKERN_GRID_CONSTANT Job job) {
  __shared__ TeamMemory memory[kStretchChunks];
  for_each_stretch(job, job.round_heads / job.group,
                   [&](const Stretch& stretch, uint32_t, int head) {
                     const int before = uniform_team() * kChunk;
                     if (before >= stretch.tokens) return;
                     ChunkGrams(job, stretch.sequence, stretch.step + before,
                                lesser(stretch.tokens - before, kChunk), memory[tile_team()])
                         .run(job.first_head / job.group + head);
                   });
}

}  // namespace

void records_by_head(const Context& context, const Job& job) {
  const int64_t blocks =
      job.schedule.blocks_for(Schedule::kStretches, job.round_heads / job.group, kResident);
  launch(context, chunk_records_by_head, {blocks, kThreads}, job);
}

}  // namespace polykern::kda::tensor_cores

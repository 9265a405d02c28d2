// The decayed Gram matrices of a turn with one gate a head. A warp multiplies one key head's raw q
// and k once on tensor cores, and then decays the results for each value head in turn.
#include "ops/kda/gpu/tensor_cores/grams.cuh"
#include "ops/kda/gpu/tensor_cores/head_gate.cuh"
#include "ops/kda/sm90/records.cuh"

namespace polykern::kda::sm90 {
namespace {

struct WarpMemory {
  TurnDots raw, decayed;
  float4 by_row[kTurn];
  float squares[kTurn], decays[kTurn];
};

#if POLYKERN_HOPPER
template <int Size>
class TurnGrams {
 public:
  __device__ __forceinline__ TurnGrams(const Job& job, int64_t sequence, int64_t step, int tokens)
      : job_(job),
        row_(job.sequences.row_of(sequence)),
        step_(step),
        number_((step - job.span(sequence).begin) / kTurn),
        tokens_(tokens),
        memory_(dynamic_shared<WarpMemory>()[tile_team()]) {}

  __device__ __forceinline__ void run(int key_head) const {
    const int token = tile_lane(), first = key_head * job_.group, end = first + job_.group;
    const int64_t step = step_ + lesser(token, tokens_ - 1);
    // The registers hold only part of the rows at a time.
#pragma unroll
    for (int half = 0; half < Size; half += kSlab) {
      prefetch(job_.q.at<BFloat16>(row_, step, key_head, half));
      prefetch(job_.k.at<BFloat16>(row_, step, key_head, half));
    }
    HeadGate next(job_, row_, step, first);
    multiply(key_head);
    TokenTerms terms = {memory_.squares[token], memory_.raw[kKeys].rows[token][token]};
#pragma unroll 1
    for (int head = first; head < end; ++head) {
      const HeadGate gate = next;
      next = HeadGate(job_, row_, step, lesser(head + 1, end - 1));
      const float log_decay = token < tokens_ ? gate.with_slopes(job_).log_decay : 0;
      check_log_decay(job_, log_decay);
      memory_.decays[token] = ScalarMath::exp(log_decay);
      const RunningSums logs = running_sums<kTurn>(log_decay);
      terms.raw_beta = gate.raw_beta(job_);
      terms.since_start = ScalarMath::exp(logs.before + log_decay);
      terms.to_end = ScalarMath::exp(logs.after);
      terms.whole = Math::lasting_decay(logs.whole, number_);
      sync_wave();
      decay_row();
      write_record(job_, head, job_.token_at(row_, step_), tokens_, memory_.decayed, memory_.by_row,
                   terms);
    }
  }

 private:
  __device__ __forceinline__ void decay_row() const {
    const int token = tile_lane();
    float decay = 1;
#pragma unroll
    for (int first = kTurn - 4; first >= 0; first -= 4) {
      float steps[4], dots[kReaders][4];
      load_pairs<4>(memory_.decays + first, steps);
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader)
        load_pairs<4>(memory_.raw[reader].at(token, first), dots[reader]);
#pragma unroll
      for (int j = 3; j >= 0; --j) {
        dots[kKeys][j] *= decay, dots[kQueries][j] *= decay;
        if (first + j <= token) decay *= steps[j];
      }
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader)
        store_pairs<4>(memory_.decayed[reader].at(token, first), dots[reader]);
    }
  }

  __device__ __forceinline__ void multiply(int key_head) const {
    constexpr int kGroups = Size / TokenRows::kChannels;
    const TokenRows::Source queries(job_, job_.q, row_, step_, tokens_, key_head);
    const TokenRows::Source keys(job_, job_.k, row_, step_, tokens_, key_head);
    TokenRows q[kTurnTiles][kGroups], k[kTurnTiles][kGroups];
#pragma unroll
    for (int n = 0; n < kTurnTiles * kGroups; ++n) {
      const int tile = n / kGroups, group = n % kGroups;
      q[tile][group] = {queries, tile * kTile, group * TokenRows::kChannels};
      k[tile][group] = {keys, tile * kTile, group * TokenRows::kChannels};
    }
    const auto product = [](const TokenRows(&left)[kGroups], const TokenRows(&right)[kGroups]) {
      Accumulator sum = {};
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        left[group].template add_dots<BFloat16>(sum, right[group]);
      return sum;
    };
#pragma unroll
    for (int i = 0; i < kTurnTiles; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        product(k[i], k[j]).store(memory_.raw[kKeys], i * kTile, j * kTile);
        product(q[i], k[j]).store(memory_.raw[kQueries], i * kTile, j * kTile);
      }
      for_diagonal(product(q[i], q[i]),
                   [&](int token, float sum) { memory_.squares[i * kTile + token] = sum; });
    }
    sync_wave();
  }

  const Job& job_;
  const int64_t row_, step_;
  const uint32_t number_;
  const int tokens_;
  WarpMemory& memory_;
};
#endif

template <int Size>
__global__ void __launch_bounds__(kWarpsByHead* kTileLanes, 1)
    turn_records_by_head(const POLYKERN_GRID_CONSTANT Job job) {
#if POLYKERN_HOPPER
  __builtin_assume(job.key_size == Size);
  job.order.start();
  for (uint32_t round = 0;;) {
    const Turn turn(job, round);
    if (turn.tokens == 0) return;
    TurnGrams<Size>(job, turn.sequence, turn.step, turn.tokens)
        .run(job.first_head / job.group + turn.head);
    job.order.report(round);
  }
#endif
}

}  // namespace

void records_by_head(const Context& context, const Job& job) {
  const auto kernel =
      job.key_size == kSlab ? turn_records_by_head<kSlab> : turn_records_by_head<kMostSize>;
  launch(context, kernel, job.order.grid(sizeof(WarpMemory)), job);
}

}  // namespace polykern::kda::sm90

// The backward pass's sums over values, for one stretch of one value head. With S the state before
// the stretch and G its gradient after it, they are the GEMMs
//
//   dQ = S dO^T    dK = S U^T    dW = G E^T    dP = dO E^T    dA = U E^T    through = diag(S G^T)
//
// Each team takes 16 key channels of the first three, and some of the ten pairs of chunks of the
// next two. A lane's two rows of a tile are neighbouring channels. Values come 16 at a time.
#pragma once

#include "ops/kda/gpu/tensor_cores/grams.cuh"
#include "ops/kda/gpu/tensor_cores/records.cuh"

namespace polykern::kda::tensor_cores {

/// The pairs of a reading chunk and a writing one that is not later, by rows.
constexpr int kPairs = kStretchChunks * (kStretchChunks + 1) / 2;
POLYKERN_INLINE constexpr int pair_of(int reader, int writer) {
  return reader * (reader + 1) / 2 + writer;
}
struct Pair {
  int number, reader, writer;

  __device__ __forceinline__ explicit Pair(int number)
      : number(number),
        reader((number >= 1) + (number >= 3) + (number >= 6)),
        writer(number - pair_of(reader, 0)) {}
};

/// What turns the sums into the gradients of raw q and k, before the decays and the norms' own.
struct alignas(16) TokenScales {
  float by_reader[kReaders], by_writer, beta_slope;
};

struct StretchScales {
  TokenScales tokens[kStretch];
  float betas[kStretch];
  float squared_norms[kReaders][kStretch];
};

/// One stretch of one value head.
struct Item : Stretch {
  int64_t row, token;
  int head;

  __device__ __forceinline__ Item(const Job& job, const Stretch& stretch, int head)
      : Stretch(stretch),
        row(job.sequences.row_of(sequence)),
        token(job.token_at(row, step)),
        head(head) {}

  /// Null at the sequence's ends, where the caller's states serve.
  __device__ __forceinline__ const Checkpoint* checkpoint(const Job& job, int direction) const {
    if (direction == kForward ? first : last) return nullptr;
    return job.checkpoint(head, token + direction * kStretch, direction);
  }
};

template <int Keys>
struct ContractionMemory {
  /// The high and low parts of each are side by side.
  static constexpr int kGradOut = 0, kGradResidual = 2 * kTile, kResidual = 4 * kTile;

  struct Stage {
    Padded<BFloat16, kStretch, 6 * kTile> values;
    Checkpoint checkpoints[kDirections][2][Keys / kTile];
  };
  static constexpr int kStages = clamped<int>((kSharedBytes - (8 << 10)) / sizeof(Stage), 1, 3);

  Stage stages[kStages];
};

template <int Keys>
class Contraction {
  using Memory = ContractionMemory<Keys>;
  using Stage = typename Memory::Stage;
  static constexpr int kStages = Memory::kStages;

 public:
  static constexpr int kTeams = Keys / kTile, kThreads = kTeams * kTileLanes;
  static constexpr int kOwnPairs = ceil_div(kPairs, kTeams);

  /// [reader or writer, chunk], with a row for each channel and a column for each token.
  Accumulator reads[kReaders][kStretchChunks] = {}, writes[kStretchChunks] = {};
  Accumulator dots[kOwnPairs][kReaders] = {};
  Accumulator through = {};

  /// It starts the first copies.
  __device__ __forceinline__ Contraction(const Job& job, const Item& item, Memory& memory)
      : job_(job), item_(item), memory_(memory) {
#pragma unroll 1
    for (int turn = 0; turn < kStages - 1; ++turn) fetch(turn, turn);
  }

  /// Calls `body(pair, its place in dots)` for this team's pairs.
  template <class Body>
  __device__ __forceinline__ static void for_each_pair(const Body& body) {
#pragma unroll
    for (int i = 0; i < kOwnPairs; ++i) {
      const int number = i * kTeams + tile_team();
      if (number < kPairs) body(Pair(number), i);
    }
  }

  /// One thread calls this for each of the 64 tokens, before `run`.
  __device__ __forceinline__ TokenScales set_scales(int token, StretchScales& to) const {
    float2 norms = {};
    Math::Sigmoid beta = {};
    if (token < item_.tokens) {
      norms = job_.norms[job_.entry(item_.head, item_.token + token)];
      beta = activate_beta(
          job_, load_any(job_.beta, job_.beta.offset(item_.row, item_.step + token, item_.head)));
    }
    to.betas[token] = beta.value;
    to.squared_norms[kQueries][token] = norms.x * norms.x;
    to.squared_norms[kKeys][token] = norms.y * norms.y;
    const float write = beta.value * norms.y;
    return to.tokens[token] = {{-write, norms.x * float(job_.scale)}, write, beta.slope};
  }

  /// The block is in step afterwards, and the memory is free.
  __device__ __forceinline__ void run(const StretchScales& scales) {
#pragma unroll 1
    for (int turn = 0, stage = 0; turn * kTile < job_.value_size; ++turn) {
      if constexpr (kStages == 1) {
        __syncthreads();
        fetch(turn, 0);
      }
      wait_for_copies<greater(kStages - 2, 0)>();
      if (!job_.is_bfloat16()) split_grad_out(memory_.stages[stage]);
      __syncthreads();
      if constexpr (kStages > 1) fetch(turn + kStages - 1, (stage ? stage : kStages) - 1);
      add_values(memory_.stages[stage]);
      write_grad_v(memory_.stages[stage], turn, scales.betas);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    __syncthreads();
  }

  /// Beta's gradient is the diagonal of dA.
  __device__ __forceinline__ void write_grad_beta(const TokenScales* scales) const {
    for_each_pair([&](const Pair& pair, int i) {
      if (pair.reader != pair.writer) return;
      for_diagonal(dots[i][kKeys], [&](int row, float sum) {
        const int token = pair.reader * kChunk + row;
        const Strided<4>& to = job_.grads.beta;
        if (token >= item_.tokens) return;
        store_any(to, to.offset(item_.row, item_.step + token, item_.head, 0),
                  sum * scales[token].beta_slope);
      });
    });
  }

  __device__ __forceinline__ void scale_sums(const TokenScales* scales) {
#pragma unroll
    for (int n = 0; n < kStretchChunks * 4; ++n) {
      const int chunk = n / 4, i = n % 2 + n / 2 % 2 * 4;
      const TokenScales own = scales[chunk * kChunk + tile_column(i)];
#pragma unroll
      for (int half = 0; half < 4; half += 2) {
        reads[kKeys][chunk].x[i + half] *= own.by_reader[kKeys];
        reads[kQueries][chunk].x[i + half] *= own.by_reader[kQueries];
        writes[chunk].x[i + half] *= own.by_writer;
      }
    }
  }

  __device__ __forceinline__ static void scale_dots(Accumulator (&tiles)[kReaders],
                                                    const Pair& pair, const TokenScales* scales) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const TokenScales& reader = scales[pair.reader * kChunk + tile_row(i)];
      const float writer = scales[pair.writer * kChunk + tile_column(i)].by_writer;
#pragma unroll
      for (int which = 0; which < kReaders; ++which)
        tiles[which].x[i] = tiles[which].x[i] * writer * reader.by_reader[which];
    }
  }

  /// This lane's term of `through` for its two channels. The four lanes of a row have one in all.
  __device__ __forceinline__ void through_terms(float (&terms)[2]) const {
    terms[0] = terms[1] = 0;
    int half = 0;
    for_diagonal(through, [&](int, float sum) { terms[half++] = sum; });
  }

  /// Asks the cache for what the main loop will read.
  __device__ __forceinline__ static void prefetch_values(const Job& job, const Item& item) {
    const int kStride = job.tune[3] ? job.tune[3] : 64;
    const auto range = [&](const void* from, int bytes) {
      for (int offset = threadIdx.x * kStride; offset < bytes; offset += kThreads * kStride)
        prefetch(static_cast<const char*>(from) + offset);
    };
#pragma unroll
    for (int direction = 0; direction < kDirections; ++direction) {
      if (const Checkpoint* from = item.checkpoint(job, direction))
        range(from, job.value_tiles() * job.checkpoint_parts() * kTeams * sizeof *from);
      const int token = threadIdx.x % kStretch;
      for (int tile = threadIdx.x / kStretch; token < item.tokens && tile < job.value_tiles();
           tile += kThreads / kStretch) {
        const Residual* from = job.residual(item.head, item.token + token, direction, tile);
        prefetch(from->high);
        if (kStride == 32) prefetch(from->low);
      }
    }
    prefetch_rows(job, job.grads.out, item, item.head, job.value_size);
  }

  __device__ __forceinline__ static void prefetch_rows(const Job& job, const Strided<4>& tensor,
                                                       const Item& item, int head, int size) {
    const int kStride = job.tune[3] ? job.tune[3] : 64;
    constexpr int kAcross = kThreads / kStretch;
    const int token = threadIdx.x / kAcross, bytes = tensor.dtype == DType::float32 ? 4 : 2;
    if (token >= item.tokens) return;
    const char* row = static_cast<const char*>(tensor.data) +
                      tensor.offset(item.row, item.step + token, head, 0) * bytes;
    for (int offset = threadIdx.x % kAcross * kStride; offset < size * bytes;
         offset += kAcross * kStride)
      prefetch(row + offset);
  }

 private:
  /// Calls `body(token, column)` for this thread's share of 64 rows of `Pieces` pieces.
  template <int Pieces, class Body>
  __device__ __forceinline__ static void for_each_piece(const Body& body) {
#pragma unroll
    for (int first = 0; first < kStretch * Pieces; first += kThreads) {
      const int piece = first + threadIdx.x;
      if (kThreads <= kStretch * Pieces || piece < kStretch * Pieces)
        body(piece / Pieces, piece % Pieces * 8);
    }
  }

  __device__ __forceinline__ void fetch(int turn, int into) const {
    if (turn * kTile < job_.value_size) {
      Stage& stage = memory_.stages[into];
      for_each_piece<2>([&](int token, int column) {
        const int value = turn * kTile + column;
        start_copy(stage.values.at(token, Memory::kGradOut + column),
                   job_.grads.out.at<uint16_t>(item_.row, item_.step + token, item_.head, value),
                   token < item_.tokens && value < job_.value_size);
      });
#pragma unroll
      for (int direction = 0; direction < kDirections; ++direction) {
        const Residual* from = job_.residual(item_.head, item_.token, direction, turn);
        const int place = direction == kForward ? Memory::kResidual : Memory::kGradResidual;
        for_each_piece<4>([&](int token, int column) {
          start_copy(stage.values.at(token, place + column),
                     reinterpret_cast<const uint16_t*>(from + token) + column,
                     token < item_.tokens);
        });
        fetch_checkpoint(stage.checkpoints[direction], direction, turn);
      }
    }
    group_copies();
  }

  __device__ __forceinline__ void fetch_checkpoint(Checkpoint (&to)[2][kTeams], int direction,
                                                   int turn) const {
    const int team = tile_team(), lane = tile_lane(), parts = job_.checkpoint_parts();
    if (const Checkpoint* from = item_.checkpoint(job_, direction)) {
      from += turn * parts * kTeams + team;
      start_copy(to[0][team].lanes + lane, from->lanes + lane);
      if (parts == 2) start_copy(to[1][team].lanes + lane, from[kTeams].lanes + lane);
      return;
    }
    const StateView state = job_.given(item_.sequence, item_.head, direction);
#pragma unroll 1
    for (int n = 0; n < 4; ++n) {
      const int key = team * kTile + tile_column(n % 2 + n / 2 * 4);
      const int value = turn * kTile + 2 * tile_row(0);
      const float *first = state.at(key, value), *second = state.at(key, value + 1);
      split_pair(first ? *first : 0, second ? *second : 0, (&to[0][team].lanes[lane].x)[n],
                 (&to[1][team].lanes[lane].x)[n]);
    }
  }

  /// Each thread takes the pieces of float16 that it fetched.
  __device__ __forceinline__ static void split_grad_out(Stage& stage) {
    for_each_piece<2>([&](int token, int column) {
      float row[8];
      BFloat16* piece = stage.values.at(token, Memory::kGradOut + column);
      load_pairs<8>(reinterpret_cast<Float16*>(piece), row);
      write_split_row(reinterpret_cast<uint4*>(piece), row);
    });
  }

  /// The gradient of v is beta U.
  __device__ __forceinline__ void write_grad_v(Stage& stage, int turn, const float* betas) const {
    // Those teams have the fewest pairs.
    const int piece = kThreads - 1 - threadIdx.x, token = piece / 2, column = piece % 2 * 8;
    const int value = turn * kTile + column;
    if (token >= item_.tokens || value >= job_.value_size) return;
    float high[8], low[8];
    load_pairs<8>(stage.values.at(token, Memory::kGradResidual + column), high);
    load_pairs<8>(stage.values.at(token, Memory::kGradResidual + kTile + column), low);
#pragma unroll
    for (int i = 0; i < 8; ++i) high[i] = (high[i] + low[i]) * betas[token];
    uint32_t words[4];
    pack_pairs(job_.is_bfloat16(), high, words);
    *reinterpret_cast<uint4*>(job_.grads.v.at<uint16_t>(item_.row, item_.step + token, item_.head,
                                                        value)) = {words[0], words[1], words[2],
                                                                   words[3]};
  }

  /// As the left side of a product, with a row for each channel.
  __device__ __forceinline__ static Part transposed(const Checkpoint& from) {
    const int pair = tile_row(0);
    const uint2* own = reinterpret_cast<const uint2*>(from.lanes + tile_lane() % 4 * 4 + pair % 4);
    const uint2 left = own[pair / 4], right = own[pair / 4 + kTileLanes];
    return {{left.x, left.y, right.x, right.y}};
  }
  __device__ __forceinline__ static Part as_right(const Part& rows) {
    return {{rows.words[0], rows.words[2], rows.words[1], rows.words[3]}};
  }

  __device__ __forceinline__ void add_values(Stage& stage) {
    const auto right = [&](int chunk, int column) {
      return Part::load<Read::transposed, true>(stage.values, chunk * kChunk, column);
    };
    const auto both = [&](int chunk, int column) {
      return SplitTile{right(chunk, column), right(chunk, column + kTile)};
    };
    const auto left = [&](int chunk, int column) {
      return Part::load<Read::plain>(stage.values, chunk * kChunk, column);
    };
    const Part state = transposed(stage.checkpoints[kForward][0][tile_team()]);
    const Part grad = transposed(stage.checkpoints[kReverse][0][tile_team()]);
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      multiply_add(reads[kQueries][chunk], state, right(chunk, Memory::kGradOut));
      multiply_add(reads[kKeys][chunk], state, both(chunk, Memory::kGradResidual));
      multiply_add(writes[chunk], grad, both(chunk, Memory::kResidual));
    }
    multiply_add(through, state, as_right(grad));
    for_each_pair([&](const Pair& pair, int i) {
      const SplitTile residual = both(pair.writer, Memory::kResidual);
      multiply_add(dots[i][kQueries], left(pair.reader, Memory::kGradOut), residual);
      multiply_add(
          dots[i][kKeys],
          SplitTile::load<Read::plain>(stage.values, pair.reader * kChunk, Memory::kGradResidual),
          residual);
    });
    if (job_.is_bfloat16()) return;

    const Part state_low = transposed(stage.checkpoints[kForward][1][tile_team()]);
    const Part grad_low = transposed(stage.checkpoints[kReverse][1][tile_team()]);
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      multiply_add(reads[kQueries][chunk], state, right(chunk, Memory::kGradOut + kTile));
      multiply_add(reads[kQueries][chunk], state_low, right(chunk, Memory::kGradOut));
      multiply_add(reads[kKeys][chunk], state_low, right(chunk, Memory::kGradResidual));
      multiply_add(writes[chunk], grad_low, right(chunk, Memory::kResidual));
    }
    multiply_add(through, state_low, as_right(grad)), multiply_add(through, state, as_right(grad_low));
    for_each_pair([&](const Pair& pair, int i) {
      multiply_add(dots[i][kQueries], left(pair.reader, Memory::kGradOut + kTile),
                   right(pair.writer, Memory::kResidual));
    });
  }

  const Job& job_;
  const Item& item_;
  Memory& memory_;
};

}  // namespace polykern::kda::tensor_cores

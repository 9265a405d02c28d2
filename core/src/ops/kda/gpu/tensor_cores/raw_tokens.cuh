// Brings a team q, k and the log decays of one chunk, in a sweep of 32 channels. Lane 8s + c gets
// step s, which is four tokens, in the channels from 4c on.
#pragma once

#include <numbers>

#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::tensor_cores {

constexpr int kSweep = 32, kStep = 4;
/// [token of the step, channel]
using Quad = float[kStep][4];

__device__ __forceinline__ int own_step() { return tile_lane() / 8; }
__device__ __forceinline__ int own_channel() { return tile_lane() % 8 * 4; }

/// Turns raw gates into base-2 logarithms of their decays.
template <int Channels>
class Gates {
 public:
  Gates() = default;
  __device__ __forceinline__ Gates(const Inputs& in, const GateParameters<Channels>& parameters)
      : rate_(parameters.rate(in)) {
#pragma unroll
    for (int c = 0; c < Channels; ++c) bias_[c] = parameters.bias(in, c);
  }

  __device__ __forceinline__ Gates(float rate, const float* biases) : rate_(rate) {
    load_pairs<Channels>(biases, bias_);
  }

  __device__ __forceinline__ Gates<1> of_channel(int c) const {
    static_assert(Channels == 2);
    const float bias = c ? bias_[1] : bias_[0];
    return {rate_, &bias};
  }

  template <KdaGate Gate>
  __device__ __forceinline__ Math::Gated with_slopes(const Inputs& in, float raw, int c) const {
    return Math::gate<Gate>(raw + bias_[c], rate_, in.lower_bound);
  }

  template <KdaGate Gate>
  __device__ __forceinline__ float log2_decay(const Inputs& in, float raw, int c) const {
    constexpr float kLog2e = std::numbers::log2e_v<float>;
    if constexpr (Gate == kKdaGateLog) {
      return raw * kLog2e;
    } else if constexpr (Gate == kKdaGateSigmoid) {
      const float odds = fast_exp2((raw + bias_[c]) * (rate_ * -kLog2e));
      return fast_reciprocal(1 + odds) * (float(in.lower_bound) * kLog2e);
    } else {
      return Math::softplus(raw + bias_[c]) * (rate_ * -kLog2e);
    }
  }

 private:
  float rate_, bias_[Channels];
};

/// A lane's token i lies at [i][lane], so that reads meet no bank conflicts.
struct RawSweep {
  uint2 q[kStep][kTileLanes], k[kStep][kTileLanes];
  union {
    uint2 narrow[kStep][kTileLanes];
    float4 wide[kStep][kTileLanes];
  } g;

  __device__ __forceinline__ static void read(const uint2 (&from)[kStep][kTileLanes], DType dtype,
                                              Quad& to) {
    uint32_t words[2 * kStep];
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const uint2 both = from[i][tile_lane()];
      words[2 * i] = both.x, words[2 * i + 1] = both.y;
    }
    unpack_pairs(dtype == DType::bfloat16, words, &to[0][0]);
  }

  /// Steps past the chunk's `tokens` don't decay.
  template <bool Checks>
  __device__ __forceinline__ void read_log2_decays(const Inputs& in, const Gates<4>& gates,
                                                   int tokens, Quad& to) const {
    if (in.g.dtype == DType::float32) {
#pragma unroll
      for (int i = 0; i < kStep; ++i) load_pairs<4>(&g.wide[i][tile_lane()].x, to[i]);
    } else {
      read(g.narrow, in.g.dtype, to);
    }
    with_gate(in.gate, [&](auto gate) {
      float greatest = 0;
#pragma unroll
      for (int n = 0; n < 4 * kStep; ++n) {
        greatest = fmaxf(greatest, to[n / 4][n % 4]);
        to[n / 4][n % 4] = gates.template log2_decay<gate()>(in, to[n / 4][n % 4], n % 4);
      }
      if constexpr (Checks && gate() == kKdaGateLog) check_log_decay(in, greatest);
    });
    if (tokens == kChunk) return;
#pragma unroll
    for (int n = 0; n < 4 * kStep; ++n) {
      if (own_step() * kStep + n / 4 >= tokens) to[n / 4][n % 4] = 0;
    }
  }
};

/// This lane's share of the copies of one tensor into sweeps.
class SweepSource {
 public:
  /// From the chunk that starts at `step`, and from `channel` on.
  __device__ __forceinline__ SweepSource(const Strided<4>& tensor, int64_t row, int64_t step,
                                         int head, int channel = 0, bool wide = false)
      : bytes_(wide ? 4 : 2),
        token_(wide ? tile_lane() / 8 * kStep : tile_lane() / 4 % 4 * kStep + tile_lane() / 16),
        channel_(channel + (wide ? tile_lane() % 8 * 4 : tile_lane() % 4 * 8)),
        pitch_(pitch_of(tensor, bytes_)),
        from_(static_cast<const char*>(tensor.data) +
              tensor.offset(row, step + token_, head, channel_) * bytes_) {}

  /// Zeros stand past `tokens`, and past the last key. A `Whole` sweep has none of those.
  template <bool Whole = false>
  __device__ __forceinline__ void fetch(const Inputs& in, void* to, int channel, int tokens) const {
    const int left = Whole ? kChunk : channel + channel_ < in.key_size ? tokens - token_ : 0;
    const char* from = moved(from_, channel, bytes_);
    uint4* own = static_cast<uint4*>(to) + tile_lane();
    if (bytes_ == 2) {
      start_copy(own, from, left > 0),
          start_copy(own + kTileLanes, moved(from, 2, pitch_), left > 2);
      return;
    }
#pragma unroll
    for (int i = 0; i < kStep; ++i)
      start_copy(own + i * kTileLanes, moved(from, i, pitch_), left > i);
  }

  __device__ __forceinline__ void move(int steps) { from_ = moved(from_, steps, pitch_); }

 private:
  const int bytes_, token_, channel_;
  const int pitch_;
  const char* from_;
};

}  // namespace polykern::kda::tensor_cores

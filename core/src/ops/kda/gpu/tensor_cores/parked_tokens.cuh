// A stretch of raw k, q and g, of which each thread fetches and keeps its own words. They come in
// groups of 16, one for each tensor. In float32, each channel of g takes a group.
#pragma once

#include "ops/kda/gpu/tensor_cores/channel_pairs.cuh"
#include "ops/kda/gpu/tensor_cores/gradient_blocks.cuh"

namespace polykern::kda::tensor_cores {

constexpr int kGateGroup = kReaders;

template <int Keys>
class ParkedTokens {
  using Lanes = ChannelPairs<Keys, Holding::chunk>;

 public:
  static constexpr int kGroups = kReaders + 2;

  __device__ __forceinline__ ParkedTokens(const Job& job, const Item& item, void* shared)
      : job_(job), item_(item), parked_(shared) {}

  __device__ __forceinline__ void fetch() {
    using Narrow = typename Lanes::template Words<uint32_t>;
    constexpr int kGates = kGateGroup * kChunk;
    const int query_head = item_.head / job_.group;
    Narrow(job_, job_.k, item_, query_head).park(parked_, kKeys * kChunk);
    Narrow(job_, job_.q, item_, query_head).park(parked_, kQueries * kChunk);
    if (!has_wide_gates()) return Narrow(job_, job_.g, item_, item_.head).park(parked_, kGates);
    const typename Lanes::template Words<float2> gates(job_, job_.g, item_, item_.head);
    gates.park(parked_, kGates, 0), gates.park(parked_, kGates + kChunk, 1);
  }
  __device__ __forceinline__ static void wait() { group_copies(), wait_for_copies<0>(); }

  __device__ __forceinline__ void get(int group, uint32_t (&words)[kChunk]) {
    // An index that is not a constant would put variables in local memory.
#pragma unroll
    for (int each = 0; each <= kGateGroup; ++each) {
      if (each == group) parked_.get(each * kChunk, words, kChunk);
    }
  }
  __device__ __forceinline__ void get_wide_gates(int c, float (&to)[kChunk]) {
    c ? parked_.get((kGateGroup + 1) * kChunk, to, kChunk)
      : parked_.get(kGateGroup * kChunk, to, kChunk);
  }

  __device__ __forceinline__ void write_gates(const ChannelPair& grads) const {
    if (!has_wide_gates()) return Lanes::store(job_, job_.grads.g, item_, item_.head, grads);
    float2 floats[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t) floats[t] = {grads[t][0], grads[t][1]};
    typename Lanes::template Words<float2>(job_, job_.grads.g, item_, item_.head).store(floats);
  }
  __device__ __forceinline__ void write_readers(const ChannelPair (&grads)[kReaders]) const {
    Lanes::store(job_, job_.grads.k, item_, item_.head / job_.group, grads[kKeys]);
    Lanes::store(job_, job_.grads.q, item_, item_.head / job_.group, grads[kQueries]);
  }

 private:
  __device__ __forceinline__ bool has_wide_gates() const { return job_.g.dtype == DType::float32; }

  const Job& job_;
  const Item item_;
  Parked<kGroups, Contraction<Keys>::kThreads, POLYKERN_HOPPER && Keys <= 128> parked_;
};

}  // namespace polykern::kda::tensor_cores

// gradients_by_channel.cuh for bfloat16 heads of 128, with a whole stretch in shared memory.
#include "ops/kda/gpu/tensor_cores/gradients_by_channel.cuh"
#include "ops/kda/sm90/whole_contraction.cuh"

namespace polykern::kda::tensor_cores {
namespace {

/// Like `ParkedTokens`, but whole rows move 16 bytes at a time, and the gradients leave the same
/// way. A team's part of a row changes places by the row's chunk, which spreads them over the
/// banks.
class TokenTable {
  static constexpr int kThreads = WholeContraction::kThreads, kRowWords = kWholeSize / 2;

 public:
  static constexpr int kGroups = kReaders + 2;

  __device__ __forceinline__ TokenTable(const Job& job, const Item& item, void* shared)
      : job_(job), item_(item), words_(static_cast<uint32_t*>(shared)) {}

  __device__ __forceinline__ void fetch() const {
    const auto copy = [](uint4* own, uint4* global, bool inside) {
      start_copy(own, global, inside);
    };
    for_each_piece(kKeys, job_.k, copy), for_each_piece(kQueries, job_.q, copy);
    for_each_gate_piece(job_.g, copy);
  }
  /// The contraction has waited.
  __device__ __forceinline__ static void wait() {}

  __device__ __forceinline__ void get(int group, uint32_t (&words)[kChunk]) const {
#pragma unroll
    for (int t = 0; t < kChunk; ++t) words[t] = own_words<1>(group)[t * kRowWords];
  }
  __device__ __forceinline__ void get_wide_gates(int c, float (&to)[kChunk]) const {
#pragma unroll
    for (int t = 0; t < kChunk; ++t)
      to[t] = __uint_as_float(own_words<2>(kGateGroup)[2 * t * kRowWords + c]);
  }

  /// The whole block calls these two.
  __device__ __forceinline__ void write_gates(const ChannelPair& grads) const {
    if (job_.g.dtype == DType::float32) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t)
        store_pairs<2>(reinterpret_cast<float*>(own_words<2>(kGateGroup)) + 2 * t * kRowWords,
                       grads[t]);
    } else {
      put(kGateGroup, job_.g.dtype, grads);
    }
    __syncthreads();
    for_each_gate_piece(job_.grads.g, store_piece);
  }
  __device__ __forceinline__ void write_readers(const ChannelPair (&grads)[kReaders]) const {
    put(kKeys, DType::bfloat16, grads[kKeys]), put(kQueries, DType::bfloat16, grads[kQueries]);
    __syncthreads();
    for_each_piece(kKeys, job_.grads.k, store_piece);
    for_each_piece(kQueries, job_.grads.q, store_piece);
  }

 private:
  __device__ __forceinline__ static void store_piece(uint4* own, uint4* global, bool inside) {
    if (inside) *global = *own;
  }

  /// A pair of channels takes `Width` words.
  template <int Width>
  __device__ __forceinline__ uint32_t* own_words(int group) const {
    const int chunk = tile_lane() % 4;
    return words_ + group * kStretch * kRowWords +
           Width * (chunk * kChunk * kRowWords + (tile_team() ^ chunk) * 8 + tile_row(0));
  }

  __device__ __forceinline__ void put(int group, DType dtype, const ChannelPair& from) const {
    uint32_t words[kChunk];
    pack_pairs(dtype == DType::bfloat16, &from[0][0], words);
#pragma unroll
    for (int t = 0; t < kChunk; ++t) own_words<1>(group)[t * kRowWords] = words[t];
  }

  /// Calls `body(in shared memory, in the tensor, whether that is inside)` for this thread's.
  template <int Width = 1, class Body>
  __device__ __forceinline__ void for_each_piece(int group, const Strided<4>& tensor,
                                                 const Body& body) const {
    constexpr int kAcross = 16 * Width, kDown = kThreads / kAcross;
    const int top = threadIdx.x / kAcross, piece = threadIdx.x % kAcross;
    const int head = group == kGateGroup ? item_.head : item_.head / job_.group;
    uint4* const first =
        piece +
        reinterpret_cast<uint4*>(static_cast<char*>(tensor.data) +
                                 tensor.offset(item_.row, item_.step + top, head, 0) * 2 * Width);
    uint4* const own =
        reinterpret_cast<uint4*>(words_ + group * kStretch * kRowWords) + top * kAcross;
#pragma unroll 1
    for (int row = 0; row < kStretch; row += kDown) {
      body(own + row * kAcross + (piece ^ row / kChunk * 2 * Width),
           moved(first, row, pitch_of(tensor, 2 * Width)), top + row < item_.tokens);
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_gate_piece(const Strided<4>& tensor,
                                                      const Body& body) const {
    job_.g.dtype == DType::float32 ? for_each_piece<2>(kGateGroup, tensor, body)
                                   : for_each_piece<1>(kGateGroup, tensor, body);
  }

  const Job& job_;
  const Item item_;
  uint32_t* const words_;
};

}  // namespace

void start_whole_gradients_by_channel(const Context& context, const Job& job) {
  launch_gradients_by_channel<WholeContraction, TokenTable>(context, job);
}

}  // namespace polykern::kda::tensor_cores

// The online softmax. A row of a block's threads takes a row of logits, in runs that are aligned in
// memory wherever the row starts. For the gradients it passes over them again from the end, which
// is what the caches still hold.
#include "ops/cross_entropy/gpu/softmax.cuh"

#include <cfloat>

#include "gpu/runs.cuh"
#include "gpu/runtime/launch.cuh"
#include "math/reductions.cuh"
#include "math/scalar_math.cuh"

namespace polykern::cross_entropy {
namespace {

using namespace gpu;
using math::ScalarMath;

constexpr int kMostLanes = 512, kBatch = 4;

struct Work : Softmax {
  Parameter shift;
  float scale, cap;
};

/// `Plain` logits have no bias, cap or smoothing.
template <class T, bool Plain>
class Row {
 public:
  static constexpr int kSize = kRunSize<T>;
  using Word = typename WordOf<sizeof(T)>::type;
  using Values = float[kSize];

  __device__ __forceinline__ Row(const Work& work, int64_t row, bool active)
      : work_(work), from_(work.logits.at<T>(row)), classes_(work.logits.size) {
    early_ = work.logits.stride() == 1 ? reinterpret_cast<uintptr_t>(from_) % 16 / sizeof(T) : 0;
    runs_ = active ? ceil_div(classes_ + early_, kSize) : 0;
    centers_ =
        work.centers ? work.centers + row * (work.logits.pitch() / gemm::kCenterSpan) : nullptr;
  }

  /// Calls `body(column, z, slopes, whole)` for each of this thread's runs, with -inf outside the
  /// row. `whole` is a constant, which is true in the loop that does nearly all the work.
  template <bool Backwards, class Body>
  __device__ __forceinline__ void for_each_run(const Body& body) const {
    const auto center_of = [&](int column) {
      return centers_ ? centers_[uint32_t(column) / gemm::kCenterSpan] : 0;
    };
    const auto visit = [&](int column, const Run<T>& run, float center, auto whole) {
      Values z, slopes;
      run.unpack(z), transform(column, center, z, slopes, whole);
      body(column, z, slopes, whole);
    };
    const int lanes = blockDim.x, head = early_ > 0;
    const int wholes =
        runs_ && work_.logits.stride() == 1 ? greater((classes_ + early_) / kSize - head, 0) : 0;
    const int batches = (wholes + kBatch * lanes - 1) / (kBatch * lanes);
    for (int nth = 0; nth < batches; ++nth) {
      const int batch = Backwards ? batches - 1 - nth : nth,
                first = batch * kBatch * lanes + threadIdx.x;
      const auto column_of = [&](int i) { return (head + first + i * lanes) * kSize - early_; };
      Run<T> runs[kBatch];
      float centers[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * lanes >= wholes) continue;
        runs[i].packs[0].word = *reinterpret_cast<const uint4*>(from_ + column_of(i));
        centers[i] = center_of(column_of(i));
      }
      if (!Backwards && threadIdx.x % 2 == 0) {
#pragma unroll
        for (int i = kBatch; i < 2 * kBatch; ++i) {
          if (first + i * lanes < wholes) prefetch(from_ + column_of(i));
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * lanes >= wholes) continue;
        visit(column_of(i), runs[i], centers[i], std::true_type{});
      }
    }
#pragma unroll 1
    for (int nth = threadIdx.x; nth < runs_ - wholes; nth += lanes) {
      const int column = (nth < head ? nth : nth + wholes) * kSize - early_;
      Run<T> run;
      run.packs[0].word = gather(from_, work_.logits.stride(), column, classes_);
      visit(column, run, center_of(column), std::false_type{});
    }
  }

  __device__ __forceinline__ bool is_aligned_alike(const T* row) const {
    return work_.grads.stride() == 1 && reinterpret_cast<uintptr_t>(row - early_) % 16 == 0;
  }

  __device__ __forceinline__ void store(T* row, int column, const Values& values,
                                        bool at_once) const {
    const uint4 piece = Run<T>::of(values, {}).packs[0].word;
    if (at_once) return store_streaming(reinterpret_cast<uint4*>(row + column), piece);
    scatter(row, work_.grads.stride(), column, classes_, piece);
  }

  __device__ __forceinline__ void zero(T* row) const {
    for (int column = threadIdx.x * kSize - early_; column < classes_; column += blockDim.x * kSize)
      store(row, column, {}, is_whole(column) && is_aligned_alike(row));
  }

  __device__ __forceinline__ bool is_inside(int column) const {
    return uint32_t(column) < uint32_t(classes_);
  }

 private:
  __device__ __forceinline__ bool is_whole(int column) const {
    return column >= 0 && column + kSize <= classes_;
  }

  __device__ __forceinline__ void transform(int column, float center, Values& z, Values& slopes,
                                            bool whole) const {
    Values bias = {};
    if (!Plain && work_.shift && whole) {
      work_.shift.read<T>(column, bias);
    } else if (!Plain && work_.shift) {
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        bias[i] = load_any(work_.bias, work_.bias.offset(lesser(column + i, classes_ - 1)));
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      z[i] = Plain ? fmaf(z[i], work_.scale, center * work_.scale)
                   : (z[i] + center + bias[i]) * work_.scale;
      slopes[i] = 1;
      if (!Plain && work_.cap != 0) {
        const float bounded = tanhf(z[i] * fast_reciprocal(work_.cap));
        z[i] = bounded * work_.cap, slopes[i] = 1 - bounded * bounded;
      }
    }
    if (whole) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) z[i] = is_inside(column + i) ? z[i] : -INFINITY;
  }

  __device__ POLYKERN_NOINLINE static uint4 gather(const T* row, int64_t stride, int column,
                                                   int classes) {
    Word words[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      words[i] = reinterpret_cast<const Word*>(row)[clamped(column + i, 0, classes - 1) * stride];
    uint4 piece;
    memcpy(&piece, words, sizeof piece);
    return piece;
  }

  __device__ POLYKERN_NOINLINE static void scatter(T* row, int64_t stride, int column, int classes,
                                                   uint4 piece) {
    Word words[kSize];
    memcpy(words, &piece, sizeof piece);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (uint32_t(column + i) < uint32_t(classes))
        reinterpret_cast<Word*>(row)[(column + i) * stride] = words[i];
    }
  }

  const Work& work_;
  const T* from_;
  const float* centers_;
  int classes_, early_, runs_;  // The first run starts `early_` elements before the row.
};

template <class T, bool Plain>
__global__ void __launch_bounds__(kMostLanes, 2)
    softmax_kernel(const POLYKERN_GRID_CONSTANT Work work) {
  using Own = Row<T, Plain>;
  constexpr int kSize = Own::kSize;
  if (!work.needed.holds()) return;
  const Tokens& tokens = work.tokens;
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.y + threadIdx.y,
                place = lesser(wanted, work.logits.count - 1), classes = work.logits.size;
  const bool present =
      wanted == place && (!tokens.listed || work.first + place < tokens.survey->count);
  const int64_t token = tokens.listed && present ? tokens.listed[work.first + place] : place;
  const int64_t given = present ? tokens.label(token) : tokens.ignore_index;
  const bool counts = given != tokens.ignore_index,
             is_bad = counts && (given < 0 || given >= classes);
  if (is_bad) tokens.faults.report(Fault::label, given);
  const int label = is_bad ? -2 * kSize : given;
  const Own row(work, place, counts);

  float own_top = -FLT_MAX,
        sums[3] = {};  // Of the exponentials, the label's logit, and all logits.
  row.template for_each_run<false>(
      [&](int column, const typename Own::Values& z, const auto&, bool whole) {
        float top = own_top;
#pragma unroll
        for (const float value : z) top = fmaxf(top, value);
        sums[0] *= ScalarMath::exp(own_top - top), own_top = top;
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          sums[0] += ScalarMath::exp(z[i] - top);
          if (!Plain && (whole || row.is_inside(column + i))) sums[2] += z[i];
        }
        if (uint32_t(label - column) >= kSize) return;
#pragma unroll
        for (int i = 0; i < kSize; ++i) sums[1] = column + i == label ? z[i] : sums[1];
      });
  RowReducer reducer;
  float top[] = {own_top};
  reducer.reduce(top, [](float a, float b) { return fmaxf(a, b); });
  sums[0] *= ScalarMath::exp(own_top - top[0]);
  reducer.sum(sums);
  const float log_sum = logf(sums[0]);
  if (counts && work.losses && threadIdx.x == 0)
    *work.losses.at<float>(token) =
        is_bad ? NAN : tokens.loss(top[0], log_sum, sums[1], sums[2] - top[0] * classes, classes);

  if (!work.grads || wanted != place) return;
  T* grads = work.grads.at<T>(place);
  if (!counts) return row.zero(grads);
  const float factor = tokens.weight_of<Access>(token) *
                       (tokens.listed ? work.headroom : tokens.common_factor<Access>());
  const float share = factor * (1 + 2 * float(tokens.z_loss) * (top[0] + log_sum)) / sums[0];
  const float even = factor * float(tokens.smoothing) / classes,
              chosen = factor * float(1 - tokens.smoothing);
  const bool aligned = row.is_aligned_alike(grads);
  row.template for_each_run<true>(
      [&](int column, typename Own::Values& z, const auto& slopes, bool whole) {
#pragma unroll
        for (float& value : z) value = ScalarMath::exp(value - top[0]) * share - even;
        if (uint32_t(label - column) < kSize) {
#pragma unroll
          for (int i = 0; i < kSize; ++i) z[i] -= column + i == label ? chosen : 0;
        }
#pragma unroll
        for (int i = 0; i < kSize; ++i) z[i] *= slopes[i];
        row.store(grads, column, z, whole && aligned);
      });
}

}  // namespace

void softmax_gpu(const Softmax& pass, const Context& context) {
  const Tokens& tokens = pass.tokens;
  const bool plain = !pass.bias && tokens.softcap == 0 && tokens.smoothing == 0;
  const int64_t least = 4 * kMostLanes;
  if (plain && pass.centers && tokens.logit_scale > 0 && pass.logits.size >= least)
    return softmax_centered(pass, context);
  with_float_type(pass.logits.dtype(), [&]<class T>(T) {
    const dim3 block =
        RowReducer::block_for(ceil_div(pass.logits.size, 2 * kBatch * kRunSize<T>), kMostLanes);
    launch(context, plain ? softmax_kernel<T, true> : softmax_kernel<T, false>,
           {ceil_div(pass.logits.count, block.y), block},
           Work{pass, pass.bias, float(tokens.logit_scale), float(tokens.softcap)});
  });
}

}  // namespace polykern::cross_entropy

// The losses' small steps on a GPU. One block surveys or sums all the tokens, and a thread copies
// one run of a row.
#include "gemm/gpu/staging.cuh"
#include "gpu/divisor.cuh"
#include "gpu/runs.cuh"
#include "math/reductions.cuh"
#include "ops/cross_entropy/gpu/softmax.cuh"

namespace polykern::cross_entropy {
namespace {

using namespace gpu;

constexpr int kSurveyors = 1024, kThreads = 256;

/// Each thread takes a few neighbouring tokens of each tile.
__global__ void __launch_bounds__(kSurveyors)
    survey_tokens(const POLYKERN_GRID_CONSTANT Tokens tokens) {
  constexpr int kEach = 4;
  __shared__ int of_tile;
  int64_t count = 0;
  float largest[1] = {};
  for (int64_t tile = 0; tile < tokens.labels.count; tile += kEach * kSurveyors) {
    const int64_t first = tile + threadIdx.x * kEach;
    bool counts[kEach];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      own += counts[i] =
          tokens.label(lesser(first + i, tokens.labels.count - 1)) != tokens.ignore_index &&
          first + i < tokens.labels.count;
    const int before = sum_before(own);
    if (threadIdx.x == kSurveyors - 1) of_tile = before + own;
    int64_t place = count + before;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (tokens.listed && first + i < tokens.labels.count)
        tokens.places[first + i] = counts[i] ? place : -1;
      if (tokens.listed && counts[i]) tokens.listed[place++] = first + i;
      if (tokens.has_own_grads() && counts[i])
        largest[0] =
            fmaxf(largest[0],
                  fabsf(load_any(tokens.grad_loss.elements, tokens.grad_loss.offset(first + i))));
    }
    __syncthreads();
    count += of_tile;
  }
  RowReducer().reduce(largest, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) *tokens.survey = {count, largest[0] > 0 ? largest[0] : 1};
}

struct Reducing {
  Tokens tokens;
  RowsView losses;
  float* loss;
};

__global__ void __launch_bounds__(kSurveyors)
    reduce_losses(const POLYKERN_GRID_CONSTANT Reducing work) {
  __shared__ double of_waves[2][kSurveyors / kWaveSize];
  const Tokens& tokens = work.tokens;
  double sums[2] = {};  // Of the losses, and of the tokens.
#pragma unroll 4
  for (int64_t token = threadIdx.x; token < work.losses.count; token += kSurveyors) {
    float& loss = *work.losses.at<float>(token);
    if (tokens.label(token) == tokens.ignore_index) {
      loss = 0;
    } else {
      sums[0] += loss, sums[1] += 1;
    }
  }
  for (int i = 0; i < 2; ++i) {
    sums[i] = wave_sum(sums[i]);
    if (lane_index() == 0) of_waves[i][wave_index()] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x > 0 || tokens.reduction == Reduction::none) return;
  for (int wave = 1; wave < kSurveyors / kWaveSize; ++wave)
    sums[0] += of_waves[0][wave], sums[1] += of_waves[1][wave];
  *work.loss = tokens.reduction == Reduction::mean && sums[1] > 0 ? sums[0] / sums[1] : sums[0];
}

template <class Pass>
struct Copy : Pass {
  WideDivisor runs;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    gather_runs(const POLYKERN_GRID_CONSTANT Copy<Gather> work) {
  int64_t row = thread_index();
  const int64_t column = work.runs.split_off(row) * kRunSize<T>, place = work.first + row;
  if (row >= work.to.count) return;
  Run<T> run{};
  if (place < work.tokens.survey->count)
    run = Run<T>::load(work.from.elements, work.from.offset(work.tokens.listed[place]), column);
  run.store(work.to.elements, work.to.offset(row), column);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    finish_runs(const POLYKERN_GRID_CONSTANT Copy<Finish> work) {
  constexpr int kSize = kRunSize<T>;
  int64_t row = thread_index();
  const int64_t column = work.runs.split_off(row) * kSize;
  if (row >= work.grad.count) return;
  const int64_t source = work.by_token ? work.tokens.places[row] : row;
  float values[kSize] = {};
  if (source >= 0) {
    Run<std::conditional_t<kIsAny<T>, T, float>, kSize>::load(work.early.elements,
                                                              work.early.offset(source), column)
        .unpack(values);
    const float factor = float(work.tokens.common_factor<Access>()) / work.headroom;
#pragma unroll
    for (float& value : values) value *= factor;
  }
  store_run<T>(work.grad.elements, work.grad.offset(row), column, values);
}

/// Calls `body(T, grid, runs)` for a copy between these.
template <class Body>
void with_runs(const RowsView& from, const RowsView& to, const Body& body) {
  const int size = 16 / size_of(to.dtype());
  with_run_type(to.dtype(), has_whole_runs(from, size) && has_whole_runs(to, size),
                [&]<class T>(T) {
                  const int64_t runs = to.size / kRunSize<T>;
                  body(T{}, Grid{ceil_div(to.count * runs, kThreads), kThreads}, WideDivisor(runs));
                });
}

void survey(const Tokens& tokens, const Context& context) {
  launch(context, survey_tokens, {1, kSurveyors}, tokens);
}

void reduce(const Tokens& tokens, const RowsView& losses, const Strided<1>& loss,
            const Context& context) {
  launch(context, reduce_losses, {1, kSurveyors},
         Reducing{tokens, losses, static_cast<float*>(loss.data)});
}

void gather(const Gather& pass, const Context& context) {
  with_runs(pass.from, pass.to, [&]<class T>(T, const Grid& grid, const WideDivisor& runs) {
    launch(context, gather_runs<T>, grid, Copy<Gather>{pass, runs});
  });
}

void finish(const Finish& pass, const Context& context) {
  with_runs(pass.early, pass.grad, [&]<class T>(T, const Grid& grid, const WideDivisor& runs) {
    launch(context, finish_runs<T>, grid, Copy<Finish>{pass, runs});
  });
}

void zero(const RowsView& rows, const Context& context) {
  if (rows)
    fill_bytes(context, rows.elements.data, 0, rows.count * rows.size * size_of(rows.dtype()));
}

RowsView stage_weight(const RowsView& weight, const Context& context, Workspace& workspace) {
  return gemm::stage({weight}, false, false, context, workspace);
}

}  // namespace

const Steps& portable_steps() {
  static const Steps steps{survey,
                           softmax_gpu,
                           reduce,
                           gather,
                           finish,
                           zero,
                           gemm::multiply_floats_portable,
                           math::sum_columns_gpu,
                           stage_weight,
                           [] { return greater(multiprocessor_count() / 2, 2); },
                           &pivot_steps()};
  return steps;
}

}  // namespace polykern::cross_entropy

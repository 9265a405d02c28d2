// A crew's movers. They describe each task, fetch its operands and then its tokens, and write its
// gradients. Only the checkpoints bypass them. They never wait for a copy, so one task's are in
// flight while they describe the next.
#pragma once

#include "ops/kda/sm90/crew.cuh"

namespace polykern::kda::sm90 {

#if POLYKERN_HOPPER
/// `Gate` has the `Order` of the operands' rows, and moves what is its own.
template <class Gate>
class Mover {
  static constexpr int kSize = Gate::kSize;
  using Crew = sm90::Crew<kSize>;
  using Memory = CrewMemory<Gate>;
  using OperandPieces = RowPieces<typename Gate::Order, Crew::kMovers, kSize / 8>;
  using TokenPieces = RowPieces<StretchOrder, Crew::kMovers, kSize / 8>;

 public:
  __device__ __forceinline__ Mover(const Job& job, Memory& memory)
      : job_(job), memory_(memory), item_(crew()) {}

  /// The header is made in the longer of the two waits for the computers.
  __device__ __forceinline__ void run() {
    constexpr int kLag = Crew::kDotsReplaceOperands ? 0 : 1;
    bool goes_on = true;
#pragma unroll 1
    for (uint32_t fill = 0;; ++fill) {
      const bool found = thread() < kStretch && goes_on && describe_next(fill);
      if (kLag && fill > 0) {
        swap_tokens(fill - 1, goes_on);
        if (!goes_on) break;
      }
      goes_on = Crew::any_mover(found);
      fetch_operands(fill, goes_on);
      if (!kLag) {
        swap_tokens(fill, goes_on);
        if (!goes_on) break;
      }
    }
  }

 private:
  __device__ __forceinline__ static int thread() { return threadIdx.x % Crew::kMovers; }
  __device__ __forceinline__ static int crew() { return Crew::of_mover() * gridDim.x + blockIdx.x; }
  __device__ __forceinline__ const Task& task(uint32_t fill) const {
    return memory_.header(fill).task;
  }
  template <class Pieces>
  __device__ __forceinline__ static BFloat16* own_piece(Matrix<kStretch, kSize>& rows) {
    return rows.at(Pieces::row(), 8 * Pieces::piece());
  }
  __device__ __forceinline__ static void publish(hopper::Pipeline<1>& pipeline, uint32_t fill) {
    hopper::arrive_after_copies(pipeline.full_barrier(fill));
    hopper::arrive(pipeline.full_barrier(fill));
  }

  /// Crews stride through the stretches of query heads, and take each value head of those. After
  /// the last, a task of no tokens stops the computers.
  __device__ __forceinline__ bool describe_next(uint32_t fill) {
    const int heads = job_.round_heads / job_.group;
#pragma unroll 1
    while (item_ < job_.schedule.count(Schedule::kStretches) * heads) {
      uint32_t number = item_;
      const int member = member_;
      const int head = job_.first_head + split_off(number, heads) * job_.group + member;
      if (++member_ == job_.group) member_ = 0, item_ += Crew::kCount * gridDim.x;
      const Item item(job_, job_.schedule.stretch(job_, number), head);
      float2* const sums =
          job_.parameter_sums + (int64_t{number} * job_.value_heads + head) * Gate::kParameters;
      if (item.tokens > 0) return describe(item, sums, member, memory_.header(fill)), true;
      for (int i = thread(); job_.parameter_sums && i < Gate::kParameters; i += kStretch)
        sums[i] = {};
    }
    if (thread() == 0) memory_.header(fill).task.tokens = 0;
    return false;
  }

  __device__ __forceinline__ void describe(const Item& item, float2* sums, int member,
                                           typename Gate::Header& to) const {
    const int token = thread(), nearest = lesser(token, item.tokens - 1);
    const float2 norms = {*job_.factor(item.head, kQueryNorm, item.token + nearest),
                          *job_.factor(item.head, kKeyNorm, item.token + nearest)};
    const AnyFloat beta(job_.beta, job_.beta.offset(item.row, item.step + nearest, item.head));
    const typename Gate::Describer describer(job_, item, token);
    Task& task = to.task;
    if (const int direction = token; direction < kDirections) {
      Checkpoint* own = item.checkpoint(job_, direction);
      task.given[direction] = !own && job_.given(item.sequence, item.head, direction).data;
      if (task.given[direction])
        own = job_.spare_checkpoints + (crew() * kDirections + direction) * job_.checkpoints_each();
      task.checkpoints[direction] = own;
    }
    if (token == 0) {
      task.row = item.row, task.step = item.step, task.parameter_sums = sums;
      task.grad_v = job_.grads.v.at<BFloat16>(item.row, item.step, item.head, 0);
      task.parts = job_.part(item.head, kForward, 0, item.token);
      task.sequence = item.sequence, task.head = item.head, task.tokens = item.tokens;
      task.first = member == 0, task.last = member + 1 == job_.group;
    }
    const bool present = token < item.tokens;
    to.scales.set(job_, token, present ? norms : float2{},
                  present ? activate_beta(job_, beta.value(job_.beta.dtype)) : Math::Sigmoid{});
    describer.write(job_, token, present, to);
  }

  __device__ __forceinline__ void fetch_operands(uint32_t fill, bool goes_on) const {
    const Task& task = this->task(fill);
    memory_.operands_pipeline.producer_acquire(fill);
    if (goes_on) {
      const Strided<4>& grad_out = job_.grads.out;
      OperandPieces::fetch(own_piece<OperandPieces>(memory_.operands.grad_out),
                           OperandPieces::in(grad_out, task.row, task.step, task.head),
                           pitch_of(grad_out), task.tokens);
      fetch_residuals(task);
    }
    publish(memory_.operands_pipeline, fill);
    if (Crew::kDotsReplaceOperands && goes_on) prefetch_checkpoints(job_, task, thread());
  }

  __device__ __forceinline__ void fetch_residuals(const Task& task) const {
    const int tokens = task.tokens;
    // A panel's row has two tiles, and each two warps take a panel at a time.
    constexpr int kAtOnce = Crew::kMovers / kStretch;
    const int piece = thread() % 8, row = thread() / 8 % 8, panel = thread() / kStretch;
    const auto* from =
        reinterpret_cast<const char*>(task.parts + (2 * panel + piece / 4) * job_.tokens());
    BFloat16* to = memory_.operands.residuals[kForward].at(row, panel * kSlab + 8 * piece);
#pragma unroll 1
    for (int first = 0; first < kDirections * Crew::kWarps / 2; first += kAtOnce) {
#pragma unroll
      for (int down = 0; down < kStretch; down += 8) {
        const uint32_t token = Gate::Order::token(row) + Gate::Order::token(down);
        start_copy(to + down * kSlab, from + 16 * (4 * token + (piece ^ token / 8) % 4),
                   int(token) < tokens);
      }
      from += 2 * kAtOnce * job_.tokens() * sizeof(Residual), to += kAtOnce * kStretch * kSlab;
    }
  }

  /// Waits for the last task's gradients, and swaps them for this one's tokens, if it has any.
  __device__ __forceinline__ void swap_tokens(uint32_t fill, bool goes_on) const {
    memory_.tokens_pipeline.producer_acquire(fill);
    if (fill > 0) store(task(fill - 1));
    const Task& task = this->task(fill);
#pragma unroll 1
    for (int which = 0; which < (goes_on && task.first ? kReaders : 0); ++which) {
      const Strided<4>& from = which == kKeys ? job_.k : job_.q;
      TokenPieces::fetch(own_piece<TokenPieces>(memory_.tokens[which]),
                         TokenPieces::in(from, task.row, task.step, task.head / job_.group),
                         pitch_of(from), task.tokens);
    }
    if (goes_on) Gate::fetch(job_, task, memory_.own);
    if (fill > 0)
      Gate::write_sums(job_, memory_.header(fill - 1), memory_.own, thread() / kTileLanes);
    if (goes_on) publish(memory_.tokens_pipeline, fill);
  }

  __device__ __forceinline__ void store(const Task& task) const {
#pragma unroll 1
    for (int which = 0; which < (task.last ? kReaders : 0); ++which) {
      const Strided<4>& to = which == kKeys ? job_.grads.k : job_.grads.q;
      TokenPieces::store(own_piece<TokenPieces>(memory_.tokens[which]),
                         TokenPieces::in(to, task.row, task.step, task.head / job_.group),
                         pitch_of(to), task.tokens);
    }
    Gate::store(job_, task, memory_.own);
  }

  const Job& job_;
  Memory& memory_;
  uint32_t item_;
  int member_ = 0;
};
#endif

}  // namespace polykern::kda::sm90

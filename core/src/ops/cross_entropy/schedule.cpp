// The fused linear and cross-entropy loss takes the tokens that are not ignored a chunk at a time.
// One GEMM gives their logits, the softmax overwrites those with their gradients, and two more
// GEMMs give the gradients of x and the weight in float32. Only the device knows how many tokens
// count, so every chunk is queued, and those past the last token do nothing.
//
// Where it can, a chunk first tries the softmax about pivots, and the device skips the ordinary one
// if that succeeds.
#include "ops/cross_entropy/schedule.h"

namespace polykern::cross_entropy {
namespace {

constexpr int64_t kLogitBytes = int64_t{5} << 28, kGemmTile = 256;

DType wide_dtype(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

/// float16 would lose small probabilities without it.
float headroom_for(DType dtype) { return dtype == DType::float16 ? 1024 : 1; }

RowsView take_matrix(Workspace& workspace, DType dtype, int64_t count, int64_t size,
                     int64_t multiple = 1) {
  const int64_t pitch = ceil_div(size, multiple) * multiple;
  return {workspace.take<char>(count * pitch * size_of(dtype)), dtype, count, size, pitch};
}

RowsView some_rows(const RowsView& rows, int64_t first, int64_t count) {
  return {static_cast<char*>(rows.elements.data) + rows.offset(first) * size_of(rows.dtype()),
          rows.dtype(), count, rows.size, rows.pitch()};
}

Tokens tokens_of(const LossInputs& op, const TensorView& grad_loss, bool listed,
                 const Faults& faults, Workspace& workspace) {
  Tokens tokens{RowsView::column(op.labels),
                RowsView::column(grad_loss),
                op.ignore_index,
                Reduction{op.reduction},
                op.label_smoothing,
                op.softcap,
                op.logit_scale,
                op.z_loss};
  tokens.survey = workspace.take<Survey>(1), tokens.faults = faults;
  if (listed) {
    tokens.listed = workspace.take<int64_t>(tokens.labels.count);
    tokens.places = workspace.take<int64_t>(tokens.labels.count);
  }
  return tokens;
}

RowsView losses_of(const Tokens& tokens, const TensorView& loss, Workspace& workspace) {
  return tokens.reduction == Reduction::none
             ? RowsView::column(loss)
             : take_matrix(workspace, loss.dtype, tokens.labels.count, 1);
}

/// The most rows whose logits fit. They may take as much as the weight does, since its gradient
/// will. On a GPU, up to half as many if x's gradient then takes fewer
/// waves of tiles.
int64_t chunk_rows(int64_t tokens, int64_t row_bytes, int64_t width, int tiles_at_once) {
  const int64_t most = clamped<int64_t>(greater(kLogitBytes / row_bytes, width) / kGemmTile, 2,
                                        tiles_at_once > 1 ? 24 : 4);
  const int64_t down = ceil_div(tokens, kGemmTile), across = ceil_div(width, kGemmTile);
  int64_t best = most, least_cost = INT64_MAX;
  for (int64_t tall = most; 2 * tall >= most; --tall) {
    const int64_t waves = down / tall * ceil_div(tall * across, tiles_at_once) +
                          ceil_div(down % tall * across, tiles_at_once);
    // Each chunk also passes once over the weight's gradient.
    const int64_t cost = waves * tiles_at_once + ceil_div(down, tall) * across;
    if (cost < least_cost) best = tall, least_cost = cost;
  }
  return lesser(best * kGemmTile, tokens);
}

struct Early {
  RowsView x, weight, bias;
};

bool can_pivot(const LinearLossInputs& op) {
  return op.x.dtype == DType::bfloat16 && !op.bias && op.softcap == 0 && op.label_smoothing == 0 &&
         op.z_loss == 0;
}

/// Fills whichever of `losses` and `early` are there.
void run_chunks(const Steps& steps, const LinearLossInputs& op, const Tokens& tokens,
                const RowsView& losses, const Early& early, const Context& context,
                Workspace& workspace) {
  const RowsView x(op.x);
  const bool on_cpu = context.device.device_type == kDLCPU, counting = workspace.counting();
  if (!counting) {
    // Skipped chunks leave their rows unwritten.
    steps.zero(early.x, context);
    if (x.count == 0) steps.zero(early.weight, context), steps.zero(early.bias, context);
  }
  if (x.count == 0) return;

  const RowsView weight = steps.stage(RowsView(op.weight), context, workspace);
  const DType dtype = on_cpu ? wide_dtype(x.dtype()) : x.dtype();
  const int64_t classes = weight.count,
                padded = ceil_div(classes, gemm::kCenterSpan) * gemm::kCenterSpan;
  const int64_t chunk = chunk_rows(x.count, padded * size_of(dtype), x.size, steps.tiles_at_once());
  const RowsView gathered = take_matrix(workspace, x.dtype(), chunk, x.size, 8),
                 all_logits = take_matrix(workspace, dtype, chunk, padded);
  float* centers =
      size_of(dtype) == 2 ? workspace.take<float>(chunk * padded / gemm::kCenterSpan) : nullptr;
  const PivotSteps* const pivoting = can_pivot(op) ? steps.pivoted : nullptr;
  auto* const pivots = workspace.take<gemm::Pivot>(pivoting ? chunk : 0);
  auto* const factors = workspace.take<float>(pivoting ? chunk : 0);
  auto* const overflowed = workspace.take<int64_t>(pivoting ? 1 : 0);
  const bool has_grads = early.x || early.weight || early.bias;

  // Every chunk reuses the GEMMs' workspace. The last one may need another, for being shorter.
  const Workspace before = workspace;
  for (int64_t first = 0; first < x.count; first += chunk) {
    if (counting && first > 0 && first + chunk < x.count) continue;
    int64_t count = lesser(chunk, x.count - first);
    if (on_cpu && !counting)
      count = clamped<int64_t>(tokens.survey->count - first, first == 0, count);
    if (count == 0) break;
    const Condition needed = first ? Condition{&tokens.survey->count, first} : Condition{};
    const auto multiply = [&](const gemm::Gemm& pass) {
      Workspace own = before;
      steps.multiply(pass, context, own);
      if (own.bytes_needed() > workspace.bytes_needed()) workspace = own;
    };

    const RowsView rows = some_rows(gathered, 0, count), stored = some_rows(all_logits, 0, count);
    RowsView logits = stored;
    logits.size = classes;
    if (!counting) steps.gather({tokens, x, rows, first}, context);
    const RowsView grad_rows = early.x ? some_rows(early.x, first, count) : RowsView();
    const Pivoted pivoted{tokens, rows,   weight,  stored,  losses,     grad_rows,
                          first,  pivots, centers, factors, overflowed, needed};
    if (pivoting && !counting) {
      const gemm::Exponentials form{pivots, float(op.logit_scale), int(classes), has_grads};
      pivoting->find_pivots(pivoted, context);
      multiply({{rows},
                {weight},
                {.out = stored, .centers = centers, .exponentials = form, .needed = needed}});
      pivoting->sum_exponentials(pivoted, context);
    }
    const Condition ordinary = pivoting ? Condition{overflowed, 0} : needed;
    multiply({{rows}, {weight}, {.out = stored, .centers = centers, .needed = ordinary}});
    if (!counting) {
      steps.softmax({tokens, logits, has_grads ? logits : RowsView(), losses, first,
                     headroom_for(x.dtype()), op.bias, centers, ordinary},
                    context);
      if (early.bias) steps.sum_columns({logits, early.bias.elements, first > 0, needed}, context);
    }
    if (early.x) multiply({{logits}, {weight, true}, {.out = grad_rows, .needed = needed}});
    if (pivoting && has_grads && !counting) pivoting->apply_factors(pivoted, context);
    if (early.weight)
      multiply({{logits, true},
                {rows, true},
                {.out = early.weight, .add = first > 0, .needed = needed}});
  }
}

}  // namespace

void run(const Steps& steps, const CrossEntropy& op, const Faults& faults, const Context& context,
         Workspace& workspace) {
  const Tokens tokens = tokens_of(op, {}, false, faults, workspace);
  const RowsView losses = losses_of(tokens, op.loss, workspace);
  if (workspace.counting()) return;
  steps.softmax({.tokens = tokens, .logits = RowsView(op.logits), .losses = losses}, context);
  steps.reduce(tokens, losses, op.loss, context);
}

void run(const Steps& steps, const CrossEntropyBackward& op, const Faults& faults,
         const Context& context, Workspace& workspace) {
  const Tokens tokens = tokens_of(op, op.grad_loss, false, faults, workspace);
  if (workspace.counting()) return;
  steps.survey(tokens, context);
  steps.softmax({tokens, RowsView(op.logits), RowsView(op.grad_logits)}, context);
}

void run(const Steps& steps, const LinearCrossEntropy& op, const Faults& faults,
         const Context& context, Workspace& workspace) {
  const Tokens tokens = tokens_of(op, {}, true, faults, workspace);
  const RowsView losses = losses_of(tokens, op.loss, workspace);
  if (!workspace.counting()) steps.survey(tokens, context);
  run_chunks(steps, op, tokens, losses,
             {RowsView(op.early_x), RowsView(op.early_weight), RowsView(op.early_bias)}, context,
             workspace);
  if (!workspace.counting()) steps.reduce(tokens, losses, op.loss, context);
}

void run(const Steps& steps, const LinearCrossEntropyBackward& op, const Faults& faults,
         const Context& context, Workspace& workspace) {
  const Tokens tokens = tokens_of(op, op.grad_loss, true, faults, workspace);
  const Early grads{RowsView(op.grad_x), RowsView(op.grad_weight), RowsView(op.grad_bias)};
  const auto if_lacking = [&](const RowsView& grad, const TensorView& given) {
    return grad && !given ? take_matrix(workspace, wide_dtype(op.x.dtype), grad.count, grad.size)
                          : RowsView();
  };
  const Early late{if_lacking(grads.x, op.early_x), if_lacking(grads.weight, op.early_weight),
                   if_lacking(grads.bias, op.early_bias)};
  if (!workspace.counting()) steps.survey(tokens, context);
  if (late.x || late.weight || late.bias)
    run_chunks(steps, op, tokens, {}, late, context, workspace);
  if (workspace.counting()) return;

  const auto finish = [&](const RowsView& grad, const RowsView& made, const TensorView& given,
                          bool by_token) {
    if (grad)
      steps.finish(
          {tokens, made ? made : RowsView(given), grad, headroom_for(op.x.dtype), by_token},
          context);
  };
  finish(grads.x, late.x, op.early_x, true);
  finish(grads.weight, late.weight, op.early_weight, false);
  finish(grads.bias, late.bias, op.early_bias, false);
}

}  // namespace polykern::cross_entropy

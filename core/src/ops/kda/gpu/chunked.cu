// Queues the stages of chunks.cuh. On tensor cores, the same stages then follow in float32 for any
// head on which float16 fell short. They return at once if there is none, so the host never waits.
#include <bit>

#include "ops/kda/gpu/chunks.cuh"
#include "ops/kda/gpu/copies.cuh"

namespace polykern::kda {
namespace {

/// Heads are shared out between rounds so that each needs about this much at most.
constexpr int64_t kRoundBytes = int64_t{4} << 30;

/// Limits `whole` to some of its query heads, and gives it the memory for operands of type T.
template <class T>
Round round_of(const Round& whole, int first_head, int end_head, Workspace& workspace) {
  Round round = whole;
  round.first_head = first_head * round.group;
  const int heads = round.round_heads = (end_head - first_head) * round.group;
  const int64_t keys = round.padded_keys, values = round.padded_values;
  round.spans = Spans(round.sequences, heads * round.directions(), multiprocessor_count());
  round.records = workspace.take<char>(round.chunks.count * heads * Record<T>::bytes(keys));
  round.summaries = workspace.take<float>(round.spans.boundaries * heads * round.directions() *
                                          (values + keys) * keys);
  const int kept = round.backward ? heads * kDirections : 0;
  round.residuals = workspace.take<StoredTile<T>>(round.chunks.count * kept * round.value_tiles());
  round.checkpoints = workspace.take<StoredTile<T>>(round.stretches.count * kept *
                                                    round.key_tiles() * round.value_tiles());
  return round;
}

template <class T>
void run_stages(const Context& context, const Round& round) {
  prepare<T>(context, round);
  if (round.spans.boundaries) {
    scan<T>(context, round, true);
    compose(context, round);
  }
  scan<T>(context, round, false);
  if (!round.backward) return;
  contract<T>(context, round);
  finish<T>(context, round);
}

/// The tensor cores' stages read 16 bytes at a time.
void align_inputs(const Context& context, Round& round, Workspace& workspace) {
  const auto align = [&](Strided<4>& tensor, int heads, int size) {
    if (has_aligned_rows(tensor)) return;
    tensor = copy_tokens(context, round, {tensor, heads, size}, workspace);
  };
  align(round.q, round.heads, round.key_size);
  align(round.k, round.heads, round.key_size);
  align(round.v, round.value_heads, round.value_size);
  align(round.grads.out, round.value_heads, round.value_size);
  if (!round.gate_per_head) align(round.g, round.value_heads, round.key_size);
}

/// Runs the stages on all the heads, in at least `parts` rounds that take turns with the memory
/// from `shared` on. Returns where the largest round's ends.
template <class T>
Workspace run_rounds(const Context& context, const Round& whole, int64_t parts,
                     const Workspace& shared) {
  Workspace all;
  round_of<T>(whole, 0, whole.heads, all);
  parts = lesser<int64_t>(greater(parts, ceil_div(all.bytes_needed(), kRoundBytes)), whole.heads);
  Workspace largest = shared;
  for (int64_t part = 0; part < parts; ++part) {
    Workspace own = shared;
    const Round round =
        round_of<T>(whole, whole.heads * part / parts, whole.heads * (part + 1) / parts, own);
    if (own.bytes_needed() > largest.bytes_needed()) largest = own;
    if (!shared.counting()) run_stages<T>(context, round);
  }
  return largest;
}

void run_on_tensor_cores(const Context& context, Round whole, Workspace& workspace) {
  align_inputs(context, whole, workspace);
  // One more survey lends its zeros to `any_marked`.
  const int64_t surveys = whole.sequences.count * whole.value_heads;
  whole.surveys = workspace.take<Survey>(surveys + 1);
  int* any_marked = reinterpret_cast<int*>(whole.surveys + surveys);
  uint8_t* marks = workspace.take<uint8_t>(whole.sequences.count * whole.heads);

  if (!workspace.counting()) {
    fill_bytes(context, whole.surveys, 0, (surveys + 1) * sizeof(Survey));
    survey(context, whole);
  }
  const Workspace first = run_rounds<Float16>(context, whole, 1, workspace);
  if (!workspace.counting()) judge(context, whole, marks, any_marked);
  whole.marks = marks;
  whole.any_marked = any_marked;
  // In float32, a third of the heads fit into the memory that the backward pass has already.
  const Workspace again = run_rounds<float>(context, whole, whole.backward ? 3 : 1, workspace);
  workspace = first.bytes_needed() > again.bytes_needed() ? first : again;
}

void run(Products products, const Context& context, const Round& whole, Workspace& workspace) {
  if (products == Products::tensor_cores) return run_on_tensor_cores(context, whole, workspace);
  workspace = run_rounds<float>(context, whole, 1, workspace);
}

Round whole_of(const Inputs& in) {
  Round whole(in);
  whole.padded_keys = std::bit_ceil<unsigned>(greater(in.key_size, kSlab));
  whole.padded_values = greater<int>(ceil_div(in.value_size, kSlab), 1) * kSlab;
  whole.chunks = Slots(in.sequences, kChunk);
  whole.stretches = Slots(in.sequences, kStretch);
  return whole;
}

}  // namespace

void run_chunked(Products products, const Forward& pass, const Context& context,
                 Workspace& workspace) {
  Round whole = whole_of(pass);
  whole.out = pass.out;
  whole.final_state = pass.final_state;
  // Other spans, and the float32 round, read the initial state after the final one is written.
  if (pass.in_place && pass.initial_state)
    whole.initial_state = copy_states(context, pass, workspace);
  run(products, context, whole, workspace);
  if (!workspace.counting())
    zero_padding(context, pass, {{pass.out, pass.value_heads, pass.value_size}});
}

void run_chunked(Products products, const Backward& pass, const Context& context,
                 Workspace& workspace) {
  const Gradients& grads = pass.grads;
  Round whole = whole_of(pass);
  whole.grads = grads;
  whole.backward = true;
  const bool has_parameters = grads.log_rate || grads.gate_bias;
  const int64_t sums = whole.stretches.count * pass.value_heads * whole.padded_keys;
  whole.parameter_sums = has_parameters ? workspace.take<float2>(sums) : nullptr;
  if (workspace.counting()) return run(products, context, whole, workspace);

  if (has_parameters && pass.may_have_padding()) {
    fill_bytes(context, whole.parameter_sums, 0, sums * sizeof(float2));
  }
  run(products, context, whole, workspace);
  if (has_parameters) sum_parameters(context, whole);
  zero_padding(context, pass,
               {{grads.q, pass.heads, pass.key_size},
                {grads.k, pass.heads, pass.key_size},
                {grads.v, pass.value_heads, pass.value_size},
                {grads.g, pass.value_heads, pass.gate_per_head ? 1 : pass.key_size},
                {grads.beta, pass.value_heads, 1}});
}

}  // namespace polykern::kda

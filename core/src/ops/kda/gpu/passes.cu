// Sends a pass's sequences to the recurrent kernel and the chunked ones, and zeroes its padding.
#include "ops/kda/gpu/copies.cuh"
#include "ops/kda/gpu/schedule.cuh"

namespace polykern::kda {
namespace {

void zero_padding(const Context& context, const Forward& pass) {
  zero_padding(context, pass, {{pass.out, pass.value_heads, pass.value_size}});
}

bool hands_on_states(const Forward& pass) { return pass.final_state && !pass.in_place; }

void run_on_tensor_cores(const Context& context, const Round& round, const Schedule& schedule,
                         Workspace& workspace) {
#if POLYKERN_CUDA
  if (sm90::takes(context, round)) return sm90::run(context, round, schedule, workspace);
#endif
  tensor_cores::run(context, round, schedule, workspace);
}

}  // namespace

void forward_recurrent(const Forward& pass, const Context& context) {
  run_recurrent(context, pass, Schedule(pass));
  zero_padding(context, pass);
}

void forward_mixed(Products products, Forward pass, const Context& context, Workspace& workspace) {
  pass.recurrent_steps = kRecurrentSteps;
  run_chunked(products, pass, context, workspace);
}

void run_chunked(Products products, const Forward& pass, const Context& context,
                 Workspace& workspace) {
  const bool lists = products == Products::tensor_cores || pass.recurrent_steps >= 0;
  const Schedule schedule =
      lists ? Schedule(context, pass, hands_on_states(pass), workspace) : Schedule(pass);
  if (products == Products::tensor_cores) {
    run_on_tensor_cores(context, Round(pass), schedule, workspace);
  } else {
    float32::run(context, Round(pass), workspace);
  }
  if (workspace.counting()) return;
  if (pass.recurrent_steps >= 0) run_recurrent(context, pass, schedule);
  zero_padding(context, pass);
}

void run_chunked(Products products, const Backward& pass, const Context& context,
                 Workspace& workspace) {
  const Gradients& grads = pass.grads;
  if (products == Products::tensor_cores) {
    const Schedule schedule(context, pass, bool(grads.initial_state), workspace);
    run_on_tensor_cores(context, Round(pass), schedule, workspace);
  } else {
    float32::run(context, Round(pass), workspace);
  }
  if (workspace.counting()) return;
  zero_padding(context, pass,
               {{grads.q, pass.heads, pass.key_size},
                {grads.k, pass.heads, pass.key_size},
                {grads.v, pass.value_heads, pass.value_size},
                {grads.g, pass.value_heads, pass.gate_per_head ? 1 : pass.key_size},
                {grads.beta, pass.value_heads, 1}});
}

}  // namespace polykern::kda

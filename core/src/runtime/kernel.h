// How an operator is put together. Its declaration.cpp states its shapes, and its op.cpp defines
//
//   template <> void check(const Op&, Checks&);   // what a declaration can't say, such as values
//   template <> Kernels<Op> kernels();            // fastest first
//   template class Plan<Op>;
//
// POLYKERN_PLAN stands for the last two in the usual case.
#pragma once

#include <optional>
#include <span>

#include "declaration/declaration.h"
#include "polykern/plan.h"
#include "runtime/checks.h"
#include "runtime/denormals.h"
#include "runtime/device.h"
#include "runtime/faults.h"
#include "runtime/isa.h"
#include "runtime/workspace.h"

namespace polykern {

template <class Op>
struct Kernel {
  const char* name;
  bool on_gpu;
  /// Why it will not take these arguments, or null if it will. Without one, it takes all.
  const char* (*decline)(const Op&);
  void (*run)(const Op&, const Context&, Workspace&);
};

template <class Op>
using Kernels = std::span<const Kernel<Op>>;

template <class Op>
void check(const Op& op, Checks& checks);

template <class Op>
Kernels<Op> kernels();

/// What an operator's kernels take: the struct itself, or a more compact form that is made from it.
template <class Op>
struct PassOf {
  using type = Op;
};

#define POLYKERN_PASS(Op, Pass) \
  template <>                   \
  struct PassOf<Op> {           \
    using type = Pass;          \
  }

/// Calls a kernel with its pass. A pass gets `faults` on a GPU if it has that member, and the CPU
/// flushes denormals if it has `kFlushesDenormals`. A kernel may leave the workspace out.
template <bool OnGpu, class Op, class Function>
void run_pass(const Op& op, const Context& context, Workspace& workspace,
              const Function& function) {
  typename PassOf<Op>::type pass(op);
  if constexpr (OnGpu && requires { pass.faults; }) pass.faults = Faults::of<Op>(context);
  std::optional<FlushDenormals> flushing;
  if constexpr (!OnGpu && requires { pass.kFlushesDenormals; }) flushing.emplace();
  if constexpr (requires { function(pass, context, workspace); }) {
    function(pass, context, workspace);
  } else if (!workspace.counting()) {
    function(pass, context);
  }
}

/// `function` may be overloaded for several passes.
#define POLYKERN_RUN(on_gpu, function)                                                      \
  [](const auto& op, const Context& context, Workspace& workspace) {                        \
    run_pass<on_gpu>(op, context, workspace,                                                \
                     [](auto&... all) -> decltype(function(all...)) { function(all...); }); \
  }

#define POLYKERN_CPU_KERNEL(isa, function)                                    \
  {"cpu_" #isa, false, [](const auto&) { return why_unavailable(Isa::isa); }, \
   POLYKERN_RUN(false, function<Isa::isa>)},

/// Table entries for `function`, a template over the instruction set.
#if defined(__x86_64__)
#define POLYKERN_CPU_KERNELS(function)  \
  POLYKERN_CPU_KERNEL(avx512, function) \
  POLYKERN_CPU_KERNEL(avx2, function)   \
  POLYKERN_CPU_KERNEL(baseline, function)
#else
#define POLYKERN_CPU_KERNELS(function) POLYKERN_CPU_KERNEL(baseline, function)
#endif

/// A table entry, in builds with a GPU back end.
#if POLYKERN_GPU
#define POLYKERN_GPU_KERNEL(name, decline, function) \
  {name, true, decline, POLYKERN_RUN(true, function)},
#else
#define POLYKERN_GPU_KERNEL(name, decline, function)
#endif

/// Likewise for a kernel that only NVIDIA cards run.
#if POLYKERN_CUDA
#define POLYKERN_CUDA_KERNEL POLYKERN_GPU_KERNEL
#else
#define POLYKERN_CUDA_KERNEL(name, decline, function)
#endif

/// Finishes an operator. `table` is a function template that returns its kernels.
#define POLYKERN_PLAN_WITH(Op, table) \
  template <>                         \
  Kernels<Op> kernels() {             \
    return table<Op>();               \
  }                                   \
  template class Plan<Op>

/// Finishes an operator that has one GPU kernel and one CPU kernel, both of which take everything.
#define POLYKERN_PLAN(Op, gpu_name, gpu_function, cpu_function)                                 \
  template <>                                                                                   \
  Kernels<Op> kernels() {                                                                       \
    static constexpr Kernel<Op> table[] = {POLYKERN_GPU_KERNEL(gpu_name, nullptr, gpu_function) \
                                               POLYKERN_CPU_KERNELS(cpu_function)};             \
    return table;                                                                               \
  }                                                                                             \
  template class Plan<Op>

template <class Op>
bool suits_device(const Kernel<Op>& kernel, const Context& context) {
  return context.device.device_type == (kernel.on_gpu ? gpu::kDeviceType : kDLCPU);
}

template <class Op>
const Kernel<Op>& choose_kernel(const Op& op, const Context& context) {
  const bool forced = !context.kernel.empty();
  for (const Kernel<Op>& kernel : kernels<Op>()) {
    if (!suits_device(kernel, context) || (forced && context.kernel != kernel.name)) continue;
    const char* reason = kernel.decline ? kernel.decline(op) : nullptr;
    if (!reason) return kernel;
    if (forced) throw ValueError(concat(Op::name, ": kernel ", kernel.name, " declines: ", reason));
  }

  std::string names;
  for (const Kernel<Op>& kernel : kernels<Op>()) {
    if (suits_device(kernel, context)) names += concat(names.empty() ? "" : ", ", kernel.name);
  }
  if (names.empty())
    throw DeviceError(concat(Op::name, ": this build has no back end for ", context.device));
  throw ValueError(concat(Op::name, ": kernel must be one of ", names, " on ", context.device,
                          ", got ", context.kernel));
}

/// On the context's device, whose size a kernel's workspace may depend on.
template <class Op>
void call_kernel(const Kernel<Op>& kernel, const Op& op, const Context& context,
                 Workspace& workspace) {
  if (!kernel.on_gpu) return kernel.run(op, context, workspace);
  const gpu::DeviceScope scope(context.device.device_id);
  kernel.run(op, context, workspace);
}

template <class Op>
Plan<Op>::Plan(const Op& op, const Context& context) : op_(op), context_(context) {
  Checks checks(op, context);
  checks.tensors_are_usable();
  declaration_of<Op>().check(&op, checks);
  check(op, checks);
  checks.outputs_are_disjoint();
  kernel_ = &choose_kernel(op, context);

  if (!checks.writes_anything()) return;
  checks.empty_tensors_are_modest();
  Workspace counter;
  call_kernel(*kernel_, op, context, counter);
  workspace_bytes_ = counter.bytes_needed();
  has_work_ = true;
}

template <class Op>
const char* Plan<Op>::kernel() const {
  return kernel_->name;
}

template <class Op>
Declined Plan<Op>::declined() const {
  Declined declined;
  for (const Kernel<Op>* kernel = kernels<Op>().data(); kernel != kernel_; ++kernel) {
    if (!suits_device(*kernel, context_)) continue;
    const char* reason = kernel->decline ? kernel->decline(op_) : nullptr;
    declined.emplace_back(kernel->name, reason ? reason : "another kernel was asked for by name");
  }
  return declined;
}

template <class Op>
void Plan<Op>::run(void* memory) const {
  if (workspace_bytes_ && !memory) {
    throw ValueError(
        concat(Op::name, ": workspace must hold ", workspace_bytes_, " bytes, got null"));
  }
  if (kernel_->on_gpu) raise_gpu_errors();
  if (!has_work_) return;
  Workspace workspace(memory);
  call_kernel(*kernel_, op_, context_, workspace);
}

}  // namespace polykern

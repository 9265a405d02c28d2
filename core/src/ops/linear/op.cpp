#include "ops/linear/kernels.h"
#include "ops/quantize/checks.h"
#include "runtime/kernel.h"

#if POLYKERN_CUDA
#include "gpu/arch/cuda/tensor_map.cuh"
#endif

namespace polykern {
namespace {

using linear::Steps;

/// A contiguous matrix in the workspace, whose rows are rounded up to 16 bytes.
RowsView take_rows(Workspace& workspace, DType dtype, int64_t count, int64_t size) {
  const int64_t pitch = ceil_div(size * size_of(dtype), 16) * 16 / size_of(dtype);
  return {workspace.take<char>(count * pitch * size_of(dtype)), dtype, count, size, pitch};
}

void run_steps(const Steps& steps, const Int8Matmul& op, const Context& context,
               Workspace& workspace) {
  steps.multiply_int8({{RowsView(op.a)}, {RowsView(op.b), true}, {RowsView(op.out)}}, context,
                      workspace);
}

void run_steps(const Steps& steps, const A8w8Linear& op, const Context& context,
               Workspace& workspace) {
  gemm::Gemm pass{{RowsView(op.x)},
                  {RowsView(op.qweight)},
                  {RowsView(op.out), {}, op.scale, op.bias, Activation{op.activation}}};
  RowsView scales = RowsView::column(op.x_scale);
  if (op.x.dtype != DType::int8) {
    const RowsView q = take_rows(workspace, DType::int8, pass.left.size_mn(), pass.left.size_k());
    scales = {workspace.take<float>(q.count), DType::float32, q.count, 1, 1};
    if (!workspace.counting())
      steps.quantize({op.x, {q, scales, 0}, op.x_scale, op.fixed_x_scale}, context);
    pass.left.rows = q;
  }
  pass.epilogue.row_scale = scales.transposed().elements;
  steps.multiply_int8(pass, context, workspace);
}

void run_steps(const Steps& steps, const WeightOnlyLinear& op, const Context& context,
               Workspace& workspace) {
  steps.multiply_weight(
      {RowsView(op.x), quantize::Quantized(op), {RowsView(op.out), {}, {}, op.bias}}, context,
      workspace);
}

void run_steps(const Steps& steps, const WeightOnlyLinearBackward& op, const Context& context,
               Workspace& workspace) {
  const RowsView grad_out(op.grad_out);
  steps.multiply_weight_back({grad_out, quantize::Quantized(op), {RowsView(op.grad_x)}}, context,
                             workspace);
  if (op.grad_bias && !workspace.counting()) steps.sum_columns({grad_out, op.grad_bias}, context);
}

void run_steps(const Steps& steps, const Matmul& op, const Context& context, Workspace& workspace) {
  steps.multiply_floats(
      {{RowsView(op.a)}, {RowsView(op.b), true}, {RowsView(op.out)}, op.float16_sums}, context,
      workspace);
}

void run_steps(const Steps& steps, const MatmulBackward& op, const Context& context,
               Workspace& workspace) {
  const RowsView grad_out(op.grad_out);
  steps.multiply_floats({{grad_out}, {RowsView(op.b)}, {RowsView(op.grad_a)}}, context, workspace);
  steps.multiply_floats({{RowsView(op.a), true}, {grad_out, true}, {RowsView(op.grad_b)}}, context,
                        workspace);
}

template <class Op, const Steps& steps>
void run_with(const Op& op, const Context& context, Workspace& workspace) {
  run_steps(steps, op, context, workspace);
}

template <Isa isa, auto multiply_int8 = gemm::multiply_int8_cpu<isa>>
constexpr Steps kOnCpu{quantize::run_cpu<isa>,
                       multiply_int8,
                       gemm::multiply_floats_cpu<isa>,
                       linear::multiply_weight_cpu<isa>,
                       linear::multiply_weight_back_cpu<isa>,
                       math::sum_columns_cpu<isa>};

template <class Op>
constexpr bool kInIntegers = std::is_same_v<Op, Int8Matmul> || std::is_same_v<Op, A8w8Linear>;

#if POLYKERN_GPU
template <auto multiply_floats>
void dequantize_and_multiply(const linear::WeightOnly& pass, const Context& context,
                             Workspace& workspace) {
  const RowsView weight =
      take_rows(workspace, pass.x.dtype(), pass.weight.q.count, pass.weight.size);
  if (!workspace.counting())
    quantize::run_gpu(quantize::Dequantizing(pass.weight, weight), context);
  multiply_floats({{pass.x}, {weight, true}, pass.epilogue}, context, workspace);
}

template <auto multiply_int8, auto multiply_floats, auto multiply_weight>
constexpr Steps kOnGpu{quantize::run_gpu,
                       multiply_int8,
                       multiply_floats,
                       multiply_weight,
                       dequantize_and_multiply<multiply_floats>,
                       math::sum_columns_gpu};
constexpr Steps kPortable = kOnGpu<linear::multiply_int8_portable, gemm::multiply_floats_portable,
                                   linear::multiply_weight_portable>;

#endif

#if POLYKERN_CUDA
constexpr Steps kHopper = kOnGpu<gemm::multiply_int8_hopper, gemm::multiply_floats_hopper,
                                 linear::multiply_weight_hopper>;
constexpr Steps kAmpere = kOnGpu<gemm::multiply_int8_ampere, gemm::multiply_floats_portable,
                                 linear::multiply_weight_portable>;

/// The GEMM that decides an operator's kernel.
struct Sizes {
  const TensorView& left;
  int64_t columns;

  int64_t rows() const { return RowsView(left).count; }
  bool empty() const { return left.elements() == 0 || columns == 0; }
};

Sizes sizes_of(const Int8Matmul& op) { return {op.a, op.b.size(1)}; }
Sizes sizes_of(const A8w8Linear& op) { return {op.x, op.qweight.size(0)}; }
Sizes sizes_of(const WeightOnlyLinear& op) { return {op.x, op.qweight.size(0)}; }
Sizes sizes_of(const WeightOnlyLinearBackward& op) { return {op.grad_out, op.grad_x.size(-1)}; }
Sizes sizes_of(const Matmul& op) { return {op.a, op.b.size(1)}; }
Sizes sizes_of(const MatmulBackward& op) { return {op.a, op.b.size(1)}; }

template <class Op>
const char* decline_large_tiles(const Op& op) {
  const Sizes sizes = sizes_of(op);
  if (sizes.empty()) return "a tensor is empty";
  if (!kInIntegers<Op> && size_of(sizes.left.dtype) != 2)
    return "the inputs are not float16 or bfloat16";
  const int64_t few = kInIntegers<Op> ? 64 : std::is_same_v<Op, WeightOnlyLinear> ? 16 : 0;
  return sizes.rows() <= few ? "there are few rows, so only the reading counts" : nullptr;
}

template <class Op>
const char* decline_hopper(const Op& op) {
  if (const char* reason = decline_large_tiles(op)) return reason;
  return gpu::hopper::runs_on(sizes_of(op).left.device.device_id)
             ? nullptr
             : "it needs sm_90, and a build for sm_90a";
}
#endif

template <Isa isa, class Op>
void run_on_cpu(const Op& op, const Context& context, Workspace& workspace) {
  run_steps(kOnCpu<isa>, op, context, workspace);
}

// clang-format off
template <class Op>
Kernels<Op> linear_kernels() {
  if constexpr (kInIntegers<Op>) {
    static constexpr Kernel<Op> table[] = {
        POLYKERN_CUDA_KERNEL("gpu_hopper", decline_hopper<Op>, (run_with<Op, kHopper>))
        POLYKERN_CUDA_KERNEL("gpu_ampere", decline_large_tiles<Op>, (run_with<Op, kAmpere>))
        POLYKERN_GPU_KERNEL("gpu_portable", nullptr, (run_with<Op, kPortable>))
#if defined(__x86_64__)
        {"cpu_amx", false, [](const Op&) { return why_no_amx(); },
         run_with<Op, kOnCpu<Isa::avx512, gemm::multiply_int8_amx<Isa::avx512>>>},
        {"cpu_vnni", false, [](const Op&) { return why_no_vnni(); },
         run_with<Op, kOnCpu<Isa::avx512, gemm::multiply_int8_vnni<Isa::avx512>>>},
#endif
        POLYKERN_CPU_KERNELS(run_on_cpu)};
    return table;
  } else {
    static constexpr Kernel<Op> table[] = {
        POLYKERN_CUDA_KERNEL("gpu_hopper", decline_hopper<Op>, (run_with<Op, kHopper>))
        POLYKERN_GPU_KERNEL("gpu_portable", nullptr, (run_with<Op, kPortable>))
        POLYKERN_CPU_KERNELS(run_on_cpu)};
    return table;
  }
}
// clang-format on

/// GPU kernels count along each side in 32 bits. `left` is [...,K], and `out` is [...,N].
void check_sides(const TensorView& left, const TensorView& out, const Checks& checks) {
  constexpr int64_t kMost = 1'000'000'000;
  if (left.device.device_type == kDLCPU) return;
  const int64_t longest = greater(RowsView(left).count, greater(left.size(-1), out.size(-1)));
  if (longest > kMost)
    checks.fail(&left, "must give an M, N and K of at most ", kMost, " on a GPU, got ", longest);
}

}  // namespace

template <>
void check(const Int8Matmul& op, Checks& checks) {
  check_sides(op.a, op.out, checks);
}

template <>
void check(const A8w8Linear& op, Checks& checks) {
  if (op.x.dtype != DType::int8 || op.x.rank != 2 || !op.x_scale || op.out.dtype == DType::int8)
    checks.floating(op.x);
  checks.floating(op.out);
  quantize::check_row_scale(op.x_scale, op.fixed_x_scale, op.x, checks);
  check_sides(op.x, op.out, checks);
}

template <>
void check(const WeightOnlyLinear& op, Checks& checks) {
  quantize::check_groups(op, checks);
  check_sides(op.x, op.out, checks);
}

template <>
void check(const WeightOnlyLinearBackward& op, Checks& checks) {
  quantize::check_groups(op, checks);
  check_sides(op.grad_out, op.grad_x, checks);
}

template <>
void check(const Matmul& op, Checks& checks) {
  if (op.float16_sums && op.a.dtype != DType::float16)
    checks.fail<TypeError>(&op.a, "must be float16 for float16 sums, got ", op.a.dtype);
  check_sides(op.a, op.out, checks);
}

template <>
void check(const MatmulBackward& op, Checks& checks) {
  check_sides(op.a, op.grad_out, checks);
}

POLYKERN_PLAN_WITH(Int8Matmul, linear_kernels);
POLYKERN_PLAN_WITH(A8w8Linear, linear_kernels);
POLYKERN_PLAN_WITH(WeightOnlyLinear, linear_kernels);
POLYKERN_PLAN_WITH(WeightOnlyLinearBackward, linear_kernels);
POLYKERN_PLAN_WITH(Matmul, linear_kernels);
POLYKERN_PLAN_WITH(MatmulBackward, linear_kernels);

}  // namespace polykern

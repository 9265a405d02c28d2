// An elementwise kernel. A task takes a range of slabs, and passes each through the stack, so that
// the arithmetic is compiled once for all dtypes and layouts.
#include "cpu/rows.h"
#include "math/vector_math.h"
#include "ops/glu/kernels.h"

namespace polykern::glu {
namespace {

using namespace cpu;

constexpr int kSlab = 256;

template <class R, bool Backward>
void run_slab(const Pass& pass, int64_t row, int64_t column) {
  const int size = lesser<int64_t>(kSlab, pass.gate.size - column);
  alignas(64) R gate[kSlab], up[kSlab], grad[kSlab], out[kSlab];
  read_row(pass.gate, row, column, size, gate), read_row(pass.up, row, column, size, up);
  if (Backward) read_row(pass.grad_out, row, column, size, grad);
  pass.with_activation([&](auto activation) {
    for (int i = 0; i < size; i += kLanes<R>) {
      const auto [value, slope] =
          math::VectorActivations<R>::with_slope(load(gate + i), activation());
      store(out + i, value * load(up + i));
      if (!Backward) continue;
      store(gate + i, load(grad + i) * slope * load(up + i));
      store(up + i, load(grad + i) * value);
    }
  });
  if (Backward)
    write_row(pass.grad_gate, row, column, size, gate),
        write_row(pass.grad_up, row, column, size, up);
  if (pass.out) write_row(pass.out, row, column, size, out);
}

}  // namespace

template <Isa>
void run_cpu(const Pass& pass, const Context& context) {
  const int64_t slabs = ceil_div(pass.gate.size, kSlab);
  with_real_type(pass.gate.dtype(), [&]<class R>(R) {
    const auto run = pass.grad_out ? run_slab<R, true> : run_slab<R, false>;
    parallel_ranges(context, pass.gate.count * slabs, 2 * pass.gate.size / slabs,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t i = begin; i < end; ++i) run(pass, i / slabs, i % slabs * kSlab);
                    });
  });
}

template void run_cpu<kIsa>(const Pass&, const Context&);

}  // namespace polykern::glu

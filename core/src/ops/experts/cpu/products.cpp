// Grouped GEMMs. A task takes a block of one expert's result through the shared GEMM on its own
// thread, and applies the epilogue while the block is in the cache.
#include "gemm/cpu/epilogue.h"
#include "ops/experts/cpu/epilogue.h"
#include "ops/linear/cpu/few_tokens.h"
#include "ops/linear/kernels.h"

namespace polykern::experts {
namespace {

/// A task's columns are a multiple of the largest group of scales. Results depend only on its rows.
constexpr int kTaskRows = 256, kColumnStep = 128, kTaskColumns = 3 * kColumnStep;

const Context kOneThread{
    .parallel = {1, [](int, void (*worker)(void*), void* closure) { worker(closure); }}};

template <int Rank>
RowsView block_of(const Strided<Rank>& tensor, int64_t corner, int64_t rows, int64_t columns) {
  return {moved(tensor, corner).data, tensor.dtype, rows, columns, tensor.strides[Rank - 2],
          tensor.strides[Rank - 1]};
}

/// Each worker's own workspace for the shared GEMM.
class Workspaces {
 public:
  Workspaces(Workspace& workspace, int workers, size_t bytes)
      : bytes_(bytes), memory_(workspace.take<char>(workers * bytes)) {}

  Workspace of(int64_t worker) const { return Workspace(memory_ + worker * bytes_); }

 private:
  size_t bytes_;
  char* memory_;
};

/// The block's rows of the product, from column `first` on, with the bias.
void multiply_block(const Product& pass, const Block& block, int first, const RowsView& out,
                    Workspace& workspace) {
  const Stack& stack = pass.stack;
  const int rows = pass.backward ? stack.rows : out.size;
  const int size = pass.backward ? out.size : stack.size;
  const int row = pass.backward ? 0 : first, column = pass.backward ? first : 0;
  const RowsView x = block_of(pass.x.elements, pass.x.offset(block.first), out.count, pass.x.size);
  const RowsView matrix =
      block_of(stack.values, stack.values.offset(block.expert, row, column >> stack.nibbles()),
               rows, size >> stack.nibbles());
  gemm::Epilogue last{out};
  if (pass.bias)
    last.bias = block_of(pass.bias, pass.bias.offset(block.expert, first), 1, out.size).elements;
  if (!stack.quantized())
    return gemm::multiply_floats_cpu<kIsa>({{x}, {matrix, pass.backward}, last}, kOneThread,
                                           workspace);

  const int group = stack.group ? stack.group : INT32_MAX;
  const RowsView scale =
      block_of(stack.scale, stack.scale.offset(block.expert, row, column / group), rows,
               greater<int64_t>(ceil_div(size, group), 1));
  (pass.backward ? linear::multiply_weight_back_cpu<kIsa>
                 : linear::multiply_weight_cpu<kIsa>)({x, {matrix, scale, stack.group}, last},
                                                      kOneThread, workspace);
}

template <class R>
size_t most_gemm_bytes(const Product& pass) {
  size_t most = 0;
  for (const int rows : {linear::kFewTokens, kTaskRows}) {
    Workspace counter;
    multiply_block(pass, {0, 0, rows}, 0, {nullptr, kRealDType<R>, rows, kTaskColumns, 0}, counter);
    most = greater(most, counter.bytes_needed());
  }
  return most;
}

template <class R>
void run_task(const Product& pass, const Block& block, int first, int count, R* results,
              const Workspace& workspace) {
  const auto multiply_into = [&](int column, const RowsView& out) {
    Workspace own = workspace;
    multiply_block(pass, block, column, out, own);
  };
  const auto in_results = [&](int column, int size) {
    return RowsView(results + column, kRealDType<R>, block.count, size, 2 * count);
  };
  if (pass.epilogue == Epilogue::plain) {
    multiply_into(first,
                  block_of(pass.out, pass.out.offset(block.first, first), block.count, count));
  } else if (pass.epilogue == Epilogue::gate_backward) {
    multiply_into(first, in_results(0, count));
    finish_gate_backward(pass, block, first, count, results);
  } else {
    if (pass.gate.interleaved) {
      multiply_into(2 * first, in_results(0, 2 * count));
    } else {
      multiply_into(first, in_results(0, count));
      multiply_into(pass.width() + first, in_results(count, count));
    }
    finish_gate(pass, block, first, count, results);
  }
}

int64_t list_blocks(const Groups& groups, Block* blocks) {
  int64_t count = 0;
  for (int expert = 0; expert < groups.count; ++expert) {
    const int end = groups.offsets[expert + 1];
    for (int first = groups.offsets[expert]; first < end; first += kTaskRows)
      blocks[count++] = {expert, first, lesser(kTaskRows, end - first)};
  }
  return count;
}

}  // namespace

template <Isa>
void multiply_cpu(const Product& pass, const Context& context, Workspace& workspace) {
  const Groups& groups = pass.groups;
  const int64_t most_blocks = groups.most_tiles(kTaskRows);
  const int workers = gemm::threads_for_gemm(context, groups.most_rows + 4 * most_blocks,
                                             pass.columns(), pass.x.size);
  with_real_type(pass.out.dtype, [&]<class R>(R) {
    const int64_t each = pass.epilogue == Epilogue::plain
                             ? 0
                             : lesser(groups.most_rows, kTaskRows) * 2 * kTaskColumns;
    Block* blocks = workspace.take<Block>(most_blocks);
    R* results = workspace.take<R>(workers * each);
    const Workspaces workspaces(workspace, workers, most_gemm_bytes<R>(pass));
    if (workspace.counting()) return;

    const int64_t count = list_blocks(groups, blocks), width = pass.width();
    int columns = kTaskColumns;
    while (columns > kColumnStep && count * ceil_div(width, columns) < 4 * workers)
      columns -= kColumnStep;
    const int64_t across = ceil_div(width, columns);
    for_each_task(context, workers, count * across, [&](int64_t worker, int64_t task) {
      const int first = task % across * columns;
      run_task(pass, blocks[task / across], first, lesser<int64_t>(columns, width - first),
               results + worker * each, workspaces.of(worker));
    });
  });
}

template <Isa>
void find_stack_gradient_cpu(const StackGradient& pass, const Context& context,
                             Workspace& workspace) {
  constexpr int kTall = 384, kWide = 256;
  const Groups& groups = pass.groups;
  const Rows &left = pass.left, &right = pass.right;
  const auto multiply_block = [&](const Block& block, int row, int rows, int column, int columns,
                                  Workspace& own) {
    const auto side = [&](const Rows& all, int first, int size) {
      const int64_t corner = all.elements.offset(block.first, first);
      return gemm::Operand{block_of(all.elements, corner, block.count, size), true};
    };
    const RowsView out =
        block_of(pass.out, pass.out.offset(block.expert, row, column), rows, columns);
    gemm::multiply_floats_cpu<kIsa>({side(left, row, rows), side(right, column, columns), {out}},
                                    kOneThread, own);
  };
  const int workers =
      gemm::threads_for_gemm(context, groups.most_rows + 8 * groups.count, left.size, right.size);
  Workspace counter;
  multiply_block({0, 0, groups.most_rows}, 0, kTall, 0, kWide, counter);
  const Workspaces workspaces(workspace, workers, counter.bytes_needed());
  if (workspace.counting()) return;

  const int64_t down = ceil_div(left.size, kTall), across = ceil_div(right.size, kWide);
  for_each_task(context, workers, groups.count * down * across, [&](int64_t worker, int64_t task) {
    const int expert = task / across / down, begin = groups.offsets[expert];
    Workspace own = workspaces.of(worker);
    const int row = task / across % down * kTall, column = task % across * kWide;
    multiply_block({expert, begin, groups.offsets[expert + 1] - begin}, row,
                   lesser(kTall, left.size - row), column, lesser(kWide, right.size - column), own);
  });
}

template void multiply_cpu<kIsa>(const Product&, const Context&, Workspace&);
template void find_stack_gradient_cpu<kIsa>(const StackGradient&, const Context&, Workspace&);

}  // namespace polykern::experts

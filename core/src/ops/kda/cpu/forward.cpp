// The chunked delta rule. A task takes one head of one sequence, or some of its value columns if
// heads are few, and carries their state through chunks of 16 tokens.
#include "ops/kda/cpu/chunk.h"

namespace polykern::kda {
namespace {

template <class R>
struct Scratch {
  Chunk<R> chunk;
  TwoRows<R> rows;
  Row<R> writes[kChunk];
};

template <class R>
void run_head(const Forward& pass, int64_t sequence, int head, const Columns<R>& columns,
              Scratch<R>& scratch, R* state) {
  const int64_t state_row = pass.state_row(sequence);
  if (state_row < 0) return;
  const TokenReader<R> reader(pass, sequence, head, kChunk);
  auto& [chunk, rows, writes] = scratch;
  columns.read(pass.initial_state, state_row, head, state);
  const int64_t drafts_end = reader.steps.begin + pass.draft_steps(sequence);
  for (int64_t step = reader.steps.begin; step < reader.steps.end; step += chunk.count) {
    chunk.prepare(reader, step, true, step < drafts_end ? 1 : kChunk);
    chunk.solve(reader, columns, state, rows, writes, true);
    for (int i = 0; i < chunk.count; ++i) {
      R* const out = rows[chunk.count + i];
      chunk.add_combination(chunk.reading[i], 1, writes, i + 1, columns, out);
      chunk.scale_row(out, columns.size, pass.scale);
      write_row(pass.out, pass.out.offset(reader.row, step + i, head, columns.first), columns.size,
                out);
    }
    chunk.advance(columns, writes, state, state);
    if (const int64_t row = pass.draft_row(sequence, step - reader.steps.begin); row >= 0)
      columns.write(pass.final_state, row, head, state);
  }
  columns.write(pass.final_state, state_row, head, state);
}

}  // namespace

template <Isa>
void run_cpu(const Forward& pass, const Context& context, Workspace& workspace) {
  with_real_type(pass.q.dtype, [&]<class R>(R) {
    const int64_t heads = pass.sequences.count * pass.value_heads;
    const int threads = threads_for_pass(context, pass);
    const int64_t parts = Columns<R>::parts_for(pass, heads, threads);
    const int64_t state_size = Columns<R>(pass).state_size();
    const int workers = clamped<int64_t>(heads * parts, 1, threads);
    auto* scratch = workspace.take<Scratch<R>>(workers);
    R* states = workspace.take<R>(workers * state_size);
    if (workspace.counting() || pass.value_size == 0) return;

    zero_padding(context, pass, pass.out, pass.value_heads, pass.value_size);
    for_each_task(context, workers, heads * parts, [&](int64_t worker, int64_t task) {
      const int64_t head = task / parts;
      run_head(pass, head / pass.value_heads, head % pass.value_heads,
               Columns<R>(pass, task % parts, parts), scratch[worker],
               states + worker * state_size);
    });
  });
}

template void run_cpu<kIsa>(const Forward&, const Context&, Workspace&);

}  // namespace polykern::kda

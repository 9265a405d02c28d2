// Every operator runs from its inputs alone. `Plan` checks the outputs that were described.
#include <cstring>
#include <set>

#include "expect.h"
#include "polykern/polykern.h"

using namespace polykern;

namespace {

const HostMemory memory;
std::set<std::string> ran;

TensorView zeros(std::initializer_list<int64_t> shape, DType dtype = DType::float32) {
  TensorView view(nullptr, dtype, shape);
  view.data = std::memset(memory(bytes_of(view)), 0, bytes_of(view));
  return view;
}

template <class Op>
Op result_of(Op op) {
  run(op, {}, memory);
  ran.insert(Op::name);
  return op;
}

bool has_shape(const TensorView& view, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), view.shape, view.shape + view.rank);
}

void recurrences() {
  const TensorView keys = zeros({2, 70, 5}, DType::bfloat16), decay = zeros({5});
  const auto wkv = result_of(Wkv{{decay, decay, keys, keys, zeros({2, 3, 5})}});
  EXPECT(has_shape(wkv.final_state, {2, 3, 5}) && wkv.final_state.dtype == DType::float32);
  EXPECT(result_of(WkvBackward{wkv, wkv.checkpoints, keys}).grad_state);

  const TensorView q = zeros({9, 2, 8}), v = zeros({9, 4, 6});
  const auto kda = result_of(Kda{{.q = q,
                                  .k = q,
                                  .v = v,
                                  .g = zeros({9, 4, 8}),
                                  .beta = zeros({9, 4}),
                                  .cu_seqlens = zeros({4}, DType::int32)}});
  EXPECT(has_shape(kda.final_state, {3, 4, 8, 6}));
  EXPECT(!result_of(KdaBackward{kda, {}, {}, v}).grad_A_log);
  EXPECT(result_of(KdaDecode{kda, kda.final_state}).state.data == kda.final_state.data);
}

void attention() {
  const TensorView q = zeros({2, 3, 4, 8}), k = zeros({2, 7, 2, 8}), v = zeros({2, 7, 2, 6});
  const auto rope = result_of(Rope{.q = q, .k = zeros({2, 3, 1, 8})});
  EXPECT(has_shape(rope.k_out, {2, 3, 1, 8}) && !rope.v_out);
  const auto full = result_of(Attention{{{q}, k, v}});
  EXPECT(has_shape(full.out, {2, 3, 4, 6}) && has_shape(full.lse, {2, 4, 3}));
  result_of(AttentionBackward{full, full.out, full.lse, full.lse_rest, full.out});
  result_of(AttentionDecode{{q}, k, v, zeros({2}, DType::int32)});
}

void experts() {
  const TensorView x = zeros({6, 8}), gates = zeros({6, 4});
  const auto sent = result_of(MoeDispatch{.x = x, .gates = gates, .k = 2, .capacity = 5});
  EXPECT(has_shape(sent.y, {20, 8}));
  result_of(MoeDispatchBackward{gates, sent.weights, sent.rows, sent.experts, sent.y});
  EXPECT(has_shape(result_of(MoePermute{x, sent.experts, 4}).y, {12, 8}));
  const auto summed = result_of(MoeCombine{{sent.y, sent.weights, sent.rows}});
  EXPECT(result_of(MoeCombineBackward{summed, x}).grad_weights);
}

void vision() {
  TensorView x = zeros({2, 5, 3});
  std::swap(x.shape[1], x.shape[2]), std::swap(x.strides[1], x.strides[2]);
  const TensorView ones = zeros({3});
  const auto norm = result_of(BatchNorm{x, ones, ones, zeros({3}), zeros({3})});
  EXPECT(norm.y.strides[1] == 1 && norm.next_mean);
  result_of(BatchNormBackward{x, ones, ones, norm.moments, norm.y});
  EXPECT(has_shape(result_of(MulticlassNms{zeros({2, 9, 4}), zeros({2, 3, 9})}).index, {2, 100}));
}

void linears() {
  const TensorView x = zeros({2, 3, 64}, DType::float16), weight = zeros({16, 64});
  const auto tokens = result_of(Quantize{x});
  result_of(Dequantize{tokens.q, tokens.used_scale});
  result_of(Int8Matmul{tokens.q, zeros({64, 5}, DType::int8)});
  const auto bytes = result_of(QuantizeWeight{weight});
  EXPECT(result_of(A8w8Linear{x, bytes.qweight, bytes.scale}).out.dtype == DType::float16);

  const auto nibbles = result_of(QuantizeWeight{weight, 4, 32});
  const QuantizedWeight stored{nibbles.qweight, nibbles.scale};
  EXPECT(has_shape(result_of(DequantizeWeight{stored}).weight, {16, 64}));
  result_of(RepackWeight{.weight = nibbles.qweight, .bits = 4, .interleave = true});
  result_of(WeightOnlyLinearBackward{stored, result_of(WeightOnlyLinear{stored, x}).out});
  const auto product = result_of(Matmul{x, zeros({64, 5}, DType::float16)});
  result_of(MatmulBackward{x, product.b, product.out});
}

void a_number_out_of_range_is_named_and_costs_no_memory() {
  MoeDispatch op{.x = zeros({6, 8}), .gates = zeros({6, 4}), .k = 2, .capacity = INT64_MAX};
  describe_outputs(op);
  EXPECT(bytes_of(op.y) == 0);
  EXPECT(throws<ValueError>("moe_dispatch: capacity must be between", [&] { result_of(op); }));
  EXPECT(throws<ValueError>("quantize_weight: bits must be one of [4, 8], got 0",
                            [] { result_of(QuantizeWeight{zeros({2, 64}), 0, 0}); }));
}

template <class... Ops>
void all_ran_and_name_a_missing_input(OperatorList<Ops...>) {
  EXPECT(ran == std::set<std::string>{Ops::name...});
  EXPECT((throws<TypeError>("must be a tensor", [] { result_of(Ops{}); }) && ...));
}

}  // namespace

int main() {
  recurrences();
  attention();
  experts();
  vision();
  linears();
  a_number_out_of_range_is_named_and_costs_no_memory();
  all_ran_and_name_a_missing_input(Operators{});
}

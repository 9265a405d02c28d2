// Every operator runs from its inputs alone. `Plan` checks the outputs that were described.
#include "calls.h"

namespace {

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
  for (const auto body : Calls::all) body();
  a_number_out_of_range_is_named_and_costs_no_memory();
  all_ran_and_name_a_missing_input(Operators{});
}

// The core from C++, with no Python: the caller owns outputs, workspace and threads.
#include <cmath>
#include <vector>

#include "expect.h"
#include "polykern/polykern.h"

using namespace polykern;

namespace {

struct Floats {
  std::vector<float> values;
  TensorView view;

  Floats(std::initializer_list<int64_t> shape, float fill) : view(nullptr, DType::float32, shape) {
    values.assign(view.elements(), fill);
    view.data = values.data();
  }
};

template <class Op>
void run(const Op& op, const Context& context = {}) {
  const Plan plan(op, context);
  std::vector<char> workspace(plan.workspace_bytes() + 1);
  plan.run(workspace.data() + 1);
}

// With equal keys, no bonus and no decay, y is the running mean of v.
void wkv_averages() {
  constexpr int64_t steps = 100;
  Floats decay({1}, -100), first({1}, 0), k({1, steps, 1}, 3), v({1, steps, 1}, 0);
  Floats y({1, steps, 1}, NAN), checkpoints({1, steps / kWkvCheckpointSteps, 4, 1}, NAN);
  for (int t = 0; t < steps; ++t) v.values[t] = t;
  const WkvInputs inputs{decay.view, first.view, k.view, v.view};
  run(Wkv{inputs, y.view, {}, checkpoints.view});
  for (int t = 0; t < steps; ++t) EXPECT(std::abs(y.values[t] - t / 2.0) < 1e-4);

  Floats grad_y({1, steps, 1}, 0), grad_decay({1}, NAN), grad_first({1}, NAN);
  Floats grad_k({1, steps, 1}, NAN), grad_v({1, steps, 1}, NAN);
  grad_y.values.back() = steps;
  run(WkvBackward{inputs,
                  checkpoints.view,
                  grad_y.view,
                  {},
                  grad_decay.view,
                  grad_first.view,
                  grad_k.view,
                  grad_v.view});
  for (int t = 0; t < steps; ++t) {
    EXPECT(std::abs(grad_v.values[t] - 1) < 1e-5);
    EXPECT(std::abs(grad_k.values[t] - (t - 49.5)) < 1e-3);
  }
  EXPECT(std::abs(grad_first.values[0] - 49.5) < 1e-3);
}

void rope_uses_the_callers_threads() {
  static int regions = 0;
  Floats x({1, 4096, 16, 2}, 1);
  Context context;
  context.parallel = {4, [](int, void (*worker)(void*), void* closure) {
                        ++regions;
                        worker(closure);
                      }};
  run(Rope{.q = x.view, .q_out = x.view}, context);
  EXPECT(regions == 1);
  EXPECT(std::abs(x.values.back() - (std::cos(4095.0) + std::sin(4095.0))) < 1e-6);
}

void errors_name_the_argument() {
  Floats x({1, 2, 3, 4}, 1), small({1, 2, 3, 2}, 7);
  EXPECT(throws<TypeError>("rope: q_out must be a tensor", [&] { run(Rope{.q = x.view}); }));
  EXPECT(throws<ValueError>("rope: q_out must have the shape of q",
                            [&] { run(Rope{.q = x.view, .q_out = small.view}); }));
  EXPECT(small.values[0] == 7);

  const Context elsewhere{.device = {kDLVulkan, 0}};
  x.view.device = elsewhere.device;
  EXPECT(throws<DeviceError>("no back end",
                             [&] { run(Rope{.q = x.view, .q_out = x.view}, elsewhere); }));
}

}  // namespace

int main() {
  wkv_averages();
  rope_uses_the_callers_threads();
  errors_name_the_argument();
}

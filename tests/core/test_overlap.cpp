// The overlap tests against a count of every byte, on random small views.
#include <random>
#include <vector>

#include "expect.h"
#include "runtime/overlap.h"

using namespace polykern;

namespace {

alignas(8) char arena[8192];

TensorView random_view(std::mt19937& random) {
  const DType dtype = random() % 2 ? DType::float16 : DType::float32;
  TensorView view(arena + 4096 + random() % 32 * size_of(dtype), dtype, {1, 1, 1});
  for (int axis = 0; axis < 3; ++axis) {
    view.shape[axis] = 1 + random() % 4;
    view.strides[axis] = int(random() % 41) - 10;
  }
  return view;
}

std::vector<int> uses_of_each_byte(const TensorView& view) {
  std::vector<int> uses(sizeof arena);
  for (int64_t i = 0; i < view.elements(); ++i) {
    int64_t offset = 0, rest = i;
    for (int axis = 0; axis < 3; rest /= view.shape[axis++]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    const int64_t first = static_cast<char*>(view.data) - arena + offset * size_of(view.dtype);
    for (int byte = 0; byte < size_of(view.dtype); ++byte) ++uses[first + byte];
  }
  return uses;
}

}  // namespace

int main() {
  std::mt19937 random(0);
  int shared_pairs = 0;
  constexpr int kTrials = 20000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const TensorView a = random_view(random), b = random_view(random);
    const auto in_a = uses_of_each_byte(a), in_b = uses_of_each_byte(b);
    bool shared = false, repeated = false;
    for (size_t byte = 0; byte < sizeof arena; ++byte) {
      shared |= in_a[byte] && in_b[byte];
      repeated |= in_a[byte] > 1;
    }
    EXPECT(may_overlap(a, b) == shared);
    EXPECT(may_overlap_itself(a) || !repeated);
    shared_pairs += shared;
  }
  EXPECT(shared_pairs > kTrials / 10 && shared_pairs < kTrials * 9 / 10);
}

#include "calls.h"

static const Calls calls([] {
  EXPECT(has_shape(result_of(MulticlassNms{zeros({2, 9, 4}), zeros({2, 3, 9})}).index, {2, 100}));
});

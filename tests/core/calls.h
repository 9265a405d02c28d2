// What each family's file in calls/ needs to run its operators from their inputs alone.
#pragma once

#include <cstring>
#include <set>
#include <vector>

#include "expect.h"
#include "polykern/polykern.h"

using namespace polykern;

/// test_outputs.cpp runs every body that is given to one of these.
struct Calls {
  inline static std::vector<void (*)()> all;
  explicit Calls(void (*body)()) { all.push_back(body); }
};

inline const HostMemory memory;
inline std::set<std::string> ran;

inline TensorView zeros(std::initializer_list<int64_t> shape, DType dtype = DType::float32) {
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

inline bool has_shape(const TensorView& view, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), view.shape, view.shape + view.rank);
}

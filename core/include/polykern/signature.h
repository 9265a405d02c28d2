// An operator's declaration as text, for bindings that work out shapes with unknown sizes.
//
// Expressions are in Python's syntax. They read a field `x` as `x`, `x_shape` and `x_dtype`.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "polykern/visibility.h"

namespace POLYKERN_PUBLIC polykern {

/// Whatever the declaration leaves open is empty.
struct TensorSignature {
  std::string name;
  std::string condition;  ///< The rest applies only if this holds.
  std::string meaning;    ///< As in "[B,T,C]".
  std::string least_rank, most_rank;
  std::string shape, dtype;
  std::string model;  ///< As an output it is made like this tensor, and is left out if that is.
  bool keeps_layout;
};

struct NumberSignature {
  std::string name;
  std::string least, most;
  std::vector<int64_t> choices;
};

struct Signature {
  std::vector<TensorSignature> tensors;
  std::vector<NumberSignature> numbers;
};

template <class Op>
POLYKERN_PUBLIC Signature signature_of();

}  // namespace POLYKERN_PUBLIC polykern

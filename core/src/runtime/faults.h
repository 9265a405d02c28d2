// How a GPU kernel tells the host of a bad value, without anyone waiting. It stores one word in
// pinned host memory, and `raise_gpu_errors` reads that word.
#pragma once

#include "polykern/context.h"
#include "runtime/portable.h"

namespace polykern {

/// An argument and the rule that it broke. faults.cpp has their words.
enum class Fault : uint8_t {
  cu_seqlens,
  cu_seqlens_q,
  cu_seqlens_k,
  valid,
  positions,
  cache_seqlens,
  page,
  paged_length,
  shared_slot,
  state_index,
  shared_state,
  draft_index,
  shared_draft,
  log_gate,  ///< Its value is a float's bits.
  expert,
  row,
  shared_row,
  offsets,
  label
};

/// Where one operator's kernels report. The word holds the operator, the fault and the value.
class Faults {
 public:
  static constexpr int kValueBits = 48, kFaultBits = 8;
  static constexpr int64_t kLargestValue = (int64_t{1} << (kValueBits - 1)) - 1;

  Faults() = default;

  /// The context's device must be current.
  template <class Op>
  static Faults of(const Context& context) {
    static const uint64_t number = enrol(Op::name);
    Faults faults;
    faults.word_ = word_on(context.device.device_id);
    faults.number_ = number;
    return faults;
  }

  POLYKERN_INLINE void report(Fault fault, int64_t value) const {
    const uint64_t bits = clamped(value, -kLargestValue, +kLargestValue) + kLargestValue;
    *word_ = (number_ << kFaultBits | uint64_t(fault)) << kValueBits | bits;
  }

 private:
  /// Numbers start at 1, so that a word of 0 means no fault.
  static uint64_t enrol(const char* operator_name);
  static volatile uint64_t* word_on(int device);

  volatile uint64_t* word_;
  uint64_t number_;
};

}  // namespace polykern

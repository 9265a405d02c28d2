// Which calls Hopper's kernels take, and in which form.
#include "ops/attention/gpu/edges.cuh"
#include "ops/attention/gpu/scoring.cuh"
#include "ops/attention/sm90/forms.cuh"

namespace polykern::attention {
namespace {

bool is_wide(const Inputs& in) { return greater(in.size, in.value_size) > 128; }

/// Calls `body<T, Size, Plain>()` with the least size that holds the call's heads.
template <class Body>
void with_form(const Inputs& in, const Body& body) {
  const int size = greater(in.size, in.value_size);
  const auto with_size = [&]<class T, bool Plain>() {
    if (size <= 64) return body.template operator()<T, 64, Plain>();
    if constexpr (Plain) {
      if (size <= 96) return body.template operator()<T, 96, Plain>();
    }
    if (size <= 128) return body.template operator()<T, 128, Plain>();
    if (size <= 192 && in.value_size <= 128) return body.template operator()<T, 192, Plain>();
    body.template operator()<T, 256, Plain>();
  };
  gpu::with_half_type(in.q.dtype, [&]<class T>(T) {
    has_plain_scores(in) ? with_size.template operator()<T, true>()
                         : with_size.template operator()<T, false>();
  });
}

const char* decline(const Inputs& in, bool results_aligned, int device) {
  if (size_of(in.q.dtype) != 2) return "q is not float16 or bfloat16";
  if (in.softcap > Scoring::kMostFastCap) return "softcap is over 128";
  if (in.block_table && in.key_sequences.valid) return "the cache is both paged and padded";
  if (!can_be_mapped(in.q, in.size) || !can_be_mapped(in.k, in.size) ||
      !can_be_mapped(in.v, in.value_size))
    return "q, k or v is empty, or its rows are not aligned to 16 bytes";
  if (!results_aligned) return "a result's rows are not aligned to 16 bytes";
  return gpu::hopper::runs_on(device) ? nullptr : "it needs sm_90, and a build for sm_90a";
}

bool is_aligned(const Strided<4>& tokens, int size) { return gpu::RowLayout(tokens, size).aligned; }

/// A quarter of a tile would be in use.
bool is_tiny(const Inputs& in) {
  return greater(in.size, in.value_size) <= 64 && in.key_sequences.length <= 64;
}
constexpr const char* kTiny = "it is slower on up to 64 keys of up to 64 channels";

}  // namespace

const char* why_not_hopper(const Forward& pass, int device) {
  if (is_tiny(pass)) return kTiny;
  return decline(pass, is_aligned(pass.out, pass.value_size), device);
}

const char* why_not_hopper(const Backward& pass, int device) {
  if (is_tiny(pass)) return kTiny;
  return decline(pass,
                 is_aligned(pass.grad_k, pass.size) && is_aligned(pass.grad_v, pass.value_size) &&
                     (!is_wide(pass) || is_aligned(pass.grad_q, pass.size)),
                 device);
}

void run_hopper(const Forward& pass, const Context& context, Workspace& workspace) {
  with_form(pass, [&]<class T, int Size, bool Plain>() {
    forward_on_hopper<T, Size, Plain>(pass, context, workspace);
  });
}

void run_hopper(const Backward& pass, const Context& context, Workspace& workspace) {
  with_form(pass, [&]<class T, int Size, bool Plain>() {
    if constexpr (Size > 128) {
      wide_backward_on_hopper<T, Size, Plain>(pass, context, workspace);
    } else {
      backward_on_hopper<T, Size, Plain>(pass, context, workspace);
    }
  });
}

}  // namespace polykern::attention

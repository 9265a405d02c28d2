#include "ops/attention/gpu/softmax.cuh"
#include "ops/attention/sm90/tokens.cuh"

namespace polykern::attention {

TokenMap::TokenMap(const Strided<4>& tokens, int size, int tile)
    : map(gpu::hopper::describe({tokens.data,
                                 2,
                                 {uint64_t(size), uint64_t(tile), kDigit, kDigit, 1},
                                 {uint64_t(tokens.strides[1]) * 2, 16, 16 * kDigit},
                                 uint32_t(tile)})),
      pitches{tokens.strides[0] / 8, tokens.strides[1] / 8, tokens.strides[2] / 8} {}

namespace {

const char* decline(const Inputs& in, bool results_aligned, int device) {
  if (size_of(in.q.dtype) != 2) return "q is not float16 or bfloat16";
  if (greater(in.size, in.value_size) > 128) return "a head has over 128 channels";
  if (!has_plain_scores(in))
    return "there is a mask, ALiBi, softcap, dropout or a scale not above 0";
  if (in.block_table) return "the cache is paged";
  if (!can_be_mapped(in.q, in.size) || !can_be_mapped(in.k, in.size) ||
      !can_be_mapped(in.v, in.value_size))
    return "q, k or v is empty, or its rows are not aligned to 16 bytes";
  if (!results_aligned) return "a result's rows are not aligned to 16 bytes";
  return gpu::hopper::runs_on(device) ? nullptr : "it needs sm_90, and a build for sm_90a";
}

bool is_aligned(const Strided<4>& tokens, int size) { return gpu::RowLayout(tokens, size).aligned; }

}  // namespace

const char* why_not_hopper(const Forward& pass, int device) {
  return decline(pass, is_aligned(pass.out, pass.value_size), device);
}

const char* why_not_hopper(const Backward& pass, int device) {
  return decline(
      pass, is_aligned(pass.grad_k, pass.size) && is_aligned(pass.grad_v, pass.value_size), device);
}

}  // namespace polykern::attention

// A block packs one tile, with a thread for each of the consumers' threads.
#include "gpu/elements.cuh"
#include "gpu/runtime/launch.cuh"
#include "ops/attention/sm90/mask_tiles.cuh"
#include "runtime/device.h"

namespace polykern::attention {
namespace {

using namespace gpu;

struct Packing : Inputs {
  MaskTiles to;
  Divisor axes[4], per_query;
};

template <class Element>
__global__ void __launch_bounds__(kConsumerThreads)
    pack_mask(const POLYKERN_GRID_CONSTANT Packing in) {
  const MaskTiles& to = in.to;
  uint32_t rest = blockIdx.x, place[4];
#pragma unroll
  for (int axis = 3; axis >= 0; --axis) place[axis] = in.axes[axis].split_off(rest);

  // Places past the last query or key repeat it.
  const int first_key = in.key_sequences.span(place[0]).begin;
  const auto offset_of = [&](bool is_key, int index) {
    if (is_key)
      return lesser<int64_t>(first_key + index, in.key_sequences.length - 1) * in.mask.strides[3];
    uint32_t query = lesser<int64_t>(index, in.query_sequences.length * to.shape.packing - 1);
    const int head = place[1] * to.shape.packing + in.per_query.split_off(query);
    return in.mask.offset(place[0], head, query, 0);
  };
  const Element* rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = place[2] * kJobRows + tile_team() * kTile + tile_row(2 * half);
    rows[half] = static_cast<const Element*>(in.mask.data) + offset_of(to.shape.keys_down, row);
  }

  char* const tile = to.tiles + int64_t{blockIdx.x} * to.tile_bytes;
  uint64_t bits = 0;
  bool live = false, mixed = false;
#pragma unroll 2
  for (int strip = 0; strip < to.shape.columns / kTile; ++strip) {
    Accumulator added;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = place[3] * to.shape.columns + strip * kTile + tile_column(i);
      const Element element = rows[i / 2 % 2][offset_of(!to.shape.keys_down, column)];
      if constexpr (sizeof(Element) == 1) {
        added.x[i] = element ? 0 : -INFINITY;
        bits |= uint64_t{element != 0} << strip * 8 + i;
      } else {
        added.x[i] = to_float(element);
      }
      live |= added.x[i] != -INFINITY, mixed |= added.x[i] != 0;
    }
    const int own = strip * kConsumerThreads + threadIdx.x;
    if (sizeof(Element) > 1 && to.encoding == MaskTiles::kFloats) {
      Pack<float, 4>::of(added.x).store(reinterpret_cast<float*>(tile) + own * 8);
      Pack<float, 4>::of(added.x + 4).store(reinterpret_cast<float*>(tile) + own * 8 + 4);
    } else if constexpr (sizeof(Element) == 2) {
      Pack<Element, 8>::of(added.x).store(reinterpret_cast<Element*>(tile) + own * 8);
    }
  }
  if (sizeof(Element) == 1) reinterpret_cast<uint64_t*>(tile)[threadIdx.x] = bits;

  live = __syncthreads_or(live), mixed = __syncthreads_or(mixed);
  MaskRow::Flags* const flags = to.flags + (place[0] * to.extents[2] + place[2]) * to.words;
  const bool repeats = to.extents[3] == 1;
  for (int word = threadIdx.x; word < (repeats ? to.words : 1); word += kConsumerThreads) {
    MaskRow::Flags& own = flags[word + place[3] / 32];
    const uint32_t own_bits = repeats ? ~0u : 1u << place[3] % 32;
    if (live) atomicOr(&own.live, own_bits);
    if (mixed) atomicOr(&own.mixed, own_bits);
  }
}

}  // namespace

MaskTiles::MaskTiles(const Inputs& in, const Shape& shape, const Context& context,
                     Workspace& workspace)
    : shape(shape) {
  if (!in.mask) return;
  const DType dtype = in.mask.dtype;
  encoding = dtype == DType::bool8 ? kBits : dtype == in.q.dtype ? kHalves : kFloats;
  tile_bytes = kConsumerThreads *
               (encoding == kBits ? 8 : shape.columns / 2 * (encoding == kHalves ? 2 : 4));

  const int64_t* const strides = in.mask.strides;
  const int64_t queries = in.query_sequences.length * shape.packing, keys = in.key_sequences.length;
  const int query_axis = shape.keys_down ? 3 : 2, key_axis = shape.keys_down ? 2 : 3;
  const bool by_query = strides[2] || (shape.packing > 1 && strides[1]);
  extents[0] = strides[0] || in.key_sequences.valid ? in.query_sequences.rows : 1;
  extents[1] = strides[1] ? in.heads / shape.packing : 1;
  extents[query_axis] =
      by_query ? ceil_div(queries, shape.keys_down ? shape.columns : kJobRows) : 1;
  extents[key_axis] = strides[3] ? ceil_div(keys, shape.keys_down ? kJobRows : shape.columns) : 1;
  words = ceil_div(shape.keys_down ? queries : keys, 32 * shape.columns);

  const int64_t count = extents[0] * extents[1] * extents[2] * extents[3],
                flag_count = extents[0] * extents[2] * words;
  flags = workspace.take<MaskRow::Flags>(flag_count);
  tiles = workspace.take<char>(count * tile_bytes);
  if (workspace.counting()) return;
  Packing work{in, *this, {}, Divisor(shape.packing)};
  for (int axis = 0; axis < 4; ++axis) work.axes[axis] = Divisor(extents[axis]);
  fill_bytes(context, flags, 0, flag_count * sizeof *flags);
  const auto pack = [&]<class Element>(Element) {
    launch(context, pack_mask<Element>, {count, kConsumerThreads}, work);
  };
  encoding == kBits ? pack(uint8_t{}) : with_float_type(dtype, pack);
}

}  // namespace polykern::attention

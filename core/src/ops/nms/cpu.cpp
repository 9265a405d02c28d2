// Greedy NMS. Tasks share out the classes of all images. A class's candidates go into a heap, so
// only those that are reached get sorted, and each is tested against a vector of survivors at a
// time. A second round merges each image's lists.
#include <algorithm>

#include "cpu/vector.h"
#include "ops/nms/kernels.h"
#include "runtime/parallel.h"

namespace polykern::nms {
namespace {

using namespace cpu;

/// Each has scratch memory of its own, so their number depends on the shape alone.
constexpr int64_t kMostTasks = 64;

template <class R>
struct Candidate {
  R score;
  int number;  // Of its box, or while lists are merged, of its class.

  bool operator<(const Candidate& other) const {
    return score < other.score || (score == other.score && number > other.number);
  }
};

/// The survivors of a class, best first.
template <class R>
struct List {
  Candidate<R>* next;
  Candidate<R>* end;
};

template <class R>
int find_candidates(const Call& call, int64_t image, int64_t label, Candidate<R>* found) {
  const R threshold = call.score_threshold;
  const int64_t stride = call.scores.inner_stride(), start = call.scores.offset(image, label, 0);
  int count = 0;
  with_float_type(call.scores.dtype, [&]<class T>(T) {
    for (int first = 0, boxes = call.boxes_per_class; first < boxes; first += kLanes<R>) {
      const int lanes = lanes_for<R>(boxes - first);
      Vec<R> scores;
      if constexpr (std::is_same_v<Real<T>, R>) {
        scores =
            load(static_cast<const T*>(call.scores.data) + start + first * stride, stride, lanes);
      } else {
        scores = load_any<R>(call.scores, start + first * stride, lanes);
      }
      for (uint32_t above = lane_mask(scores > threshold) & ((1u << lanes) - 1); above;
           above &= above - 1) {
        const int lane = __builtin_ctz(above);
        found[count++] = {scores[lane], first + lane};
      }
    }
  });
  return count;
}

template <class R>
bool is_suppressed(const Box<R>& box, const Box<Vec<R>>* survivors, int count, R threshold,
                   R pixel) {
  using V = Vec<R>;
  const Box<V> candidate{splat<V>(box.left), splat<V>(box.top), splat<V>(box.right),
                         splat<V>(box.bottom)};
  for (int first = 0; first < count; first += kLanes<R>) {
    const uint32_t allowed =
        lane_mask(iou(candidate, survivors[first / kLanes<R>], splat<V>(pixel)) <= threshold);
    if (~allowed & ((1u << lanes_for<R>(count - first)) - 1)) return true;
  }
  return false;
}

/// Returns the number of survivors.
template <class R>
int suppress(const Call& call, int64_t image, int64_t label, Candidate<R>* heap, Box<Vec<R>>* boxes,
             Candidate<R>* survivors) {
  int waiting = find_candidates(call, image, label, heap), kept = 0;
  std::make_heap(heap, heap + waiting);
  R threshold = call.iou_threshold;
  for (int left = lesser(waiting, call.most_candidates); left > 0 && kept < call.most_survivors;
       --left) {
    std::pop_heap(heap, heap + waiting--);
    const Box<R> box = call.box<R, Access>(image, label, heap[waiting].number);
    if (is_suppressed<R>(box, boxes, kept, threshold, !call.normalized)) continue;

    Box<Vec<R>>& to = boxes[kept / kLanes<R>];
    const int lane = kept % kLanes<R>;
    if (lane == 0) to = Box<Vec<R>>();
    to.left[lane] = box.left, to.top[lane] = box.top;
    to.right[lane] = box.right, to.bottom[lane] = box.bottom;
    survivors[kept++] = heap[waiting];
    threshold = tightened<R>(threshold, call.eta);
  }
  return kept;
}

template <class R>
void merge(const Call& call, int64_t image, List<R>* lists, Candidate<R>* heap) {
  int waiting = 0, row = 0;
  const auto offer = [&](int label) {
    if (lists[label].next == lists[label].end) return;
    heap[waiting++] = {lists[label].next->score, label};
    std::push_heap(heap, heap + waiting);
  };
  for (int label = 0; label < call.classes; ++label) offer(label);
  for (; waiting > 0 && row < call.max_detections; ++row) {
    std::pop_heap(heap, heap + waiting--);
    const int label = heap[waiting].number;
    call.report<R, Access>(image, row, label, lists[label].next++->number);
    offer(label);
  }
  call.counts[image] = row;
  for (; row < call.max_detections; ++row) call.report<R, Access>(image, row, -1, -1);
}

template <class R>
void run(const Call& call, const Context& context, Workspace& workspace) {
  const int64_t count = call.images * call.classes, tasks = lesser(count, kMostTasks);
  const int64_t vectors = ceil_div(call.most_survivors, kLanes<R>);
  auto* heaps = workspace.take<Candidate<R>>(greater(tasks * call.boxes_per_class, count));
  auto* boxes = workspace.take<Box<Vec<R>>>(tasks * vectors);
  auto* survivors = workspace.take<Candidate<R>>(count * call.most_survivors);
  auto* lists = workspace.take<List<R>>(count);
  if (workspace.counting()) return;

  const int threads = threads_for(context, count * call.boxes_per_class);
  parallel_for(context, threads, tasks, [&](int64_t task) {
    for (int64_t list = count * task / tasks; list < count * (task + 1) / tasks; ++list) {
      const int64_t image = list / call.classes, label = list % call.classes;
      Candidate<R>* first = survivors + list * call.most_survivors;
      lists[list] = {first, first};
      if (label == call.background) continue;
      lists[list].end += suppress(call, image, label, heaps + task * call.boxes_per_class,
                                  boxes + task * vectors, first);
    }
  });
  parallel_for(context, threads, call.images, [&](int64_t image) {
    merge(call, image, lists + image * call.classes, heaps + image * call.classes);
  });
}

}  // namespace

template <Isa>
void run_cpu(const MulticlassNms& op, const Context& context, Workspace& workspace) {
  const bool wide = op.boxes.dtype == DType::float64 || op.scores.dtype == DType::float64;
  (wide ? run<double> : run<float>)(Call(op), context, workspace);
}

template void run_cpu<kIsa>(const MulticlassNms&, const Context&, Workspace&);

}  // namespace polykern::nms

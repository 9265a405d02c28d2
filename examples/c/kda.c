/* KDA forward and backward through the C ABI. It checks one gradient by a finite difference. */
#include <math.h>
#include <polykern/c_api.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define INPUT(name, from)                            \
  {                                                  \
    name, POLYKERN_INPUT, { .tensor = &(from).view } \
  }
#define OUTPUT(name, to)                            \
  {                                                 \
    name, POLYKERN_OUTPUT, { .tensor = &(to).view } \
  }

typedef struct {
  DLTensor view;
  int64_t shape[POLYKERN_MAX_RANK];
} Tensor;

static void check(PolykernStatus status) {
  if (status == POLYKERN_OK) return;
  fprintf(stderr, "%s\n", polykern_last_error());
  exit(1);
}

static size_t elements(const DLTensor* view) {
  size_t count = 1;
  for (int axis = 0; axis < view->ndim; ++axis) count *= view->shape[axis];
  return count;
}

static double* values(Tensor* tensor) { return tensor->view.data; }

/* Float64 numbers from `low` to `high`, as [1,40,2] or [1,40,2,16]. */
static void draw(Tensor* tensor, int ndim, double low, double high) {
  *tensor = (Tensor){{NULL, {kDLCPU, 0}, ndim, {kDLFloat, 64, 1}, tensor->shape, NULL, 0},
                     {1, 40, 2, 16}};
  tensor->view.data = malloc(elements(&tensor->view) * sizeof(double));
  for (size_t i = 0; i < elements(&tensor->view); ++i)
    values(tensor)[i] = low + (high - low) * rand() / RAND_MAX;
}

static void leave_to_polykern(Tensor* tensor) {
  tensor->view = (DLTensor){.ndim = POLYKERN_UNKNOWN, .shape = tensor->shape};
}

/* Gives memory to the outputs that have none, and runs. */
static void run(const char* name, const PolykernArgument* arguments, size_t count) {
  const PolykernCall call = {name, arguments, count, NULL};
  size_t bytes;
  check(polykern_describe_outputs(&call));
  check(polykern_workspace_bytes(&call, &bytes));
  for (size_t i = 0; i < count; ++i) {
    DLTensor* output = arguments[i].kind == POLYKERN_OUTPUT ? arguments[i].value.tensor : NULL;
    if (output && !output->data) output->data = malloc(elements(output) * output->dtype.bits / 8);
  }
  void* workspace = malloc(bytes);
  check(polykern_run(&call, workspace, bytes));
  free(workspace);
}

static double dot(Tensor* a, Tensor* b) {
  double sum = 0;
  for (size_t i = 0; i < elements(&a->view); ++i) sum += values(a)[i] * values(b)[i];
  return sum;
}

int main(void) {
  static Tensor q, k, v, g, beta, grad_out, out, grads[5];
  if (polykern_abi_version() != POLYKERN_ABI_VERSION) return 1;
  draw(&q, 4, -1, 1), draw(&k, 4, -1, 1), draw(&v, 4, -1, 1), draw(&grad_out, 4, -1, 1);
  draw(&g, 4, -1, -0.1), draw(&beta, 3, 0, 1);
  leave_to_polykern(&out);
  for (size_t i = 0; i < COUNT(grads); ++i) leave_to_polykern(&grads[i]);

#define SHARED                                                                       \
  INPUT("q", q), INPUT("k", k), INPUT("v", v), INPUT("g", g), INPUT("beta", beta), { \
    "l2norm", POLYKERN_BOOL, {.integer = 1}                                          \
  }
  const PolykernArgument forward[] = {SHARED, OUTPUT("out", out)};
  const PolykernArgument backward[] = {SHARED,
                                       INPUT("grad_out", grad_out),
                                       OUTPUT("grad_q", grads[0]),
                                       OUTPUT("grad_k", grads[1]),
                                       OUTPUT("grad_v", grads[2]),
                                       OUTPUT("grad_g", grads[3]),
                                       OUTPUT("grad_beta", grads[4])};
  run("kda", forward, COUNT(forward));
  run("kda_backward", backward, COUNT(backward));

  const double before = dot(&out, &grad_out), step = 1e-6, gradient = values(&grads[1])[100];
  values(&k)[100] += step;
  run("kda", forward, COUNT(forward));
  const double slope = (dot(&out, &grad_out) - before) / step;
  printf("a key's gradient is %.6f, and its finite difference %.6f\n", gradient, slope);
  return !(fabs(gradient - slope) < 1e-4 * fabs(slope));
}

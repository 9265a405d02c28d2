// Runs causal attention forward and backward, and checks a gradient against a finite difference.
// `plain cuda` does so on a stream of its own.
#include <polykern/polykern.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <span>
#include <string_view>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace pk = polykern;

namespace {

struct Device {
  pk::Context context;
  pk::Allocate allocate = pk::HostMemory();
};

Device open_gpu() {
#ifdef WITH_CUDA
  static const auto check = [](cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
  };
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  // The host can fill and read managed memory. It lasts until the program ends.
  const auto allocate = [](size_t bytes) {
    void* memory;
    check(cudaMallocManaged(&memory, bytes));
    return memory;
  };
  return {{.device = {kDLCUDA, 0}, .stream = stream}, allocate};
#else
  throw std::runtime_error("this program was built without the CUDA toolkit");
#endif
}

std::span<float> floats(const pk::TensorView& tensor) {
  return {static_cast<float*>(tensor.data), static_cast<size_t>(tensor.elements())};
}

pk::TensorView random_heads(const Device& device) {
  static std::mt19937 generator;
  pk::TensorView tensor(nullptr, pk::DType::float32, {2, 100, 4, 64}, device.context.device);
  tensor.data = device.allocate(pk::bytes_of(tensor));
  for (float& value : floats(tensor)) value = std::normal_distribution<float>()(generator);
  return tensor;
}

double dot(const pk::TensorView& a, const pk::TensorView& b) {
  double sum = 0;
  for (size_t i = 0; i < floats(a).size(); ++i) sum += floats(a)[i] * floats(b)[i];
  return sum;
}

bool gradient_is_right(const Device& device) {
  pk::Attention forward;
  forward.q = random_heads(device);
  forward.k = random_heads(device);
  forward.v = random_heads(device);
  forward.causal = true;
  const pk::TensorView grad_out = random_heads(device), direction = random_heads(device);
  pk::run(forward, device.context, device.allocate);

  pk::AttentionBackward backward{forward, forward.out, forward.lse, forward.lse_rest, grad_out};
  pk::run(backward, device.context, device.allocate);
  pk::wait(device.context);
  const double gradient = dot(backward.grad_q, direction);

  const auto loss_after = [&](float step) {
    for (size_t i = 0; i < floats(direction).size(); ++i)
      floats(forward.q)[i] += step * floats(direction)[i];
    pk::run(forward, device.context, device.allocate);
    pk::wait(device.context);
    return dot(forward.out, grad_out);
  };
  const double above = loss_after(0.01), below = loss_after(-0.02);
  const double difference = (above - below) / 0.02;
  std::printf("%s: gradient %.3f, finite difference %.3f\n",
              pk::Plan(backward, device.context).kernel(), gradient, difference);
  return std::abs(gradient - difference) < 1e-2 * std::abs(difference);
}

}  // namespace

int main(int count, char** arguments) try {
  const std::string_view where = count > 1 ? arguments[1] : "cpu";
  if (where != "cpu" && where != "cuda") throw std::invalid_argument("usage: plain [cpu|cuda]");
  return gradient_is_right(where == "cuda" ? open_gpu() : Device{}) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}

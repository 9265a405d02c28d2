// Batch norm's kernels. Both directions have the same three stages:
//   sum     two sums over each channel's positions, in parts
//   finish  the channel's results from those, in float64, and a linear map for its elements
//   apply   that map, to every element
// `Access` reads and writes single elements of any floating dtype, on the back end at hand.
#pragma once

#include <cmath>

#include "ops/batch_norm/layout.h"
#include "polykern/ops/batch_norm.h"
#include "runtime/isa.h"
#include "runtime/workspace.h"

namespace polykern::batch_norm {

/// Forward, of d and d^2; backward, of grad_y and grad_y * d. Here d is x less the channel's pivot,
/// a value near its mean, so that a large mean leaves nothing to cancel.
struct Sums {
  double first, second;

  POLYKERN_INLINE Sums& operator+=(const Sums& other) {
    first += other.first;
    second += other.second;
    return *this;
  }
};

/// out = (x - centre) * by_x + grad_y * by_grad + shift. The centre is the mean, rounded, and the
/// shift makes up for that rounding.
template <class R>
struct alignas(16) LinearMap {
  R centre, by_x, by_grad, shift;
};

template <class Access>
POLYKERN_KERNEL_INLINE double read_or(const Strided<1>& tensor, int64_t channel, double if_absent) {
  return tensor ? Access::read(tensor, tensor.offset(channel)) : if_absent;
}

struct Forward {
  static constexpr bool kBackward = false;

  Layout layout;
  Strided<1> weight, bias, running_mean, running_var, next_mean, next_var;
  Strided<2> given_moments, moments;
  double momentum, eps;
  bool training, unbiased;

  explicit Forward(const BatchNorm& op);

  POLYKERN_INLINE bool needs_sums() const { return training && !given_moments; }
  POLYKERN_INLINE bool maps_x() const { return true; }

  template <class R, class Access>
  POLYKERN_KERNEL_INLINE R pivot(int64_t channel) const {
    Strided<1> x;
    x.data = layout.x.data;
    x.dtype = layout.dtype;
    return Access::read(x, channel * layout.x.channel_stride);
  }

  template <class R, class Access>
  POLYKERN_KERNEL_INLINE LinearMap<R> finish(int64_t channel, const Sums& sums) const {
    double count = layout.positions, mean = 0, variance = 0;
    if (!training) {
      mean = read_or<Access>(running_mean, channel, 0);
      variance = read_or<Access>(running_var, channel, 1);
    } else if (given_moments) {
      count = *given_moments.at<double>(0, channel);
      mean = *given_moments.at<double>(1, channel);
      variance = *given_moments.at<double>(2, channel);
    } else if (count > 0) {
      const double distance = sums.first / count;
      mean = pivot<R, Access>(channel) + distance;
      variance = greater(sums.second / count - distance * distance, 0.0);
    }
    *moments.at<double>(0, channel) = count;
    *moments.at<double>(1, channel) = mean;
    *moments.at<double>(2, channel) = variance;
    if (next_mean) {
      const double share = count > 0 ? momentum : 0;
      follow<Access>(running_mean, next_mean, channel, share, mean);
      follow<Access>(running_var, next_var, channel, share,
                     unbiased && count > 1 ? variance * count / (count - 1) : variance);
    }

    const double scale = read_or<Access>(weight, channel, 1) / sqrt(variance + eps);
    const R centre = mean;
    return {centre, R(scale), 0, R(read_or<Access>(bias, channel, 0) - (mean - centre) * scale)};
  }

 private:
  template <class Access>
  POLYKERN_KERNEL_INLINE static void follow(const Strided<1>& running, const Strided<1>& next,
                                            int64_t channel, double share, double value) {
    const double old = Access::read(running, running.offset(channel));
    Access::write(next, next.offset(channel), (1 - share) * old + share * value);
  }
};

struct Backward {
  static constexpr bool kBackward = true;

  Layout layout;
  Strided<1> weight, grad_weight, grad_bias;
  Strided<2> moments, given_sums, sums_out;
  double eps;
  bool training;

  explicit Backward(const BatchNormBackward& op);

  POLYKERN_INLINE bool needs_sums() const {
    return !given_sums && (training || grad_weight || grad_bias || sums_out);
  }
  /// With fixed moments, x's gradient does not depend on x, even where x is infinite.
  POLYKERN_INLINE bool maps_x() const { return training; }

  template <class R, class Access>
  POLYKERN_KERNEL_INLINE R pivot(int64_t channel) const {
    return *moments.at<double>(1, channel);
  }

  template <class R, class Access>
  POLYKERN_KERNEL_INLINE LinearMap<R> finish(int64_t channel, Sums sums) const {
    const double count = *moments.at<double>(0, channel), mean = *moments.at<double>(1, channel);
    const double inverse = 1 / sqrt(*moments.at<double>(2, channel) + eps);
    const R centre = mean;
    sums.second -= (mean - centre) * sums.first;
    if (given_sums) sums = {*given_sums.at<double>(0, channel), *given_sums.at<double>(1, channel)};
    if (sums_out) {
      *sums_out.at<double>(0, channel) = sums.first;
      *sums_out.at<double>(1, channel) = sums.second;
    }
    if (grad_bias) Access::write(grad_bias, grad_bias.offset(channel), sums.first);
    if (grad_weight) {
      Access::write(grad_weight, grad_weight.offset(channel),
                    count > 0 ? sums.second * inverse : 0);
    }

    const double scale = read_or<Access>(weight, channel, 1) * inverse;
    if (!training) return {0, 0, R(scale), 0};
    const double by_x = -scale * inverse * inverse * sums.second / count;
    return {centre, R(by_x), R(scale), R(-scale * sums.first / count - (mean - centre) * by_x)};
  }
};

template <Isa>
void forward_cpu(const BatchNorm& op, const Context& context, Workspace& workspace);
template <Isa>
void backward_cpu(const BatchNormBackward& op, const Context& context, Workspace& workspace);

void forward_gpu(const BatchNorm& op, const Context& context, Workspace& workspace);
void backward_gpu(const BatchNormBackward& op, const Context& context, Workspace& workspace);

}  // namespace polykern::batch_norm

// y = p0 u^2 + p1 u + p2 + p3 v for real params (..., 4) and points (..., 2), whose leading axes
// broadcast. Forward and backward run in C. Derivatives of any order.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "detail/polynomial_kernels.h"

namespace extautograd {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace detail {

// grad_y times the slopes of y, in C. Its own derivatives are plain torch.
struct PolynomialBackward : torch::autograd::Function<PolynomialBackward> {
  static variable_list forward(AutogradContext *ctx, const at::Tensor &grad_y,
                               const at::Tensor &params, const at::Tensor &points) {
    ctx->save_for_backward({grad_y, params, points});
    return polynomial_backward_in_c(grad_y, params, points);
  }

  // The slopes are (u^2, u, 1, v) and (2 p0 u + p1, p3). `grads` is a direction (dp, dx).
  static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto dtype = grads[0].scalar_type();
    const at::Tensor grad_y = saved[0].to(dtype).unsqueeze(-1);
    const auto p = saved[1].to(dtype).unbind(-1), x = saved[2].to(dtype).unbind(-1);
    const auto dp = grads[0].unbind(-1), dx = grads[1].unbind(-1);
    const at::Tensor &u = x[0], &v = x[1], &du = dx[0], &dv = dx[1];
    const at::Tensor dy =
        dp[0] * u * u + dp[1] * u + dp[2] + dp[3] * v + (2 * p[0] * u + p[1]) * du + p[3] * dv;
    return {dy, grad_y * at::stack({2 * u * du, du, at::zeros_like(du), dv}, -1),
            grad_y * at::stack({2 * (dp[0] * u + p[0] * du) + dp[1], dp[3]}, -1)};
  }
};

}  // namespace detail

struct Polynomial : torch::autograd::Function<Polynomial> {
  static at::Tensor forward(AutogradContext *ctx, const at::Tensor &params,
                            const at::Tensor &points) {
    ctx->save_for_backward({params, points});
    return detail::polynomial_in_c(params, points);
  }

  // Calling C from here would hide backward from autograd, and lose second derivatives.
  // If an input was broadcast, autograd sums its gradient back to its shape.
  static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
    const variable_list saved = ctx->get_saved_variables();
    return detail::PolynomialBackward::apply(grads[0], saved[0], saved[1]);
  }
};

inline at::Tensor polynomial(const at::Tensor &params, const at::Tensor &points) {
  // apply reads its inputs' shapes before forward can look at them.
  detail::require_values(params, "params");
  detail::require_values(points, "points");
  return Polynomial::apply(params, points);
}

}  // namespace extautograd

// y = c x for a real or complex number c, so grad_x = conj(c) grad_y.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/custom_function.h>

namespace extautograd {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct MulConstant : torch::autograd::Function<MulConstant> {
  static at::Tensor forward(AutogradContext *ctx, const at::Tensor &x, const at::Scalar &constant) {
    ctx->saved_data["constant"] = constant;
    ctx->saved_data["x_is_complex"] = x.is_complex();
    return x * constant;
  }

  // Made of torch operations, so it can be differentiated in turn.
  static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
    at::Tensor grad_x = grads[0] * ctx->saved_data["constant"].toScalar().conj();
    if (grad_x.is_complex() && !ctx->saved_data["x_is_complex"].toBool()) {
      grad_x = at::real(grad_x);
    }
    return {grad_x, at::Tensor()};  // An undefined tensor is C++'s None.
  }
};

inline at::Tensor mul_constant(const at::Tensor &x, const at::Scalar &constant) {
  TORCH_CHECK_VALUE(x.defined(), "x is an undefined tensor. Give it a value first.");
  return MulConstant::apply(x, constant);
}

}  // namespace extautograd

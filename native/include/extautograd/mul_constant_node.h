// MulConstant once more, as a graph node wired by hand: what torch::autograd::Function makes.
// This is for reading. It leans on torch's internals, so write new Functions as in mul_constant.h.
#pragma once

#include <ATen/FuncTorchTLS.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <memory>
#include <type_traits>

namespace extautograd {

using torch::autograd::variable_list;

struct MulConstantBackward : torch::autograd::Node {
  at::Scalar constant;
  bool x_is_complex = false;

  // One gradient for each edge. The constant is no tensor, so it has neither.
  variable_list apply(variable_list &&grads) override {
    if (!grads[0].defined()) return {at::Tensor()};  // The template would have made zeros.
    const at::Tensor grad_x = grads[0] * constant.conj();
    return {x_is_complex ? grad_x : at::real(grad_x)};
  }
};

namespace detail {

// Newer releases of torch own their nodes by intrusive_ptr, and older ones by shared_ptr.
template <class T>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>();
  } else {  // torch's deleter frees a long chain without overflowing the stack.
    return std::shared_ptr<T>(new T, [](T *node) { deleteNode(node); });
  }
}

}  // namespace detail

inline at::Tensor mul_constant_node(const at::Tensor &x, const at::Scalar &constant) {
  TORCH_CHECK_VALUE(x.defined(), "x is an undefined tensor. Give it a value first.");
  // A node serves reverse mode alone. The template makes these two refusals by itself.
  if (const auto &transforms = at::functorch::functorchTLSAccessor()) {
    transforms->checkSupportsCppAutogradFunction();
  }
  TORCH_CHECK(!torch::autograd::isFwGradDefined(x),
              "mul_constant_node has no jvp. For forward mode, write x * constant.");
  at::Tensor y;
  {
    at::NoGradGuard unrecorded;
    y = x * constant;
  }
  if (torch::autograd::compute_requires_grad(x)) {
    auto node = detail::make_node<MulConstantBackward>();
    node->constant = constant;
    node->x_is_complex = x.is_complex();
    node->set_next_edges(torch::autograd::collect_next_edges(x));  // From the node back to x.
    torch::autograd::set_history(y, node);                         // From y back to the node.
  }
  return y;
}

}  // namespace extautograd

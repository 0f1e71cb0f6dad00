// A function that torch cannot see, with its gradient estimated by central differences:
//
//   grad_x[j] = grad_y . (fn(x + h e_j) - fn(x - h e_j)) / 2h.
//
// The step h is absolute. With none given it is in proportion to each element, which assumes that
// fn is smooth and accurate to the last digits that it returns. A second derivative throws.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "detail/probing.h"

namespace extautograd {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace detail {

// Ties an estimate to all that it depends on. Left loose, it would pass for a constant, and a
// second derivative would silently lose its terms.
struct LastDerivative : torch::autograd::Function<LastDerivative> {
  static at::Tensor forward(AutogradContext *, const at::Tensor &estimate, at::TensorList,
                            at::TensorList) {
    return estimate.clone();
  }

  static variable_list backward(AutogradContext *, const variable_list &) {
    C10_THROW_ERROR(NotImplementedError,
                    "finite_difference has no second derivative: its first is estimated outside "
                    "torch. Write a Function whose backward uses torch operations.");
  }
};

}  // namespace detail

struct FiniteDifference : torch::autograd::Function<FiniteDifference> {
  static variable_list forward(AutogradContext *ctx, const BlackBox &fn, std::optional<double> step,
                               at::TensorList inputs) {
    TORCH_CHECK_VALUE(fn, "fn is an empty std::function. Give it a function to call.");
    TORCH_CHECK_VALUE(!step || (*step > 0 && std::isfinite(*step)),
                      "step must be positive and finite, or left out, not ", *step, ".");
    for (const at::Tensor &x : inputs) detail::require_values(x, "An input");
    const detail::Placement place = detail::placement(inputs);
    const auto call = c10::make_intrusive<detail::Probing>();
    call->fn = fn;
    call->step = step;
    variable_list saved = inputs.vec(), outputs;
    for (const at::Tensor &y : detail::evaluate(fn, inputs)) {
      call->eps = std::max(call->eps, detail::epsilon(y.scalar_type()));
      saved.push_back(detail::widened(y));
      outputs.push_back(place(detail::widened(y)));
    }
    ctx->save_for_backward(saved);
    ctx->saved_data["call"] = c10::IValue::make_capsule(call);  // How ctx keeps any C++ object.
    return outputs;
  }

  // apply finds the tensors in a TensorList, but not in a vector, which would get no gradient.
  static variable_list forward(AutogradContext *, const BlackBox &, std::optional<double>,
                               const variable_list &) = delete;

  static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
    const auto call =
        c10::static_intrusive_pointer_cast<detail::Probing>(ctx->saved_data["call"].toCapsule());
    const variable_list saved = ctx->get_saved_variables();
    const at::TensorList inputs = at::TensorList(saved).slice(0, saved.size() - grads.size());
    const at::TensorList outputs = at::TensorList(saved).slice(inputs.size());
    variable_list results(2 + inputs.size());  // fn and step come first, and get none.
    for (size_t i = 0; i < inputs.size(); i++) {
      if (!ctx->needs_input_grad(i)) continue;  // Unlike Python's, it counts the tensors alone.
      at::Tensor grad_x;
      {
        at::NoGradGuard unrecorded;
        grad_x = call->pull_back(grads, inputs.vec(), i, outputs);
      }
      results[2 + i] = detail::LastDerivative::apply(grad_x, at::TensorList(grads), inputs);
    }
    return results;
  }
};

// Several inputs and outputs.
inline variable_list finite_difference(const BlackBox &fn, at::TensorList inputs,
                                       std::optional<double> step = {}) {
  // apply reads their shapes before forward can look at them.
  for (const at::Tensor &x : inputs) detail::require_values(x, "An input");
  return FiniteDifference::apply(fn, step, inputs);
}

// One input and one output.
inline at::Tensor finite_difference(const std::function<at::Tensor(const at::Tensor &)> &fn,
                                    const at::Tensor &x, std::optional<double> step = {}) {
  TORCH_CHECK_VALUE(fn, "fn is an empty std::function. Give it a function to call.");
  const BlackBox box = [fn](const variable_list &inputs) { return variable_list{fn(inputs[0])}; };
  return finite_difference(box, at::TensorList(x), step)[0];
}

}  // namespace extautograd

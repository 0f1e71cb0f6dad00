// Calling a black box on tensors, and pulling a gradient back through it one element at a time.
//
// A complex number counts as two real ones. torch's gradient for it is dL/dRe + i dL/dIm, so the
// transposed Jacobian of the real numbers is the whole of the complex rule.
#pragma once

#include <numeric>

#include "boundary.h"
#include "differences.h"

namespace extautograd {

// Gets its own packed CPU copies, in float64 or complex128. Integer tensors keep their dtype.
using BlackBox = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor> &)>;

namespace detail {

inline at::Tensor argument(const at::Tensor &x) {
  return is_variable(x) ? widened(x) : packed(x, x.sizes(), x.scalar_type());
}

// What fn returned, which may still be fn's own memory.
inline std::vector<at::Tensor> evaluate(const BlackBox &fn, at::TensorList inputs) {
  std::vector<at::Tensor> arguments;
  for (const at::Tensor &x : inputs) arguments.push_back(argument(x));
  std::vector<at::Tensor> outputs = fn(arguments);
  TORCH_CHECK_TYPE(!outputs.empty(), "fn returned nothing. Return at least one tensor.");
  for (const at::Tensor &y : outputs) require_values(y, "An output of fn");
  return outputs;
}

// The real numbers in a packed float64 or complex128 tensor.
inline double *numbers(const at::Tensor &wide) { return static_cast<double *>(wide.data_ptr()); }
inline int64_t count(const at::Tensor &wide) { return wide.numel() * (wide.is_complex() ? 2 : 1); }

// The real numbers of all `tensors` in a row. They must have the form of the outputs, `like`.
inline Values flattened(at::TensorList tensors, at::TensorList like) {
  TORCH_CHECK_VALUE(tensors.size() == like.size(), "fn returned ", tensors.size(),
                    " outputs at a probe and ", like.size(),
                    " at the input. Return the same number everywhere.");
  Values row;
  for (size_t i = 0; i < like.size(); i++) {
    TORCH_CHECK_VALUE(tensors[i].sizes() == like[i].sizes(), "fn returned shape ",
                      tensors[i].sizes(), " at a probe and ", like[i].sizes(),
                      " at the input, so they cannot be subtracted. Return the same shapes "
                      "everywhere.");
    TORCH_CHECK_VALUE(like[i].is_complex() || !tensors[i].is_complex(),
                      "fn returned complex numbers at a probe and real ones at the input. Return "
                      "complex numbers everywhere, or keep the probes in the real domain.");
    const at::Tensor wide = packed(tensors[i], like[i].sizes(), wide_dtype(like[i]));
    row.insert(row.end(), numbers(wide), numbers(wide) + count(wide));
  }
  return row;
}

// One call of a black box, as its backward needs to know it. It holds no tensor, so that it can
// outlive the backward that frees them.
struct Probing : torch::CustomClassHolder {
  BlackBox fn;
  std::optional<double> step;
  double eps = epsilon(at::kDouble);  // Until fn's results show worse.

  // The gradient of inputs[position]. Each column is dotted with `grads` and dropped, so the
  // Jacobian is never held. `outputs` are fn's at `inputs`.
  at::Tensor pull_back(at::TensorList grads, std::vector<at::Tensor> inputs, size_t position,
                       at::TensorList outputs) const {
    for (const at::Tensor &grad : grads) require_values(grad, "The incoming gradient");
    const Values grad_y = flattened(grads, outputs), centre = flattened(outputs, outputs);
    TORCH_CHECK_VALUE(all_finite(centre),
                      "fn is not finite at the input itself, so it has no derivative there. Keep "
                      "the input within its domain.");
    const at::Tensor given = inputs[position];
    for (at::Tensor &input : inputs) input = argument(input);
    const at::Tensor x = inputs[position], sizes = x.abs(), grad_x = x.new_zeros(x.sizes());
    const int64_t parts = x.is_complex() ? 2 : 1;
    std::string still, rough;
    for (int64_t j = 0; j < count(x) && !centre.empty(); j++) {
      const auto name = [&] {
        return c10::str("inputs[", position, "]", subscript(j / parts, x.sizes()),
                        parts == 1 ? "" : (j % 2 ? ".imag" : ".real"));
      };
      const auto f = [&](double probe) {
        numbers(x)[j] = probe;
        return flattened(evaluate(fn, inputs), outputs);
      };
      const Differences along{f, numbers(x)[j], numbers(sizes)[j / parts], centre, eps, name};
      const Column column = along.column(step);
      numbers(x)[j] = along.x;
      numbers(grad_x)[j] =
          std::inner_product(grad_y.begin(), grad_y.end(), column.slope.begin(), 0.0);
      if (!column.moved && still.empty()) still = name();
      if (column.rough && rough.empty()) rough = name();
    }
    if (!still.empty()) {
      TORCH_WARN(
          "No probe of ", still,
          " changed the output of fn by more than round-off. If fn is flat there, a "
          "derivative of about 0 is right. If it rounds (float32 inside, printed digits, "
          "8-bit pixels), or the output is far larger than its changes, pass a larger step.");
    }
    if (!rough.empty()) {
      TORCH_WARN("The slope of fn along ", rough,
                 " is not to be trusted: within a step in proportion to it, fn has a kink, a jump, "
                 "noise or a sharp bend, or fn has changed since the forward pass. Pass a step, or "
                 "use the Python finite_difference, which searches for one.");
    }
    return grad_x.to(given.scalar_type()).to(given.device());
  }
};

}  // namespace detail
}  // namespace extautograd

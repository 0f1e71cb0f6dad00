// Training through every Function of the library, with no Python.
//
// Three masses hang in a row between four springs, whose stiffnesses are a polynomial of where
// they sit. We fit its coefficients until the chain rings at three wanted pitches:
//
//   params -> polynomial (C) -> mul_constant -> matrix -> eigh (our solver) -> pitch (plain C++)
#include <ATen/ATen.h>
#include <extautograd/eig.h>
#include <extautograd/eigh.h>
#include <extautograd/finite_difference.h>
#include <extautograd/mul_constant.h>
#include <extautograd/mul_constant_node.h>
#include <extautograd/polynomial.h>

#include <cmath>
#include <iostream>

namespace ea = extautograd;

namespace {

// Stands for a solver that you must keep. It may use any order and any scale.
ea::Eigenpairs our_solver(const at::Tensor &matrix) {
  const auto [values, vectors] = at::linalg_eigh(matrix);
  return {values.flip(0), -3 * vectors.flip(1)};
}

// Stands for code with no derivative. It may overwrite its argument, which is a packed copy.
at::Tensor octaves(const at::Tensor &squared_frequencies) {
  double *values = squared_frequencies.data_ptr<double>();
  for (int64_t i = 0; i < squared_frequencies.numel(); i++) values[i] = std::log2(values[i]) / 2;
  return squared_frequencies;
}

// Spring i joins mass i - 1 to mass i, and the two outer springs end at walls.
at::Tensor chain(const at::Tensor &springs) {
  const at::Tensor inner = springs.slice(0, 1, 3);
  return (springs.slice(0, 0, 3) + springs.slice(0, 1, 4)).diag() - inner.diag(1) - inner.diag(-1);
}

at::Tensor pitches(const at::Tensor &params, const at::Tensor &points) {
  const at::Tensor springs = ea::mul_constant(ea::polynomial(params, points), 0.5).exp();
  const auto [values, vectors] = ea::eigh(chain(springs), our_solver);
  return ea::finite_difference(octaves, values);
}

// The same by the general solver and the hand-wired node.
at::Tensor pitches_again(const at::Tensor &params, const at::Tensor &points) {
  const at::Tensor springs = ea::mul_constant_node(ea::polynomial(params, points), 0.5).exp();
  const auto [values, vectors] = ea::eig(chain(springs));
  return ea::finite_difference(octaves, at::real(values), /*step=*/1e-5);
}

// The same in torch's own operations, as a check.
at::Tensor pitches_in_torch(const at::Tensor &params, const at::Tensor &points) {
  const at::Tensor u = points.select(1, 0), v = points.select(1, 1);
  const at::Tensor y = params[0] * u * u + params[1] * u + params[2] + params[3] * v;
  return at::linalg_eigvalsh(chain((0.5 * y).exp())).log2() / 2;
}

}  // namespace

int main() {
  const at::Tensor points = at::tensor({-1.0, 1.0, -0.3, -1.0, 0.3, 1.0, 1.0, -1.0}).view({4, 2});
  const at::Tensor wanted = at::tensor({0.0, 0.8, 1.2});
  const at::Tensor params = at::tensor({0.1, 0.2, 0.0, -0.1}).requires_grad_();

  const auto gradient = [&](auto model) {
    const at::Tensor loss = at::mse_loss(model(params, points), wanted);
    return torch::autograd::grad({loss}, {params})[0];
  };
  const at::Tensor truth = gradient(pitches_in_torch);
  for (const auto model : {pitches, pitches_again}) {
    std::cout << "relative error of the gradient: "
              << ((gradient(model) - truth).norm() / truth.norm()).item<double>() << '\n';
  }

  at::Tensor velocity = at::zeros_like(params);
  for (int step = 0; step < 300; step++) {  // Gradient descent with momentum.
    velocity = 0.9 * velocity - 4 * gradient(pitches);
    at::NoGradGuard unrecorded;
    params.add_(velocity);
  }
  const at::Tensor reached = pitches_in_torch(params, points);
  for (int i = 0; i < 3; i++) {
    std::cout << "pitch " << i << ": " << reached[i].item<double>() << " octaves, wanted "
              << wanted[i].item<double>() << '\n';
  }
}

// The C routines of c/polynomial.c, checked and callable on tensors.
#pragma once

#include <ATen/ExpandUtils.h>

#include <vector>

#include "../../../c/polynomial.c"
#include "boundary.h"

namespace extautograd::detail {

// The result's shape, having refused inputs that the C cannot take.
inline std::vector<int64_t> batch_shape(const at::Tensor &params, const at::Tensor &points) {
  require_values(params, "params");
  require_values(points, "points");
  TORCH_CHECK_TYPE(!params.is_complex() && !points.is_complex(),
                   params.is_complex() ? "params" : "points",
                   " is complex, and the C routine is real. "
                   "Write the formula in torch for complex numbers.");
  const auto got = [&] {
    return c10::str("got params ", params.sizes(), " and points ", points.sizes(), ".");
  };
  TORCH_CHECK_VALUE(params.dim() && points.dim() && params.size(-1) == 4 && points.size(-1) == 2,
                    "polynomial needs params (..., 4) and points (..., 2), but ", got());
  const auto left = params.sizes().slice(0, params.dim() - 1);
  const auto right = points.sizes().slice(0, points.dim() - 1);
  TORCH_CHECK_VALUE(at::are_expandable(left, right),
                    "The leading axes must match or broadcast, but ", got());
  return at::infer_size(left, right);
}

// One packed row of doubles for each sample.
inline at::Tensor rows(const at::Tensor &tensor, std::vector<int64_t> batch) {
  batch.push_back(tensor.size(-1));
  return packed(tensor, batch, at::kDouble);
}

inline at::Tensor polynomial_in_c(const at::Tensor &params, const at::Tensor &points) {
  const auto batch = batch_shape(params, points);
  const Placement place = placement({params, points});
  const at::Tensor p = rows(params, batch), x = rows(points, batch);
  const at::Tensor y = p.new_empty(batch);
  const int status = polynomial_forward(y.numel(), p.data_ptr<double>(), x.data_ptr<double>(),
                                        y.data_ptr<double>());
  TORCH_CHECK(status == POLYNOMIAL_OK, "polynomial_forward failed with status ", status, ".");
  return place(y);
}

// One gradient for each sample, in at least float32: its terms can overflow half precision where
// their sum over the samples fits.
inline std::vector<at::Tensor> polynomial_backward_in_c(const at::Tensor &grad_y,
                                                        const at::Tensor &params,
                                                        const at::Tensor &points) {
  require_values(grad_y, "grad_y");
  const auto batch = batch_shape(params, points);
  const at::Tensor g = packed(grad_y, batch, at::kDouble);
  const at::Tensor p = rows(params, batch), x = rows(points, batch);
  const at::Tensor grad_p = p.new_empty(p.sizes()), grad_x = x.new_empty(x.sizes());
  const int status = polynomial_backward(g.numel(), g.data_ptr<double>(), p.data_ptr<double>(),
                                         x.data_ptr<double>(), grad_p.data_ptr<double>(),
                                         grad_x.data_ptr<double>());
  TORCH_CHECK(status == POLYNOMIAL_OK, "polynomial_backward failed with status ", status, ".");
  const Placement place = placement({grad_y, params, points}).at_least_float32();
  return {place(grad_p), place(grad_x)};
}

}  // namespace extautograd::detail

#include "polynomial.h"

int polynomial_forward(size_t count, const double *params, const double *points, double *y) {
  if (count > 0 && !(params && points && y)) return POLYNOMIAL_NULL_POINTER;
  for (size_t i = 0; i < count; i++) {
    const double *p = params + 4 * i;
    const double u = points[2 * i], v = points[2 * i + 1];
    y[i] = p[0] * u * u + p[1] * u + p[2] + p[3] * v;
  }
  return POLYNOMIAL_OK;
}

int polynomial_backward(size_t count, const double *grad_y, const double *params,
                        const double *points, double *grad_params, double *grad_points) {
  if (count > 0 && !(grad_y && params && points && grad_params && grad_points)) {
    return POLYNOMIAL_NULL_POINTER;
  }
  for (size_t i = 0; i < count; i++) {
    const double *p = params + 4 * i;
    const double g = grad_y[i], u = points[2 * i], v = points[2 * i + 1];
    grad_params[4 * i] = g * u * u;
    grad_params[4 * i + 1] = g * u;
    grad_params[4 * i + 2] = g;
    grad_params[4 * i + 3] = g * v;
    grad_points[2 * i] = g * (2 * p[0] * u + p[1]);
    grad_points[2 * i + 1] = g * p[3];
  }
  return POLYNOMIAL_OK;
}

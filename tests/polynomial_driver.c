/* Runs the kernels on heap arrays of exactly the promised sizes, so that a sanitizer sees any step
 * outside them. Exits with 0 if their numbers are right. */
#include <stdlib.h>

#include "polynomial.h"

static double *filled(size_t count, double first) {
  double *array = malloc(count * sizeof *array);
  for (size_t i = 0; i < count; i++) array[i] = first + (double)i;
  return array;
}

/* y is quadratic, so a central difference is exact, and so is arithmetic on these integers. */
static double slope(size_t count, double *params, double *points, double *moved, size_t sample) {
  double *y = filled(count, 0), ends[2];
  for (int side = 0; side < 2; side++) {
    *moved += side ? 2 : -1;
    polynomial_forward(count, params, points, y);
    ends[side] = y[sample];
  }
  *moved -= 1;
  free(y);
  return (ends[1] - ends[0]) / 2;
}

static int mistakes(size_t count) {
  double *params = filled(4 * count, 1), *points = filled(2 * count, 5), *grad_y = filled(count, 2);
  double *y = filled(count, 0), *grad_params = filled(4 * count, 0);
  double *grad_points = filled(2 * count, 0);
  int wrong = polynomial_forward(count, params, points, y);
  wrong += polynomial_backward(count, grad_y, params, points, grad_params, grad_points);
  wrong += count && y[0] != 1 * 5 * 5 + 2 * 5 + 3 + 4 * 6;
  for (size_t j = 0; j < 4 * count; j++) {
    wrong += grad_params[j] != grad_y[j / 4] * slope(count, params, points, params + j, j / 4);
  }
  for (size_t j = 0; j < 2 * count; j++) {
    wrong += grad_points[j] != grad_y[j / 2] * slope(count, params, points, points + j, j / 2);
  }
  free(params), free(points), free(grad_y), free(y), free(grad_params), free(grad_points);
  return wrong;
}

int main(void) {
  int wrong = mistakes(0) + mistakes(1) + mistakes(37);
  wrong += polynomial_forward(0, NULL, NULL, NULL) != POLYNOMIAL_OK;
  wrong += polynomial_forward(1, NULL, NULL, NULL) != POLYNOMIAL_NULL_POINTER;
  wrong += polynomial_backward(1, NULL, NULL, NULL, NULL, NULL) != POLYNOMIAL_NULL_POINTER;
  return wrong != 0;
}

/* y = p0 u^2 + p1 u + p2 + p3 v for each of `count` samples, and its backward.
 *
 * All arrays are packed row by row, and belong to the caller:
 *   params, grad_params   count x 4, rows (p0, p1, p2, p3)
 *   points, grad_points   count x 2, rows (u, v)
 *   y, grad_y             count
 */
#ifndef EXTAUTOGRAD_POLYNOMIAL_H
#define EXTAUTOGRAD_POLYNOMIAL_H

#include <stddef.h>

/* C++ includes polynomial.c itself, from any number of files, and has nothing to link. */
#ifdef __cplusplus
#define POLYNOMIAL_LINKAGE inline
#else
#define POLYNOMIAL_LINKAGE
#endif

enum { POLYNOMIAL_OK = 0, POLYNOMIAL_NULL_POINTER = 1 };

POLYNOMIAL_LINKAGE int polynomial_forward(size_t count, const double *params, const double *points,
                                          double *y);

POLYNOMIAL_LINKAGE int polynomial_backward(size_t count, const double *grad_y, const double *params,
                                           const double *points, double *grad_params,
                                           double *grad_points);

#endif

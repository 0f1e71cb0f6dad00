"""A function of a matrix, with a derivative that needs no gap between eigenvalues.

frechet.py computes the values and derivatives on arrays, and `external` joins them to torch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import wide_placement
from extautograd.core.external import external
from extautograd.core.torch_private import uncompiled
from extautograd.eigen import frechet, inputs
from extautograd.eigen.frechet import Choice
from extautograd.eigen.spectra import adjoint


@uncompiled
def matrix_function(A: Tensor, f: Choice) -> Tensor:
    """`f(A)`, which is `V f(L) V^-1` where there are eigenvectors enough, for `A (..., n, n)`.

    `f` is "exp", "sqrt" or "log", or a pair `(f, df)` of NumPy functions that work entry by entry.
    A pair needs a Hermitian matrix, and is applied to `(A + A^H) / 2`. The result is real if `A`
    and the answer are. Supports first derivatives in both modes, and vmap.

    >>> A = torch.eye(2, requires_grad=True)
    >>> matrix_function(A, "sqrt")[0, 1].backward()
    >>> A.grad
    tensor([[0.0000, 0.5000],
            [0.0000, 0.0000]])
    """
    pair = isinstance(f, tuple | list) and len(f) == 2 and all(map(callable, f))
    if not (pair or (isinstance(f, str) and f in frechet.NAMED)):
        raise (ValueError if isinstance(f, str) else TypeError)(
            f'f must be "exp", "sqrt", "log", or a pair (f, df) of NumPy functions such as '
            f"(np.sin, np.cos), not {f!r}."
        )
    inputs.require_square(A, "A")
    precision = wide_placement([A])[0]

    def matrix_function(a: np.ndarray, E: Any = None) -> np.ndarray:
        """`f(A)`, or its derivative along E. Outside vmap, messages leave out the added axis."""
        own = 0 if len(a) == 1 else ...
        E, limits = E if E is None else E[own], torch.finfo(precision)
        result = frechet.evaluate(inputs.finite(a[own], "A"), f, limits.eps, E)
        if not (np.abs(result) <= limits.max).all() and (E is None or np.isfinite(E).all()):
            raise (ValueError if E is None else RuntimeError)(
                f"{'f(A)' if E is None else 'The derivative of f(A)'} is not finite in "
                f"{precision}. Either it overflows, an eigenvalue is outside f's domain, or A is "
                "singular and has no square root. Scale A down, or add a multiple of the identity."
            )
        return result.reshape(a.shape)

    def part(X: np.ndarray) -> np.ndarray:
        return (X + adjoint(X)) / 2 if pair else X

    return external(
        matrix_function,
        jvp=lambda dA, _, a: matrix_function(a, part(dA)),
        vjp=lambda grad, _, a: part(adjoint(matrix_function(a, adjoint(grad)))),
        batch_dims=1,  # A leading axis for vmap to join.
    )(A.to(torch.promote_types(A.dtype, precision))[None])[0]

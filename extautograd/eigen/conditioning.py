"""The first rule of the guard: refuse eigenvectors that are too poor to differentiate.

The derivative multiplies by `V^-1` and divides by eigenvalue gaps. The first magnifies round-off
if the matrix is nearly defective, and the second magnifies the solver's residual.
"""

from typing import Any

import numpy as np

from extautograd.core.arrays import to_array
from extautograd.eigen import spectra
from extautograd.eigen.clusters import SKEW, describe_pair
from extautograd.eigen.spectra import ROUND_OFF, adjoint, gaps_of, indices_of

MAX_MIXING = 1e-2  # A solver that mixes two vectors by a larger fraction has not separated them.
MAX_ERROR = 1e-3  # Round-off that is magnified past this leaves fewer than three digits.


class Spectrum:
    """Eigenpairs with values known to `eps`. `V_inv` is None if the problem is Hermitian."""

    def __init__(self, eps: float, V_inv: Any, A: Any, L: Any, V: Any, M: Any = None) -> None:
        self.eps, self.A, self.L, self.V, self.V_inv, self.M = eps, A, L, V, V_inv, M
        self.gaps = gaps_of(L) + np.diag(np.full(L.shape[-1], np.inf))  # None is close to itself.
        # The largest |L|. eigsh does not compute that one, and passes A's norm in place of A.
        self.scale = np.abs(L).max(-1)[..., None, None] if A.ndim else A
        # Each eigenvalue's condition number `|w| |v|`, and its minimum over all units for A's rows.
        # The second is what magnifies round-off, as floating point keeps its digits in any units.
        self.conditions = self.balanced = np.ones(L.shape)
        if V_inv is not None:
            self.conditions = np.linalg.norm(V_inv, axis=-1)
            self.balanced = np.abs(V_inv * V.mT).sum(-1)


def require_accurate(s: Spectrum, lapack: bool, grads: Any) -> None:
    """Refuse nearly parallel vectors, and a loss that tells apart two that the solver has mixed.

    `lapack` vouches that the residual is round-off of A's norm. Forward mode has no `grads`.
    """
    refuse_parallel(~(s.eps * s.conditions <= MAX_ERROR), s.conditions)
    cheap_bound = ROUND_OFF * s.eps * s.L.shape[-1] * spectra.largest_entry(s.A)
    if lapack and (MAX_MIXING * s.gaps > cheap_bound * s.conditions[..., None]).all():
        return
    A, left = (s.A / 2 + adjoint(s.A) / 2, adjoint(s.V)) if s.V_inv is None else (s.A, s.V_inv)
    errors, rounding, residuals = spectra.error_bounds(A, s.L, s.V, left, s.eps, s.M)
    if s.V_inv is not None:
        # A defective eigenvalue comes out as values well within their own errors, whose vectors
        # have a nearly singular Gram matrix. The basis that a sound cluster was given does not.
        within = 2 * gaps_of(s.L) <= errors[..., None] + errors[..., None, :]
        values, mixes = np.linalg.eigh(within * (adjoint(s.V) @ s.V))
        refuse_parallel((values[..., :1] < SKEW**2) & (np.abs(mixes[..., 0]) > SKEW), s.conditions)
    # A residual that rounding A could cause is no fault of the solver's.
    rounding = s.L.shape[-1] ** 0.5 * (rounding + rounding.diagonal(0, -2, -1)[..., None])
    mixed = (s.gaps > 0) & (residuals > np.maximum(MAX_MIXING * s.gaps, rounding))
    if mixed.any() and grads:
        _, grad_L, grad_V = map(to_array, grads)
        used = np.asarray(grad_V.any(-2))
        mixed = mixed & ((gaps_of(grad_L) > 0) | used[..., None] | used[..., None, :])
    for where in indices_of(mixed):
        raise RuntimeError(
            f"{describe_pair(s.L, where)}: its residual mixes their vectors. If the solver is "
            "yours, have it converge further. If the round-off of much larger entries mixes their "
            "vectors, leave out the unknowns that a penalty fixes, or use eigh if A is Hermitian. "
            "To take the risk, pass strict=False."
        )


def refuse_parallel(parallel: np.ndarray, conditions: np.ndarray) -> None:
    """Raise if the mask `parallel (..., n)` marks any eigenvector."""
    for where in indices_of(parallel):
        *batch, i = where[-conditions.ndim :]
        raise RuntimeError(
            f"The eigenvectors of A{batch or ''} are nearly parallel (eigenvalue {i} has condition "
            f"number {conditions[*batch, i]:.0e}), so the derivative would be lost in round-off. "
            "Use float64, rescale A's rows and columns to similar sizes, or compute the loss "
            "without eigenpairs, as matrix_function can. To take the risk, pass strict=False."
        )

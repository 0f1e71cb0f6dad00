"""Finding degenerate (repeated) eigenvalues, and giving them one value and a generic basis.

A cluster is a set of eigenvalues that overlapping error bounds connect. `merge` makes them
exactly equal, so that a loss which treats them alike sends them exactly equal gradients.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from extautograd.eigen import spectra
from extautograd.eigen.spectra import ROUND_OFF, adjoint, gaps_of, largest_entry

# How far from orthogonal a cluster's basis is made, in a general matrix. This keeps its condition
# number below 2.
SKEW = 0.25
# Round-off splits Hermitian eigenvalues by at most this many roundings of the largest one.
MAX_SPLIT = 8 * ROUND_OFF


def merge_batch(A: Any, M: Any, L: np.ndarray, V: np.ndarray, limits: Any, eps: float) -> None:
    """Merge the clusters of dense problems, in place. Real values mark a Hermitian problem.

    `limits` is the finfo of the results, and `eps` is the solver's relative residual.
    """
    eps, hermitian = max(limits.eps, eps), np.isrealobj(L)
    size = np.maximum(np.abs(L).max(-1, keepdims=True), largest_entry(A)[..., 0])
    if M is not None:  # An ill-conditioned M has long vectors, which magnify round-off.
        size = size * np.linalg.norm(V, axis=-2).max(-1, keepdims=True) ** 2
    # In a general matrix, a split of sqrt(eps) or more marks a defective eigenvalue.
    widest = (MAX_SPLIT * eps if hermitian else eps**0.5) * size + limits.tiny
    # Error bounds are costly, so they are computed only for a matrix with a gap below `widest`.
    for i in spectra.indices_of((gaps_of(L) <= widest[..., None]).sum((-2, -1)) > L.shape[-1]):
        invert = not hermitian and np.linalg.slogdet(V[i]).sign != 0
        left = np.linalg.inv(V[i]) if invert else adjoint(V[i])
        errors = spectra.error_bounds(A[i], L[i], V[i], left, limits.eps, M if M is None else M[i])
        errors = np.fmin(errors[0], widest[i]) + limits.tiny  # Or dividing by a gap overflows.
        merge(L[i], V[i], errors, None if hermitian else partial(_eigenspace, A[i], eps))


def merge(L: np.ndarray, V: np.ndarray, errors: np.ndarray, eigenspace: Any = None) -> None:
    """In place, give each cluster its mean and a generic basis, unless it is defective.

    A general matrix needs `eigenspace`, since its vectors are not orthonormal and may be too few.
    """
    labels = connected_components(gaps_of(L) <= errors + errors[:, None], directed=False)[1]
    for label in np.flatnonzero(np.bincount(labels) > 1):
        members = np.flatnonzero(labels == label)
        first, basis = L[members[0]], V[:, members]
        value = first + (L[members] - first).mean()  # Of equal values, exactly their value.
        if eigenspace is not None:
            basis = eigenspace(value, basis, errors[members].sum())
        if basis is not None:
            L[members], V[:, members] = value, _generic_basis(basis, eigenspace is None)


def _generic_basis(basis: np.ndarray, hermitian: bool) -> np.ndarray:
    """A basis in general position for the span of orthonormal columns, the same for any solver.

    A solver's own basis is often aligned with the axes. There a loss that depends on the basis
    can be stationary by symmetry, and would pass for one that does not.
    """
    real, imaginary, skew = np.random.default_rng(0).standard_normal((3, *basis.shape))
    guides = real + 1j * imaginary if hermitian and np.iscomplexobj(basis) else real
    Q, R = np.linalg.qr(adjoint(basis) @ guides)
    basis = basis @ (Q * np.sign(R.diagonal().real))
    if hermitian:
        return basis
    # With an orthogonal basis, V f(L) V^-1 is symmetric, so a loss on its antisymmetric part would
    # go unnoticed. Skewing the basis exposes it, and keeps real vectors real.
    basis = basis + SKEW * basis @ np.linalg.qr(skew[: len(Q)]).Q
    return basis / np.linalg.norm(basis, axis=0)


def _eigenspace(A: np.ndarray, eps: float, value: complex, vectors: Any, error: float) -> Any:
    """Orthonormal eigenvectors for `value`, as many as `vectors`, or None if there are fewer."""
    allowed = error + ROUND_OFF * eps * len(A) ** 0.5 * largest_entry(A).item()
    shifted = A - value * np.eye(len(A))
    if np.isrealobj(A) and abs(value.imag) <= allowed:
        shifted, vectors = shifted.real, vectors.real + vectors.imag
    basis = np.linalg.qr(vectors).Q
    if np.abs(shifted @ basis).max() > allowed:
        # LAPACK can return nearly parallel vectors with no defect, as it does for ones((6, 6)).
        basis = adjoint(np.linalg.svd(shifted).Vh)[:, -vectors.shape[1] :]
    return basis if np.abs(shifted @ basis).max() <= allowed else None


def describe_pair(values: np.ndarray, where: Any) -> str:
    """The start of a message about `where = (*batch, i, j)`. Axes added by vmap are ignored."""
    *batch, i, j = (int(k) for k in where[len(where) - values.ndim - 1 :])
    i, j = sorted((i, j))
    return (
        f"Eigenvalues {i} and {j} of A{batch or ''}, {values[*batch, i]:.6g} and "
        f"{values[*batch, j]:.6g}, are repeated as far as the precision and the solver can tell"
    )

"""The forward pass of `eig` and `eigh`: LAPACK or a user's solver, run in double precision.

A user's answer is put back into `A v = value * v`. Then any solver's pairs take the same steps:
small values are refined, degenerate ones are made exactly equal, and order and phase are fixed.
"""

import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import as_numbers, roundoff, to_tensor, wide_placement, widened
from extautograd.core.torch_private import uncompiled
from extautograd.core.wrapping import require_callable
from extautograd.eigen import clusters, graded, inputs, spectra
from extautograd.eigen.rules import Pair
from extautograd.eigen.spectra import EPS64, adjoint, require_range

Solver = Callable[[np.ndarray], tuple[Any, Any]]
# The residual, relative to the matrix, that a solver may leave in double precision. It admits
# iterative solvers and float32 inside; the error bounds then allow for what they left.
MAX_RESIDUAL = 1e-5


@uncompiled
def solve(A: Tensor, solver: Solver | None, *, hermitian: bool, M: Tensor | None = None) -> Pair:
    """The eigenpairs of each matrix in `A`, in order and normalised, with clusters merged."""
    if solver is not None:
        require_callable(solver, "solver")
    instead = "Use eig for a general matrix, eigh(K, M=M) in place of inv(M) @ K"
    matrices = inputs.read(A, "A", instead if hermitian else None)
    masses = None if M is None else inputs.read(M, "M", "Fill both triangles")
    precision, device = wide_placement([A, M])
    L, V = _eigenpairs(matrices, masses, solver, hermitian, torch.finfo(precision))
    return to_tensor(L, precision, device), to_tensor(V, precision, device)


def _eigenpairs(A: np.ndarray, M: Any, solver: Solver | None, hermitian: bool, limits: Any) -> Any:
    """With `W^H M W = I`, the solver gets `W^H A W`. All later steps work on A and M themselves."""
    standard, eps = A, EPS64
    if M is not None:
        units = inputs.units_of(M.diagonal(0, -2, -1))[..., None]
        with np.errstate(over="ignore", invalid="ignore"):
            A, M = units * A * units.mT, units * M * units.mT
            if not (np.linalg.eigvalsh(M) > inputs.lowest_mass(limits.eps)).all():
                raise inputs.not_definite()
            W = np.linalg.inv(adjoint(np.linalg.cholesky(M)))
            require_range(half := adjoint(W) @ A @ W / 2, limits)
        standard = half + adjoint(half)
    # The results' kind depends on the input's alone, never on what the solver happens to return.
    L: np.ndarray = np.empty(A.shape[:-1], float if hermitian else complex)
    V: np.ndarray = np.empty_like(standard, None if hermitian else complex)
    if not A.size:
        return L, V
    if solver is None:
        L[...], V[...] = np.linalg.eigh(standard) if hermitian else graded.eig_graded(A)
        require_range(L, limits)
    else:
        for i in np.ndindex(A.shape[:-2]):
            L[i], V[i], residual = _run_solver(solver, standard[i], hermitian, limits)
            eps = max(eps, residual)
    V = V if M is None else W @ V
    # A solver that stopped short of round-off is judged on its own pairs.
    if hermitian and eps < graded.LOW * graded.SMALL_ANGLE:
        graded.refine(A, L, V, M)
    clusters.merge_batch(A, M, L, V, limits, eps)
    L, V = spectra.in_order(L, V, eps)
    return L, spectra.with_phase(V if M is None else units * V, eps)


def _run_solver(solver: Solver, A: np.ndarray, hermitian: bool, limits: Any) -> Any:
    """One matrix's values and unit vectors from a user's solver, and their relative accuracy."""
    L, V = as_pair(solver(A.copy()))
    finite = np.isfinite(L).all() and np.isfinite(V).all()
    if (L.shape, V.shape) != (A.shape[1:], A.shape) or not (finite and V.any(0).all()):
        raise ValueError(
            f"The derivative needs all the eigenpairs: values {A.shape[1:]}, then vectors "
            f"{A.shape}, with no NaN, infinity or zero vector. The solver returned {L.shape} and "
            f"{V.shape}. If those shapes are right, check whether it converged."
        )
    require_range(L, limits)
    eps = roundoff((L, V))
    allowed = max(MAX_RESIDUAL, max(eps, limits.eps) ** 0.5)
    size = spectra.largest_entry(A).item()  # Divided by, or the squares in a norm could overflow.
    norm = size * max(np.linalg.norm(A / size), 1)
    A, L, V = A / norm, widened(L), widened(V) / np.abs(V).max(0)
    V = spectra.with_phase(V / np.linalg.norm(V, axis=0), eps)
    residuals = np.linalg.norm(A @ V - V * (L / norm), axis=0)
    if residuals.max() > allowed:
        raise ValueError(
            "The solver's pairs do not solve A v = value * v: for the eigenvalue "
            f"{L[residuals.argmax()]:.6g} the residual is {residuals.max():.1e} of |A|, and "
            f"{allowed:.0e} is allowed. Return right eigenvectors as columns, in the order of the "
            "values. Fortran reads a NumPy matrix transposed, and an iteration may need more steps."
        )
    L, V = spectra.in_order(L, V, eps)
    if hermitian:
        # Within a cluster, a general solver's vectors need not be orthogonal, nor real if A is.
        # Both parts are then eigenvectors, and their sum keeps a conjugate pair independent.
        L, V = L.real, np.linalg.qr(V.real + V.imag if np.isrealobj(A) else V).Q
    missing = abs((L / norm).sum() - np.trace(A)) > allowed * len(A) ** 0.5
    if missing or np.linalg.norm(A @ V - V * (L / norm), axis=0).max() > allowed:
        raise ValueError(
            "One of the solver's pairs is there twice: the values do not add up to the trace of A, "
            "or the vectors are too nearly parallel to be made orthonormal. Return all n "
            "eigenpairs, and for eigh use a solver for Hermitian matrices."
        )
    # The residual shows how many digits the solver really kept, whatever its dtype claims.
    return L, V, max(eps, residuals.max())


def as_pair(result: Any) -> tuple[np.ndarray, np.ndarray]:
    """What a user's solver returned, as two numeric arrays."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The solver must return the pair (values, vectors), not {reprlib.repr(result)}."
        )
    values = as_numbers(result[0], "The solver's first result, the values,")
    return values, as_numbers(result[1], "The solver's second result, the vectors,")

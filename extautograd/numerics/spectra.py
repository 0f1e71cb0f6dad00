"""Eigenpairs: one order and one normalisation, and tests of what they can be trusted for.

Matrices are `(..., n, n)`, values `(..., n)`, and vectors are the columns of `(..., n, n)`.
"""

from typing import Any

import numpy as np

# Numbers closer than this many roundings are the same number, computed twice.
ROUND_OFF = 32
# Entries of a vector tie if this share of their digits agree: vectors lose more than values do.
TIED_DIGITS = 0.75
# A lapse from symmetry above this share of the largest entry is a mistake, not noise. It leaves
# room for the one-entry nudges of gradcheck.
ASYMMETRY = 1e-3
# The residual, relative to the matrix, that a solver may leave in double precision. It admits
# iterative solvers and float32 inside; `require_distinct` then allows for what they left.
RESIDUAL = 1e-5
# Round-off splits a k-fold eigenvalue into a ring whose gaps are at most 2 pi times the
# first-order error of each member. Two members' errors are added, so this covers it.
RING = 4
# A solver that mixes two eigenvectors by more than this share has not told them apart.
MIXING = 1e-2
# Multiplying by V^-1 magnifies round-off. Past this, fewer than three digits would be left.
CANCELLATION = 1e-3


def adjoint(matrix: np.ndarray) -> np.ndarray:
    return matrix.conj().swapaxes(-1, -2)


def hermitian_part(matrix: np.ndarray, eps: float) -> np.ndarray:
    """`(A + A^H) / 2`, unless `A` is plainly not Hermitian."""
    half = matrix / 2
    lapse = np.abs(half - adjoint(half)) / _size(half)
    if np.any(wrong := lapse > max(ASYMMETRY, 4 * eps)):
        *batch, i, j = np.argwhere(wrong)[0].tolist()
        raise ValueError(
            f"eigh needs a Hermitian matrix, but A{[*batch, i, j]} = {matrix[*batch, i, j]:.6g} "
            f"and A{[*batch, j, i]} = {matrix[*batch, j, i]:.6g}. Use eig for a general matrix, "
            "or pass (A + A.mH) / 2 if its Hermitian part is what you mean."
        )
    return half + adjoint(half)


def in_order(values: np.ndarray, vectors: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Ascending by real part, then by imaginary part."""
    order = np.argsort(values.real, axis=-1, kind="stable")
    if np.iscomplexobj(values):
        # Real parts that differ by round-off tie, or a conjugate pair would swap at random.
        ranked = np.take_along_axis(values, order, -1)
        rises = np.diff(ranked.real, axis=-1, prepend=-np.inf)
        tie = ROUND_OFF * eps * np.abs(values).max(-1, keepdims=True)
        order = np.take_along_axis(order, np.lexsort((ranked.imag, np.cumsum(rises > tie, -1))), -1)
    values = np.take_along_axis(values, order, -1)
    return values, np.take_along_axis(vectors, order[..., None, :], -1)


def normalised(vectors: np.ndarray, eps: float) -> np.ndarray:
    """Each column with unit norm, and its largest entry real and positive."""
    sizes = np.abs(vectors)
    largest = sizes.max(-2, keepdims=True)
    # Of entries that tie but for round-off take the first, so that solvers agree.
    pivot = np.argmax(sizes >= largest * (1 - eps**TIED_DIGITS), axis=-2, keepdims=True)
    vectors = vectors / np.take_along_axis(vectors, pivot, -2)
    np.put_along_axis(vectors, pivot, 1, -2)  # Complex z / z can miss 1 by a rounding.
    return vectors / np.linalg.norm(vectors, axis=-2, keepdims=True)


def orthonormal(vectors: np.ndarray, real: bool) -> np.ndarray:
    """Normalised eigenvectors of a Hermitian matrix made orthonormal, and real if it is real.

    A general solver need not do either within a repeated eigenvalue's subspace.
    """
    if real:  # Both parts are eigenvectors. Their sum keeps a conjugate pair independent.
        vectors = vectors.real + vectors.imag
    return np.linalg.qr(vectors).Q


def require_solution(
    matrix: np.ndarray, values: np.ndarray, vectors: np.ndarray, eps: float
) -> float:
    """The relative residual of one matrix's values and unit vectors. Refuses wrong ones."""
    size, allowed = _size(matrix).item(), max(RESIDUAL, eps**0.5)
    matrix, values = matrix / size, values / size
    norm = max(np.linalg.norm(matrix).item(), 1.0)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0) / norm
    if residuals.max() > allowed:
        raise ValueError(
            "The solver's pairs do not solve A v = value * v: for the eigenvalue "
            f"{values[residuals.argmax()] * size:.6g} the residual is {residuals.max():.1e} of "
            f"|A|, and {allowed:.0e} is allowed. Return right eigenvectors as columns, in the "
            "order of the values. Fortran reads a NumPy matrix transposed, and an iteration may "
            "need more steps."
        )
    if abs(values.sum() - np.trace(matrix)) > allowed * norm * len(values) ** 0.5:
        raise ValueError(
            "The solver's eigenvalues do not add up to the trace of A, so one is missing or is "
            "there twice. Return all n eigenpairs."
        )
    return float(residuals.max())


def require_distinct(
    matrix: np.ndarray, values: np.ndarray, vectors: np.ndarray, limits: Any, hermitian: bool
) -> None:
    """Refuse eigenpairs too close together to differentiate in the precision of `limits`, a finfo.

    A change dA moves an eigenvalue by `w dA v`, where `w` is its row of `V^-1`. The error counts
    the rounding of A and the solver's residual through that, so it grows with a sloppy solver,
    and near a defective matrix, where round-off splits a repeated eigenvalue widely.
    """
    size = _size(matrix)
    matrix, scaled = matrix / size, values / size[..., 0]
    gaps = np.abs(scaled[..., None, :] - scaled[..., None])
    with np.errstate(over="ignore", invalid="ignore"):
        left = adjoint(vectors) if hermitian else _inverse(vectors)
        weights = np.abs(left) ** 2
        spread = np.einsum("...ij,...ji->...i", weights, np.abs(matrix) ** 2 @ np.abs(vectors) ** 2)
        # Its diagonal is the error of each value, and the rest, over the gap, that of the vectors.
        missed = np.abs(left @ (matrix @ vectors - vectors * scaled[..., None, :]))
        errors = ROUND_OFF * limits.eps * np.sqrt(spread) + RING * missed.diagonal(0, -2, -1)
        apart = (gaps > errors[..., None, :] + errors[..., None]) & (MIXING * gaps > missed)
    apart &= gaps * size > limits.tiny  # Or dividing by it overflows.
    if (repeated := np.triu(~(apart & apart.swapaxes(-1, -2)), 1)).any():
        closest = np.where(repeated, gaps, np.inf).argmin()
        *batch, i, j = (int(k) for k in np.unravel_index(closest, gaps.shape))
        raise RuntimeError(
            f"Eigenvalues {i} and {j} of A{batch or ''}, {values[*batch, i]:.6g} and "
            f"{values[*batch, j]:.6g}, are repeated as far as the precision and the solver can "
            "tell, and the derivative divides by their gap. Split them with a small perturbation "
            "of A, use float64 if they are only close, or compute the loss without eigenpairs "
            "(trace, torch.logdet, torch.linalg.matrix_exp)."
        )
    conditions = np.sqrt(weights.sum(-1))
    if np.any(lost := limits.eps * conditions > CANCELLATION):
        *batch, i = np.argwhere(lost)[0].tolist()
        raise RuntimeError(
            f"The eigenvectors of A{batch or ''} are nearly parallel (eigenvalue {i} has condition "
            f"number {conditions[*batch, i]:.0e}), so the derivative would be lost in round-off. "
            "Use float64, rescale A's rows and columns to similar sizes, or compute the loss "
            "without eigenpairs."
        )


def _inverse(vectors: np.ndarray) -> np.ndarray:
    """`V^-1`, infinite for a matrix with parallel eigenvectors."""
    singular = (np.linalg.slogdet(vectors).sign == 0)[..., None, None]
    inverse = np.linalg.inv(np.where(singular, np.eye(vectors.shape[-1]), vectors))
    return np.where(singular, np.inf, inverse)


def _size(matrix: np.ndarray) -> np.ndarray:
    """The largest entry of each matrix, to divide by so that squares do not overflow."""
    largest = np.abs(matrix).max((-2, -1), keepdims=True, initial=0)
    return np.where(largest > 0, largest, 1)

"""Eigenpairs: one order and one normalisation, and tests of what they can be trusted for.

Matrices are `(..., n, n)`, values `(..., n)`, and vectors are the columns of `(..., n, n)`.
"""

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
    matrix: np.ndarray, values: np.ndarray, vectors: np.ndarray, eps: float, hermitian: bool
) -> None:
    """Refuse eigenvalues that lie closer together than their own errors.

    A change dA moves an eigenvalue by `w dA v`, where `w` is its row of `V^-1`. The error counts
    the rounding of A and the solver's residual through that, so it grows with a sloppy solver,
    and near a defective matrix, where round-off splits a repeated eigenvalue widely.
    """
    size = _size(matrix)
    matrix, scaled = matrix / size, values / size[..., 0]
    with np.errstate(over="ignore", invalid="ignore"):
        left = np.abs(adjoint(vectors) if hermitian else _inverse(vectors))
        spread = np.einsum("...ij,...ji->...i", left**2, np.abs(matrix) ** 2 @ np.abs(vectors) ** 2)
        residual = np.abs(matrix @ vectors - vectors * scaled[..., None, :])
        errors = ROUND_OFF * eps * np.sqrt(spread)
        errors += RING * np.einsum("...ij,...ji->...i", left, residual)
    gaps = np.abs(scaled[..., None, :] - scaled[..., None])
    repeated = np.triu(~(gaps > errors[..., None, :] + errors[..., None]), 1)
    if repeated.any():
        closest = np.where(repeated, gaps, np.inf).argmin()
        *batch, i, j = (int(k) for k in np.unravel_index(closest, gaps.shape))
        raise RuntimeError(
            f"Eigenvalues {i} and {j} of A{batch or ''}, {values[*batch, i]:.6g} and "
            f"{values[*batch, j]:.6g}, are repeated as far as this precision can tell, and the "
            "derivative divides by their gap. Split them with a small perturbation of A, use "
            "float64 if they are only close, or compute the loss without eigenpairs (trace, "
            "torch.logdet, torch.linalg.matrix_exp)."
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

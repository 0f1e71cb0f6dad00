"""Eigenpairs as arrays: their standard order and phase, and bounds on their errors.

A solver may return them in any order and at any scale, so both are fixed here. The error bounds
come from first-order perturbation theory, and decide which eigenvalues count as degenerate.
Matrices are `(..., n, n)`, values `(..., n)`, and vectors are the columns of `(..., n, n)`.
"""

from typing import Any

import numpy as np

EPS64 = float(np.finfo(np.float64).eps)
# Two numbers that differ by fewer roundings than this are one number, computed in two ways.
ROUND_OFF = 32
# Entries of a vector tie for largest if this fraction of their digits agree. It is below 1 because
# eigenvectors lose more digits than eigenvalues do.
TIED_DIGITS = 0.75
# Storing a matrix, or adding up a few terms for each entry, moves it by this many roundings.
STORAGE = 4
# Round-off splits a defective eigenvalue into a ring in the complex plane. Neighbours on it are up
# to 2 pi times their first-order error apart, and this rounds that up.
RING = 8


def adjoint(matrix: np.ndarray) -> np.ndarray:
    return matrix.conj().swapaxes(-1, -2)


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


def with_phase(vectors: np.ndarray, eps: float) -> np.ndarray:
    """Each column at its own length, with its largest entry real and positive."""
    sizes = np.abs(vectors)
    largest = sizes.max(-2, keepdims=True)
    # Of entries that tie but for round-off take the first, so that solvers agree.
    pivot = np.argmax(sizes >= largest * (1 - eps**TIED_DIGITS), axis=-2, keepdims=True)
    pivots = np.take_along_axis(vectors, pivot, -2)
    vectors = vectors * (np.abs(pivots) / pivots)
    np.put_along_axis(vectors, pivot, np.abs(pivots), -2)  # The product is real only to round-off.
    return vectors


def require_range(values: np.ndarray, limits: Any) -> None:
    if not np.abs(values).max(initial=0) <= np.float64(limits.max):
        raise ValueError(f"An eigenvalue of A overflows {limits.dtype}. Scale A down.")


def error_bounds(A: Any, L: Any, V: Any, V_inv: Any, eps: float, M: Any = None) -> Any:
    """Each value's error, and the size of `V_inv dA V` from rounding A and from the residual.

    The diagonals of the last two make up the first. The rest, over the gap, is the vectors' error.
    All are small in a small block, and large if A is nearly defective. With M, `V_inv` is `V^H`.
    """
    size = largest_entry(A) if isinstance(A, np.ndarray) else 1  # eigsh has scaled its matrix.
    A, L, squares = A / size, L[..., None, :] / size, abs(V) ** 2
    with np.errstate(all="ignore"):
        from_M = 0 if M is None else abs(M) ** 2 @ squares * L**2
        spread = np.sqrt(abs(V_inv) ** 2 @ (abs(A) ** 2 @ squares + from_M))  # Adds in quadrature.
        if M is not None:
            # The solve is in double precision, so it separates the values of float32 matrices
            # however sensitive M makes them. Their full bounds would blur those that are known.
            largest = abs(L).max(-1, keepdims=True, initial=1)
            spread = np.maximum(np.minimum(spread, largest), spread * EPS64 / eps)
        rounding = eps * (ROUND_OFF * spread + abs(L)) * size
        residuals = np.abs(V_inv @ (A @ V - (V if M is None else M @ V) * L)) * size
        return (rounding + RING * residuals).diagonal(0, -2, -1), rounding, residuals


def indices_of(mask: np.ndarray) -> list[tuple[int, ...]]:
    """The index of each True. A loop over them that raises reports the first."""
    return [tuple(index) for index in np.argwhere(mask).tolist()] if mask.any() else []


def gaps_of(values: np.ndarray) -> np.ndarray:
    return np.abs(values[..., None, :] - values[..., None])


def largest_entry(matrix: np.ndarray) -> np.ndarray:
    """The largest entry of each matrix, to divide by so that squares do not overflow."""
    largest = np.abs(matrix).max((-2, -1), keepdims=True, initial=0)
    return np.where(largest > 0, largest, 1)

"""Reading an eigenproblem's matrices, and refusing any that is not square, finite or definite."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import placement, require_tensor, to_array, widened
from extautograd.eigen.hermitian import hermitian_part
from extautograd.eigen.spectra import ROUND_OFF, indices_of

# An eigenvalue of the scaled M this small leaves a gradient about four digits, even in float64.
SINGULAR = 1e-9


def read(A: Tensor, name: str, instead: str | None) -> np.ndarray:
    """Dense matrices in double precision. They must be Hermitian if `instead` has advice."""
    require_square(A, name)
    matrices = finite(to_array(A), name)
    return hermitian_part(matrices, eps_of(A), "eigh", instead, name) if instead else matrices


def finite(numbers: np.ndarray, name: str, places: Any = None) -> np.ndarray:
    """The entries as floats. Those of a sparse matrix come with their `places (2, nnz)`."""
    for first in indices_of(~np.isfinite(numbers)):
        where = list(first) if places is None else places[:, first[0]].tolist()
        raise ValueError(
            f"An eigenproblem needs a finite matrix, but {name}{where} is {numbers[first]}. "
            f"Look for the cause in the code that computed {name}."
        )
    return numbers if numbers.dtype.kind in "fc" else widened(numbers)


def require_square(A: Tensor, name: str, mapped_axes: int = 0) -> None:
    require_tensor(A, name)
    if len(shape := A.shape[mapped_axes:]) < 2 or shape[-1] != shape[-2]:
        raise ValueError(
            f"An eigenproblem needs a square matrix, or a batch (..., n, n), not shape "
            f"{tuple(shape)}. For a rectangular matrix, see torch.linalg.svd."
        )


def broadcast(A: Tensor, M: Tensor) -> list[Tensor]:
    """`A` and the mass matrix `M` with the same batch axes."""
    require_tensor(A, "A")
    require_tensor(M, "M")
    if M.shape[-2:] != A.shape[-2:] or M.layout != A.layout:
        raise ValueError(
            f"M must be a matrix like A, {tuple(A.shape)} and {A.layout}, not {tuple(M.shape)} and "
            f"{M.layout}. Put lumped masses on a diagonal, and use eigsh if both are sparse."
        )
    return [A, M] if A.shape == M.shape else torch.broadcast_tensors(A, M)


def units_of(diagonal: np.ndarray) -> np.ndarray:
    """Factors that give M a unit diagonal, so that no later test depends on the unknowns' units."""
    for where in indices_of(diagonal.real <= 0):
        raise not_definite(f"M{[*where, where[-1]]} is {diagonal[where].real:.6g}")
    return diagonal.real**-0.5


def lowest_mass(eps: float) -> float:
    """Below this, an eigenvalue of the scaled M is its own round-off, or ruins the solve."""
    return max(ROUND_OFF * eps, SINGULAR)


def not_definite(seen: str = "it is indefinite, singular or nearly singular") -> ValueError:
    return ValueError(
        f"M must be positive definite, but {seen}. Remove the unknowns that have no mass or depend "
        "on the others. float64 admits a worse condition number than float32."
    )


def eps_of(A: Tensor) -> float:
    return torch.finfo(placement([A])[0]).eps

"""What the user gave `implicit` besides the solver, validated once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse

from extautograd.core.wrapping import ArrayFunction, require_callable, require_count
from extautograd.solvers.colouring import Colouring, colour


@dataclass
class Settings:
    residual: Callable[..., Any]
    batch_dims: int
    sparsity: Any
    linear_solver: ArrayFunction | None
    tolerance: float

    def __post_init__(self) -> None:
        self._colourings: dict[bytes, Colouring] = {}
        if not callable(self.residual):
            raise TypeError(f"residual must be a function on tensors, not {self.residual!r}.")
        require_count(self.batch_dims, "batch_dims")
        if not isinstance(self.tolerance, Real) or not self.tolerance > 0:
            raise ValueError(f"tolerance must be a positive number, not {self.tolerance!r}.")
        if self.linear_solver is not None:
            require_callable(self.linear_solver, "linear_solver")
        if self.sparsity is None:
            return
        if self.linear_solver is not None:
            raise ValueError("linear_solver replaces the solve that sparsity is for. Pass one.")
        if not scipy.sparse.issparse(self.sparsity):
            raise TypeError("sparsity must be a SciPy sparse matrix. Use scipy.sparse.csr_array.")
        stored = scipy.sparse.coo_array(self.sparsity)  # Every stored entry counts, even a zero.
        self.sparsity = scipy.sparse.csr_array((np.ones(stored.nnz), stored.coords), stored.shape)

    def batch_of(self, unknowns: Sequence[np.ndarray]) -> tuple[int, ...]:
        """The axes that count samples, if the solver's result fits these settings."""
        k, shapes = self.batch_dims, [u.shape for u in unknowns]
        if len({shape[:k] for shape in shapes}) != 1 or len(shapes[0]) < k:
            raise ValueError(
                f"batch_dims is {k}, and the solver's floats have the shapes {shapes}."
            )
        n = sum(int(np.prod(shape[k:])) for shape in shapes)
        if self.sparsity is not None and self.sparsity.shape != (n, n):
            raise ValueError(
                f"sparsity has shape {self.sparsity.shape}, and must have {(n, n)}: a row for each "
                "equation of one sample, and a column for each unknown."
            )
        return shapes[0][:k]

    def colouring(self, elements: np.ndarray) -> Colouring:
        """Of `sparsity`, or else of a diagonal, whose rows and columns repeat as `elements` do."""
        if (key := elements.tobytes()) not in self._colourings:
            diagonal = scipy.sparse.eye_array(elements[-1] + 1, format="csr")
            pattern = diagonal if self.sparsity is None else self.sparsity
            self._colourings = {key: colour(pattern[elements][:, elements])}
        return self._colourings[key]

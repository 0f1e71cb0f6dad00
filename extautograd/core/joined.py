"""Several tensors as one real vector, and derivatives back from one."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from extautograd.core.arrays import Layout, to_array, to_derivative
from extautograd.core.flat import Flattening


class Joined:
    """Where those of `values` that are `chosen` lie in a vector. By default all are.

    With `batch_dims`, there is a vector for each sample: `(samples, size)`.
    """

    def __init__(self, values: Sequence[Any], chosen: Any = None, batch_dims: Any = None) -> None:
        self.chosen = [True] * len(values) if chosen is None else chosen
        self.likes = list(map(Layout.of, compress(values, self.chosen)))
        self.table, self.batched = Flattening(self.likes, batch_dims or 0), batch_dims is not None
        self.size = self.table.size

    def flatten(self, values: Sequence[Any]) -> np.ndarray:
        """From tensors or arrays like all the `values`. Extra leading axes stay in front."""
        own = compress(values, self.chosen)
        table = self.table.flatten([to_array(v) if isinstance(v, Tensor) else v for v in own])
        return table if self.batched else table[..., 0, :]

    def arrays(self, vector: np.ndarray) -> list[np.ndarray | None]:
        """An array for each value that was chosen, and None for the others."""
        parts = iter(self.table.unflatten(vector if self.batched else vector[..., None, :]))
        return [next(parts) if own else None for own in self.chosen]

    def unflatten(self, vector: np.ndarray) -> tuple[Any, ...]:
        """The same as tensors, each a gradient or a tangent of its value."""
        likes = iter(self.likes)
        return tuple(a if a is None else to_derivative(a, next(likes)) for a in self.arrays(vector))

"""The product of the Jacobian with a gradient or a tangent, summed a few terms at a time.

The Jacobian itself is never held: it has `n * m` entries for each sample.
"""

import numpy as np


class Product:
    """`total = vector J` in reverse mode, and `total = J vector` in forward mode.

    `vector` is `(vectors, samples, m)` in reverse mode and `(vectors, samples, n)` in forward mode,
    and `total` the other way round. There are several vectors under `jacrev` and `jacfwd`. A *loss*
    is the sum of the outputs with one `grad_y`, or in forward mode a single output.
    """

    def __init__(self, vector: np.ndarray, size: int, reverse: bool) -> None:
        self.vector, self.reverse, self.total = vector, reverse, np.zeros((*vector.shape[:2], size))
        # The columns of the Jacobian that count.
        self.columns = np.arange(size) if reverse else np.flatnonzero(vector.any((0, 1)))
        # `grad_y`, at most 1, and without the infinities that loss scaling makes on purpose.
        finite = np.where(np.isfinite(vector), vector, 0)
        self._grad_y = finite / np.fmax(np.abs(finite).max((1, 2), keepdims=True), 1e-300)
        # How much each output counts, `(samples, m)`, and whether that is in a single loss.
        self.weights = np.abs(self._grad_y).max(0) if reverse else np.ones(self.total.shape[1:])
        self.one_loss = reverse and len(vector) == 1

    def add(self, slopes: np.ndarray, directions: np.ndarray) -> None:
        """The outer products of `slopes (k, samples, m)` and `directions (k, samples, n)`."""
        first, second = (slopes, directions) if self.reverse else (directions, slopes)
        along = self.vector.swapaxes(0, 1) @ first.transpose(1, 2, 0)
        self.total += (along @ second.swapaxes(0, 1)).swapaxes(0, 1)

    def sizes(self, table: np.ndarray) -> np.ndarray:
        """The size of `table (k, samples, m)` in each loss: `(losses, samples, k)`."""
        return np.abs(np.einsum("vsm,ksm->vsk", self._grad_y, table) if self.reverse else table.T)

    def norms(self, table: np.ndarray) -> np.ndarray:
        """The same for independent errors, which add as a root sum of squares."""
        if not self.reverse:
            return table.T
        unit = np.fmax(table.max(-1, keepdims=True), 1e-300)  # Squares could overflow.
        return np.sqrt(np.einsum("vsm,ksm->vsk", self._grad_y**2, (table / unit) ** 2)) * unit.T

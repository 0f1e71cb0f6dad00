"""`fn` along lines through `x`, which is all that the ladder and a central difference need."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from extautograd.estimate.ladder import RATIO
from extautograd.estimate.problem import STRAY, Problem


class Line:
    """A *row* is one sample moving along one of `directions (lines, samples, n)` that is not 0.

    One call of `fn` may serve all the samples of a line. `user_set` says who chose the steps.
    """

    def __init__(self, problem: Problem, directions: np.ndarray, user_set: bool = False) -> None:
        self.problem, self.directions, self.user_set = problem, directions, user_set
        self.index, self.sample = np.nonzero(directions.any(-1))
        self.rows = self.index, self.sample
        u, self.y = directions[self.rows], problem.y[self.sample]
        row, column = moving = np.nonzero(u != 0)
        at, starts = (self.sample[row], column), np.searchsorted(row, np.arange(len(u)))
        rooms = problem.rooms(user_set)[:, *at] / np.abs(u[moving])
        # How far each row may go each way, and how far a pair of probes may.
        ways = np.where(u[moving] > 0, rooms, rooms[::-1])
        self.below, self.above = np.minimum.reduceat(ways, starts, axis=1)
        self.room = np.maximum(self.below, self.above) / RATIO**0.5
        self.size = np.maximum.reduceat(problem.size[at], starts)
        self.scale = np.where(self.size > 0, self.size, 1)
        # The entry of `x` that a row moves, and its value. That is 0 for a row that moves several.
        self.column = column[starts]
        self.entry = self.sample, self.column
        self.x = problem.x[self.entry] * (np.abs(u).sum(-1) == 1)

    def table(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        """`values (rows, ...)` as `(lines, samples, ...)`."""
        table = np.full(self.directions.shape[:2] + values.shape[1:], fill, values.dtype)
        table[self.rows] = values
        return table

    def around(self, h: np.ndarray | float) -> np.ndarray:
        """`h` and `-h`. One that would pass a bound goes to the other side, half a rung further."""
        h = np.minimum(h, self.room)
        ahead = np.where(h <= self.above, h, -(RATIO**0.5) * h)
        return np.array([ahead, np.where(h <= self.below, -h, RATIO**0.5 * h)])

    def probe(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offsets as rounding left them, `(probes, rows)`, and the outputs' changes there.

        An offset of NaN is not probed. The changes are NaN there, and where `fn` failed.
        """
        offsets = offsets.reshape(-1, len(self.x))
        changes = self.problem.evaluate(self._moves(offsets))
        return self._rounded(offsets), changes[:, self.index, self.sample]

    def difference(self, step: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The parabola through x and a pair of probes, `(rows, outputs)`. NaN if they keep failing.

        Returns its slope, its quadratic term at `step`, and the slope's error for a unit of noise.
        """
        offsets, retries = self.around(step), 0 if self.user_set else STRAY
        share, changes = self.problem.evaluate_pairs(self._moves(offsets), retries)
        a, b = self._rounded(offsets * share[self.rows])[..., None]
        f_a, f_b = changes[:, self.index, self.sample]
        w_a, w_b = b / (b - a) / a, a / (a - b) / b
        return w_a * f_a + w_b * f_b, (f_a - f_b * a / b) * a / (a - b), np.hypot(w_a, w_b)

    def _moves(self, offsets: np.ndarray) -> np.ndarray:
        return np.moveaxis(self.table(offsets.T, np.nan), -1, 0)[..., None] * self.directions

    def _rounded(self, offsets: np.ndarray) -> np.ndarray:
        return (self.x + offsets).astype(self.x.dtype) - self.x.astype(float)


def along_axes(
    problem: Problem, columns: Any, samples: np.ndarray, probes: int = 2, user_set: bool = False
) -> Iterator[Line]:
    """A line for each of these `columns` of `x`, in the `samples` that are True, in blocks."""
    for block in problem.blocks(columns if samples.any() else [], probes):
        axes = block[:, None, None] == np.arange(problem.x.shape[1])
        yield Line(problem, 1.0 * (axes & samples[:, None]), user_set)

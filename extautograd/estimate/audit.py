"""Checking the derivative that the user gets, and not only the probes that made it.

What is judged is the gradient of each loss (see `Product`). There are two questions.

- Is its error bar large beside it? Its elements may have different units, so each is multiplied by
  its element's scale first, which puts them all in the units of the loss.
- Does it predict a pair of probes that it has not seen? That pair moves every element at once, by
  a random part of its step. A step that straddles a feature, or is lost in new noise, fails this.
"""

from typing import Any

import numpy as np

from extautograd.estimate.ladder import BAR
from extautograd.estimate.line import Line
from extautograd.estimate.problem import Problem
from extautograd.estimate.product import Product
from extautograd.estimate.search import STEADY

DIGITS_KEPT = 0.75  # The share of its digits that a result must keep when measured in another way.
NEGLIGIBLE = 1e-5  # A gradient below this share of its terms is 0, and has no digits to lose.


class Audit:
    """Adds columns of the Jacobian to `product`, and keeps what is needed to judge it."""

    def __init__(self, problem: Problem, product: Product) -> None:
        self.problem, self.product, self.rng = problem, product, problem.rng()
        self.move, self.predicted = np.zeros(problem.x.shape), np.zeros(problem.y.shape)
        self.by_entry = np.zeros(problem.x.shape)  # Each entry's error bar, times its scale.
        self.in_steps = np.zeros(len(problem.x))  # Each sample's largest scale, in steps.
        # For each loss and sample, the largest among the elements of: the slope and its error bar,
        # each times the scale, and the linear and quadratic terms over one step.
        shape = product.norms(problem.y[None]).shape[:2]
        self.size, self.error, self.linear, self.quadratic = np.zeros((4, *shape))

    def add(self, line: Line, step: Any, slope: Any, rate: Any, error: Any, quadratic: Any) -> None:
        """What was found in the rows of `line`, at `step (rows,)`. The rest are `(rows, m)`."""
        problem, product, x = self.problem, self.product, np.abs(line.x)
        slope, rate, error, quadratic = map(line.table, (slope, rate, error, quadratic))
        product.add(np.where(np.isnan(slope), 0, slope), line.directions)
        # With many elements each moves less, so that the whole move is no longer than a step.
        share = self.rng.uniform(0.3, 0.7, len(x)) * min(1, 2 / problem.x.shape[1] ** 0.5)
        distance = (x + share * step).astype(x.dtype) - x  # Rounded as `fn` will get it.
        self.move[line.entry] = self.rng.choice([-1, 1], len(x)) * distance
        self.move = problem.turned_inward(self.move)
        self.predicted += (slope * line.table(self.move[line.entry])[..., None]).sum(0)

        scale, rate = line.table(np.maximum(line.size, step)).T, product.norms(rate)
        size = np.maximum(product.sizes(slope), NEGLIGIBLE * rate) * scale
        error = product.norms(error) * scale
        self.by_entry[line.entry] = error.max(0)[line.sample, line.index]
        self.in_steps = np.maximum(self.in_steps, line.table(line.size / step).max(0, initial=1))
        self.size, self.error = np.fmax(self.size, size.max(-1)), np.fmax(self.error, error.max(-1))
        self.linear = np.fmax(self.linear, (rate * line.table(step).T).max(-1))
        self.quadratic = np.fmax(self.quadratic, product.sizes(quadratic).max(-1))

    def relative_error(self, noise: np.ndarray | None = None) -> np.ndarray:
        """For each sample, the worst relative error bar: as added, or of pairs in this `noise`."""
        error = self.error if noise is None else self._bar(noise) * self.in_steps
        return np.where(error == 0, 0, error / self.size.max(1, keepdims=True)).max(0)

    def passes(self, noise: np.ndarray, samples: np.ndarray, length: float = 1) -> np.ndarray:
        """Which of the `samples` predict the unseen pair, if the outputs have this `noise`."""
        line = Line(self.problem, (self.move * samples[:, None])[None])
        if not len(line.x):
            return np.zeros_like(samples)
        measured, _, gain = map(line.table, line.difference(length))
        miss = self.product.sizes(measured - self.predicted)[..., 0]
        bar = self._bar(noise) * gain[..., 0]
        change = np.maximum((self.linear + self.quadratic).max(1, keepdims=True), bar)
        # On a log scale, the miss may be a quarter of the way from the noise to the change.
        allowed = np.maximum(bar**DIGITS_KEPT * change ** (1 - DIGITS_KEPT), 1e-9 * change)
        # A kink at x itself passes that test. It shows as more curvature than the step suits.
        smooth = self.quadratic <= np.maximum(STEADY * change, 10 * np.sqrt(bar) * np.sqrt(change))
        return samples & ((miss <= allowed) & smooth).all(0)

    def _bar(self, noise: np.ndarray) -> np.ndarray:
        return BAR * self.product.norms(noise[None])[..., 0]

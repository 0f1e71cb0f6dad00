"""A derivative by finite differences, a block of the Jacobian's columns at a time.

1. A step that the user gave is taken on trust.
2. A remembered step is tried, and the result is kept for the samples that pass the audit.
3. The other samples are searched. That result is audited too, and if it fails there is a warning.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import percentile_filter

from extautograd.estimate.audit import DIGITS_KEPT, Audit
from extautograd.estimate.doubts import ROUNDED, Doubts
from extautograd.estimate.estimator import LIFETIME, WARY
from extautograd.estimate.ladder import BAR
from extautograd.estimate.line import along_axes
from extautograd.estimate.problem import Problem
from extautograd.estimate.product import Product
from extautograd.estimate.search import PRECISE, RUNGS, STEADY, search


class StepCache(NamedTuple):
    """What a search leaves for the next calls. It is only a guess, which the audit tests."""

    form: tuple[object, ...]  # The kind of call that it is for,
    trusted_from: int  # the first draw that may use it,
    expires: int  # and the first that may not.
    x: np.ndarray  # (samples, n). Where the steps were found,
    steps: np.ndarray  # and the steps themselves, with NaN where there is none.
    noise: np.ndarray  # (m,). The noise in each output,
    sizes: np.ndarray  # the size of that output at the time,
    bends: np.ndarray  # and its largest quadratic term over a step.
    most_error: float  # The relative error bar past which another search would do better.

    def steps_at(self, x: np.ndarray) -> np.ndarray:
        """For each entry of `x`, the step that was found at the nearest value."""
        order = np.argsort(self.x, axis=0)
        known, steps = (np.take_along_axis(table, order, 0) for table in (self.x, self.steps))
        # A weak slope has a wide step, which would fail its neighbour. So a batch is cautious.
        steps = percentile_filter(steps, 15, (min(1 + len(known) // 32, 9), 1))
        above = np.transpose(list(map(np.searchsorted, known.T, x.T)))
        either = np.clip([above - 1, above], 0, len(known) - 1), np.arange(x.shape[1])
        gaps = np.abs(known[either] - x) / (np.abs(known[either]) + np.abs(x))
        return np.where(gaps[0] <= gaps[1], *steps[either])


class Columns:
    """Fills `product`. If `errors (n, samples, m)` is given, a search fills that as well."""

    def __init__(self, problem: Problem, product: Product, errors: Any = None) -> None:
        self.problem, self.product, self.errors = problem, product, errors
        self.doubts = Doubts(problem, product.weights > 0)

    def fill(self, given: np.ndarray, cache: Any) -> Any:
        """Return the cache for the next call. `given` is NaN where there is no step."""
        problem, columns, left = self.problem, self.product.columns, np.ones(len(given), bool)
        free, fixed = columns[np.isnan(given[0, columns])], columns[given[0, columns] > 0]
        problem.require_calls(
            2 * (len(columns) + (RUNGS + 1) * len(free)) * problem.arguments.cost,
            "If the first axis holds independent samples, pass batch_dims=1. For many inputs use "
            "smoothed, whose cost does not depend on their number. A step= takes two calls each.",
        )
        cache = cache if cache and problem.draw < cache.expires else None
        if len(free) and cache and problem.draw >= cache.trusted_from:
            left = ~self._at_remembered_steps(free, cache)
        if len(free) and left.any():
            self.product.total[:, left] = 0
            cache = self._searched(free, left, cache)
        self.at_given_steps(fixed, given)
        rounded = bool(cache and np.any(cache.noise > ROUNDED * cache.sizes))
        self.doubts.warn(columns, rounded, given=len(fixed) > 0)
        return cache

    def at_given_steps(self, columns: np.ndarray, given: np.ndarray) -> None:
        for line in along_axes(self.problem, columns, np.ones(len(given), bool), user_set=True):
            slope, quadratic, _ = line.difference(given[line.entry])
            if self.problem.failed and np.isnan(slope).any():
                self.problem.refuse()
            self.product.add(line.table(slope), line.directions)
            self.doubts.moving[line.entry] = slope.any(-1) | quadratic.any(-1)

    def _at_remembered_steps(self, columns: np.ndarray, cache: StepCache) -> np.ndarray:
        """Add the differences at the remembered steps, and say which samples passed the audit."""
        problem, audit = self.problem, Audit(self.problem, self.product)
        steps = cache.steps_at(problem.x)
        known = ~np.isnan(steps[:, columns]).any(1)
        for line in along_axes(problem, columns, known):
            slope, quadratic, _ = line.difference(step := steps[line.entry])
            rate = np.abs(slope) + np.abs(quadratic) / step[:, None]
            new_bend = quadratic * (np.abs(quadratic) > BAR * cache.bends)
            audit.add(line, step, slope, rate, np.zeros_like(slope), new_bend)
            self.doubts.moving[line.entry] = rate.any(-1)
        # The noise may grow with the outputs, as that of printed digits does.
        noise = cache.noise * np.fmax(np.nan_to_num(np.abs(problem.y) / cache.sizes), 1)
        noise = np.maximum(noise, problem.moved * problem.eps * np.abs(problem.y))
        return audit.passes(noise, known & (audit.relative_error(noise) <= cache.most_error))

    def _searched(self, columns: np.ndarray, samples: np.ndarray, old: Any) -> StepCache:
        """Add the slopes that a search finds for these `samples`, and remember its steps."""
        problem, product, audit = self.problem, self.product, Audit(self.problem, self.product)
        problem.require_unchanged(samples)
        steps = old.steps_at(problem.x) if old else np.full(problem.x.shape, np.nan)
        noise, sizes, bends = seen = np.zeros((3, *problem.y.shape))
        for line in along_axes(problem, columns, samples, 2 * RUNGS):
            found = search(line)
            weights = product.weights[line.sample] if product.one_loss else None
            at = found.steady_windows(weights, PRECISE, 0)[0], np.arange(len(line.x))
            step = steps[line.entry] = found.widths[at]
            audit.add(line, step, found.slope, found.rate, found.error, np.zeros_like(found.slope))
            self.doubts.note_search(line, found)
            # To the audit, the truncation error at the step is noise too.
            np.maximum.at(noise, line.sample, found.pair_errors[at] * step[:, None] / BAR)
            np.maximum.at(sizes, line.sample, np.abs(line.y) + found.rate * step[:, None])
            np.maximum.at(bends, line.sample, found.bends[at])
            if self.errors is not None:
                self.errors[line.column, line.sample] = found.error
        if self.errors is not None:  # A slope of exactly 0 may be hidden by the others' noise.
            self.errors[...] = np.where(self.errors > 0, self.errors, noise / steps.T[..., None])
        missed = samples & ~audit.passes(noise, samples)
        # Elements that multiply each other bend the joint move. A shorter pair is free of that.
        self.doubts.note_audit(audit, missed & ~audit.passes(noise, missed, length=1 / 8))

        noise, sizes, bends = seen.max(1)
        if old and not (samples.all() and len(columns) == len(steps.T)):
            noise, sizes = np.maximum(noise, old.noise), np.maximum(sizes, old.sizes)
        expected = max(audit.relative_error(np.tile(noise, (len(steps), 1))).max(), PRECISE)
        start, end = (old.trusted_from, old.expires) if old else (0, problem.draw + LIFETIME)
        if self.doubts.said or (problem.failed and not problem.moved.any()):
            start = problem.draw + WARY  # Its cause may lie near the next inputs too.
        most_error = min(expected**DIGITS_KEPT, STEADY)
        return StepCache(
            problem.form, start, end, problem.x, steps, noise, sizes, bends, most_error
        )


def whole_jacobian(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slopes and error bars `(n, samples, m)` from a search, and the steps `(samples, n)`.

    It is forward mode along every axis. Where a step is given, its slope replaces the search's.
    """
    given, (samples, m) = problem.given_lengths(), problem.y.shape
    product = Product(np.eye(given.shape[1])[:, None].repeat(samples, 1), m, reverse=False)
    columns, fixed = Columns(problem, product, np.zeros(product.total.shape)), given[0] > 0
    steps = columns.fill(np.full(given.shape, np.nan), None).steps
    searched, product.total[fixed] = product.total.copy(), 0
    columns.at_given_steps(np.flatnonzero(fixed), given)
    errors = columns.errors + np.abs(product.total - searched)
    return product.total, errors, np.where(fixed, given, steps)

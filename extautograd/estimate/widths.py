"""The random pairs of probes that `smoothed` and `surrogate` use, and their widths.

Half the difference of a pair is the Jacobian times its move, with no error from the curvature.

1. The entries of `x` are put in groups that can share a width. The ladder tells the range of widths
   at which each group has a steady slope.
2. Within those ranges, the widths are set so that all groups change the output equally. Otherwise
   the error of a group with a large effect would swamp one with a small effect.
3. The widths are audited together: a pair must agree with one half as wide. Remembered widths that
   fail are searched again, and new ones that fail give a warning.
"""

from typing import NamedTuple

import numpy as np

from extautograd.estimate.estimator import LIFETIME, WARY
from extautograd.estimate.ladder import RESOLVED
from extautograd.estimate.line import Line
from extautograd.estimate.problem import FEW, MANY, STRAY, Problem
from extautograd.estimate.product import Product
from extautograd.estimate.search import RUNGS, STEADY, TINY, search

FEW_INPUTS = 16  # Up to this many inputs a sample, each has a search of its own.
ALIKE = 16  # Magnitudes that differ by more than this factor may be in different units.
REACH = 4  # The widest width, times max(|x|, 1). To see a trend, it must span several jumps.
FURTHEST = 1.5 * 2**0.5  # In widths: the longest move, along the largest entry of a direction.
ROUGH = 0.4  # Past this disagreement between two widths, no slope can be seen.


def within_bounds(problem: Problem, width: np.ndarray) -> np.ndarray:
    return np.minimum(width, (problem.high - problem.low) / (2 * FURTHEST))


def slide(problem: Problem, moves: np.ndarray, user_set: bool = False) -> np.ndarray:
    """How far from `x` the middle of each pair must be, for both its probes to have room."""
    down, up = problem.rooms(user_set)
    return np.clip(0, np.abs(moves) - down, up - np.abs(moves))


def probe_pairs(problem: Problem, moves: np.ndarray, user_set: bool = False) -> np.ndarray:
    """Half the difference of `fn` across each of `moves (pairs, samples, n)`, and 0 for no move.

    A pair that fails is shortened, unless its width is `user_set`.
    """
    middle = np.where(moves.any(-1, keepdims=True), slide(problem, moves, user_set), np.nan)
    both = np.array([middle + moves, middle - moves])
    share, changes = problem.evaluate_pairs(both, STRAY if user_set else 2 * STRAY)
    if np.any(np.isnan(changes[..., 0]) & moves.any(-1)):
        problem.refuse()
    return np.nan_to_num(changes[0] / 2 - changes[1] / 2, posinf=np.inf) / share[..., None]


def random_moves(problem: Problem, rng: np.random.Generator, count: int) -> np.ndarray:
    """`count` moves in widths, or more if that costs no calls: `(rounds, samples, n)`.

    Lengths vary, since a fixed one would bias the slope of a staircase.
    """
    samples, n = problem.x.shape
    each = min(samples, count if problem.arguments.one_by_one else max(count, MANY**2))
    active = rng.permuted(np.tile(np.arange(samples) < each, (-(-count // each), 1)), axis=1)
    lengths = active * rng.uniform(0.5, 1.5, active.shape)
    return lengths[..., None] * rng.choice([-1, 1], (*active.shape, n))


def norm(table: np.ndarray) -> float:
    return float(np.hypot.reduce(table.ravel()))  # Squares could overflow.


class Ranges(NamedTuple):
    """What is remembered."""

    form: tuple[object, ...]  # The kind of call that it is for,
    expires: float  # and the draw at which it is dropped.
    # For each group: its narrowest and widest steady width, and the weighted slope of an element.
    groups: dict[int, tuple[float, float, float]]
    bias: float = 0.0  # By how much of the slope the two widths of the audit disagreed,
    scatter: float = 0.0  # and the size of their whole difference, which includes noise.


class Widths:
    """The widths of the columns that are `free (n,)`, for one derivative."""

    def __init__(self, problem: Problem, product: Product, free: np.ndarray) -> None:
        self.problem, self.product, self.free, self.rng = problem, product, free, problem.rng(1)
        self.weights = product.weights.max(0) + (not product.weights.any())  # For each output.
        # A group has like magnitudes, and is in one column, or in one argument if there are many.
        kind, ends = np.arange(len(free)), [c.stop for c in problem.inputs.columns]
        kind = kind if len(free) <= FEW_INPUTS else np.searchsorted(ends, kind, "right")
        level = np.ceil(np.log(np.maximum(problem.size, TINY)) / np.log(ALIKE)).astype(int)
        self.group = np.where(free, 1000 * (kind + 1) + level, 0)  # One key for both, or else 0.
        self.reach = REACH * np.fmax(problem.size, 1)
        self.present = np.unique(self.group[:, free]).tolist()

    def renewed(self, old: Ranges | None) -> Ranges:
        """`old`, with any groups that it lacks. If it is None or fails the audit, new ranges."""
        problem = self.problem
        old = old if old and problem.draw < old.expires and not self._has_woken(old) else None
        ranges = old or Ranges(problem.form, problem.draw + LIFETIME, {})
        if missing := [group for group in self.present if group not in ranges.groups]:
            calls = len(missing) * 2 * RUNGS * min(problem.arguments.cost, FEW) + 4 * MANY
            problem.require_calls(calls, "Give smoothed a width=.")
            problem.require_unchanged(np.ones(len(problem.x), bool))
            ranges = ranges._replace(groups=ranges.groups | self._search(missing))
        elif self._audited(ranges, 1).scatter <= 3 * ranges.scatter + STEADY:
            return ranges  # Else look again, since one pair may be unlucky, as on a slope of 0.
        new = self._audited(ranges, MANY)
        if old and new.scatter > 1.5 * old.scatter + STEADY:
            return self.renewed(None)
        soon = problem.draw + WARY if new.bias > ROUGH else np.inf  # Its cause may pass.
        return ranges if old else new._replace(expires=min(new.expires, soon))

    def table(self, ranges: Ranges) -> np.ndarray:
        """The width of each entry of `x`, such that all change the output about equally."""
        table = np.array([ranges.groups.get(group, (0, 0, 0)) for group in self.present])
        narrowest, widest, slope = table.T[:, np.searchsorted(self.present, self.group)]
        # Stay well inside every range, unless the noise needs a larger change than that makes.
        change = np.where(slope > 0, slope * widest, np.inf).min(1, keepdims=True) / ALIKE
        change = np.maximum(change, (slope * narrowest).max(1, keepdims=True))
        width = np.fmin(change / slope, widest / FURTHEST)
        # An entry with no slope of its own may multiply another's, so it stays inside their reach.
        share = np.fmax.reduce(np.where(slope > 0, width / self.reach, np.nan), 1, keepdims=True)
        width = np.where(slope > 0, width, np.fmin(width, share * self.reach / FURTHEST))
        if len(self.free) > FEW_INPUTS:  # Noise matters most here, and unequal widths add to it.
            usual = np.median(np.maximum(width, narrowest), axis=1, keepdims=True)
            alike = np.abs(np.log(width / usual)) < np.log(ALIKE)
            width = np.where(alike, np.fmin(usual, np.maximum(widest, narrowest)), width)
        return within_bounds(self.problem, width)

    def warn_if_rough(self, ranges: Ranges, most: float = ROUGH) -> None:
        if ranges.bias > most:
            self.problem.warn(
                "width",
                f"No width gives {self.problem.name} a steady slope: probes half as wide as the "
                f"best disagree by {ranges.bias:.0%}, so the gradient is not to be trusted. It may "
                "be mostly noise here, or have a lone jump. Or give smoothed a width= of your own.",
            )

    def _search(self, groups: list[int]) -> dict[int, tuple[float, float, float]]:
        """Climb a ladder for each group, whose members move together with random signs."""
        problem, rng, ranges = self.problem, self.rng, {}
        # The effects of several members can cancel, so then it takes a few lines of random lengths.
        several = len(self.free) > FEW_INPUTS
        for block in problem.blocks(groups, 2 * RUNGS):
            lines = block.repeat(-(-FEW // len(problem.x)) if several else 1)
            members = self.group == lines[:, None, None]
            # A few samples of each group are enough: rank those that have members, at random.
            rank = np.argsort(np.argsort(-rng.uniform(1, 2, members.shape[:2]) * members.any(-1)))
            members &= rank[..., None] < (FEW if problem.arguments.one_by_one else MANY**2)
            moves = problem.turned_inward(rng.choice([-1, 1], members.shape) * self.reach)
            u = np.sign(moves) * members * rng.uniform(1 - 0.7 * several, 1, members.shape)
            found = search(line := Line(problem, u), REACH, slides=True)
            # Near an optimum the slope is far below the rate, and errors must be small beside it.
            clear = found.error < STEADY * np.abs(found.slope)
            found = found._replace(rate=np.where(clear, np.abs(found.slope), found.rate))
            weights = self.weights if self.product.one_loss else None
            windows = found.steady_windows(weights, RESOLVED, STEADY)  # Noise averages out.
            narrowest, widest = np.take_along_axis(found.widths, windows, 0)
            # Under random signs, k elements change the output sqrt(k) times more than one.
            slopes = self.weights * found.slope / np.linalg.norm(u[line.rows], axis=1)[:, None]
            for group in block.tolist():
                slope = norm(slopes[own := lines[line.index] == group]) / own.sum() ** 0.5
                ranges[group] = np.median(narrowest[own]), widest[own].min(), slope
        return ranges

    def _has_woken(self, ranges: Ranges) -> np.bool_:
        """Whether a group that had no slope now has one. The audit might not see it."""
        idle = np.isin(self.group, [key for key, own in ranges.groups.items() if not own[2]])
        width = within_bounds(self.problem, self.reach / FURTHEST) * idle
        moves = random_moves(self.problem, self.rng, len(idle)) * width
        return idle.any() and np.any(self.weights * probe_pairs(self.problem, moves))

    def _audited(self, ranges: Ranges, pairs: int) -> Ranges:
        """`ranges`, with how this many new pairs compare with pairs half as wide."""
        moves = random_moves(self.problem, self.rng, pairs) * self.table(ranges) * self.free
        changes = probe_pairs(self.problem, np.concatenate([moves, moves / 2]))
        wide, half = np.split(self.weights * changes, 2)
        size = norm(wide) or norm(half) or 1
        wide, excess = wide / size, (2 * half - wide) / size
        # An edge that moves twice as far changes twice as many pixels, each by the same amount.
        # That has much scatter at any width, but no bias. Biases that cancel count half.
        along = (excess * wide).sum(-1)
        bias = (np.abs(along).sum() + abs(along.sum())) / 2 if wide.any() else norm(excess)
        return ranges._replace(bias=bias, scatter=norm(excess))

"""Tests whether a tape's slopes are the function's, by taping points around the input.

A tape is exact for the branch taken. That misleads where the branch serves this input alone (a
shortcut), or is one of many fine stairs. At a kink or a lone jump it is the usual answer.
Only a single input is ever blamed. Several are moved at once just to find which to look at.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from extautograd.compiled.worker import Run

# Relative to each input. Curvature hides least at the first, and the last spans coarse stairs.
STEPS = np.array([1e-6, 1e-4, 1.5e-2])
TOLERANCE = 1e-4  # The share of a slope that may be missing.
ROUNDOFF = 16  # The error of a value, in units of its last place.
ONE_BY_ONE, GROUPS = 16, 4  # More inputs than the first are moved in groups, and one of each alone.
ROUNDS = 6  # Of four intervals each. Noise or waves would have to miss the same way in all.
SUSPECTS = 6  # The most inputs that are examined for a shortcut.
DISTANCES = 0.02 / 4.0 ** np.arange(28)[::-1]  # At which they are, from round-off up.

Array = np.ndarray
Probe = Callable[..., Run]  # Takes points, and dx or grad_y with a row for each.


@np.errstate(all="ignore")  # A probe that failed is NaN, which decides nothing.
def find_fault(probe: Probe, x: Array, walked: Array) -> str:
    """What is wrong, or "". Every row is tested for a shortcut, and those `walked` for stairs."""
    rng = np.random.default_rng(0)
    # Toward zero, and up from zero, so that one side of x stays inside [0, 1].
    shares = rng.uniform(0.7, 1, x.shape[1])
    inward = shares * np.nan_to_num(np.where(x == 0, 1, -x), posinf=0, neginf=0)
    # One weighted sum stands for all the outputs, each in its own units.
    here = probe(x, dx=inward)
    sizes = np.nan_to_num(abs(here.y) + abs(here.dy), posinf=0)
    weights = rng.uniform(0.5, 1, sizes.shape[1]) / np.where(sizes > 1e-300, sizes, 1)
    grad = probe(x, grad_y=weights).grad_x

    # An input near zero may sit inside a guard such as `fabs(x) < 1e-5`, which has its own units.
    wide = np.where(abs(x) < 0.05, np.copysign(shares, x), inward)
    outside = np.zeros_like(x)  # How far each slope lies outside the range of its two neighbours'.
    for step in (STEPS[0] * inward, STEPS[-1] * wide):
        a, b = (probe(x + side * step, grad_y=weights).grad_x for side in (1, -0.4))
        low, high = np.fmin(a, b), np.fmax(a, b)
        excess = np.fmax(low - grad, grad - high) - (high - low)
        outside = np.fmax(outside, excess / (abs(grad) + abs(high)))
    for j in np.argsort(-outside.max(0))[:SUSPECTS]:
        row = outside[:, j].argmax()
        is_suspect = outside[row, j] > 10 * TOLERANCE
        if is_suspect and (fault := _shortcut(probe, x[row], j, weights[row], grad[row])):
            return fault
    for row in np.flatnonzero(walked):
        for group in _groups(abs(grad[row] * inward[row])):
            if fault := _stairs(probe, x[row], inward[row], group, rng):
                return fault
    return ""


def _shortcut(probe: Probe, x: Array, j: int, weights: Array, grad: Array) -> str:
    """Whether both sides of x[j] share one slope, which the values bear out and x lacks."""
    reach = np.fmax(abs(x), 1)
    points = np.tile(x, (1 + 2 * len(DISTANCES), 1))
    points[1:, j] += np.outer([1, -1], DISTANCES * reach[j]).ravel()
    run = probe(points, grad_y=np.tile(weights, (len(points), 1)))
    grads = run.grad_x[1:].reshape(2, len(DISTANCES), -1)
    if (np.isinf(grads[:, 0]) & np.isfinite(grad)).any():
        return f"It has no derivative here: moving x[{j}] at all makes another slope infinite."
    # Where one side failed, the other gives the slope, and x itself ends the secant.
    ends = np.where(np.isnan(run.y).any(1), 0, np.arange(len(points)))[1:].reshape(2, -1)
    grads = np.where(ends[..., None], grads, grads[::-1])
    width, slope = points[ends[0], j] - points[ends[1], j], grads[..., j].mean(0)
    miss = abs((run.y[ends[0]] - run.y[ends[1]]) @ weights / width - slope)
    # At a kink the two sides differ, and on a curve the gap grows with the distance.
    gap = abs(slope - grad[j])
    sides_agree = np.fmax.reduce(abs(grads[0] - grads[1]) * reach / reach[j], axis=1) < gap / 4
    steady = sides_agree & (abs(np.diff(slope, append=np.nan)) < gap / 10)
    steady &= gap > 10 * TOLERANCE * abs(slope)
    # Between two close kinks, the values at the nearest of these still show the inner slope.
    # So the values must confirm the slope there, as well as at some distance.
    k, roundoff = steady.argmax(), ROUNDOFF * run.epsilon[0] * (abs(run.y[0]) @ weights) / width
    is_borne_out = (steady & (miss < np.fmin(gap, abs(slope)) / 20)).any()
    if not (is_borne_out and miss[k] < gap[k] / 20 + roundoff[k]):
        return ""
    return (
        f"At x[{j}] = {x[j]:.6g} it takes a path for this very input, with "
        f"{grad[j] / slope[k] + 0:.3g} times the slope found beside it. A shortcut such as "
        "`if (x == 0)` does that, as does an iteration begun within its tolerance."
    )


def _groups(effect: Array) -> Iterator[Array]:
    """The inputs to move together: those of like effect, so that a strong one hides no weak one."""
    count = len(effect) if len(effect) <= ONE_BY_ONE else GROUPS
    for group in np.array_split(effect.argsort(), count):
        yield from [group[:1], group] if len(group) > 1 else [group]


class _Intervals(NamedTuple):
    """Each field has a row for each interval of a line, and a column for each output."""

    secant: Array
    slope: Array  # The mean of the tape's slopes at the two ends.
    spread: Array  # Their difference.
    miss: Array  # Of the secant from that mean, or 0 if the spread and round-off allow for it.


def _walk(probe: Probe, x: Array, direction: Array, at: Array, from_first: bool) -> _Intervals:
    """The intervals that end at `x + at[1:] * direction`, each from `at[0]` or the point before."""
    run = probe(x + at[:, None] * direction, dx=np.tile(direction, (len(at), 1)))
    starts = slice(1 if from_first else -1)
    width, size = (at[1:] - at[starts])[:, None], np.fmax.reduce(abs(run.y))
    secant = (run.y[1:] - run.y[starts]) / width
    slope, spread = (run.dy[1:] + run.dy[starts]) / 2, abs(run.dy[1:] - run.dy[starts])
    roundoff = ROUNDOFF * np.fmax.reduce(run.epsilon) * size / abs(width)
    misses = abs(secant - slope) > spread + TOLERANCE * abs(slope) + roundoff
    # Rounding can hide a whole step. And an output that wraps, as an angle does, is no stair.
    misses &= (secant != 0) & (abs(slope * width) <= size)
    return _Intervals(secant, slope, spread, (secant - slope) * misses)


def _stairs(probe: Probe, x: Array, inward: Array, group: Array, rng: np.random.Generator) -> str:
    """Whether an output outruns or lags its slopes along one input, in every interval near x."""

    def walk(inputs: Array, at: Array, from_first: bool = True) -> _Intervals:
        direction = np.zeros_like(x)
        # Each input may have a lone jump nearby. Shorter steps keep a group from meeting many.
        direction[inputs] = inward[inputs] / np.sqrt(len(group))
        return _walk(probe, x, direction, at, from_first)

    for step, first in zip(STEPS, walk(group, np.append(0, 1.5 * STEPS)).miss, strict=True):
        suspect, signs = first != 0, np.sign(first[None])
        for _ in range(ROUNDS):
            if suspect.any():
                at = np.cumsum(rng.uniform(step, 2 * step, 5))
                near = walk(group, at - at[2], from_first=False)
                signs = np.vstack([signs, np.sign(near.miss)])
                suspect &= np.isfinite(near.miss).sum(0) >= 2
                suspect &= abs(np.nansum(signs, 0)) == np.isfinite(signs).sum(0)
        for i in np.flatnonzero(suspect)[:SUSPECTS]:
            if len(group) > 1:  # Halve it, down to the input that misses most.
                part, ends = group, np.array([0, 1.5 * step])
                while len(part) > 1:
                    halves = np.array_split(part, 2)
                    part = halves[np.argmax([abs(walk(h, ends).miss[0, i]) for h in halves])]
                if fault := _stairs(probe, x, inward, part, rng):
                    return fault
                break
            # Adding a tiny input to 1 swallows a short step in it. A longer step clears the tape.
            longest = STEPS[-1] / min(1, abs(inward[group[0]]))
            far = walk(group, np.append(0, -np.geomspace(10 * step, longest, 8)))
            found, taped = np.nanmean(near.secant[:, i]), np.nanmean(near.slope[:, i])
            error = (abs(far.secant - far.slope) + far.spread)[:, i]
            if not (error < min(abs(found - taped), abs(taped)) / 10).any():
                j = group[0]
                return (
                    f"Along x[{j}], y[{i}] has a slope of {found / inward[j]:.3g}, and the branch "
                    f"taken has {taped / inward[j] + 0:.3g}. The rest bypasses the arithmetic: in "
                    "fine stairs, as from bisection, a table or a loop that stops at an event, or "
                    "through text or a union."
                )
    return ""

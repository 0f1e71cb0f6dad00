"""Which probes the ladder gets, and what to make of a function that jumps.

1. Probe a ladder from a third of `|x|` down to a ten-millionth, and fit it (`ladder.py`).
2. Add rungs below if the narrowest windows may span a feature, and above if no curvature was seen.
3. Rounding leaves smooth pieces with jumps between them, which is noise that a narrow window cannot
   see. So do cancellation and adaptive solvers. Measure that noise, and choose again.
"""

from typing import Any, NamedTuple

import numpy as np

from extautograd.estimate.ladder import APART, BAR, CLEAR, RATIO, RESOLVED, Choice, Fits, fit
from extautograd.estimate.line import Line
from extautograd.estimate.problem import OVERFLOW

RUNGS, MORE_RUNGS = 16, 6  # In the first round of probes, and in each later one.
TOP = 1 / 3  # The top rung as a share of |x|. Near 0, a formula that cancels has pieces that long.
TINY = 1e-24  # The least distance from an x of 0, and the least size of an input in any units.
ORDINARY = 0.01  # Through a wider window than this, a feature of ordinary size looks like noise.
PRECISE = 1e-10  # A relative error that is not worth another probe to improve.
STEADY = 0.03  # A relative error that is good enough to train with.
PIECES = 5  # A jump is sought by cutting an interval in this many pieces, again and again.


class Slopes(NamedTuple):
    """What a search found, `(rows, outputs)`."""

    slope: np.ndarray
    rate: np.ndarray  # How fast the output changes nearby. 0 if no probe moved it.
    quantum: np.ndarray  # The step by which the output moves if it is rounded, and else 0.
    kink: np.ndarray  # Whether there is a kink or a jump at x.
    other: np.ndarray  # If the slopes of one piece and of the trend may both be right, the unused.
    widths: np.ndarray  # (windows, rows). The width of each window.
    bends: np.ndarray  # (windows, rows, outputs). The quadratic term at that width.
    error: np.ndarray  # The slope's error bar.
    noise: np.ndarray
    pair_errors: np.ndarray  # (windows, rows, outputs). That of a central difference at each width.

    def steady_windows(self, weights: Any, narrow: float, wide: float) -> np.ndarray:
        """The narrowest window in which a central difference errs by less than `narrow`, and the
        widest in which it errs by less than `wide`. Failing that, the best.

        That is relative to a sum of the outputs with `weights`. With None, each counts alike.
        """
        weights = np.where(self.rate > 0, 1 / self.rate, 0) if weights is None else weights
        # An element that moves no output with a weight is judged by those that it does move.
        weights = np.where((weights * self.rate).any(-1, keepdims=True), weights, 1)
        errors = np.nansum(weights * self.pair_errors, -1) / (weights * self.rate).sum(-1)
        errors = np.where(np.isnan(self.widths), np.inf, np.fmax(errors, 0))
        least = errors.min(0) * np.where(errors.min(0) > STEADY, 1.5, 1)  # If rough, err on wide.
        last = len(errors) - 1 - (errors <= np.maximum(least, wide))[::-1].argmax(0)
        first = np.where(least <= narrow, (errors <= narrow).argmax(0), last)
        return np.array([first, last])


def search(line: Line, reach: float = TOP, slides: bool = False) -> Slopes:
    """The slopes along `line`. Probes go at most about `reach` times `max(|x|, 1)` from x.

    A pair that `slides` away from a bound measures the slope at its middle, which is an error too.
    """
    offsets, changes, fits = _climb(line, reach)
    quantum = _quantum(line, offsets, changes, fits)
    floor = quantum / 12**0.5  # The standard deviation of the errors that such rounding leaves.
    near = best = Choice(fits, floor)  # `near` has the slope between any jumps,
    other = np.full(near.slope.shape, np.nan)
    if (hidden := _hidden_noise(line, near)).any():
        trend = Choice(fits, np.maximum(floor, hidden))  # and `trend` the one across them.
        used = trend.error < np.abs(trend.slope)  # An angle that wraps has no trend.
        best = Choice(fits, np.maximum(floor, hidden * used))
        doubtful = (hidden > 0) & (trend.error > STEADY * np.abs(trend.slope))
        other[doubtful] = np.where(used, near.slope, trend.slope)[doubtful]
    sides, moved = best.kink_slope(), best.rate > 0
    kink, error = ~np.isnan(sides), np.fmax(best.error, np.abs(other - best.slope))
    slid = slides & best.resolved & (fits.width > np.minimum(line.below, line.above)[:, None])
    bend = BAR * np.maximum(fits.bend - BAR * best.noises, 0) / fits.width
    pair_errors = best.pair_errors + slid * bend
    noises = (np.where(moved, field, 0) for field in (error, best.noise, pair_errors))
    slope, widths = np.where(kink, sides, best.slope), fits.width[..., 0]
    return Slopes(slope, best.rate, quantum, kink, other, widths, fits.bend, *noises)


def _climb(line: Line, reach: float) -> tuple[np.ndarray, np.ndarray, Fits]:
    """The offsets of all the probes, the changes that they made, and the fits to those."""
    least = np.where(line.size > 0, 2 * np.finfo(line.x.dtype).eps * line.size, TINY)
    most = np.minimum(reach * np.maximum(line.scale, 1) * RATIO**0.5, line.room)
    rungs = np.minimum(TOP * line.scale, line.room) / RATIO ** np.arange(RUNGS)[:, None]
    foot, top, more, rounds = rungs[-1], rungs[0], RATIO ** np.c_[1 : MORE_RUNGS + 1], []
    while not np.isnan(rungs).all():
        rungs = np.where((least <= rungs) & (rungs <= most), rungs, np.nan)
        rounds.append(line.probe(line.around(rungs)))
        offsets, changes = map(np.concatenate, zip(*rounds, strict=True))
        fits, failed = fit(offsets, changes, line.y, line.problem.eps), np.isnan(changes[..., 0])
        near = Choice(fits, 0)
        # A failure at the foot may be the edge of the domain, and one at the top ends the climb.
        inward = _needs_finer(line, near, tied=(changes == 0).any(0))
        inward |= (failed & (np.abs(offsets) < RATIO * foot)).any(0)
        outward = _needs_wider(near) & (top < RATIO * np.fmax.reduce(fits.width[..., 0]))
        rungs = np.where(outward & (RATIO * top <= most), np.maximum(top, TINY) * more, np.nan)
        rungs = np.where(inward & (RATIO * least < foot), foot / more, rungs)
        foot, top = np.fmin(foot, rungs[-1]), np.fmax(top, rungs[-1])
    sides = np.array([offsets > 0, offsets < 0])
    if np.isnan(fits.width[0]).any() or np.any(sides.any(1) & ~(sides & ~failed).any(1)):
        line.problem.refuse()  # Some row has too few probes, or none on a side that was tried.
    if np.isinf(fits.rate[0]).any():
        raise ValueError(OVERFLOW)
    return offsets, changes, fits


def _needs_finer(line: Line, near: Choice, tied: np.ndarray) -> np.ndarray:
    """The rows in which what looks like noise in the narrowest windows may be a finer feature."""
    fits, at_zero = near.fits, line.size[:, None] == 0
    misfit, further = fits.misfit[:2, 0].max(0), fits.misfit[:4, 0].max(0)
    no_slope = ~(near.error < RESOLVED * near.rate).any(-1, keepdims=True)
    suspect = (further > RATIO**1.5 * misfit) | no_slope | at_zero | (fits.width[0] > ORDINARY)
    # At 0 the scale is unknown. A trend or a parabola that dwarfs `y` may hide all else.
    change = fits.rate[0] * fits.width[0]
    swamped = at_zero & np.where(line.y != 0, change > np.abs(line.y), fits.bend[0] > change / 2)
    noisy = (misfit > CLEAR * fits.rounding[0]) & ~tied
    return ((noisy & suspect) | swamped | np.isnan(fits.width[0])).any(-1)


def _needs_wider(near: Choice) -> np.ndarray:
    """The rows that have not met the function's curvature. Their x may be small by chance."""
    fits = near.fits
    bent = fits.bend > np.maximum(CLEAR * near.noises, STEADY * fits.rate * fits.width)
    curved = (bent & near.resolved).any(0) & ~near.leaps()
    precise = (near.error <= PRECISE * near.rate) | (near.rate == 0)
    return ~(curved.any(-1) & (curved | precise).all(-1))


def _quantum(line: Line, offsets: np.ndarray, changes: np.ndarray, fits: Fits) -> np.ndarray:
    """The least change of each output that some probe left exactly as it was, and else 0.

    Such an output is on a staircase, or on a flat beside a slope. A few probes very close to the
    furthest tell which: on a slope, their values differ by next to nothing.
    """
    tied = (changes == 0).any(0) & (np.fmax.reduce(fits.rate) > 0)
    flat = (tied & (fits.rate[0] == 0)).any(-1) & ~np.isnan(changes[..., 0])
    ends = [extreme.reduce(np.where(flat, offsets, np.nan)) for extreme in (np.fmin, np.fmax)]
    _, close = line.probe(np.multiply.outer(1 - 0.1 ** np.array([1, 2, 3, 4, 14]), ends))
    gaps = np.diff(np.sort(np.concatenate([changes, close]), axis=0), axis=0)
    return np.where(tied, np.where(gaps > 0, gaps, np.inf).min(0), 0)


def _hidden_noise(line: Line, near: Choice) -> np.ndarray:
    """For an output whose wider windows have another slope because it jumps, their noise. Else 0.

    A kink or a ripple gives another slope too, but leaves the near one right. So does a lone jump,
    so it takes two signs: a jump in each half, or one and a contradiction of a narrow window.
    """
    widths = near.fits.width
    gap = np.abs(near.slopes - near.slope) * (widths > near.width) - APART * near.error
    contradicts = (gap > APART * near.errors) & (near.errors < np.abs(near.slopes))
    differs = contradicts | (gap > STEADY * np.abs(near.slope))
    suspect = contradicts.any(0) | (differs.any(0) & near.leaps())
    # Look four rungs beyond the first window that differs, in the output that differs soonest.
    window = np.minimum(differs.argmax(0) + 4, np.isfinite(widths).sum(0) - 1)
    reach = np.where(suspect, near.at(widths, window), np.inf)
    jumps = _halves_that_jump(line, near, reach.argmin(-1), reach.min(-1))[:, None]
    signs = jumps + (contradicts.any(0) & (near.width < STEADY * line.scale[:, None]))
    return near.at(near.noises, window) * (suspect & (signs >= 2))


def _halves_that_jump(line: Line, near: Choice, output: Any, reach: np.ndarray) -> np.ndarray:
    """For each row, in how many halves of `x +- reach` this `output` has a jump.

    Cut each half in pieces, and zoom in on the most unusual, until it is far narrower than the near
    window. If `fn` is continuous, its departure from the near slope shrinks with the pieces. At a
    pole it grows, and at a jump it stays as it is.
    """
    at, reach = (np.arange(len(reach)), output), np.where(reach < np.inf, reach, np.nan)
    finest = np.maximum(near.width[at] / CLEAR, PRECISE * reach)
    # Curvature can hide a jump in the whole interval, so a small one around x is tried too.
    reaches = np.array([reach, reach / RATIO**3])
    stop = np.array([-np.minimum(reaches, line.below), np.minimum(reaches, line.above)])
    start, jumps, sizes = np.array([stop.mean(0)] * 2), np.zeros(stop.shape, bool), []
    while not np.isnan(start).all():
        offsets, changes = line.probe(edges := np.linspace(start, stop, PIECES + 1))
        departures = (changes[:, *at] - near.slope[at] * offsets).reshape(edges.shape)
        steps = np.nan_to_num(np.diff(departures, axis=0))
        usual = np.take_along_axis(steps, np.abs(steps).argmin(0)[None], 0)
        piece = np.abs(steps - usual).argmax(0)[None]
        start, stop = np.take_along_axis(edges, np.concatenate([piece, piece + 1]), 0)
        sizes.append(size := np.abs(np.take_along_axis(steps, piece, 0)[0]))
        matters = size > np.maximum(sizes[0] / CLEAR**2, CLEAR * near.noise[at])
        done = (np.abs(stop - start) < finest) & (len(sizes) > 1)
        stays = (np.abs(np.log2(size / sizes[-2:][0])) < 1) & (size < CLEAR * sizes[0])
        jumps |= matters & done & stays
        start[done | ~matters] = np.nan
    return jumps.any(1).sum(0)

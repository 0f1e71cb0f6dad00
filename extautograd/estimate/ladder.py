"""A slope and its error bar, from probes on a geometric ladder of distances from x.

A *window* is x and eight probes of neighbouring distances. Each gets a polynomial by least squares.
What the polynomial cannot explain counts as noise, and gives its slope an error bar. The bars
shrink as the windows widen, until curvature takes over.

A window that is wider than the function's features can be wrong with a small bar. So `Choice` goes
outward only while the slopes agree: Lepski's method, or the intersection of confidence intervals.

Each row and each output is treated by itself. `search.py` decides which probes to make.
"""

from typing import Any, NamedTuple

import numpy as np

RATIO = 2.7  # Of each rung to the last. A whole number could fall in step with a staircase.
WINDOW, DEGREE = 8, 4
BAR = 4  # An error bar is this many standard errors.
APART = 2  # Slopes that are this many error bars apart disagree.
RESOLVED = 0.12  # A slope is lost in noise if its bar is above this share of the rate of change.
CLEAR = 30  # A quantity this many times another stands clear of it.


class Fits(NamedTuple):
    """What the windows show, `(windows, rows, outputs)`, from the narrowest."""

    width: np.ndarray  # The distance of its furthest probe. NaN if a row has too few probes.
    rate: np.ndarray  # The largest change over the width, which is not 0 even where the slope is.
    rounding: np.ndarray  # The noise that the outputs' dtype must leave.
    bend: np.ndarray  # What the quadratic or the cubic term explains beyond a straight line.
    sides: np.ndarray  # If two straight sides meet in a kink or a jump, their mean slope. Else NaN.
    # The others are `(windows, 2, ...)`: for the quartic, and then for a parabola. The parabola
    # errs as one central difference does, less by noise and more by curvature.
    slope: np.ndarray
    misfit: np.ndarray  # The standard deviation of what is not explained.
    gain: np.ndarray  # The slope's error bar for each unit of noise.


def fit(offsets: np.ndarray, changes: np.ndarray, y: np.ndarray, eps: float) -> Fits:
    """For `offsets (probes, rows)` and the `changes` of `y (rows, outputs)`, NaN where unknown."""
    offsets, rows = np.where(np.isnan(changes[..., 0]), np.nan, offsets).T, np.c_[: len(y)]
    nearest, windows = np.argsort(np.abs(offsets), kind="stable"), []
    for start in range(0, max(np.isfinite(offsets).sum(1).max() - WINDOW, 0) + 1, 2):
        probes = nearest[:, start : start + WINDOW]
        width = np.abs(offsets[rows, probes]).max(1, keepdims=True)
        t = np.hstack([np.zeros_like(width), offsets[rows, probes] / width])  # x itself is first.
        values = np.hstack([np.zeros_like(y)[:, None], changes[probes, rows]])
        change, in_order = np.abs(values).max(1), (rows, np.argsort(t))
        rest = _polynomials(t[in_order], values[in_order], width)
        windows.append((width, change / width, eps / 4 * (np.abs(y) + change), *rest))
    return Fits(*map(np.array, zip(*windows, strict=True)))


def _polynomials(t: np.ndarray, values: np.ndarray, width: np.ndarray) -> tuple[Any, ...]:
    """The last five fields of `Fits`, for `values (rows, 9, outputs)` at rising `t * width`."""
    q, r = np.linalg.qr(np.polynomial.polynomial.polyvander(np.nan_to_num(t), DEGREE))
    # The added diagonal gives a window with too few distinct probes a huge gain, and no exception.
    inverse, along = np.linalg.inv(r + 1e-100 * np.eye(DEGREE + 1)), q.mT @ values
    slope, misfit, gain = [], [], []
    for terms in (DEGREE + 1, 3):  # The parabola's QR is the first three columns of the quartic's.
        weights, left = inverse[:, 1:2, :terms], values - q[..., :terms] @ along[:, :terms]
        slope.append((weights @ along[:, :terms])[:, 0] / width)
        misfit.append(np.hypot.reduce(left, axis=1) / np.sqrt(WINDOW + 1 - terms))
        gain.append(BAR * np.linalg.norm(weights, axis=-1) / width)
    secants = np.diff(values, axis=1) / np.diff(t)[..., None]
    behind, ahead = secants[:, :3], secants[:, -3:]  # Among the four probes of each side.
    straight = CLEAR * np.maximum(np.ptp(behind, axis=1), np.ptp(ahead, axis=1)) < misfit[0]
    sides = np.where(straight & (t[:, [4]] == 0), (behind[:, 0] + ahead[:, -1]) / 2 / width, np.nan)
    return np.abs(along[:, 2:4]).max(1), sides, slope, misfit, gain


class Choice:
    """The window to believe for each row and output, if the noise is at least `floor`."""

    def __init__(self, fits: Fits, floor: np.ndarray | float) -> None:
        self.floor = np.maximum(fits.rounding, floor)
        noises = np.maximum(fits.misfit, self.floor[:, None])
        # A few residuals may miss the noise by chance, but it does not fall as a window widens.
        noises[0] = np.fmax.reduce(noises[:2])
        noises = np.maximum.accumulate(noises)
        (quartic, parabola), bars = fits.slope.swapaxes(0, 1), fits.gain * noises
        bars[:, 1] += np.abs(parabola - quartic)  # The parabola's truncation error.
        bars[np.isnan(bars)] = np.inf
        # These are `(windows, rows, outputs)`. Each window takes the better of its polynomials.
        self.fits, self.noises, self.errors = fits, noises[:, 0], bars.min(1)
        self.slopes = np.where(bars[:, 1] < bars[:, 0], parabola, quartic)
        # Beside the rates further out, x^5 at 0 and the flat side of a ReLU have a slope of 0.
        rates = np.fmax(fits.rate, np.fmax.accumulate(fits.rate[::-1])[::-1] / CLEAR)
        self.resolved = self.errors < 2 * RESOLVED * rates

        # The slope lies in the interval of every resolved window so far.
        margin = np.where(self.resolved, APART * self.errors, np.nan)
        lower = np.fmax.accumulate(self.slopes - margin)
        upper = np.fmin.accumulate(self.slopes + margin)
        outside = np.maximum(lower - self.slopes, self.slopes - upper) > APART * self.errors
        # A bar that rises far has met a feature. If it falls again, that is only the trend's.
        risen = self.errors > CLEAR * np.fmin.accumulate(margin)
        self.agrees = ~np.logical_or.accumulate(outside | risen)
        self.best = np.where(self.agrees, self.errors, np.inf).argmin(0)
        self.slope, self.error = self.at(self.slopes), self.at(self.errors)
        self.noise, self.rate, self.width = map(self.at, (self.noises, rates, fits.width))

        # One central difference errs by noise and by curvature, which only grows past the best.
        truncation = np.abs(parabola - self.slope) - fits.gain[:, 1] * self.noises / 2
        off = BAR / 2**0.5 * noises[:, 1] / fits.width + np.maximum(truncation, 0)
        self.pair_errors = np.maximum(off, np.maximum.accumulate(off * (fits.width > self.width)))

    def at(self, field: Any, window: np.ndarray | None = None) -> np.ndarray:
        """For each row and output, the value in one `window`, or else in the best."""
        return np.take_along_axis(field, (self.best if window is None else window)[None], 0)[0]

    def leaps(self) -> Any:
        """Whether the noise somewhere grows faster than curvature can make it grow."""
        return (self.noises[1:] > CLEAR * RATIO ** (DEGREE + 1) * self.noises[:-1]).any(0)

    def kink_slope(self) -> np.ndarray:
        """At a kink or a jump, the mean of the slopes on its two sides. Elsewhere NaN."""
        beyond_rounding = self.fits.misfit[:, 0] > CLEAR * self.floor
        broken = ~np.isnan(self.fits.sides) & self.agrees & beyond_rounding
        # If a narrower window does far better, the break is beside x and not at it.
        at_x = (broken & (self.errors < CLEAR * np.minimum.accumulate(self.errors))).any(0)
        middle = np.argmax(2 * broken.cumsum(0) > broken.sum(0), axis=0)
        return np.where(at_x, self.at(self.fits.sides, middle), np.nan)

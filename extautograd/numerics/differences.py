"""The columns of a Jacobian by finite differences, one at a time.

Everything here is a real table with one row a sample: inputs are `(samples, n)` and outputs
`(samples, m)`. Samples are independent, so one call moves the same element of them all.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from extautograd.numerics.steps import probe_positions, resolution, scale_aware_step

# From this size up, a step in proportion to x leaves a function of ordinary scale seven digits.
SMALL = 1e-3
# A difference that keeps fewer digits than this gives way to a wider one.
RESOLVED = 1e-7
# The roundings that each of a difference's two values may carry.
ROUNDINGS = 4
# Two slopes that differ by this share are not the same slope.
DISAGREE = 1e-3


class Estimate(NamedTuple):
    """What two probes found."""

    slope: np.ndarray
    change: np.ndarray  # In f, from one to the other.
    moved: np.ndarray  # For each sample, whether any output changed.
    first_step: np.ndarray
    first_values: np.ndarray


@dataclass
class Differences:
    """Finite differences of `f` at `x`, with probes that stay within `low` and `high`."""

    f: Callable[[np.ndarray], np.ndarray]
    x: np.ndarray
    size: np.ndarray  # |x|, or for the two parts of a complex number, its modulus.
    step: np.ndarray | None
    low: np.ndarray
    high: np.ndarray
    eps: Callable[[], float]  # The round-off of f, as far as its calls have shown.
    name: str  # Of the function, for messages.
    element: Callable[[int, int], str]  # The name of x[sample, j], for messages.

    def columns(self, wanted: Iterable[int]) -> Iterator[tuple[int, np.ndarray]]:
        """`j` and the slope of every output along element `j`, for each `j` that is wanted."""
        still = None
        for j in wanted:
            slope, moved = self._column(j)
            if still is None and slope.size and not moved.all():
                still = self.element(int(np.argmin(moved)), j)
            yield j, slope
        if still:
            _warn(
                f"No probe of {still} changed the output of {self.name}, so its derivative is "
                f"estimated as 0. That is right only if {self.name} is flat there. If it rounds "
                "(float32 inside, printed digits, 8-bit pixels), pass a larger step=."
            )

    def _column(self, j: int) -> tuple[np.ndarray, np.ndarray]:
        x, size, low, high = (table[:, j] for table in (self.x, self.size, self.low, self.high))
        if not np.isfinite(size).all():
            raise ValueError(
                f"{self.element(int(np.argmin(np.isfinite(size))), j)} is not finite, so no "
                "difference can be taken there. Look for the cause in the code that computed it."
            )
        eps = self.eps()
        step = scale_aware_step(size, high - low, eps) if self.step is None else self.step[:, j]
        near = self._slope(j, *probe_positions(x, step, low, high))
        if self.step is not None:
            return near.slope, near.moved
        if self.eps() > eps:  # Those probes showed that f returns float32, say.
            return self._column(j)
        if np.any(small := (size > 0) & (size < SMALL)):
            return self._second_opinion(j, small, step, near)
        return near.slope, near.moved

    def _second_opinion(
        self, j: int, small: np.ndarray, step: np.ndarray, near: Estimate
    ) -> tuple[np.ndarray, np.ndarray]:
        """A small x may be small by nature (a wavelength) or by chance (sin(pi)).

        In the second case a step in proportion to it is lost in round-off, so this tries an
        ordinary one too, and takes that where round-off would explain the difference.
        """
        x, low, high = self.x[:, j], self.low[:, j], self.high[:, j]
        wide = np.where(small, scale_aware_step(np.ones_like(x), high - low, self.eps()), step)
        # Many functions end at zero, so the wider probes stay on the side where x is.
        low = np.where(x > 0, np.maximum(low, x / 2), low)
        high = np.where(x < 0, np.minimum(high, x / 2), high)
        try:
            with np.errstate(all="ignore"):
                far = self._slope(j, *probe_positions(x, wide, low, high))
                chord = (far.first_values - self._centre) / far.first_step
        except Exception:  # f cannot go that far, so x is small by nature.
            return near.slope, near.moved
        apart = np.abs(far.slope - near.slope)
        excess = apart * step[:, None] / ROUNDINGS
        grain = resolution(near.change)
        rounded = (grain > RESOLVED * np.abs(near.change)) & (excess <= grain)
        # In log(1 + x) + x, one term is rounded as numbers near 1 are, and the other hides that.
        straight = np.abs(chord - far.slope) < DISAGREE * np.abs(far.slope)
        hidden = straight & ~rounded & (excess <= self.eps())
        if np.any(doubt := hidden & (apart > DISAGREE * np.abs(far.slope))):
            sample, i = np.argwhere(doubt)[0]
            _warn(
                f"The slope of {self.name} along {self.element(sample, j)} = {x[sample]:.3g} is "
                f"{near.slope[sample, i]:.4g} at a step to match, and {far.slope[sample, i]:.4g} "
                "at an ordinary step. The first may be round-off, so the second is used. If "
                f"{self.name} does bend on so small a scale, pass step=."
            )
        return np.where(rounded | hidden, far.slope, near.slope), near.moved | far.moved

    def _slope(self, j: int, first: np.ndarray, second: np.ndarray) -> Estimate:
        # The steps as rounding left them, not as they were asked for.
        a, b = ((probe - self.x[:, j]).astype(float)[:, None] for probe in (first, second))
        if np.any(lost := (a == 0) | (b == 0) | (a == b)):
            sample = int(np.argmax(lost))
            raise ValueError(
                f"{self.element(sample, j)} = {self.x[sample, j]:.6g} cannot be moved: the step is "
                f"lost in {self.x.dtype} rounding, or its bounds leave no room. Pass a larger "
                "step= or none, or widen the bounds."
            )
        f_a, f_b = self._probe(j, first), self._probe(j, second)
        change = f_b - f_a
        slope = change / (b - a)
        if np.any(one_sided := np.sign(a) == np.sign(b)):
            # The slope at x of the parabola through x and both probes.
            near = (f_a - self._centre) / a
            slope = np.where(one_sided, near + (near - slope) * (a / b), slope)
        moved = slope.any(-1)
        if not moved.all():  # Equal probes also flank a peak, whose slope of 0 is no accident.
            moved |= (f_a != self._centre).any(-1)
        return Estimate(slope, change, moved, a, f_a)

    @cached_property
    def _centre(self) -> np.ndarray:
        values = self.f(self.x)
        if not np.isfinite(values).all():
            raise ValueError(
                f"{self.name} is not finite at the input itself, so it has no derivative there. "
                "Keep the input within its domain."
            )
        return values

    def _probe(self, j: int, positions: np.ndarray) -> np.ndarray:
        x = self.x.copy()
        x[:, j] = positions
        try:
            values = self.f(x)
        except Exception as error:
            others = "" if len(x) == 1 else f"a probe of {len(x)} samples at once, the first being "
            error.add_note(f"This happened at {others}{self._describe(0, j, positions)}")
            raise
        if not np.isfinite(values).all():
            sample, i = np.argwhere(~np.isfinite(values))[0]
            _ = self._centre  # If x itself is at fault, say that instead.
            what = "NaN" if np.isnan(values[sample, i]) else "infinity"
            raise ValueError(
                f"{self.name} returned {what} at {self._describe(sample, j, positions)}"
            )
        return values

    def _describe(self, sample: int, j: int, positions: np.ndarray) -> str:
        element, x, probe = self.element(sample, j), self.x[sample, j], positions[sample]
        advice = f"If {element} cannot go there, pass bounds=(low, high), or a smaller step=."
        if probe < 0 <= x:
            advice = f"If {element} cannot be negative, pass bounds=(0, inf)."
        return f"{element} = {probe:.9g}, a probe beside {x:.9g}. {advice}"


def _warn(message: str) -> None:
    # Backward is called by torch's engine, so no frame above is the user's.
    warnings.warn(message, RuntimeWarning, stacklevel=1)

"""The columns of a Jacobian by finite differences, one at a time.

Everything here is a real table with one row a sample: inputs are `(samples, n)` and outputs
`(samples, m)`. Samples are independent, so one call moves the same element of them all.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from extautograd.numerics.steps import probe_positions, resolution, scale_aware_step

# From this size up, a step in proportion to x leaves a function of ordinary scale seven digits.
SMALL = 1e-3
# A difference that keeps fewer digits than this is worth a second try, where x is small.
RESOLVED = 1e-7
# The roundings that each of a difference's two values may carry.
ROUNDINGS = 4


@dataclass
class Differences:
    """Finite differences of `f` at `x`, with probes that stay within `low` and `high`."""

    f: Callable[[np.ndarray], np.ndarray]
    x: np.ndarray
    size: np.ndarray  # |x|, or for the two parts of a complex number, its modulus.
    step: np.ndarray | None
    low: np.ndarray
    high: np.ndarray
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
            warnings.warn(
                f"No probe of {still} changed the output of {self.name}, so its derivative is "
                f"estimated as 0. That is right only if {self.name} is flat there. If it rounds "
                "(float32 inside, printed digits, 8-bit pixels), pass a larger step=.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _column(self, j: int) -> tuple[np.ndarray, np.ndarray]:
        x, size, low, high = (table[:, j] for table in (self.x, self.size, self.low, self.high))
        if not np.isfinite(size).all():
            raise ValueError(
                f"{self.element(int(np.argmin(np.isfinite(size))), j)} is not finite, so no "
                "difference can be taken there. Look for the cause in the code that computed it."
            )
        step = scale_aware_step(size, high - low) if self.step is None else self.step[:, j]
        slope, change, moved = self._slope(j, *probe_positions(x, step, low, high))
        small = ((size > 0) & (size < SMALL))[:, None]
        if self.step is not None or not small.any():
            return slope, moved
        # A small x may be small by nature (a wavelength) or by chance (sin(pi)). In the second
        # case a step in proportion to it is lost in round-off, so try an ordinary one as well.
        grain = resolution(change)
        doubtful = small & (grain > RESOLVED * np.abs(change))
        if not doubtful.any():
            return slope, moved
        wide = np.where(small[:, 0], scale_aware_step(np.ones_like(size), high - low), step)
        # Many functions end at zero, so the wider probes stay on the side where x is.
        low = np.where(x > 0, np.maximum(low, x / 2), low)
        high = np.where(x < 0, np.minimum(high, x / 2), high)
        try:
            with np.errstate(all="ignore"):
                second, _, also_moved = self._slope(j, *probe_positions(x, wide, low, high))
        except Exception:  # f cannot go that far, so x is small by nature.
            return slope, moved
        agrees = np.abs(second - slope) * step[:, None] <= ROUNDINGS * grain
        return np.where(doubtful & agrees, second, slope), moved | also_moved

    def _slope(self, j: int, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
        """The slope from two probes, the change between them, and which samples changed at all."""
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
        return slope, change, moved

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

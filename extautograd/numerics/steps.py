"""Where to put the probes of a finite difference."""

import numpy as np


def scale_aware_step(size: np.ndarray, width: np.ndarray, eps: float) -> np.ndarray:
    """A step for numbers of magnitude `size`, which may move within an interval of `width`.

    Truncation error grows as `(h / size)^2` and round-off as `eps / (h / size)`, so their sum is
    least near `h = eps^(1/3) size`. Zero has no size, and is given the size 1.
    """
    size = np.where(size < np.finfo(size.dtype).tiny, 1, size)
    step = np.cbrt(eps) * np.minimum(size, width)
    return np.maximum(step, np.spacing(size))


def probe_positions(
    x: np.ndarray, step: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`x - h` and `x + h`, or beside a bound, one and two steps to the roomier side."""
    below, above = x - low, high - x
    central = (below >= step) & (above >= step)
    inward = np.where(above >= below, 1, -1) * np.minimum(step, np.maximum(below, above) / 2)
    first, second = np.where(central, -step, inward), np.where(central, step, 2 * inward)
    return np.clip(x + first, low, high).astype(x.dtype), np.clip(x + second, low, high).astype(
        x.dtype
    )


def resolution(change: np.ndarray) -> np.ndarray:
    """The lowest set bit of a difference of two values, which shows how coarsely they were rounded.

    Infinite where nothing changed, since a change of any size may have been rounded away.
    """
    mantissa, exponent = np.frexp(change)
    bits = np.ldexp(np.abs(mantissa), 53).astype(np.int64)
    return np.where(change == 0, np.inf, np.ldexp((bits & -bits).astype(float), exponent - 53))

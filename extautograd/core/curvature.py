"""`hvp="estimate"`: the change of a gradient along one direction, by central differences.

The step starts wide and shrinks until two estimates agree, or until noise makes them drift apart
again. Their difference is the error bar.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from extautograd.core.arrays import to_array
from extautograd.core.joined import Joined
from extautograd.core.transforms import Vector

SHRINK = 10
STEPS = 0.01 / SHRINK ** np.arange(11.0)  # Down to 1e-12, which rounding has all but swallowed.
ACCURATE = 1e-6  # Estimates this close end the search. The finer is then a hundred times closer.
ROUGHLY_RIGHT = 0.3  # Once estimates have been this close, a rising error is noise and not a kink.
NEGLIGIBLE = 1e-6  # A change below this share of the gradient itself is not measured further.
DOUBTFUL = 1e-3  # The relative error from which an estimate warns.
_ADVICE = "Give external an hvp= of your own, or move to a point where vjp is smooth."


def estimate_hvp(
    call: Any, gradient: Callable[[Vector], Vector], needed: Sequence[bool], x: Vector, dx: Vector
) -> Vector:
    """The change of `gradient(x)`, which has the `needed` entries, along the tangents `dx`."""
    # In float64, since a float32 tensor would round away both the step and the change.
    wide = [torch.from_numpy(to_array(tensor)) for tensor in x]
    inputs, results = Joined(wide, [t is not None for t in dx]), Joined(x, needed)
    start, direction = inputs.flatten(wide), inputs.flatten(dx)
    failures: list[Any] = [None]
    speed = np.max(np.abs(direction) / np.maximum(np.abs(start), 1), initial=0)
    if not 0 < speed < np.inf:  # Nothing moves, or an overflow is passing through.
        return results.unflatten(np.full(results.size, speed))

    def probe(step: float) -> np.ndarray:
        moved = zip(wide, inputs.unflatten(start + step / speed * direction), strict=True)
        try:
            return results.flatten(gradient([old if new is None else new for old, new in moved]))
        except Exception as error:  # Outside the domain, where a smaller step may not be.
            failures.append(error)
            return np.full(results.size, np.nan)

    with np.errstate(all="ignore"):
        slope, error = _slope(probe, float(np.finfo(call.rules.dtype).eps))
    if np.isinf(error):
        raise RuntimeError(
            f"{call.name} or its vjp fails beside this point. {_ADVICE}"
        ) from failures[-1]
    if error > DOUBTFUL:
        call.wrapper._warn(
            "hvp",
            f"The estimated second derivative of {call.name} may be off by {error:.1%}: its "
            f"vjp is noisy, or has a kink or a jump here. {_ADVICE}",
        )
    return results.unflatten(slope * speed)


def _slope(gradient: Callable[[float], np.ndarray], eps: float) -> tuple[np.ndarray, float]:
    """The slope of `gradient(step)` at 0, and its relative error, which is infinite if all failed.

    A step of 1 should move the inputs by about their own size. NaN marks a probe that failed.
    """
    middle = gradient(0.0)
    size, best, least, wider = np.linalg.norm(middle), middle * np.nan, np.inf, None
    for step in STEPS:
        ahead, behind = gradient(step), gradient(-step)
        # The mean of the one-sided slopes, and half their gap, which shrinks with the step.
        slope, gap = (ahead - behind) / (2 * step), (ahead + behind - 2 * middle) / (2 * step)
        if wider is not None:
            miss = np.linalg.norm([slope - wider[0], gap - wider[1] / SHRINK]) + eps * size / step
            error = miss / max(miss, np.linalg.norm(slope) + NEGLIGIBLE * size) if miss else 0.0
            if error >= least and least < ROUGHLY_RIGHT:
                break
            if error < least:
                best, least = slope, float(error)
            if least < ACCURATE:
                break
        wider = slope, gap
    return best, least

"""What a second derivative needs, from a `vjp` alone: `J t`, and an estimate of `hvp`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from extautograd.core.arrays import to_array
from extautograd.core.call import OutsideCall
from extautograd.core.curvature import change_of
from extautograd.core.derivative import Vector
from extautograd.core.joined import Joined

MOST_ROWS = 1000  # Each takes a call of vjp. With more outputs, a jvp is worth writing.
DOUBTFUL = 1e-3  # The relative error of an estimate from which it warns.


def push_forward_by_rows(call: OutsideCall, tangents: Vector, point: Sequence[Any]) -> Any:
    """`J t`, exactly, with a `pull_back` for each row of `J`."""
    moving, outputs = [t is not None for t in tangents], point[len(tangents) :]
    live = [i not in call.constant for i in range(len(outputs))]
    t, rows = _flat(tangents), Joined(outputs, live)
    if rows.size > MOST_ROWS:
        raise NotImplementedError(
            f"A loss on a gradient of {call.label} needs its jvp. Without one, each of its "
            f"{rows.size:,} output numbers takes a call of vjp, and the limit is {MOST_ROWS:,}. "
            "Give external a jvp=."
        )
    units = map(rows.unflatten, np.eye(rows.size))
    products = [_flat(call.pull_back(moving, unit, point)) @ t for unit in units]
    return rows.unflatten(np.array(products))


def estimate_hvp(
    gradient: Callable[[Sequence[Any]], Vector],
    args: Sequence[Any],
    tangents: Vector,
    needed: Sequence[bool],
    call: Any,
) -> Any:
    """The change of `gradient(args)` along `tangents`, by finite differences."""
    moving, results = [t is not None for t in tangents], Joined(args, needed)
    t, x = _flat(tangents), _flat([a if m else None for a, m in zip(args, moving, strict=True)])
    speed = np.max(np.abs(t) / np.maximum(np.abs(x), 1), initial=0)  # Of the quickest element.
    if not 0 < speed < np.inf:  # Nothing moves, or an overflow is passing through.
        return results.unflatten(np.full(results.size, speed))
    # In float64, since a float32 tensor would round away both the step and the change.
    wide = [torch.from_numpy(to_array(a)) if isinstance(a, torch.Tensor) else a for a in args]
    inputs, failures = Joined(wide, moving), []

    def probe(step: float) -> np.ndarray:
        moved = zip(wide, inputs.unflatten(x + step / speed * t), strict=True)
        try:
            return _flat(gradient([arg if own is None else own for arg, own in moved]))
        except Exception as error:  # Outside the domain, where a smaller step may not be.
            failures.append(error)
            return np.full(results.size, np.nan)

    with np.errstate(all="ignore"):
        slope, error = change_of(probe, float(np.finfo(call.rules.dtype).eps))
    advice = "Give external an hvp= of your own, or move to a point where vjp is smooth."
    if np.isinf(error):
        cause = failures[-1] if failures else None
        raise RuntimeError(f"{call.label} or its vjp fails beside this point. {advice}") from cause
    if error > DOUBTFUL:
        call.warn(
            "hvp",
            f"The estimated second derivative of {call.label} may be off by {error:.1%}: its "
            f"vjp is noisy, or has a kink or a jump here. {advice}",
        )
    return results.unflatten(slope * speed)


def _flat(tensors: Vector) -> np.ndarray:
    return Joined(tensors, [tensor is not None for tensor in tensors]).flatten(tensors)

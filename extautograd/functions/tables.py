"""A probed call as real tables, one row a sample, which is the form that the differences need.

A complex number takes two columns. torch's gradient for one is `dL/dRe + i dL/dIm`, so the
transposed Jacobian of the tables is the whole of the complex rule.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from extautograd.boundary import Layout
from extautograd.functions.probing import Call, real_setting
from extautograd.functions.wrapping import as_tuple
from extautograd.numerics.differences import Differences


def to_table(array: np.ndarray, like: Layout | Tensor, batch_dims: int) -> np.ndarray:
    """`(..., *like.shape)` as `(..., samples, columns)`."""
    if like.dtype.is_complex:
        array = array.astype(np.promote_types(array.dtype, np.complex64), copy=False)
    stack = array.shape[: array.ndim - len(like.shape)]
    sizes = math.prod(like.shape[:batch_dims]), math.prod(like.shape[batch_dims:])
    return np.ascontiguousarray(array.reshape(*stack, *sizes)).view(array.real.dtype)


def from_table(table: np.ndarray, like: Layout | Tensor) -> np.ndarray:
    """The inverse of `to_table`."""
    if like.dtype.is_complex:
        table = table[..., ::2] + 1j * table[..., 1::2]
    return table.reshape((*table.shape[:-2], *like.shape))


def width(like: Layout, batch_dims: int) -> int:
    """The number of columns in its table."""
    return math.prod(like.shape[batch_dims:]) * (1 + like.dtype.is_complex)


def checked_step(step: Any) -> np.ndarray | None:
    if step is None:
        return None
    array = real_setting(step, "step")
    if not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(f"step must be positive and finite, or None to choose one, not {step!r}.")
    return array


def steps_of(call: Call, step: Any) -> dict[int, np.ndarray | None]:
    """The given step of every element of each floating argument, or None where none was given."""
    steps = {i: checked_step(own) for i, own in call.by_position(step, "step")}
    return {i: None if own is None else call.spread(own, i, "step") for i, own in steps.items()}


def differences(call: Call, position: int, step: Any, outputs: Sequence[Layout]) -> Differences:
    """The finite differences of all the outputs along one argument."""
    x, like, k = call.arrays[position], call.args[position], len(call.batch)
    parts = 1 + like.is_complex()
    table = to_table(x, like, k)

    def per_column(setting: np.ndarray) -> np.ndarray:
        return np.repeat(setting.reshape(len(table), table.shape[1] // parts), parts, axis=1)

    def element(sample: int, j: int) -> str:
        index = np.unravel_index((sample * table.shape[1] + j) // parts, x.shape)
        return call.label(position, index) + ((".real", ".imag")[j % 2] if parts == 2 else "")

    def f(probe: np.ndarray) -> np.ndarray:
        arrays = as_tuple(call.evaluate({position: from_table(probe, like)}))
        _require_same_form(call.name, arrays, outputs)
        return np.hstack([to_table(a, out, k) for a, out in zip(arrays, outputs, strict=True)])

    given = steps_of(call, step)[position]
    low, high = (per_column(limit) for limit in call.bounds[position])
    steps = None if given is None else per_column(given)
    size = per_column(np.abs(x))
    return Differences(f, table, size, steps, low, high, lambda: call.eps, call.name, element)


def _require_same_form(name: str, arrays: Sequence[np.ndarray], outputs: Sequence[Layout]) -> None:
    got, expected = [a.shape for a in arrays], [output.shape for output in outputs]
    if got != expected:
        raise ValueError(
            f"{name} returned shapes {got} at a probe and {expected} at the input, so they cannot "
            "be subtracted. Return the same shapes everywhere."
        )
    if any(np.iscomplexobj(a) > o.dtype.is_complex for a, o in zip(arrays, outputs, strict=True)):
        raise ValueError(
            f"{name} returned complex numbers at a probe and real ones at the input. "
            "Return complex numbers everywhere, or keep the probes in the real domain."
        )

"""A function that is probed: its bounds and its samples, at the arguments of one call."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.boundary import (
    FLOAT64,
    as_numbers,
    is_variable,
    roundoff,
    to_argument,
    to_array,
    widened,
)
from extautograd.functions.wrapping import (
    ArrayFunction,
    name_of,
    name_of_argument,
    output_arrays,
    refuse_hidden_tensors,
    require_callable,
)


@dataclass(frozen=True)
class BlackBox:
    """`fn`, and what its user has said about calling it."""

    fn: ArrayFunction
    dtype: np.dtype = FLOAT64
    bounds: Any = None
    batch_dims: int = 0
    vectorized: bool = True

    def __post_init__(self) -> None:
        require_callable(self.fn, "fn")
        if not isinstance(self.batch_dims, Integral) or self.batch_dims < 0:
            raise ValueError(f"batch_dims must be a count of axes, not {self.batch_dims!r}.")
        for bounds in each_setting(self.bounds):
            _limits(bounds)


class Call:
    """A black box at one call's arguments, which can be evaluated there or nearby."""

    def __init__(self, box: BlackBox, args: Sequence[Any]) -> None:
        refuse_hidden_tensors(args)
        self.box, self.args, self.name = box, args, name_of(box.fn)
        self.batch = self._batch_shape()
        # Real tensors stay real until the call itself, so that probes never leave the real line.
        real = np.finfo(box.dtype).dtype
        self.arrays = {i: to_array(a, real) for i, a in enumerate(args) if isinstance(a, Tensor)}
        self.eps = roundoff([np.empty(0, real)])  # Until fn shows worse.
        self.bounds = {i: self._confine(i, b) for i, b in self.by_position(box.bounds, "bounds")}

    def by_position(self, setting: Any, name: str) -> list[tuple[int, Any]]:
        """A setting for each floating tensor, from one for all of them or a dict by position."""
        variables = [i for i, arg in enumerate(self.args) if is_variable(arg)]
        if not isinstance(setting, Mapping):
            return [(i, setting) for i in variables]
        for key in setting:
            if key not in range(len(self.args)):
                raise ValueError(
                    f"{name} has an entry for {key!r}, but {self.name} got {len(self.args)} "
                    "positional argument(s). The keys are their positions, from 0."
                )
        return [(i, setting.get(i)) for i in variables]

    def spread(self, setting: np.ndarray, position: int, name: str) -> np.ndarray:
        """`setting` for every element of an argument."""
        shape = self.arrays[position].shape
        try:
            return np.broadcast_to(setting, shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {setting.shape}, which does not broadcast to the {shape} of "
                f"{self.label(position)}. To set it for each argument, pass a dict by position."
            ) from None

    def label(self, position: int, index: Sequence[int] = ()) -> str:
        """What a message calls an argument, or one of its elements."""
        return f"{name_of_argument(self.box.fn, position)}{[int(i) for i in index] or ''}"

    def evaluate(self, changed: Mapping[int, np.ndarray] | None = None) -> Any:
        """`fn`'s output, an array or a tuple of them, with some arguments changed."""
        arrays = {**self.arrays, **(changed or {})}
        if self.box.vectorized or not self.batch:
            outputs, several = self._call(arrays, ())
        else:
            outputs, several = self._call_each(arrays)
        for i, output in enumerate(outputs):
            if output.shape[: len(self.batch)] != self.batch:
                raise ValueError(
                    f"batch_dims={len(self.batch)} says that every output starts with the axes "
                    f"{self.batch}, but output {i} of {self.name} has shape {output.shape}. Return "
                    "one result a sample, or pass vectorized=False if fn takes a single sample."
                )
        return tuple(outputs) if several else outputs[0]

    def _call(self, arrays: Mapping[int, np.ndarray], sample: tuple[int, ...]) -> tuple[list, bool]:
        args = [to_argument(arg) if i not in arrays else None for i, arg in enumerate(self.args)]
        for i, array in arrays.items():
            dtype = (
                np.promote_types(array.dtype, self.box.dtype) if is_variable(self.args[i]) else None
            )
            args[i] = np.array(array[sample], dtype=dtype, order="C")
        result = self.box.fn(*args)
        outputs = output_arrays(result, self.box.fn)
        self.eps = max(self.eps, roundoff(outputs))
        # Copied at once: fn may fill the same buffer on its next call.
        return [widened(output) for output in outputs], isinstance(result, tuple)

    def _call_each(self, arrays: Mapping[int, np.ndarray]) -> tuple[list, bool]:
        results = [self._call(arrays, sample) for sample in np.ndindex(self.batch)]
        shapes = {tuple(output.shape for output in outputs) for outputs, _ in results}
        if len(shapes) != 1:
            raise ValueError(
                f"With vectorized=False, {self.name} must be called on at least one sample, and "
                f"return the same shapes for each. It returned {sorted(shapes)}."
            )
        columns = zip(*(outputs for outputs, _ in results), strict=True)
        return [np.reshape(c, self.batch + c[0].shape) for c in columns], results[0][1]

    def _batch_shape(self) -> tuple[int, ...]:
        k = self.box.batch_dims
        shapes = [tuple(arg.shape) for arg in self.args if isinstance(arg, Tensor)]
        if k and (len({shape[:k] for shape in shapes}) != 1 or len(shapes[0]) < k):
            raise ValueError(
                f"batch_dims={k} says that all tensors share their first {k} axes, but {self.name} "
                f"got shapes {shapes}. Use .expand() on an input that the samples share."
            )
        return shapes[0][:k] if k else ()

    def _confine(self, position: int, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        """An argument's bounds for every element, having checked that it lies within them."""
        x, tensor = self.arrays[position], self.args[position]
        low, high = (self.spread(limit, position, "bounds") for limit in _limits(bounds))
        if bounds is None:
            return low, high
        if tensor.is_complex():
            raise TypeError(
                f"{self.label(position)} is complex, and cannot have bounds. Give bounds for the "
                "real arguments alone, as a dict by position."
            )
        # float32's 0.1 is above 0.1. An input clamped to a bound counts as being on it.
        slack = max(torch.finfo(tensor.dtype).eps, float(np.finfo(x.dtype).eps)) / 2
        outside = (x < low - slack * np.abs(low)) | (x > high + slack * np.abs(high)) | np.isnan(x)
        if outside.any():
            at = tuple(np.argwhere(outside)[0])
            raise ValueError(
                f"{self.label(position, at)} = {x[at]:.9g} is outside its bounds ({low[at]:.9g}, "
                f"{high[at]:.9g}). Keep it inside, with a sigmoid or a clamp, or widen the bounds."
            )
        low, high = _rounded(low, x.dtype, math.inf), _rounded(high, x.dtype, -math.inf)
        np.clip(x, low, high, out=x)
        return low, high


def each_setting(setting: Any) -> list[Any]:
    """The values of a setting that may be a dict by position."""
    return list(setting.values()) if isinstance(setting, Mapping) else [setting]


def real_setting(value: Any, name: str) -> np.ndarray:
    """A number or array that a user gave as `name`."""
    try:
        array = as_numbers(value, name)
    except TypeError:
        array = None
    if array is None or array.dtype.kind == "c":
        raise TypeError(f"{name} must be a real number or an array of them, not {value!r}.")
    return array.astype(float)


def _limits(bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    if bounds is None:
        bounds = None, None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            f"bounds must be (low, high) or a dict of those by position, not {bounds!r}."
        )
    low = real_setting(-math.inf if bounds[0] is None else bounds[0], "A bound")
    high = real_setting(math.inf if bounds[1] is None else bounds[1], "A bound")
    if not np.all(low <= high):
        raise ValueError(f"bounds must be (low, high) with low <= high, not {bounds!r}.")
    return low, high


def _rounded(limit: np.ndarray, dtype: np.dtype, inward: float) -> np.ndarray:
    """`limit` in `dtype`, rounded towards `inward`."""
    with np.errstate(over="ignore"):
        rounded = limit.astype(dtype)
    strayed = rounded < limit if inward > 0 else rounded > limit
    return np.where(strayed, np.nextafter(rounded, dtype.type(inward)), rounded)

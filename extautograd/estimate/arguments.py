"""The arguments of one call as arrays, checked against the wrapper's settings."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import is_variable, to_array, widened
from extautograd.core.call import argument_names
from extautograd.core.flat import element_name
from extautograd.core.wrapping import ArrayFunction
from extautograd.estimate.running import Result, attempt, run_all
from extautograd.estimate.settings import lengths, limits


class Arguments:
    """The tensors `args` of a wrapper's `call`, under its settings."""

    def __init__(self, call: Any, args: Sequence[Tensor]) -> None:
        self.call, self.name, self.args = call, call.name, args
        self.settings = settings = call.settings
        # Real ones stay real until the call, even if `dtype` is complex, so that probes never
        # leave the real line.
        self.arrays = [to_array(tensor, np.finfo(settings.dtype).dtype) for tensor in args]
        self.batch = call.batch(args)  # The axes that count independent samples.
        # What tells these tensors' values from those of another sample under vmap.
        self.digest = hashlib.blake2b(b"".join(a.tobytes() for a in self.arrays)).digest()
        self.one_by_one = bool(self.batch) and not settings.vectorized  # A call takes one sample.
        self.cost = math.prod(self.batch) if self.one_by_one else 1  # The calls for all samples.
        # `(low, high)` for each floating tensor, shaped as it is.
        given = self._by_position(settings.bounds, "bounds")
        self.bounds = {i: self._check_bounds(i, bounds) for i, bounds in given.items()}

    def lengths(self, setting: Any, name: str) -> dict[int, np.ndarray]:
        """A given step or width for every element of each floating tensor. NaN for None."""
        given = self._by_position(setting, name)
        return {i: self._broadcast(lengths(own, name), i, name) for i, own in given.items()}

    def label(self, position: int, index: Sequence[int] = ()) -> str:
        """What a message calls an argument, or one of its elements."""
        return element_name(self.call.name_of(position), index)

    def evaluate(self, bound_fn: ArrayFunction) -> Result:
        """`fn`, given with its keywords bound, at the arguments. Its exceptions come through."""
        executor, results = self.settings.executor if self.one_by_one else None, []
        with self._run(bound_fn, {}, np.ones((1, self.cost)), None, executor) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                results.append(Result(*outcome))
        shapes = {tuple(y.shape for y in result.outputs) for result in results}
        if len(shapes) != 1 or any(r.form.paths != results[0].form.paths for r in results):
            raise ValueError(
                f"With vectorized=False, {self.name} must be called on at least one sample, and "
                f"return the same keys and shapes for each. It returned {sorted(shapes)}."
            )
        front = self.batch if self.one_by_one else ()
        columns = zip(*(result.outputs for result in results), strict=True)
        outputs = [np.reshape(column, front + column[0].shape) for column in columns]
        self.call.batch(self.args, outputs)
        return Result(outputs, results[0].form)

    def probe(self, fn: Any, moved: Any, wanted: np.ndarray, like: Result, tick: Any) -> Any:
        """Each output at all the points, with NaN where no call gave it, and what calls raised."""
        shapes = [y.shape[len(self.batch) * self.one_by_one :] for y in like.outputs]
        kinds = like.form.paths, shapes, [y.dtype.kind == "c" for y in like.outputs]
        tables = [np.full((len(wanted), *y.shape), np.nan, widened(y).dtype) for y in like.outputs]
        found, errors = {}, {}
        with self._run(fn, moved, wanted, kinds, self.settings.executor) as outcomes:
            for call, outcome in zip(np.flatnonzero(wanted).tolist(), outcomes, strict=True):
                tick()
                if isinstance(outcome, Exception):
                    errors[divmod(call, self.cost)] = outcome
                else:
                    found[call] = outcome[0]
        for i, outputs in enumerate(zip(*found.values(), strict=True)):
            tables[i].reshape(wanted.size, *shapes[i])[list(found)] = outputs
        return tables, errors

    def _run(self, fn: Any, moved: Any, wanted: np.ndarray, like: Any, executor: Any) -> Any:
        """The outcome of each call that is `wanted (points, cost)`, each with fresh arguments.

        `moved` has, by position, the values of some tensors at the points, along a first axis.
        """

        def copies(i: int) -> Iterator[Any]:
            array = self.arrays[i]
            dtype = np.promote_types(array.dtype, self.settings.dtype) if i in self.bounds else None
            values = np.asarray(moved.get(i, array), dtype)
            values = np.broadcast_to(values, (len(wanted), *array.shape))
            values = values.reshape(wanted.shape + array.shape[len(self.batch) * self.one_by_one :])
            return (values[at, sample, ...].copy() for at, sample in np.argwhere(wanted).tolist())

        calls = zip(*map(copies, range(len(self.args))), strict=True) if self.args else [()]
        run = partial(attempt, fn, self.name, like)
        return closing(run_all(run, calls, executor, self.settings.in_flight))

    def _by_position(self, setting: Any, name: str) -> dict[int, Any]:
        """A setting for each floating tensor, from one for all of them or a dict by position."""
        variables = [i for i, arg in enumerate(self.args) if is_variable(arg)]
        if not isinstance(setting, Mapping):
            return dict.fromkeys(variables, setting)
        fn, form = self.call.fn, self.call.arguments
        keys = [argument_names(fn, form, path) for path in (*form.paths, *form.constants)]
        for key in setting.keys() - {key for own in keys for key in own}:
            raise ValueError(
                f"{name} has an entry for {key!r}, but {self.name} got {len(keys)} argument(s): "
                f"{', '.join(own[0] for own in keys)}. The keys are those names, or positions "
                "from 0."
            )
        return {i: next((setting[k] for k in keys[i] if k in setting), None) for i in variables}

    def _broadcast(self, setting: np.ndarray, position: int, name: str) -> np.ndarray:
        shape = self.arrays[position].shape
        try:
            return np.broadcast_to(setting, shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {setting.shape}, which does not broadcast to the {shape} of "
                f"{self.label(position)}. To set it for each argument, pass a dict by position."
            ) from None

    def _check_bounds(self, position: int, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        """An argument's bounds for every element, having checked that it lies within them."""
        x, tensor = self.arrays[position], self.args[position]
        low, high = (self._broadcast(limit, position, "bounds") for limit in limits(bounds))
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
        for at in map(tuple, np.argwhere(outside)):
            raise ValueError(
                f"{self.label(position, at)} = {x[at]:.9g} is outside its bounds ({low[at]:.9g}, "
                f"{high[at]:.9g}). Keep it inside, with a sigmoid or a clamp, or widen the bounds."
            )
        with np.errstate(over="ignore"):  # Round them inward, to the dtype that `fn` gets.
            below, above = low.astype(x.dtype), high.astype(x.dtype)
        low = np.where(below < low, np.nextafter(below, np.inf), below)
        high = np.where(above > high, np.nextafter(above, -np.inf), above)
        np.clip(x, low, high, out=x)
        return low, high

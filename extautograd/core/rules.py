"""Calling a user's function and its rules, and checking what they return.

Under vmap, all samples share one `ExternalCall`. So a state goes into a list, and its index leaves
as one more output, which torch batches and hands back with the right sample.
"""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from extautograd.core import second
from extautograd.core.arrays import (
    as_numbers,
    is_variable,
    to_argument,
    to_derivative,
    to_own_dtype,
)
from extautograd.core.call import OutsideCall
from extautograd.core.derivative import Vector
from extautograd.core.replay import Replay
from extautograd.core.structure import attributes, contents
from extautograd.core.torch_private import keeps_graph, may_be_differentiated
from extautograd.core.wrapping import (
    ArrayFunction,
    Unflattened,
    as_tuple,
    name_of,
    name_of_argument,
    output_arrays,
    output_tensors,
)

_NAMED = "Those of keywords go last, in a dict by name."


class Rules(NamedTuple):
    """What the user gave `external`, besides the function."""

    vjp: ArrayFunction | None
    jvp: ArrayFunction | None
    dtype: np.dtype
    hvp: Any = None
    has_state: bool = False
    non_differentiable: Sequence[Any] = ()


class ExternalCall(OutsideCall):
    """One call of a function whose derivatives come from its user's rules."""

    def __init__(
        self, wrapper: Any, fn: ArrayFunction, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self.rules: Rules = wrapper._rules
        self.fn, self.warn, self.label, self.count = fn, wrapper._warn, name_of(fn), len(args)
        self.replay, self.has_hvp = Replay(wrapper, args, keywords), self.rules.hvp is not None
        self.states: dict[int, tuple[Any, list[Any]]] = {}  # Each with its checksums.
        if self.rules.has_state and "state" in keywords:
            raise TypeError(f"has_state=True takes the keyword state=. Rename {self.label}'s own.")

    def evaluate(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        result, state = self._run(self.replay.forward(self.fn), args)
        arrays, form = output_arrays(result, self.label)
        if self.replay.forward_runs > 1 and form.paths != self.form.paths:
            raise ValueError(f"{self.label} must return the same structure for every sample.")
        self.form, outputs = form, list(output_tensors(arrays, args))
        self.constant = [i for key in self.rules.non_differentiable for i in self._outputs_at(key)]
        for i in self.constant:
            outputs[i] = to_own_dtype(arrays[i], outputs[i].device)
        if self.rules.has_state:
            self.states[self.replay.forward_runs] = state, _checksums(state)
            self.constant.append(len(outputs))
            outputs.append(torch.tensor(self.replay.forward_runs, device="cpu"))
        return tuple(outputs)

    def pull_back(
        self, needed: Sequence[bool], grads: Sequence[Any], point: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        result = self._vjp(grads, point[: self.count], *self._output(point))
        return self._for_arguments("vjp", result, needed, grads, point)

    def release(self, point: Sequence[Any]) -> None:
        if self.rules.has_state and not (may_be_differentiated() or keeps_graph()):
            self.states.pop(int(point[-1]), None)

    def push_forward(self, tangents: Vector, point: Sequence[Any]) -> tuple[Tensor | None, ...]:
        if self.rules.jvp is None:
            raise NotImplementedError(
                f"{self.label} has no jvp, which forward mode needs. Give external a jvp=, "
                "or use reverse mode (backward, grad, jacrev) with a vjp=."
            )
        args, outputs = point[: self.count], point[self.count :]
        front = [self._tangent(tangents, args)]
        result = self._rule(self.rules.jvp, front, args, *self._output(point))
        if self.form.paths == [()]:
            (result,) = self._entries("jvp", result, 1, "output")
        elif type(self.form.template) is tuple:
            result = self._entries("jvp", result, len(self.form.template), "output")
        return tuple(
            None
            if i in self.constant
            else self._checked("jvp", i, self.form.pick(result, i), y, tangents, args)
            for i, y in enumerate(outputs)
        )

    def transposed_pull_back(self, tangents: Vector, point: Sequence[Any]) -> tuple[Any, ...]:
        if self.rules.jvp is None:
            return second.push_forward_by_rows(self, tangents, point)
        return self.push_forward(tangents, point)

    def hvp(self, needed: Sequence[bool], vectors: Vector, point: Sequence[Any]) -> tuple[Any, ...]:
        args, tangents, grads = point[: self.count], vectors[: self.count], vectors[self.count :]
        if callable(self.rules.hvp):
            front = [self._tangent(tangents, args), self.form.fill(self._copies(grads))]
            result = self._rule(self.rules.hvp, front, args, *self._output(point))
            return self._for_arguments("hvp", result, needed, vectors, point)

        def gradient(moved: Sequence[Any]) -> Vector:
            result = self._vjp(grads, moved, *self._run_again(moved))
            return self._for_arguments("vjp", result, needed, grads, moved)

        return second.estimate_hvp(gradient, args, tangents, needed, self)

    def _copies(self, values: Sequence[Any]) -> list[Any]:
        return [to_argument(value, self.rules.dtype) for value in values]

    def _run(self, fn: ArrayFunction, args: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The function's output, and the keywords that it adds for its rules."""
        result = fn(*self._copies(args))
        if not self.rules.has_state:
            return result, {}
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                f"With has_state=True, {self.label} must return a pair, (output, state). Put "
                "several outputs in a tuple of their own."
            )
        return result[0], {"state": result[1]}

    def _run_again(self, args: Sequence[Any]) -> tuple[list[np.ndarray], dict[str, Any]]:
        result, state = self._run(self.replay.again(self.fn), args)
        return output_arrays(result, self.label)[0], state

    def _output(self, point: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """What `_run` gave at `point`. A state that was freed or overwritten is made again."""
        if not self.rules.has_state:
            return point[self.count :], {}
        state, checksums = self.states.get(int(point[-1]), (None, None))
        if state is None or _checksums(state) != checksums:
            state = self._run_again(point[: self.count])[1]
        return point[self.count : -1], state

    def _outputs_at(self, key: Any) -> list[int]:
        """The outputs that an entry of `non_differentiable` names."""
        part = (0,) if self.form.paths == [()] else self.form.template
        try:
            for own in as_tuple(key):
                by_name = isinstance(own, str) and not isinstance(part, Mapping)
                part = getattr(part, own) if by_name else part[own]
        except (LookupError, AttributeError, TypeError):
            names = ", ".join(map(self.form.name, range(len(self.form.paths))))
            raise ValueError(
                f"non_differentiable names {key!r}, and {self.label} returned {names}."
            ) from None
        return [i for i in contents(part) if type(i) is int]

    def _vjp(self, grads: Vector, args: Sequence[Any], outputs: Any, state: Any) -> Any:
        if self.rules.vjp is None:
            raise NotImplementedError(
                f"{self.label} has no vjp, so no gradient can pass back through it. Give "
                "external a vjp=, or use finite_difference for an estimate."
            )
        front = [self.form.fill(self._copies(grads))]
        return self._rule(self.rules.vjp, front, args, outputs, state)

    def _rule(self, rule: Any, front: Any, args: Sequence[Any], outputs: Any, state: Any) -> Any:
        rule = Unflattened(rule, self.fn.form) if isinstance(self.fn, Unflattened) else rule
        output = self.form.fill(self._copies(outputs))
        return self.replay.again(partial(rule, **state) if state else rule)(
            *front, output, *self._copies(args)
        )

    def _tangent(self, tangents: Vector, args: Sequence[Any]) -> Any:
        """The tangents as a rule gets them, arranged as the arguments were."""
        leaves = self._copies(
            [
                (torch.zeros_like(x) if t is None else t) if is_variable(x) else None
                for t, x in zip(tangents, args, strict=True)
            ]
        )
        if isinstance(self.fn, Unflattened):
            *leaves, named = self.fn.form.fill(leaves)
            leaves += [named] if named else []
        return tuple(leaves) if len(leaves) > 1 else leaves[0]

    def _for_arguments(
        self, rule: str, result: Any, needed: Sequence[bool], given: Vector, point: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        """What a rule returned, as a tensor for each argument that needs one."""
        args = point[: self.count]
        if isinstance(self.fn, Unflattened):
            *positional, named = self.fn.form.template
            with_named = named and isinstance(as_tuple(result)[-1], Mapping)
            if len(positional) == 1 and isinstance(positional[0], tuple) and not with_named:
                result = (result,)  # The one argument is a tuple, and its derivative stands bare.
            entries = self._entries(rule, result, len(positional), "positional argument")
            entries = [self.fn.form.pick(entries, i) for i in range(self.count)]
        else:
            entries = self._entries(rule, result, self.count, "positional argument")
        return tuple(
            self._checked(rule, i, entries[i], args[i], given, args) if need else None
            for i, need in enumerate(needed)
        )

    def _entries(self, rule: str, result: Any, count: int, each: str) -> Sequence[Any]:
        """`count` values, and perhaps a dict with the derivatives of keywords."""
        # Where one value is due, a list is that value; where several are, it holds them.
        entries = result if isinstance(result, tuple if count == 1 else tuple | list) else (result,)
        if len(entries) != count + (len(entries) > count and isinstance(entries[-1], Mapping)):
            raise ValueError(
                f"The {rule} of {self.label} returned {len(entries)} value(s), and must "
                f"return {count}, one for each {each}. Return several as a tuple"
                + ("." if rule == "jvp" else f", with None for an argument that has none. {_NAMED}")
            )
        return entries

    def _checked(
        self, rule: str, i: int, entry: Any, like: Any, directions: Vector, args: Sequence[Any]
    ) -> Tensor:
        if entry is None:
            cure = "." if rule == "jvp" else f", or pass it detached. {_NAMED}"
            found = self._returned(rule, i, "None")
            raise RuntimeError(f"{found}, which needs one. Return its derivative{cure}")
        array = as_numbers(entry, f"Value {i} from the {rule} of {self.label}")
        if array.shape != like.shape:
            cure = "Make them equal." if rule == "jvp" else "Sum over the axes that fn broadcast."
            found = self._returned(rule, i, f"shape {array.shape}")
            raise ValueError(f"{found}, which has shape {tuple(like.shape)}. {cure}")
        if np.count_nonzero(np.isnan(array)) and not _came_in_not_finite(directions, args):
            element = np.argwhere(np.isnan(array))[0].tolist()
            raise RuntimeError(
                f"{self._returned(rule, i, 'NaN')}, at element {element}, though none came in. "
                f"Keep the inputs where fn has a derivative, or handle that case in {rule}."
            )
        return to_derivative(array, like)

    def _returned(self, rule: str, i: int, what: str) -> str:
        of = self.form.name(i) if rule == "jvp" else name_of_argument(self.fn, i)
        if rule != "jvp" and not isinstance(self.fn, Unflattened):
            of = f"argument {i} ({of})"
        return f"The {rule} of {self.label} returned {what} as the derivative of {of}"


def _checksums(state: Any) -> list[Any]:
    """Of the arrays and numbers in a state, since a later call of `fn` may reuse its workspace."""
    parts = [part for item in contents(state) for part in contents([item, attributes(item)])]
    arrays = [part for part in parts if isinstance(part, np.ndarray) and not part.dtype.hasobject]
    numbers = [part for part in parts if isinstance(part, int | float | complex | np.number)]
    return [*(zlib.crc32(array.ravel("K").view(np.uint8).data) for array in arrays), *numbers]


def _came_in_not_finite(directions: Sequence[Any], args: Sequence[Any]) -> bool:
    """Whether a NaN is no doing of the rule's. Loss scaling relies on overflows passing through."""
    overflowed = any(not t.isfinite().all() for t in directions if is_variable(t))
    return overflowed or any(x.isnan().any() for x in args if is_variable(x))

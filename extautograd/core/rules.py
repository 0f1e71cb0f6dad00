"""Calling the function and the rules that a user gave `external`, and checking what they return.

Under vmap, all samples share one `ExternalCall`. So a state goes into a table, and its number
leaves as one more output, which torch batches and hands back with the right sample.
"""

import copy
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import as_numbers, is_variable, to_array, to_derivative, to_own_dtype
from extautograd.core.curvature import estimate_hvp
from extautograd.core.derivative import OutsideCall
from extautograd.core.joined import Joined
from extautograd.core.structure import Form, attributes, contents
from extautograd.core.torch_private import keeps_graph, may_be_differentiated
from extautograd.core.transforms import Vector
from extautograd.core.wrapping import ArrayFunction, as_tuple, output_arrays, output_tensors

MOST_ROWS = 1000  # Of one sample's Jacobian, if each takes a call of a rule.
_NAMED = "Those of keywords go last, in a dict by name."


class Rules(NamedTuple):
    """What the user gave `external`, besides the function."""

    vjp: ArrayFunction | None
    jvp: ArrayFunction | None
    dtype: Any
    hvp: Any = None
    has_state: bool = False
    non_differentiable: Sequence[Any] = ()
    batch_dims: int = 0


class ExternalCall(OutsideCall):
    """One call of a function whose derivatives come from its user's rules."""

    keeps_outputs = True

    def __init__(self, wrapper: Any, arguments: Form) -> None:
        super().__init__(wrapper, arguments)
        self.rules: Rules = wrapper._rules
        self.label, self.count = self.name, len(arguments.paths)
        self.order, self.batch_dims = 1 + bool(self.rules.hvp), self.rules.batch_dims
        self.states: dict[int, tuple[Any, list[Any]]] = {}  # Each with its checksums.
        if self.rules.has_state and "state" in arguments.template[-1]:
            raise TypeError(f"has_state=True takes the keyword state=. Rename {self.name}'s own.")

    def evaluate(self, x: Sequence[Tensor]) -> tuple[Tensor, ...]:
        arrays, form, state = self._run(self.forward(), x)
        self.keep_form(form)
        outputs, batch = list(output_tensors(arrays, x)), self.batch(x, arrays)
        self.constant = [i for key in self.rules.non_differentiable for i in self._outputs_at(key)]
        for i in self.constant:
            outputs[i] = to_own_dtype(arrays[i], outputs[i].device)
        if self.rules.has_state:
            self.states[self.forward_runs] = state, _checksums(state)
            self.constant.append(len(outputs))
            outputs.append(torch.full(batch, self.forward_runs, device="cpu"))
        return tuple(outputs)

    def pull_back(self, needed: Sequence[bool], point: Vector, *vectors: Vector) -> Vector:
        if len(vectors) == 1 or callable(self.rules.hvp):
            name = "vjp" if len(vectors) == 1 else "hvp"
            return self._rule(name, needed, point, self._state(point), *vectors)

        def gradient(x: Vector) -> Vector:
            outputs, _, state = self._run(self.again(self.fn), x)
            moved = [*x, *(to_own_dtype(y, x[0].device) for y in outputs)]
            return self._rule("vjp", needed, moved, state, vectors[0])

        return estimate_hvp(self, gradient, needed, point[: self.count], vectors[1])

    def push_forward(self, point: Vector, *tangents: Vector, nested: bool) -> Vector:
        x, outputs, k = point[: self.count], point[self.count :], self.batch_dims
        live = [i not in self.constant for i in range(len(outputs))]
        if len(tangents) == 1 and (self.rules.jvp or not nested):
            return self._rule("jvp", live, point, self._state(point), None, *tangents)
        # No rule gives this. But each output number's own gradient does, times the last tangent.
        *others, last = tangents
        moving, rows = [t is not None for t in last], Joined(outputs, live, k)
        if rows.size > MOST_ROWS:
            raise NotImplementedError(
                f"This loss on a derivative of {self.name} takes a call of a rule for each of its "
                f"{rows.size:,} output numbers, and the limit is {MOST_ROWS:,}. Give external "
                f"{'' if others else 'a jvp=, or '}batch_dims= if its samples are independent."
            )
        inputs, table = Joined(x, moving, k), np.zeros((rows.table.samples, rows.size))
        for i, unit in enumerate(np.eye(rows.size)):
            row = self.pull_back(moving, point, rows.unflatten(unit + 0 * table), *others)
            table[:, i] = (inputs.flatten(row) * inputs.flatten(last)).sum(1)
        return rows.unflatten(table)

    def _arrays(self, tensors: Vector) -> list[Any]:
        return [t if t is None else to_array(t, self.rules.dtype) for t in tensors]

    def _run(self, fn: ArrayFunction, x: Vector) -> tuple[list[np.ndarray], Form, dict[str, Any]]:
        """The function's outputs, their form, and the keywords that it adds for its rules."""
        result = fn(*self._arrays(x))
        if not self.rules.has_state:
            return *output_arrays(result, self.name), {}
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                f"With has_state=True, {self.name} must return a pair, (output, state). Put "
                "several outputs in a tuple of their own."
            )
        return *output_arrays(result[0], self.name), {"state": result[1]}

    def _state(self, point: Vector) -> dict[str, Any]:
        """The keywords from `_run`. A state that was freed or overwritten is made again."""
        if not self.rules.has_state:
            return {}
        number = int(point[-1].flatten()[:1].sum())
        state, checksums = self.states.get(number, (None, None))
        if state is None or _checksums(state) != checksums:
            return self._run(self.again(self.fn), point[: self.count])[2]
        return state

    def release(self, point: Vector) -> None:
        if self.rules.has_state and not (may_be_differentiated() or keeps_graph()):
            self.states.pop(int(point[-1].flatten()[:1].sum()), None)

    def _outputs_at(self, key: Any) -> list[int]:
        """The outputs that an entry of `non_differentiable` names."""
        numbers = [np.array(i) for i in range(len(self.results.paths))]
        part = self.results.fill(numbers) if self.results.template is not None else numbers
        try:
            for own in as_tuple(key):
                by_name = isinstance(own, str) and not isinstance(part, Mapping)
                part = getattr(part, own) if by_name else part[own]
        except (LookupError, AttributeError, TypeError):
            names = ", ".join(map(self.results.name, range(len(numbers))))
            raise ValueError(
                f"non_differentiable names {key!r}, and {self.name} returned {names}."
            ) from None
        return [int(i) for i in contents(part) if isinstance(i, np.ndarray)]

    def _rule(
        self,
        name: str,
        needed: Sequence[bool],
        point: Vector,
        state: Any,
        grads: Any,
        dx: Any = None,
    ) -> Vector:
        """What the rule called `name` returns, as a tensor for each place where one is `needed`."""
        if (rule := getattr(self.rules, name)) is None:
            other = "finite_difference for an estimate" if grads else "reverse mode with a vjp="
            raise NotImplementedError(
                f"{self.name} has no {name}, which {'a gradient' if grads else 'forward mode'} "
                f"needs. Give external a {name}=, or use {other}."
            )
        x, outputs = point[: self.count], point[self.count :]
        front = [] if dx is None else [self._tangent(dx, x)]
        front += [self.results.fill(self._arrays(grads))] if grads else []
        rule = self.again(partial(rule, **state) if state else rule)
        result = rule(*front, self.results.fill(self._arrays(outputs)), *self._arrays(x))
        form, likes = (self.arguments, x) if grads else (self.results, outputs)
        whole, came_in = self._entries(name, result, form.template), (x, grads or (), dx or ())
        return [
            self._checked(name, i, form.pick(whole, i), likes[i], came_in) if need else None
            for i, need in enumerate(needed)
        ]

    def _tangent(self, dx: Vector, x: Vector) -> Any:
        """The tangents as a rule gets them: arranged as the arguments, with None for constants."""
        form, pairs = self.arguments, zip(dx, x, strict=True)
        dx = [torch.zeros_like(own) if t is None and is_variable(own) else t for t, own in pairs]
        *entries, named = form._replace(constants=dict.fromkeys(form.constants)).fill(
            self._arrays(dx)
        )
        if keys := [path[1].key for path in form.paths if path[0].idx == len(entries)]:
            entries.append({key: named[key] for key in keys})
        return tuple(entries) if len(entries) > 1 else entries[0]

    def _entries(self, rule: str, result: Any, template: Any) -> Any:
        """What a rule returned, arranged as `template`, in which one value does not stand bare."""
        if rule == "jvp":
            slots, named = template if type(template) is tuple else [template], None
        else:
            *slots, named = template
        has_named = bool(named) and isinstance(as_tuple(result)[-1], Mapping)
        # Where one value is due, a list is that value, and so is a tuple if the value is one.
        bare = len(slots) == 1 and (
            type(result) is list or (isinstance(slots[0], tuple) and not has_named)
        )
        entries = result if isinstance(result, tuple | list) and not bare else (result,)
        if len(entries) != len(slots) + (
            len(entries) > len(slots) and isinstance(entries[-1], Mapping)
        ):
            each = "output" if rule == "jvp" else "positional argument"
            raise ValueError(
                f"The {rule} of {self.name} returned {len(entries)} value(s), and must return "
                f"{len(slots)}, one for each {each}. Return several as a tuple"
                + ("." if rule == "jvp" else f", with None for an argument that has none. {_NAMED}")
            )
        return entries if type(template) is tuple else entries[0]

    def _checked(self, rule: str, i: int, entry: Any, like: Tensor, came_in: Any) -> Tensor:
        def returned(what: str) -> str:
            of = self.results.name(i) if rule == "jvp" else self.name_of(i)
            if rule != "jvp" and len(path := self.arguments.paths[i]) == 1:
                of = f"argument {path[0].idx} ({of})"
            return f"The {rule} of {self.name} returned {what} as the derivative of {of}"

        if entry is None:
            cure = "." if rule == "jvp" else f", or pass it detached. {_NAMED}"
            raise RuntimeError(f"{returned('None')}, which needs one. Return its derivative{cure}")
        array = as_numbers(entry, f"Value {i} from the {rule} of {self.name}")
        if array.shape != like.shape:
            cure = "Make them equal." if rule == "jvp" else "Sum over the axes that fn broadcast."
            found = returned(f"shape {array.shape}")
            raise ValueError(f"{found}, which has shape {tuple(like.shape)}. {cure}")
        if np.count_nonzero(np.isnan(array)) and not _excuses_nan(*came_in):
            element = np.argwhere(np.isnan(array))[0].tolist()
            raise RuntimeError(
                f"{returned('NaN')}, at element {element}, though none came in. Keep the inputs "
                f"where fn has a derivative, or handle that case in {rule}."
            )
        return to_derivative(array, like)


def _checksums(state: Any) -> list[Any]:
    """Of the arrays and numbers in a state, since a later call of `fn` may reuse its workspace."""
    parts = [part for item in contents(state) for part in contents([item, attributes(item)])]
    arrays = [part for part in parts if isinstance(part, np.ndarray) and not part.dtype.hasobject]
    numbers = [copy.copy(part) for part in parts if isinstance(part, Number | list)]
    return [*(zlib.crc32(array.ravel("K").view(np.uint8).data) for array in arrays), *numbers]


def _excuses_nan(x: Vector, grads: Vector, dx: Vector) -> bool:
    """Whether a NaN is no doing of the rule's. Loss scaling relies on overflows passing through."""
    overflowed = any(not t.isfinite().all() for t in (*grads, *dx) if t is not None)
    return overflowed or any(tensor.isnan().any() for tensor in x)

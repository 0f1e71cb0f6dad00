"""What the wrappers of NumPy functions share: their class, names for messages, and results."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor

from extautograd.core.arrays import as_numbers, placement, to_tensor
from extautograd.core.stored import Stored, find
from extautograd.core.structure import Form, flatten_result
from extautograd.core.warning import WarningCounter

ArrayFunction = Callable[..., Any]
_COUNTERS: defaultdict[int, WarningCounter] = defaultdict(WarningCounter)


class Wrapper(Stored):
    """A callable on tensors that stands in for `fn`, with its name and docstring."""

    def __init__(self, fn: ArrayFunction) -> None:
        require_callable(fn, "fn")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._warn = fn, WarningCounter()
        self._watched = False  # Whether a call has shown that `fn` reads no trainable tensor.

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Let it decorate a method."""
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{name_of(self._fn)}, on tensors>"

    def __reduce__(self) -> tuple[Any, ...]:
        restore, arguments, fields = super().__reduce__()
        fields["fn"] = self._fn
        fields["attributes"] = {k: v for k, v in vars(self).items() if not k.startswith("_")}
        return restore, (*arguments, *self._let_pickle_find_fn()), fields

    def _from_dict(self, fields: dict[str, Any]) -> None:
        """A subclass's `_to_dict` gives the arguments of its constructor, besides `fn`."""
        attributes = fields.pop("attributes")
        type(self).__init__(self, **fields)
        vars(self).update(attributes)

    def _let_pickle_find_fn(self) -> tuple[str, str]:
        """The module and name of `fn`. A decorator has given that name to the wrapper."""
        module = getattr(self._fn, "__module__", None) or ""
        owner = find(module, getattr(self._fn, "__qualname__", ""))
        if isinstance(owner, Wrapper) and owner._fn is self._fn:
            self._fn.__qualname__ += ".__wrapped__"
        return module, getattr(self._fn, "__qualname__", "")


def used_once(wrapper: Wrapper, owner: object) -> Wrapper:
    """For a wrapper that is made anew at each call of `owner`, and must not warn at each."""
    # A lambda in a loop is new each time, but its code is not.
    wrapper._warn = _COUNTERS[id(getattr(owner, "__code__", type(owner)))]
    return wrapper


def require_callable(fn: object, name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be a function on NumPy arrays, not {type(fn).__name__}.")


def require_count(value: object, name: str) -> None:
    if not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"{name} must be an integer from 0 up, not {value!r}.")


def name_of(fn: ArrayFunction) -> str:
    """What a message calls a user's function."""
    name = getattr(fn, "__name__", "")
    return name if name.isidentifier() else "fn"


def as_tuple(value: Any) -> tuple[Any, ...]:
    """One value stands bare and several come as a tuple; this treats them alike."""
    return value if isinstance(value, tuple) else (value,)


def output_arrays(result: object, name: str) -> tuple[list[np.ndarray], Form]:
    """What the function called `name` returned, as arrays that may still be its own memory."""
    leaves, form = flatten_result(result)
    if leaves and leaves[0] is result:
        return [as_numbers(result, f"The output of {name}")], form
    if not leaves:
        raise TypeError(
            f"{name} returned an empty {type(result).__name__}. Return at least one array."
        )
    return [as_numbers(y, f"O{form.name(i)[1:]} of {name}") for i, y in enumerate(leaves)], form


def output_tensors(arrays: Sequence[np.ndarray], args: Sequence[Any]) -> tuple[Tensor, ...]:
    """Those arrays as tensors, in the precision and on the device of `args`."""
    where = placement(args)
    return tuple(to_tensor(array, *where) for array in arrays)

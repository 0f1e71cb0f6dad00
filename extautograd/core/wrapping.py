"""What the wrappers of NumPy functions share: names for messages, arguments and results."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor

from extautograd.core.arrays import as_numbers, placement, to_tensor
from extautograd.core.stored import Stored, find
from extautograd.core.structure import Form, flatten, flatten_result, holds_tensor, snapshot
from extautograd.core.torch_private import pytree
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


def used_once(wrapper: Wrapper) -> Wrapper:
    """For a Function's `apply`, which makes a wrapper at each call and must not warn at each."""
    wrapper._warn = counter_for(wrapper._fn)
    return wrapper


def counter_for(fn: ArrayFunction) -> WarningCounter:
    """A counter that lasts from call to call. A lambda in a loop is new, but its code is not."""
    return _COUNTERS[id(getattr(fn, "__code__", type(fn)))]


def require_callable(fn: object, name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be a function on NumPy arrays, not {type(fn).__name__}.")


def name_of(fn: ArrayFunction) -> str:
    """What a message calls a user's function."""
    name = getattr(fn, "__name__", "")
    return name if name.isidentifier() else "fn"


def name_of_argument(fn: ArrayFunction, position: int) -> str:
    """What a message calls one of its positional arguments."""
    if isinstance(fn, Unflattened):
        return fn.name_of_argument(position)
    try:
        parameter = list(inspect.signature(fn).parameters.values())[position]
    except (TypeError, ValueError, IndexError):
        return f"args[{position}]"
    named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return parameter.name if named else f"args[{position}]"


def flatten_call(
    fn: ArrayFunction, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[ArrayFunction, Sequence[Any], Mapping[str, Any]]:
    """The same call, in which every tensor is a positional argument of its own."""
    named = {name: value for name, value in keywords.items() if holds_tensor(value)}
    if not named and all(isinstance(arg, Tensor) or not holds_tensor(arg) for arg in args):
        return fn, args, keywords
    whole = *args, named
    leaves, form = flatten(whole, lambda value: value is named or holds_tensor(value))
    return Unflattened(fn, form), leaves, {k: v for k, v in keywords.items() if k not in named}


class Unflattened:
    """`fn` as a function of the leaves of its arguments, after any of its own, as a rule has."""

    def __init__(self, fn: ArrayFunction, form: Form) -> None:
        self.fn, self.__name__ = fn, name_of(fn)
        self.form = form  # Of a tuple: the positional arguments, and last a dict of keywords.

    def __call__(self, /, *values: Any, **keywords: Any) -> Any:
        own = len(values) - len(self.form.paths)
        *args, named = self.form.fill(values[own:])
        return self.fn(*values[:own], *args, **named, **keywords)

    def argument(self, leaf: int) -> tuple[int | str, tuple[Any, ...]]:
        """The position or keyword that a leaf came in, and its path from there."""
        top, *path = self.form.paths[leaf]
        return (path.pop(0).key if top.idx == len(self.form.template) - 1 else top.idx), (*path,)

    def name_of_argument(self, leaf: int) -> str:
        key, path = self.argument(leaf)
        return (key if isinstance(key, str) else name_of_argument(self.fn, key)) + pytree.keystr(
            path
        )


def keys_of_argument(fn: ArrayFunction, position: int) -> list[int | str]:
    """What a setting may call an argument: its path first, then the name or position it came by."""
    if not isinstance(fn, Unflattened):
        return [name_of_argument(fn, position), position]
    key = fn.argument(position)[0]
    outer = [key] if isinstance(key, str) else keys_of_argument(fn.fn, key)
    return [fn.name_of_argument(position), *outer]


def refuse_hidden_tensors(args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """autograd sees only the tensors that are positional arguments of their own."""
    for position, arg in enumerate(args):
        if not isinstance(arg, Tensor):
            _refuse_hidden_tensor(arg, f"Argument {position}, a {type(arg).__name__},")
    for name, value in keywords.items():
        _refuse_hidden_tensor(value, f"Keyword argument {name}")


def _refuse_hidden_tensor(value: object, where: str) -> None:
    if holds_tensor(value):
        raise TypeError(
            f"{where} holds a tensor, which autograd does not see there. Pass each tensor as a "
            "positional argument of its own, or convert it to an array if it is a constant."
        )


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


def save(ctx: Any, values: Sequence[Any]) -> None:
    """Keep tensors and other values for `backward` and `jvp`."""
    # A tensor kept as an attribute would miss the check for in-place edits, and could leak.
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.constants = [None if isinstance(value, Tensor) else snapshot(value) for value in values]


def saved(ctx: Any) -> list[Any]:
    """The values given to `save`."""
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]

"""Refusing a trainable tensor that outside code reads from a closure, a global or an object.

Its gradient would be lost. But such an object is often a module or `self`, whose tensors the code
never touches. So the call is watched, and only a tensor that it does read is refused.
"""

import gc
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from extautograd.core.structure import attributes, contents
from extautograd.core.torch_private import is_differentiated
from extautograd.core.wrapping import ArrayFunction, Unflattened, name_of, name_of_argument

_PLAIN = Tensor, int, float, np.generic, Number, str, bytes, type(None), type, ModuleType
# `find_breaks` sets this, since it reports such a read itself and goes on to look for more.
finding_breaks = ContextVar("finding_breaks", default=False)


def holds_objects(value: object) -> bool:
    """Whether `value` is, or contains, more than numbers and text."""
    return not _is_plain(value) and not all(map(_is_plain, contents(value)))


def watched(fn: ArrayFunction, /, *args: Any, **keywords: Any) -> Any:
    """`fn(*args, **keywords)`, unless it reads a trainable tensor that it did not make itself."""
    watcher = _Watcher()
    try:
        with watcher:
            result = fn(*args, **keywords)
    except RuntimeError as error:  # Such as torch's advice to detach it, which would hide it.
        for tensor in watcher.read.values():
            if path := _path_to(tensor, fn, args, keywords):
                raise _refusal(fn, path) from error
        raise
    watcher.note(result)
    if watcher.read:
        gc.collect()  # A mode cannot see a Parameter being made, but `fn`'s own end with the call.
    for tensor in watcher.read.values():
        path = _path_to(tensor, fn, args, keywords)
        raise _refusal(fn, path or f"something of shape {tuple(tensor.shape)}")
    return result


def _refusal(fn: ArrayFunction, what: str) -> TypeError:
    return TypeError(
        f"{name_of(fn)} reads {what}, a tensor that needs a gradient, from a closure or an object "
        "that autograd cannot see into. Pass it as an argument, or in a dict or dataclass. If it "
        "is a constant, store it detached or call requires_grad_(False)."
    )


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # By id: tensors that the call made or found constant, and trainable ones that it read.
        self.own: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.read: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__" or isinstance(func(*args), Tensor):
            self.note((args, kwargs))  # An attribute such as .shape holds no values.
        result = func(*args, **(kwargs or {}))
        self.own.update({id(x): x for x in contents(result) if isinstance(x, Tensor)})
        return result

    def note(self, value: Any) -> None:
        for x in contents(value):
            if isinstance(x, Tensor) and id(x) not in self.own:
                (self.read if is_differentiated(x) else self.own)[id(x)] = x


def _path_to(tensor: Tensor, fn: ArrayFunction, args: Any, keywords: Mapping[str, Any]) -> str:
    """The way to a tensor from the arguments or from the names in `fn`, if there is one."""
    queue = deque((name_of_argument(fn, i), arg) for i, arg in enumerate(args))
    queue += keywords.items()
    if inspect.isfunction(own := fn.fn if isinstance(fn, Unflattened) else fn):
        names = inspect.getclosurevars(own)
        queue += [*names.nonlocals.items(), *names.globals.items()]
    seen: dict[int, Any] = {}
    while queue:
        path, value = queue.popleft()
        if value is tensor:
            return path
        if id(value) not in seen and not _is_plain(value):
            seen[id(value)] = value
            queue += ((path + step, part) for step, part in _parts(value))
    return ""


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object refers to, and the step that leads there, if it has a name."""
    yield from ((f".{name}", part) for name, part in attributes(value).items())
    if isinstance(value, dict | list | tuple | np.ndarray):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"[{key!r}]", part) for key, part in items)
    # A function refers to its whole module, which is no part of the argument.
    rest = value.__closure__ or () if isinstance(value, FunctionType) else gc.get_referents(value)
    yield from (("", part) for part in rest)


def _is_plain(value: object) -> bool:
    return value.dtype != object if isinstance(value, np.ndarray) else isinstance(value, _PLAIN)

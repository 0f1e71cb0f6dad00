"""Refusing a trainable tensor that outside code reads from a closure, a global or an object.

Its gradient would be lost. But such an object is often a module or `self`, whose tensors the code
never touches. So the call is watched, and only a tensor that it does read is refused.
"""

import gc
import linecache
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from extautograd.core.structure import contents
from extautograd.core.torch_private import enable_forward_mode

# `find_breaks` sets this, since it reports such a read itself and goes on to look for more.
finding_breaks = ContextVar("finding_breaks", default=False)


def watched(name: str, fn: Callable[..., Any], /, *args: Any) -> Any:
    """`fn(*args)`, unless it reads a trainable tensor that it did not make itself."""
    watcher = _Watcher()
    try:
        with watcher:
            result = fn(*args)
    except RuntimeError:  # Such as torch's advice to detach the tensor, which would hide it.
        watcher.refuse_reads(name)
        raise
    watcher.note(result)
    watcher.refuse_reads(name)
    return result


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # By id: tensors that the call made or found constant, and trainable ones that it read.
        self.own: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.read: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.lines: dict[int, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__" or isinstance(func(*args), Tensor):
            self.note((args, kwargs))  # An attribute such as .shape holds no values.
        result = func(*args, **(kwargs or {}))
        self.own.update({id(x): x for x in contents(result) if isinstance(x, Tensor)})
        return result

    def note(self, value: Any) -> None:
        for x in contents(value):
            if isinstance(x, Tensor) and id(x) not in self.own:
                with enable_forward_mode():
                    is_transformed = torch.func.debug_unwrap(x) is not x
                    trains = (
                        is_transformed
                        or x.requires_grad
                        or forward_ad.unpack_dual(x)[1] is not None
                    )
                (self.read if trains else self.own)[id(x)] = x
                if trains:
                    self.lines[id(x)] = _users_line()

    def refuse_reads(self, name: str) -> None:
        if self.read:
            gc.collect()  # A mode cannot see a Parameter being made, but a call's own die with it.
        for key, tensor in self.read.items():
            raise TypeError(
                f"{name} reads a tensor of shape {tuple(tensor.shape)} that needs a gradient, at "
                f"`{self.lines[key]}`, from a closure or an object that autograd cannot see into. "
                "Pass it as an argument, or in a dict or dataclass. If it is a constant, store it "
                "detached or call requires_grad_(False)."
            )


def _users_line() -> str:
    """The innermost line of source that is neither torch's nor this library's."""
    for frame, number in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").split(".")[0] not in ("torch", "extautograd"):
            return linecache.getline(frame.f_code.co_filename, number).strip()
    return ""

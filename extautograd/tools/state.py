"""Running a user's function: validating it, and undoing its side effects."""

import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def module_of(fn: object) -> nn.Module | None:
    """The module that `fn` is, or is a method of. `bool` of a compiled module raises."""
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, nn.Module) else None


def parameters_of(fn: object) -> list[tuple[str, Tensor]]:
    """The trainable parameters of that module, with their names."""
    named = () if (module := module_of(fn)) is None else module.named_parameters()
    return [(name, p) for name, p in named if p.requires_grad and not nn.parameter.is_lazy(p)]


@contextmanager
def undisturbed(fn: object) -> Iterator[None]:
    """Record gradients; afterwards put back the global generators, and a module's buffers."""
    if isinstance(fn, type) and issubclass(fn, torch.autograd.Function):
        raise TypeError(f"Pass {fn.__name__}.apply, and not the class.")
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}. Pass fn, then its inputs.")
    module = module_of(fn)
    buffers = [] if module is None else [(buffer, buffer.clone()) for buffer in module.buffers()]
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        for buffer, before in buffers:
            buffer.data.copy_(before)  # Through .data, so that a graph that saved it stays valid.


@contextmanager
def ignoring_warnings(message: str = "") -> Iterator[None]:
    """Ignore this thread's warnings that match `message`.

    `warnings.catch_warnings` swaps the filters of the whole process, and two threads that overlap
    put back each other's. This adds one filter, whose category matches in this thread alone.
    """
    thread: int | None = threading.get_ident()

    class MatchesInThread(type):
        def __subclasscheck__(cls, subclass: type) -> bool:
            return threading.get_ident() == thread

    category: Any = MatchesInThread("AnyWarning", (Warning,), {})
    warnings.filterwarnings("ignore", message, category)
    try:
        yield
    finally:
        thread = None  # Other code may have copied the filter.
        with suppress(StopIteration, ValueError):  # Or may have removed it.
            warnings.filters.remove(next(f for f in warnings.filters if f[2] is category))  # type: ignore[attr-defined]

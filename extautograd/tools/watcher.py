"""Watching a function run, and noting the lines that cut the graph.

A `TorchFunctionMode` sees every torch call, `cuts.py` judges it, and the stack gives the user's
line. Inside a Function nothing is recorded by design. There, the only cut is to read a tensor that
the Function was neither given nor made itself.
"""

import inspect
import linecache
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from extautograd.core.hidden import finding_breaks
from extautograd.core.stored import Stored
from extautograd.core.torch_private import inside_function
from extautograd.tools.cuts import NAMED_BY_CALLER, cut_by, recorded_operands, remedy_for
from extautograd.tools.graph import tensors_in
from extautograd.tools.source import is_printing, is_users, module_name, place

# Modules that cut on purpose, and make up for it. So does this library, apart from the tools.
_TRUSTED = re.compile(
    r"torch\.(utils\.checkpoint|nn\.(utils|modules\.(lazy|rnn))|_functorch|_dynamo|distributions)"
    r"|extautograd\.(?!tools)"
)
_ACTIVE: list["Watcher"] = []  # In all threads.
_LOCK = threading.Lock()  # Guards _ACTIVE, and the patch that lasts while it has any.


@dataclass(frozen=True)
class Break(Stored, kind="break"):
    """One place where a tensor left the graph."""

    filename: str
    lineno: int
    source: str
    operation: str
    remedy: str

    @classmethod
    def at(cls, frame: FrameType, operation: str) -> "Break":
        filename, lineno = frame.f_code.co_filename, frame.f_lineno
        source = linecache.getline(filename, lineno, frame.f_globals).strip()
        shown = "numpy" if operation == "__array__" else operation.strip("_")
        return cls(filename, lineno, source, shown, remedy_for(operation))

    def __str__(self) -> str:
        what = {
            "alias": "writing through .data or detach() cuts the graph",
            "closure": "reading a tensor that is not an argument cuts the graph",
            "unreached": "a tensor that needs a gradient gets none",
        }.get(self.operation, f"{self.operation} cuts the graph")
        where = f"{place(self.filename)}, line {self.lineno}"
        return f"{where}: {what}\n    {self.source}\n    {self.remedy}"


class Watcher(TorchFunctionMode):
    """Collects the cuts in code that is called from the frame `base`."""

    def __init__(self, base: FrameType) -> None:
        super().__init__()
        self.base, self.thread = base, threading.get_ident()
        self.caller = next(filter(is_users, _outwards(base)), base)  # Who asked for the search.
        self.found: dict[tuple[Any, int], Break] = {}  # By instruction, so a call is listed once.
        # Tensors besides the outputs that a backward will reach: a loss, or what a checkpoint uses.
        self.roots: list[Tensor] = []
        self.in_no_grad = False  # Whether the user has turned recording off. A Function hides that.
        self.forward: FrameType | None = None  # The user's code that a Function last called,
        self.own: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # and its tensors.
        # Tensors with no gradient from which a detached alias was taken, by their memory's address.
        self.aliased: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.ran_backward = False  # Whether one without create_graph has filled `.grad`.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else ""
        if attribute == "data":
            name = "data"
        operands = recorded_operands(name, args, kwargs)
        targets = [x for x in tensors_in(args[:1]) if not x.requires_grad]
        if operands and name in ("numpy", "__array__"):  # These would raise, and hide later cuts.
            args = (args[0].detach(), *args[1:])
        result = func(*args, **kwargs)
        if name == "_set_grad_enabled" and not (inside_function() or _trusted(self._stack())):
            self.in_no_grad = not torch.is_grad_enabled()
        elif name == "backward":
            self.roots += operands
            self.ran_backward |= not (kwargs.get("create_graph") or inside_function())
        elif attribute == "grad" and self.ran_backward and result is not None:
            self._judge_grad(result, self._stack())
        for target in targets if not inside_function() else ():
            self._judge_alias(name, operands, target)
        self.judge(name, operands, args[0] if name in ("__setitem__", "__set__") else result)
        return result

    def _judge_grad(self, grad: Tensor, stack: list[FrameType]) -> None:
        """Note a read of `.grad`, unless it is an optimiser's or an update under no_grad."""
        recording = torch.is_grad_enabled() and not inside_function()
        if recording and not grad.requires_grad and not _library_frames(stack):
            self._note("grad", stack)

    def _judge_alias(self, name: str, operands: list[Tensor], target: Tensor) -> None:
        """Note a write that is recorded on an alias, and so not on the tensor that it came from.

        `target` is the call's first argument, and required no gradient before the call.
        """
        with suppress(RuntimeError):  # Sparse and batched tensors have no address.
            if name in ("data", "detach") and not operands:
                base = target if target._base is None else target._base
                self.aliased.setdefault(target.untyped_storage().data_ptr(), base)
            elif operands and target.requires_grad and target.numel():
                original = self.aliased.get(target.untyped_storage().data_ptr())
                if original is not None and not original.requires_grad:
                    self._note("alias", self._stack())

    def judge(self, name: str, operands: list[Tensor], result: Any) -> None:
        """Note the call if it is a cut."""
        unrecorded = self.in_no_grad or torch.is_inference_mode_enabled()
        if inside_function() and not unrecorded:
            return self._judge_in_function(name, operands, result)
        if not (operands and (operation := cut_by(name, operands, result))):
            return
        stack = self._stack()
        if applies := _applies(stack):  # Blame the line that calls the Function.
            stack, operation = stack[applies[-1] :], "no_grad"
        callers = [frame.f_code.co_name for frame in _library_frames(stack)]
        if named := [caller for caller in callers if caller in NAMED_BY_CALLER]:
            self._note(named[-1], stack)
        elif unrecorded or not _trusted(stack):
            self._note(operation, stack)

    def _judge_in_function(self, name: str, operands: list[Tensor], result: Any) -> None:
        stack = self._stack()
        if any(_runs(frame, "torch.utils.checkpoint", "forward") for frame in stack):
            self.roots += operands  # A reentrant checkpoint repeats this in backward, recorded.
            return
        users = list(filter(is_users, stack[: max(_applies(stack), default=0)]))
        if not users:
            return
        if users[-1] is not self.forward:
            self.forward = users[-1]
            self.own = WeakValueDictionary({id(x): x for x in _arguments(self.forward)})
        captured = [tensor for tensor in operands if id(tensor) not in self.own]
        if captured and cut_by(name, captured, result):
            self._note("closure", stack)
        self.own.update({id(y): y for y in tensors_in(result) if not any(y is x for x in captured)})

    def _stack(self) -> list[FrameType]:
        """The frames below `base`, innermost first."""
        frames = _outwards(inspect.currentframe().f_back)  # type: ignore[union-attr]
        return list(takewhile(lambda frame: frame is not self.base, frames))[1:]

    def _note(self, operation: str, stack: Sequence[FrameType]) -> None:
        user = next(filter(is_users, stack), self.caller)  # fn itself may be torch's.
        logged = any(module_name(frame) == "logging" for frame in stack)
        if logged or (user is not self.caller and is_printing(user)):
            return
        # A view made under no_grad still says that it requires a gradient, but is cut already.
        if Break.at(user, "no_grad") not in self.found.values():
            self.found.setdefault((user.f_code, user.f_lasti), Break.at(user, operation))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _runs(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and module_name(frame) == module


def _applies(stack: Sequence[FrameType]) -> list[int]:
    """Where on the stack a Function was called. Newer torch gives `apply` no frame to look for."""
    forwards = {
        getattr(inspect.unwrap(cls.forward), "__code__", None) for cls in _subclasses(Function)
    }
    return [i + 1 for i, frame in enumerate(stack) if frame.f_code in forwards]


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _library_frames(stack: Sequence[FrameType]) -> list[FrameType]:
    """The frames between the user's line and the call."""
    return list(takewhile(lambda frame: not is_users(frame), stack))


def _trusted(stack: Sequence[FrameType]) -> bool:
    return any(_TRUSTED.match(module_name(frame)) for frame in _library_frames(stack))


def _arguments(frame: FrameType) -> list[Tensor]:
    """The tensors passed to a frame. Autograd does not see those in a list given to `forward`."""
    names, more, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *values.get(more or "", ())]
    nested = frame.f_code.co_name != "forward"
    return tensors_in([value for value in given if nested or isinstance(value, Tensor)])


def _construct(cls: type, *args: Any, **keywords: Any) -> Any:
    name = "Parameter" if issubclass(cls, nn.Parameter) else "Variable"
    result = type.__call__(cls, *args, **keywords)
    for watcher in [each for each in _ACTIVE if each.thread == threading.get_ident()]:
        watcher.judge(name, recorded_operands(name, args, keywords), result)
    return result


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Turn it on. A mode cannot see `Parameter(tensor)` or `Variable(tensor)`, so patch those."""
    metaclasses: list[Any] = [type(nn.Parameter), type(torch.autograd.Variable)]
    with _LOCK:
        _ACTIVE.append(watcher)
        for metaclass in metaclasses:
            metaclass.__call__ = _construct
    before = finding_breaks.set(True)
    try:
        with watcher:
            yield
    finally:
        finding_breaks.reset(before)
        with _LOCK:
            _ACTIVE.remove(watcher)
            for metaclass in metaclasses if not _ACTIVE else ():
                del metaclass.__call__

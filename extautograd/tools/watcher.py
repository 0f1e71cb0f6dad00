"""Watching a function run, and noting the lines that cut the graph.

A `TorchFunctionMode` sees torch's calls, `cuts.py` judges them, and the stack gives the user's
line. A profile hook, which belongs to one thread, sees the calls that pass by the mode: of a
Function, of `nn.Parameter` and of compiled code. Inside a Function nothing is recorded by design.
There, the only cut is to read a tensor that the Function was neither given nor made itself.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from extautograd.core.hidden import finding_breaks
from extautograd.core.torch_private import inside_function, nodes_made
from extautograd.tools import cuts
from extautograd.tools.cuts import Break
from extautograd.tools.graph import tensors_in
from extautograd.tools.source import (
    Stack,
    is_printing,
    is_trusted,
    is_users,
    library_frames,
    module_name,
    stack_from,
)


class Watcher(TorchFunctionMode):
    """Collects the cuts in code that is called from the frame `base`."""

    def __init__(self, base: FrameType) -> None:
        super().__init__()
        self.base = base
        self.caller = next(filter(is_users, stack_from(base)), base)  # Who asked for the search.
        self.found: dict[Any, Break] = {}  # By instruction, so that a call is listed once.
        # Tensors besides the outputs that a backward will reach: a loss, or what a checkpoint uses.
        self.roots: list[Tensor] = []
        self.recording = True  # Grad mode as the user's code left it. A Function hides that.
        self.ran_backward = False  # Whether one without create_graph has filled `.grad`.
        self.forward: FrameType | None = None  # Of the Function that is running.
        self.inner: FrameType | None = None  # The user's code that it last called,
        self.own: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # and its tensors.
        self.nodes_before = 0  # The count of nodes when compiled code was last called.
        # For the memory of each tensor with a history, the cut to report if one without reads it.
        self.shared: WeakKeyDictionary[Any, Break | None] = WeakKeyDictionary()
        self.judged: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # Exempt from that.

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, profiler = finding_breaks.set(True), sys.getprofile()
        try:
            with self:
                sys.setprofile(self._profile)
                yield
        finally:
            # Before Python 3.12, cProfile uses this hook, and cannot be set as a function.
            getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
            finding_breaks.reset(before)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, stack = kwargs or {}, cuts.name_of(func), self._stack()
        operands = cuts.recorded_operands(name, args, kwargs)
        constants = [x for x in tensors_in((args, kwargs)) if not x.requires_grad]
        self.follow_memory([*operands, *constants], stack)
        if operands and name in ("numpy", "__array__"):  # These would raise, and hide later cuts.
            args = (args[0].detach(), *args[1:])
        result = func(*args, **kwargs)
        if name == "backward":
            self.roots += operands
            self.ran_backward |= not (kwargs.get("create_graph") or self.forward)
        elif name == ".grad" and self.ran_backward and isinstance(result, Tensor):
            # An optimiser may read it, and so may an update under no_grad.
            if torch.is_grad_enabled() and not result.requires_grad and is_users(stack[0]):
                self._note("grad", stack)
        made = args[0] if result is None and name in ("__setitem__", "data") else result
        self._judge(func, operands, made, stack)
        self.follow_memory([x for x in constants if x.requires_grad], stack, "alias")
        self.follow_memory(tensors_in(made), stack, judged=True)
        return result

    def _profile(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return" and frame is self.forward:
            self.forward = None
        elif (
            event == "return" and frame.f_code is nn.Parameter.__new__.__code__ and arg is not None
        ):
            self.judged[id(arg)] = arg
            operands = cuts.recorded_operands("Parameter", [frame.f_locals["data"]], {})
            self._judge(nn.Parameter, operands, arg, self._stack())
        elif event == "call" and inside_function():
            self.forward = self.forward or frame
        elif event in ("call", "c_call") and not self.forward:
            if is_users(frame if arg else frame.f_back or frame):
                self.recording = torch.is_grad_enabled()
            self.nodes_before = nodes_made()
        elif event == "c_return" and not self.forward and (operation := cuts.opaque(arg)):
            # Its arguments cannot be seen. If it recorded a node, it is as a Function.
            stack = self._stack()
            in_backward = any(each.f_code.co_name == "__torch_function__" for each in stack)
            if nodes_made() == self.nodes_before and not (in_backward or is_trusted(stack)):
                self._note(operation, stack)

    def _judge(self, func: Any, operands: list[Tensor], result: Any, stack: Stack) -> None:
        """Note the call if it is a cut."""
        if self.forward and self.recording:
            return self._judge_in_function(func, operands, result, stack)
        if not (operands and (operation := cuts.cut_by(func, operands, result))):
            return
        callers = [frame.f_code.co_name for frame in library_frames(stack)]
        if named := [caller for caller in callers if caller in cuts.NAMED_BY_CALLER]:
            self._note(named[-1], stack)
        elif not self.recording and (self.forward or is_trusted(stack)):
            # Blame the line that calls the Function.
            self._note(
                "no_grad",
                stack[stack.index(self.forward) + 1 :] if self.forward in stack else stack,
            )
        elif not is_trusted(stack):
            self._note(operation, stack)

    def _judge_in_function(
        self, func: Any, operands: list[Tensor], result: Any, stack: Stack
    ) -> None:
        if module_name(self.forward) == "torch.utils.checkpoint":
            self.roots += operands  # A reentrant checkpoint repeats this in backward, recorded.
        elif users := [
            f for f in takewhile(lambda f: f is not self.forward.f_back, stack) if is_users(f)
        ]:
            if users[-1] is not self.inner:
                self.inner = users[-1]
                self.own = WeakValueDictionary({id(x): x for x in _arguments(self.inner)})
            captured = [tensor for tensor in operands if id(tensor) not in self.own]
            if captured and cuts.cut_by(func, captured, result):
                self._note("closure", stack)
            self.own.update({id(y): y for y in set(tensors_in(result)) - set(captured)})

    def follow_memory(
        self, tensors: list[Tensor], stack: Stack, operation: str = "Variable", judged: bool = False
    ) -> None:
        """Note a tensor with no history that shares the memory of one that has a history."""
        for x in tensors:
            with suppress(RuntimeError, ValueError):  # Sparse, batched and lazy ones have none.
                cut = self.shared.get(memory := x.untyped_storage())
                if x.requires_grad and memory not in self.shared:
                    self.shared[memory] = (
                        None if x.is_leaf else Break.at(self._user(stack), operation)
                    )
                elif cut and x.is_leaf and judged:
                    self.judged[id(x)] = x
                elif cut and x.is_leaf and id(x) not in self.judged and not is_trusted(stack):
                    # A write is blamed where it was made. Otherwise only the read can be seen.
                    if stack and cut.operation != "alias":
                        cut = Break.at(self._user(stack), cut.operation)
                    self.found[id(x)], self.judged[id(x)] = cut, x

    def _stack(self) -> Stack:
        """The frames between the caller of a hook and `base`, innermost first."""
        return list(takewhile(lambda frame: frame is not self.base, stack_from(sys._getframe(2))))

    def _user(self, stack: Stack) -> FrameType:
        return next(filter(is_users, stack), self.caller)  # fn itself may be torch's.

    def _note(self, operation: str, stack: Stack) -> None:
        user = self._user(stack)
        logged = any(module_name(frame) == "logging" for frame in stack)
        if logged or (user is not self.caller and is_printing(user)):
            return
        # A view made under no_grad still says that it requires a gradient, but is cut already.
        if Break.at(user, "no_grad") not in self.found.values():
            self.found.setdefault((user.f_code, user.f_lasti), Break.at(user, operation))


def _arguments(frame: FrameType) -> list[Tensor]:
    """The tensors passed to a frame. Autograd does not see those in a list given to `forward`."""
    names, more, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *values.get(more or "", ())]
    nested = frame.f_code.co_name != "forward"
    return tensors_in([value for value in given if nested or isinstance(value, Tensor)])

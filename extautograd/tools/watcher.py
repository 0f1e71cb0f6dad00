"""Watching a function run, and noting the lines that cut the graph.

A `TorchFunctionMode` sees torch's calls, `cuts.py` judges them, and the stack gives the user's
line. A profile hook, which belongs to one thread, sees the calls that pass by the mode: of a
Function, of `nn.Parameter` and of compiled code. Inside a Function nothing is recorded by design.
There, the only cut is to read a tensor that the Function was neither given nor made itself.
Code that passes by both, such as TorchScript or another thread, shows only in what it returns.
"""

import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from extautograd.core.arrays import is_variable
from extautograd.core.hidden import finding_breaks
from extautograd.core.torch_private import inside_function, nodes_made
from extautograd.tools import cuts
from extautograd.tools.cuts import Break
from extautograd.tools.graph import tensors_in
from extautograd.tools.source import Site, is_users, module_name


class Watcher(TorchFunctionMode):
    """Collects the cuts in code that is called from the frame `base`."""

    def __init__(self, base: FrameType) -> None:
        super().__init__()
        self.base = base
        self.found: dict[Any, Break] = {}  # By instruction, so that a call is listed once.
        # Tensors besides the outputs that a backward will reach: a loss, or what a checkpoint uses.
        self.roots: list[Tensor] = []
        # Grad mode as each of the user's frames left it, by id. A Function hides that.
        self.grad_modes: dict[int, bool] = {}
        self.ran_backward = False  # Whether one without create_graph has filled `.grad`.
        self.nodes_before = 0  # The count of nodes when compiled code was last called.
        self.forward: FrameType | None = None  # Of the Function that is running.
        self.callee: FrameType | None = None  # The user's code that it is running,
        self.own: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # and its tensors.
        # For the memory of each tensor with a history, the cut to report if one without reads it.
        self.shared: WeakKeyDictionary[Any, Break | None] = WeakKeyDictionary()
        self.judged: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # Exempt from that.
        self.known: WeakSet[Any] = WeakSet()  # Memory that existed before, or was seen being made.
        self.unseen: list[Break] = []  # The first read of each tensor with no history in any other.
        self._meet([x for x in gc.get_referrers(Tensor) if type(x) is Tensor])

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
        kwargs, name, site = kwargs or {}, cuts.name_of(func), Site(sys._getframe(1), self.base)
        operands = cuts.recorded_operands(name, args, kwargs)
        constants = [x for x in tensors_in((args, kwargs)) if not x.requires_grad]
        self.follow_memory([*operands, *constants], site)
        if operands and name in ("numpy", "__array__"):  # These would raise, and hide later cuts.
            args = (args[0].detach(), *args[1:])
        result = func(*args, **kwargs)
        if name == "backward":
            self.roots += operands
            self.ran_backward |= not (kwargs.get("create_graph") or self.forward)
        # An optimiser may read `.grad`, and so may an update under no_grad.
        elif name == ".grad" and self.ran_backward and result is not None:
            may_read = site.library or not torch.is_grad_enabled()
            if not (may_read or result.requires_grad):
                self._note("grad", site)
        made = args[0] if result is None and name in ("__setitem__", "data") else result
        self._judge(func, operands, made, site)
        self.follow_memory([x for x in constants if x.requires_grad], site, "alias")
        self.follow_memory(tensors_in(made), site, "Variable")
        return result

    def _profile(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return":
            self.forward = None if frame is self.forward else self.forward
            self.callee = None if frame is self.callee else self.callee
            if frame.f_code is nn.Parameter.__new__.__code__ and arg is not None:
                self.judged[id(arg)] = arg
                operands = cuts.recorded_operands("Parameter", [frame.f_locals["data"]], {})
                self._judge(nn.Parameter, operands, arg, Site(frame, self.base))
        elif event == "call" and (self.forward or inside_function()):
            self.forward = self.forward or frame
            if not self.callee and is_users(frame):
                self.callee, self.own = frame, _arguments(frame)
        elif event in ("call", "c_call") and not self.forward:
            self.nodes_before = nodes_made()
            caller = frame if event == "c_call" else frame.f_back or frame
            if is_users(caller):
                self.grad_modes[id(caller)] = torch.is_grad_enabled()
        elif event == "c_return" and not self.forward and (operation := cuts.opaque(arg)):
            # Its arguments cannot be seen. If it recorded a node, it counts as a Function.
            site = Site(frame, self.base)
            if nodes_made() == self.nodes_before and not (site.trusted or site.in_backward):
                self._note(operation, site)

    def _judge(self, func: Any, operands: list[Tensor], result: Any, site: Site) -> None:
        """Note the call if it is a cut."""
        caller = Site(self.forward.f_back, self.base) if self.forward else site
        recording = self.grad_modes.get(id(caller.user), True)
        if self.forward and recording:
            captured = [x for x in operands if id(x) not in self.own]
            if module_name(self.forward) == "torch.utils.checkpoint":
                self.roots += operands  # A reentrant one repeats this in backward, recorded.
            elif self.callee and cuts.cut_by(func, captured, result):
                self._note("closure", site)
            self.own.update({id(y): y for y in set(tensors_in(result)) - set(captured)})
        elif operation := cuts.cut_by(func, operands, result):
            if named := [name for name in site.library if name in cuts.NAMED_BY_CALLER]:
                self._note(named[-1], site)
            elif not recording and (self.forward or site.trusted):
                self._note("no_grad", caller)  # The line that calls the Function.
            elif not site.trusted:
                self._note(operation, site)

    def follow_memory(self, tensors: list[Tensor], site: Site, made_by: str = "") -> None:
        """Note the read of a tensor with no history, in the memory of one that has a history."""
        strangers = self._meet(tensors)
        if strangers and not (made_by or self.forward or site.trusted or site.only_prints()):
            self.unseen.append(Break.at(site.user, "unseen"))
        for x in tensors:
            with suppress(RuntimeError, ValueError):  # Sparse, batched and lazy ones have none.
                cut = self.shared.get(memory := x.untyped_storage())
                if x.requires_grad and memory not in self.shared:
                    cut = Break.at(site.user, made_by or "Variable")
                    self.shared[memory] = None if x.is_leaf else cut
                elif cut and x.is_leaf and id(x) not in self.judged:
                    self.judged[id(x)] = x
                    if made_by or site.trusted:
                        continue
                    if cut.operation == "alias":  # A write is blamed where it was made.
                        self.found[cut] = cut
                    elif not self.found:  # Only the read is seen. An earlier cut may explain it.
                        self.found[cut] = Break.at(site.user, "Variable") if site.frames else cut

    def _meet(self, tensors: list[Tensor]) -> bool:
        """Remember their memory, and say whether one with no history is new."""
        new = False
        for x in map(torch.func.debug_unwrap, tensors):
            with suppress(RuntimeError, ValueError):
                memory, constant = x.untyped_storage(), type(x) is Tensor and not x.requires_grad
                # NumPy's memory is not resizable. Values that went there were seen to leave.
                if memory not in self.known and memory.resizable():
                    new |= constant and is_variable(x)
                self.known.add(memory)
        return new

    def _note(self, operation: str, site: Site) -> None:
        # A view made under no_grad still says that it requires a gradient, but is cut already.
        if not site.only_prints() and Break.at(site.user, "no_grad") not in self.found.values():
            key = site.user.f_code, site.user.f_lasti
            self.found.setdefault(key, Break.at(site.user, operation))


def _arguments(frame: FrameType) -> WeakValueDictionary[int, Tensor]:
    """The tensors passed to a frame. Autograd does not see those in a list given to `forward`."""
    names, more, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *values.get(more or "", ())]
    seen = [x for x in given if isinstance(x, Tensor) or frame.f_code.co_name != "forward"]
    return WeakValueDictionary({id(x): x for x in tensors_in(seen)})

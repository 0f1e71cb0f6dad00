"""Finding the lines at which a tensor leaves the graph."""

import inspect
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from extautograd.boundary import is_variable
from extautograd.tools.graph import leaf_of, nodes, tensors_in
from extautograd.tools.source import is_internal, is_printing, place
from extautograd.tools.state import module_of, undisturbed

_OUTSIDE = "If outside code needs the values, wrap that code in external or finite_difference."
_REMEDIES = {
    ("detach", "detach_", "data", "requires_grad_"): f"Remove it. {_OUTSIDE}",
    ("numpy", "__array__", "tolist", "__dlpack__"): f"Use torch operations. {_OUTSIDE}",
    ("item", "__float__", "__int__", "__complex__"): (
        "A Python number has no history. Keep the tensor, and use torch's functions on it."
    ),
    ("tensor", "as_tensor", "asarray", "new_tensor"): (
        "This copies the values alone. Use torch.stack or torch.cat to join tensors, or .clone()."
    ),
    ("to", "type", "type_as", "long", "int", "short", "char", "byte"): (
        "Integers have no gradient. Stay in floating point, and round only for display."
    ),
    ("Parameter",): "A new Parameter starts a new graph. Use the tensor itself.",
    ("no_grad",): "Nothing is recorded here. Move it out of torch.no_grad or inference_mode.",
}
_REMEDY = {name: remedy for names, remedy in _REMEDIES.items() for name in names}
_APPLY = Function.apply.__code__


@dataclass(frozen=True)
class Break:
    """One place where a tensor left the graph."""

    filename: str
    lineno: int
    source: str
    operation: str
    remedy: str

    def __str__(self) -> str:
        where = f"{place(self.filename)}, line {self.lineno}"
        return f"{where}: {self.operation} cuts the graph\n    {self.source}\n    {self.remedy}"


class Breaks(list[Break]):
    """The breaks, in the order met. `unreached` names a module's parameters that are cut off."""

    def __init__(self, found: Sequence[Break], unreached: Sequence[str]) -> None:
        super().__init__(found)
        self.unreached = list(unreached)

    def __repr__(self) -> str:
        lines = [str(found) for found in self] or ["No tensor left the graph."]
        if self.unreached:
            lines.append(f"The output does not reach: {', '.join(self.unreached)}")
        return "\n".join(lines)


def find_breaks(fn: Callable[..., Any], *args: Any) -> Breaks:
    """Run `fn(*args)` once, and list each place where a tensor left the graph.

    Each has `.filename`, `.lineno`, `.source`, `.operation` and `.remedy`. Reading a shape,
    comparing, printing, and work inside a Function are not cuts. A cut that you meant is listed.
    If `fn` is a module, `.unreached` names the parameters that its output does not depend on.
    Otherwise, if no argument requires a gradient, all floating ones are followed.

    >>> (found,) = find_breaks(lambda x: x.sum() * x[0].item(), torch.ones(2, requires_grad=True))
    >>> found.operation
    'item'
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}. Pass fn, then its inputs.")
    module = module_of(fn)
    follow_all = module is None and not any(tensor.requires_grad for tensor in tensors_in(args))
    with undisturbed(fn):
        copies = [_own_copy(arg, follow_all) for arg in args]
        watcher = _Watcher(inspect.currentframe())
        with watcher, _watching_parameters(watcher):
            outputs = tensors_in(fn(*copies))
        reached = {id(leaf_of(node)) for node in nodes(outputs)}
    parameters = module.named_parameters() if module else ()
    unreached = [name for name, p in parameters if p.requires_grad and id(p) not in reached]
    return Breaks(list(watcher.found), unreached)


def _own_copy(arg: Any, follow: bool) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    wanted = is_variable(arg) and (follow or arg.requires_grad)
    return arg.detach().clone().requires_grad_(wanted).clone()  # Not a leaf: fn may work in place.


class _Watcher(TorchFunctionMode):
    """Sees every torch call, and notes those that take a recorded tensor and return none."""

    def __init__(self, base: FrameType | None) -> None:
        super().__init__()
        self.base = base
        self.found: dict[Break, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        recorded = [t for t in tensors_in((args, kwargs)) if t.requires_grad]
        if name in ("new_tensor", "to", "type_as"):  # One operand only lends its dtype and device.
            source = (args[1:], kwargs) if name == "new_tensor" else args[0]
            recorded = [t for t in tensors_in(source) if t.requires_grad]
        if not recorded:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):  # These would raise, and hide the cuts that follow.
            args = (args[0].detach(), *args[1:])
        result = func(*args, **kwargs)
        results = tensors_in(result)
        kept = any(t.grad_fn or (t.requires_grad and t is r) for t in results for r in recorded)
        if name in _REMEDY and not kept and not isinstance(result, str):  # x.type() is a string.
            self.note(name if torch.is_grad_enabled() or not results else "no_grad")
        elif not torch.is_grad_enabled() and not kept and any(map(is_variable, results)):
            uses_values = not (name.endswith("_like") or name.startswith("new_") or name == "grad")
            if uses_values:
                self.note("no_grad")
        return result

    def note(self, operation: str) -> None:
        stack, frame = [], inspect.currentframe()
        while frame is not None and frame is not self.base:
            stack.append(frame)
            frame = frame.f_back
        if any(frame.f_code is _APPLY for frame in stack):
            return
        user = next((frame for frame in stack if not is_internal(frame)), self.base)
        if user is self.base:  # fn is torch's own, so the line is the one that passed it here.
            while user is not None and is_internal(user):
                user = user.f_back
        if user is None or is_printing(user) or _is_torchs_own(stack, user):
            return
        filename, lineno = user.f_code.co_filename, user.f_lineno
        source = linecache.getline(filename, lineno, user.f_globals).strip()
        shown = "numpy" if operation == "__array__" else operation.strip("_")
        self.found[Break(filename, lineno, source, shown, _REMEDY[operation])] = None


def _is_torchs_own(stack: Sequence[FrameType], user: FrameType) -> bool:
    """Whether a part of torch that manages gradients made the cut, and will make up for it."""
    between = stack[: stack.index(user)] if user in stack else stack
    parts = (
        "/torch/utils/checkpoint",
        "/torch/nn/utils/",
        "/torch/autograd/",
        "/torch/_functorch/",
    )
    return any(part in frame.f_code.co_filename for frame in between for part in parts)


@contextmanager
def _watching_parameters(watcher: _Watcher) -> Iterator[None]:
    """`nn.Parameter(tensor)` makes no call that a mode can see, so its constructor is wrapped."""
    original = vars(nn.Parameter)["__new__"]

    def new(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        if data is not None and data.requires_grad:
            watcher.note("Parameter")
        return original(cls, data, requires_grad)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Parameter.__new__ = original  # type: ignore[method-assign]

"""Which torch calls cut the graph, and the remedy for each.

A call cuts if it takes a tensor that requires a gradient, and passes its values on with no record.
"""

import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from extautograd.core.arrays import is_variable
from extautograd.core.stored import Stored
from extautograd.core.torch_private import lacks_backward
from extautograd.tools.graph import tensors_in
from extautograd.tools.source import place

_SAMPLERS = ("normal", "bernoulli", "poisson", "multinomial")  # Some record a slope of zero.
# Python functions of torch's whose own name says more than that of the call inside them.
NAMED_BY_CALLER = ("sample", "load_state_dict", "vector_to_parameters")
_OUTSIDE = "If outside code needs the values, wrap that code in external or finite_difference."
_REMEDIES = {
    ("detach", "detach_", "data", "requires_grad_"): f"Remove it. {_OUTSIDE}",
    ("numpy", "__array__", "tolist", "__dlpack__", "_to_dlpack", "data_ptr", "untyped_storage"): (
        f"Use torch operations. {_OUTSIDE}"
    ),
    ("item", "__float__", "__int__", "__complex__"): (
        "A Python number has no history. Keep the tensor, and use torch's functions, not math's."
    ),
    ("__format__", "__repr__"): f"Text has no history, which matters if it is read. {_OUTSIDE}",
    ("tensor", "as_tensor", "asarray", "new_tensor", "new"): (
        "This copies the values alone. Use torch.stack or torch.cat to join tensors, or .clone()."
    ),
    ("to", "type", "type_as", "long", "int", "short", "char", "byte", "__setitem__"): (
        "Integers have no gradient. Stay in floating point, and round only for display."
    ),
    ("sample", *_SAMPLERS): (
        "A draw has no gradient. Use a distribution's rsample(), or differentiate its log_prob()."
    ),
    ("load_state_dict", "vector_to_parameters"): (
        "This copies the values alone. Run the module by torch.func.functional_call."
    ),
    ("alias",): "The original gets the values alone. Write into it directly, or into a clone.",
    ("closure",): (
        "Inside a Function or a wrapped function, only the arguments get gradients. Pass the "
        "tensor as an argument."
    ),
    ("operator",): "Give it a backward, by torch.library.register_autograd or in a Function.",
    ("compiled", "unseen"): (
        "If that code gets a tensor that needs a gradient, call it from a Function's forward."
    ),
    ("grad",): "To differentiate a gradient, pass create_graph=True.",
    ("Parameter", "Variable"): "This starts a new graph. Use the tensor itself.",
    ("no_grad",): "Nothing is recorded here. Move it out of torch.no_grad or inference_mode.",
    ("unreached",): (
        "No cut was seen. It may be unused, only compared, or read in another thread."
    ),
}
_REMEDY = {name: remedy for names, remedy in _REMEDIES.items() for name in names}
_OTHER = "torch records no derivative for this. Build the result by arithmetic on the tensor."
_DESCRIPTIONS = {
    "alias": "writing through .data or detach() cuts the graph",
    "Variable": "Variable, or another alias that has no history, cuts the graph",
    "closure": "reading a tensor that is not an argument cuts the graph",
    "operator": "an operator with no backward cuts the graph",
    "compiled": "compiled code, which cannot be seen into, recorded nothing and may cut the graph",
    "unseen": "a tensor with no history came from code that cannot be seen into, and may be cut",
    "unreached": "a tensor that needs a gradient gets none",
}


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
        return cls(filename, lineno, source, shown, _REMEDY.get(operation, _OTHER))

    def __str__(self) -> str:
        what = _DESCRIPTIONS.get(self.operation, f"{self.operation} cuts the graph")
        where = f"{place(self.filename)}, line {self.lineno}"
        return f"{where}: {what}\n    {self.source}\n    {self.remedy}"


def name_of(func: Any) -> str:
    """An attribute's name has a dot before it, except `data`, the one that passes values on."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = "." + getattr(func.__self__, "__name__", "")
    return "data" if name == ".data" else name


def opaque(builtin: Any) -> str | None:
    """The operation to blame if this C function takes a tensor's values, unseen by a mode."""
    if builtin is torch.to_dlpack:
        return "_to_dlpack"
    # pybind11 writes the types of a function's arguments into the first line of its docstring.
    takes_tensors = "torch.Tensor" in (builtin.__doc__ or "").partition("->")[0]
    is_torchs = str(builtin.__module__).partition(".")[0] == "torch"
    return "compiled" if takes_tensors and not is_torchs else None


def recorded_operands(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that require a gradient, less any that only lend a shape, dtype or device."""
    if name.startswith("."):
        return []
    if name.startswith("new") or name.endswith("_like") or (name == "data" and len(args) > 1):
        args = args[1:]
    elif name == "to" or name.endswith("_as"):
        args, kwargs = args[:1], None
    return [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]


def cut_by(func: Any, operands: Sequence[Tensor], result: Any) -> str | None:
    """The operation to blame, if `func` gave `result` and left no record of `operands`."""
    if not operands:
        return None
    name, results = name_of(func), tensors_in(result)
    returned = [x for x in operands if any(x is y for y in results)]
    if name in (*_SAMPLERS, "data"):
        return name
    if not torch.is_grad_enabled() and any(map(is_variable, results)):
        # Changing a leaf in place is how weights are updated, and .contiguous() may do nothing.
        edited = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if sum(x.is_leaf or not edited for x in returned) < len(operands):
            return "no_grad"
    if hasattr(func, "op") and not str(func).startswith("aten."):  # An extension's, in torch.ops.
        stubs = [y for y in results if y.grad_fn and "NotImplemented" in y.grad_fn.name()]
        unregistered = lacks_backward("::".join(str(func).split(".")[:2]))
        if stubs or not results or (unregistered and any(map(is_variable, results))):
            return "operator"
    if any(not y.is_leaf for y in results) or any(x.requires_grad for x in returned):
        return None
    known = name in _REMEDY and not (name == "type" and isinstance(result, str))
    return name if known or any(map(is_variable, results)) else None

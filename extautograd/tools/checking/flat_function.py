"""The function under test, as a map from one real vector `x` to another, `y`.

Every call gets fresh copies, so a function that writes into its input, or whose backward runs only
once, spoils nothing. Hooks record what the backward of each Function was sent and what it returned.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import is_variable, to_array
from extautograd.core.call import name_of_position
from extautograd.core.flat import Flattening
from extautograd.tools.graph import is_custom, nodes, tensors_in

Copier = Callable[[Tensor], Tensor]
# Terms that cancel leave up to this many times eps of their size in a result that should be 0.
ZERO_ROUNDINGS = 100
# Two routes to one result may differ by this share, as when a float64 function uses float32 inside.
SAME_SHARE = 1e-4
NEARBY = 0.9  # This times x is a second point: clearly another, and likely in fn's domain.


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """One float64 vector on the CPU, a copy. A complex number takes two entries."""
    arrays = [to_array(tensor.detach().to_dense()) for tensor in tensors]
    return torch.from_numpy(Flattening(arrays).flatten(arrays)[0])


def unflat(vector: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `flat`: contiguous copies with the shapes, dtypes and devices of `likes`."""
    arrays = Flattening(likes).unflatten(vector.numpy()[None])
    return [torch.from_numpy(a.copy()).to(like) for a, like in zip(arrays, likes, strict=True)]


def contiguous_copy(tensor: Tensor) -> Tensor:
    dense = tensor.layout == torch.strided
    return tensor.clone(memory_format=torch.contiguous_format) if dense else tensor


class FlatFunction:
    """`fn` at `args`, varied in the arguments at `positions`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        positions: Sequence[int],
        names: Sequence[str] = (),
    ) -> None:
        self.fn, self.positions = fn, positions
        self.args = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
        forward = getattr(fn, "forward", fn)
        self.names = list(names) or [name_of_position(forward, i) for i in positions]
        self.inputs = [self.args[i] for i in positions]  # The tensors that vary,
        self.x = flat(self.inputs)  # and their values as one vector.
        self.columns = Flattening(self.inputs).columns  # The slice of x that each input takes.
        self.outputs = [y.detach().clone() for y in self.record().outputs]  # The floating ones,
        self.y = flat(self.outputs)  # and their values as one vector.
        self.cancelled = 0.0  # The size of terms that may have cancelled within each output.
        count = len(self.outputs)
        self.output_names = [f"outputs[{i}]" for i in range(count)] if count != 1 else ["output"]
        self.eps = max(torch.finfo(t.dtype).eps for t in (*self.inputs, *self.outputs))
        self.same_share = max(SAME_SHARE, self.eps**0.5)

    def call(self, *inputs: Tensor) -> list[Tensor]:
        """The floating outputs, with these tensors as the arguments that vary."""
        args = [arg.clone() if isinstance(arg, Tensor) else arg for arg in self.args]
        for position, tensor in zip(self.positions, inputs, strict=True):
            args[position] = tensor
        result = self.fn(*args)
        if isinstance(result, float | np.floating | np.ndarray):  # It has left torch altogether.
            result = torch.tensor(np.asarray(result))
        return [y for y in tensors_in(result) if is_variable(y)]

    def record(self, x: Tensor | None = None, copy: Copier = contiguous_copy) -> "ForwardPass":
        return ForwardPass(self, self.x if x is None else x, copy)

    def value(self, x: Tensor) -> Tensor:
        # Recorded, since fn may itself take a gradient, as the test of second derivatives does.
        return flat(self.record(x).outputs)

    def gradient(self, grad_y: Tensor) -> Tensor:
        """What backward returns when `grad_y` comes in."""
        return self.record().backward(grad_y)

    def gradient_scale(self) -> float:
        """A rough size for the terms of a gradient, known even where they cancel."""
        return (self.y.abs().max() / self.x.abs().max().clamp(min=1)).item()

    def input_name(self, index: int) -> str:
        return Flattening(self.inputs).element(self.names, index)

    def output_name(self, index: int) -> str:
        return Flattening(self.outputs).element(self.output_names, index)


class ForwardPass:
    """One recorded call, and what its backward was seen to do."""

    def __init__(self, function: FlatFunction, x: Tensor, copy: Copier) -> None:
        self.leaves = [leaf.requires_grad_() for leaf in unflat(x, function.inputs)]
        self.inputs = [copy(leaf) for leaf in self.leaves]  # Not leaves, so fn may work in place.
        self.input_nodes = [tensor.grad_fn for tensor in self.inputs]  # From before the call.
        self.outputs = function.call(*self.inputs)
        self.reached: list[bool] = []  # For each input, whether backward gave it a gradient.
        self.returned_none: list[str] = []  # The nodes that did so where a gradient was needed.
        # The nodes that wrote into their incoming gradient, with its values before and after.
        self.overwrote: list[tuple[str, Tensor, Tensor]] = []
        self.calls: list[tuple[Any, Any, Any]] = []  # Each node, what it was sent, and its results.

    def backward(self, grad_y: Tensor, copy: Copier = contiguous_copy) -> Tensor:
        """The flat gradient. Each Function gets its incoming gradient as `copy` lays it out."""
        custom = filter(is_custom, nodes(self.outputs))
        hooks = [hook for node in custom for hook in self._watch(node, copy)]
        try:
            found = vjp(self.outputs, self.leaves, unflat(grad_y, self.outputs), create_graph=False)
        finally:
            for hook in hooks:
                hook.remove()
        self.reached = [grad is not None for grad in found]
        return flat(zeros_for_none(found, self.leaves))

    def _watch(self, node: Any, copy: Copier) -> list[Any]:
        name, needed = node.name(), [parent is not None for parent, _ in node.next_functions]
        sent: list[tuple[Tensor, Tensor]] = []  # Each incoming gradient, and its first values.

        def before(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
            copies = tuple(None if grad is None else copy(grad) for grad in grads)
            sent.extend((grad, flat([grad])) for grad in copies if grad is not None)
            return copies

        def after(results: Sequence[Tensor | None], grads: Any) -> None:
            self.calls.append((node, grads, results))
            if any(need and result is None for need, result in zip(needed, results, strict=True)):
                self.returned_none.append(name)
            for grad, old in sent:
                if not torch.equal(old.nan_to_num(), (new := flat([grad])).nan_to_num()):
                    self.overwrote.append((name, old, new))

        return [node.register_prehook(before), node.register_hook(after)]


def vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    """Gradients, with None for an input that no output reaches. Leaves every `.grad` alone."""
    pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    ys, sent = zip(*pairs, strict=True)
    # Retained, since fn may use a tensor whose graph belongs to the caller.
    return torch.autograd.grad(
        ys, inputs, sent, retain_graph=True, create_graph=create_graph, allow_unused=True
    )


def zeros_for_none(found: Sequence[Tensor | None], likes: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(x) if d is None else d for d, x in zip(found, likes, strict=True)]

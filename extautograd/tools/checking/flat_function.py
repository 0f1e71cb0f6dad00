"""The function under test, as a map from one real vector `x` to another, `y`.

Every call gets fresh copies, so a function that writes into its input, or whose backward runs only
once, spoils nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import is_variable, to_array
from extautograd.core.call import argument_names, bind, flatten_call
from extautograd.core.flat import Flattening
from extautograd.tools.graph import is_custom, nodes, tensors_in, vjp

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


def random_entries(*shape: int, seed: int) -> Tensor:
    """Random numbers of size 0.5 to 1 and either sign, so that none hides its element."""
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.where(uniform < 0.5, uniform - 1, uniform)


def contiguous_copy(tensor: Tensor) -> Tensor:
    dense = tensor.layout == torch.strided
    return tensor.clone(memory_format=torch.contiguous_format) if dense else tensor


def zeros_for_none(found: Sequence[Tensor | None], likes: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(x) if d is None else d for d, x in zip(found, likes, strict=True)]


def flatten_function(fn: Any, args: Sequence[Any]) -> "FlatFunction":
    """`fn` as a function of the tensors that require a gradient, or else of all finite ones."""
    tensors, form = flatten_call(args, {})
    floating = [x for x in tensors_in(args) if is_variable(x) and x.numel()]
    finite = [x for x in floating if not x.isinf().any()]  # Infinities mark a mask.
    chosen = set([x for x in floating if x.requires_grad] or finite or floating)
    if not chosen or not chosen <= set(tensors):
        raise ValueError(
            "check needs real or complex tensors with elements, as arguments or in plain dicts, "
            "lists, tuples or dataclasses."
        )
    varied = [i for i, x in enumerate(tensors) if x in chosen]
    tensors = [x.detach() for x in tensors]

    def call(*inputs: Tensor) -> Any:
        given = dict(zip(varied, inputs, strict=True))
        copies = [given[i] if i in given else x.clone() for i, x in enumerate(tensors)]
        return bind(fn, form)(*copies)

    names = [argument_names(getattr(fn, "forward", fn), form, form.paths[i])[0] for i in varied]
    try:
        return FlatFunction(call, [tensors[i] for i in varied], names)
    except TypeError as error:
        if len(args) == 1 and type(args[0]) is tuple:  # As gradcheck takes its inputs.
            raise TypeError(f"{error}\nCall check(fn, x, y), not check(fn, (x, y)).") from error
        raise


class FlatFunction:
    """`fn` at the tensors `inputs`, which messages call `names`."""

    def __init__(self, fn: Callable[..., Any], inputs: list[Tensor], names: list[str]) -> None:
        self.fn, self.inputs, self.names, self.x = fn, inputs, names, flat(inputs)
        self.columns = Flattening(inputs).columns  # The slice of x that each input takes.
        self.scales = torch.cat([_scales(tensor) for tensor in inputs])
        self.outputs = [y.detach().clone() for y in ForwardPass(self).outputs]
        self.y, count = flat(self.outputs), len(self.outputs)
        self.output_names = [f"outputs[{i}]" for i in range(count)] if count != 1 else ["output"]
        self.eps = max(torch.finfo(t.dtype).eps for t in (*inputs, *self.outputs))
        self.cancelled = 0.0  # The size of terms that may have cancelled within each output.
        # One random move of x, and one random incoming gradient.
        self.direction = random_entries(len(self.x), seed=3) * self.scales
        self.grad_y = random_entries(len(self.y), seed=4)

    def like(self, fn: Callable[..., Any]) -> "FlatFunction":
        """Another function of the same inputs."""
        return FlatFunction(fn, self.inputs, self.names)

    def call(self, *inputs: Tensor) -> list[Tensor]:
        """The floating outputs."""
        result = self.fn(*inputs)
        if isinstance(result, float | np.floating | np.ndarray):  # It has left torch altogether.
            result = torch.tensor(np.asarray(result))
        return [y for y in tensors_in(result) if is_variable(y)]

    def change(self, move: Tensor) -> Tensor:
        """How y changes when x moves. Recorded, since fn may itself take a gradient."""
        try:
            return flat(ForwardPass(self, self.x + move).outputs) - self.y
        except Exception:  # Outside fn's domain, where another step may not be.
            return self.y * torch.nan

    @cached_property
    def nearby(self) -> Tensor:
        """A second point, if fn accepts it."""
        return self.x * NEARBY if self.change(self.x * (NEARBY - 1)).isfinite().all() else self.x

    def gradient(self, grad_y: Tensor | None = None) -> Tensor:
        """What backward returns when `grad_y` comes in."""
        return ForwardPass(self).backward(grad_y)

    def gradient_scale(self) -> float:
        """A rough size for the terms of a gradient, known even where they cancel."""
        return (self.y.abs().max() / self.x.abs().max().clamp(min=1)).item()

    def misses(self, want: Tensor, got: Tensor, share: float = SAME_SHARE) -> Iterator[str]:
        """The worst entry, if `got` is not `want`. That is `self.y`, or else a gradient."""
        # A result that is all round-off, such as the gradient of a softmax's sum, proves nothing.
        zero = 0 if want is self.y else ZERO_ROUNDINGS * self.eps * self.gradient_scale()
        gaps = (got - want).abs().nan_to_num(torch.inf)
        if gaps[i := int(gaps.argmax())] > max(share, self.eps**0.5) * want.abs().max() + zero:
            what = (
                self.output_name(i) if want is self.y else f"the gradient of {self.input_name(i)}"
            )
            yield f"{what} should be {want[i]:.4g}, and is {got[i] + 0:.4g}."

    def input_name(self, index: int) -> str:
        return Flattening(self.inputs).element(self.names, index)

    def output_name(self, index: int) -> str:
        return Flattening(self.outputs).element(self.output_names, index)


class ForwardPass:
    """One recorded call, whose inputs are laid out by `copy`."""

    def __init__(
        self, f: FlatFunction, x: Tensor | None = None, copy: Copier = contiguous_copy
    ) -> None:
        self.function = f
        self.leaves = [leaf.requires_grad_() for leaf in unflat(f.x if x is None else x, f.inputs)]
        self.outputs = f.call(*map(copy, self.leaves))  # Not leaves, so fn may work in place.

    def backward(self, grad_y: Tensor | None = None, copy: Copier = contiguous_copy) -> Tensor:
        """The flat gradient. Each Function gets its incoming gradient as `copy` lays it out."""

        def send(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
            return tuple(None if grad is None else copy(grad) for grad in grads)

        grads = unflat(self.function.grad_y if grad_y is None else grad_y, self.outputs)
        with ExitStack() as hooks:
            for node in filter(is_custom, nodes(self.outputs)):
                hooks.enter_context(node.register_prehook(send))
            return flat(zeros_for_none(vjp(self.outputs, self.leaves, grads, False), self.leaves))


def _scales(tensor: Tensor) -> Tensor:
    """The scale on which to move each entry: its own size, or for a zero, its tensor's."""
    size = flat([tensor.abs()]).repeat_interleave(1 + tensor.is_complex())
    usable = size > torch.finfo(tensor.dtype).tiny
    return torch.where(usable, size, size[usable].median() if usable.any() else 1.0)

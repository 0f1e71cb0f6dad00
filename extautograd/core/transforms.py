"""What a Function needs to stay right under `torch.func`, forward mode and `create_graph`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from extautograd.core.structure import map_tensors
from extautograd.core.torch_private import enable_forward_mode, may_be_differentiated, uncompiled

Vector = Sequence[Any]  # A tensor or None for each input, or for each output.


def batch_first(info: Any, in_dims: Sequence[int | None], *tensors: Tensor) -> list[Tensor]:
    """For a vmap rule: each tensor with the mapped axis in front, repeated if it had none."""
    return [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims, strict=True)
    ]


def map_samples(
    apply: Callable[..., Any], info: Any, in_dims: Vector, args: Vector, join: bool = False
) -> tuple[Any, int]:
    """The vmap rule of outside code: one call a sample, or one for all if it takes a batch.

    To `join` is to merge the mapped axis with the first axis of each tensor.
    """
    pairs, count = list(zip(args, in_dims, strict=True)), info.batch_size
    if count == 0:
        raise ValueError(
            "vmap got no samples, and only a call can tell the shape of outside code's result. "
            "Skip empty batches."
        )
    if join:
        joined = [
            batch_first(info, [d], a)[0].flatten(0, 1) if torch.is_tensor(a) else a
            for a, d in pairs
        ]
        return map_tensors(lambda y: y.unflatten(0, (count, len(y) // count)), apply(*joined)), 0
    results = [
        apply(*(a.select(d, i) if isinstance(d, int) else a for a, d in pairs))
        for i in range(count)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(None if r[0] is None else torch.stack(r) for r in zip(*results, strict=True)), 0


@contextmanager
def differentiable_jvp(ctx: Any) -> Iterator[list[Tensor]]:
    """Give a `jvp` its saved tensors, and let an outer forward mode see its arithmetic.

    torch turns forward mode off inside `jvp`, for outer transforms too, so `jacfwd(jacfwd(f))`
    would silently be zero. This turns it back on, and takes off the tangents that `jvp` itself
    is there to handle.
    """
    saved = ctx.saved_tensors
    with enable_forward_mode(), full_precision(saved[0]):
        yield [forward_ad.unpack_dual(tensor).primal for tensor in saved]


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off, or a rule's matrix products would silently run in half precision."""
    kind = like.device.type
    on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if on else nullcontext()


@dataclass(slots=True)
class Rule:
    """A derivative that is computed outside torch: `compute(directions, point) -> derivatives`.

    `directions` are gradients or tangents, and `point` has the tensors that it depends on besides.
    """

    compute: Callable[[Vector, Vector], Vector]
    name: str
    stacks: bool = False  # Whether `compute` takes directions with extra leading axes.
    advice: str = (
        "its first is computed outside torch. Write a Function whose backward uses torch "
        "operations, as lesson 02 does, or wrap the code in external with hvp=."
    )
    joins = False  # Whether it takes a batch of points.

    @uncompiled
    def __call__(self, directions: Vector, point: Vector) -> Any:
        if not may_be_differentiated():
            return self.compute(directions, point)  # Spared a second Function.
        return RuleFunction.apply(self, [len(point), len(directions)], *point, *directions)

    def run(self, point: Vector, directions: Vector) -> Vector:
        return self.compute(directions, point)


class RuleFunction(Function):
    """Runs a rule on plain tensors, and refuses to be differentiated.

    Under `torch.func`, `backward` and `jvp` get wrapped tensors that NumPy cannot read, and only
    a Function's `forward` gets them unwrapped. This one takes the point as well as the
    directions, so every second derivative meets its refusal. `once_differentiable` watches the
    directions alone, and lets a Hessian through as zero.
    """

    @staticmethod
    def forward(rule: Any, sizes: list[int], *tensors: Any) -> Vector:
        return tuple(rule.run(*grouped(tensors, sizes)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        rule = inputs[0]
        ctx.refusal = f"{rule.name} has no second derivative, and this needs one: {rule.advice}"

    @staticmethod
    def backward(ctx: Any, *directions: Any) -> Any:
        raise NotImplementedError(ctx.refusal)

    jvp = backward

    @classmethod
    def vmap(cls, info: Any, in_dims: Vector, rule: Any, sizes: list[int], *tensors: Any) -> Any:
        apply, dims, n = partial(cls.apply, rule, sizes), in_dims[2:], sizes[0]
        if any(dim is not None for dim in dims[:n]):
            return map_samples(apply, info, dims, tensors, rule.joins)
        if info.batch_size and not rule.stacks:  # One point and many directions, as in jacrev.
            return map_samples(apply, info, dims, tensors)
        pairs = zip(tensors[n:], dims[n:], strict=True)
        stacks = [v if v is None else batch_first(info, [dim], v)[0] for v, dim in pairs]
        if rule.stacks:
            return apply(*tensors[:n], *stacks), 0
        # The Jacobian of an empty tensor: run on zeros to learn the shapes, and keep nothing.
        results = apply(*tensors[:n], *map_tensors(lambda v: v.sum(0), stacks))
        return map_tensors(lambda y: y[None][:0], results), 0


def grouped(values: Vector, sizes: Sequence[int]) -> list[list[Any]]:
    """A Function's inputs, which stand side by side, in lists of these lengths."""
    rest = iter(values)
    return [list(islice(rest, size)) for size in sizes]

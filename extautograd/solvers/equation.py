"""The equations that `Implicit` differentiates: the user's, and the linear ones of its rules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from extautograd.core.torch_private import keeps_graph
from extautograd.core.transforms import map_samples
from extautograd.solvers import products
from extautograd.solvers.call import TorchCall, digest
from extautograd.solvers.residual_checks import Equations, require_double_backward


@dataclass
class Equation:
    """`residual(u, *x) = 0` for one call. Under vmap, all the samples share it."""

    call: TorchCall
    solve: Callable[..., Tensor]
    residual: Equations
    factorise: Callable[[Sequence[Tensor], Sequence[bool]], Any]  # `J` at `(u, *x)`, checked.
    batched: bool = False
    moving: Sequence[bool] = ()  # Which of `x` are being differentiated.
    jacobians: dict[bytes, Any] = field(default_factory=dict)
    twice_differentiable: set[int] = field(default_factory=set)  # Those of `(u, *x)` known to be.

    @contextmanager
    def linearised(self, moving: Sequence[bool], transpose: bool = False) -> Iterator[Any]:
        """The linear equation in `J`. Afterwards, frees `J`'s factors unless the graph is kept."""
        self.moving = moving
        yield LinearEquation(self, transpose)
        if not keeps_graph():
            self.jacobians.clear()


class LinearEquation:
    """`J v - b = 0`, or the same with `J^T`. Its inputs start with `b`, and end with `(u, *x)`."""

    def __init__(self, equation: Equation, transpose: bool) -> None:
        self.equation, self.transpose, self.batched = equation, transpose, equation.batched
        self.point = slice(-1 - len(equation.call.arguments.paths), None)

    def solve(self, b: Tensor, *inputs: Tensor) -> Tensor:
        if not b.numel():
            return b.clone()
        own, point = self.equation, [tensor.detach() for tensor in inputs[self.point]]
        if (jacobian := own.jacobians.get(key := digest(point))) is None:
            jacobian = own.jacobians[key] = own.factorise(point, own.moving)
        for i, moves in enumerate([True, *own.moving]):
            # Only forward mode and second derivatives ask for a solve with J itself.
            if moves and not self.transpose and i not in own.twice_differentiable:
                require_double_backward(
                    own.residual, point, i, jacobian.weights, own.call.name_in_point(i)
                )
                own.twice_differentiable.add(i)
        return jacobian.solve(b, self.transpose)

    def residual(self, v: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
        r, point = self.equation.residual, inputs[self.point]
        others = len(point) - 1
        if self.transpose:
            return products.vjp(r, point, [True] + [False] * others, v)[0] - b
        return products.jvp(r, point, [v, *[None] * others], like=v) - b

    @contextmanager
    def linearised(self, moving: Sequence[bool], transpose: bool = False) -> Iterator[Any]:
        """A linear equation is its own linearisation."""
        self.equation.moving = moving[self.point][1:]
        yield LinearEquation(self.equation, self.transpose != transpose)


def map_equation(apply: Any, info: Any, in_dims: Any, equation: Any, *x: Tensor) -> tuple[Any, int]:
    """The vmap rule: one solve of a longer batch if that is right, and else one for each sample.

    An input that the samples share has no batch axis to join, and shapes cannot tell which do.
    So the longer batch must also solve each sample's own equation.
    """
    dims = in_dims[1:]
    one_point = isinstance(equation, LinearEquation) and set(dims[equation.point]) == {None}
    if equation.batched and not one_point:  # One point has one factorisation, as in jacrev.
        with suppress(Exception):  # If the cause is another, the loop meets it again.
            u, _ = map_samples(apply, info, in_dims, (equation, *x), join=True)
            joined, _ = map_samples(equation.residual, info, (0, *dims), (u, *x), join=True)
            own = torch.vmap(equation.residual, (0, *dims))(u, *x)
            if own.abs().max() <= 10 * joined.abs().max():  # Both are rounding, if all is well.
                return u, 0
    return map_samples(apply, info, in_dims, (equation, *x))

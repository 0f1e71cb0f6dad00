"""Products with the Jacobian of a torch function, which can be differentiated in turn.

`torch.func` is used only inside its own transforms. Elsewhere plain autograd serves, since it also
takes sparse tensors and Functions that have no `setup_context`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import to_array, to_derivative
from extautograd.core.torch_private import transforms_active


def vjp(
    f: Callable[..., Tensor], x: Sequence[Tensor], moving: Sequence[bool], grad: Tensor
) -> list[Any]:
    """`(df/dx)^T grad` for each `x` that is moving, and None for the others."""
    places = [i for i in range(len(x)) if moving[i]]

    def of_moving(*values: Tensor) -> Tensor:
        given = dict(zip(places, values, strict=True))
        return f(*(given.get(i, tensor) for i, tensor in enumerate(x)))

    recorded = torch.is_grad_enabled() and any(t.requires_grad for t in (grad, *x))
    if transforms_active():
        results = torch.func.vjp(of_moving, *(x[i] for i in places))[1](grad)
    else:
        with torch.enable_grad():
            # Clones, so that this is a partial derivative even where one x was made from another.
            clones = [x[i].clone().requires_grad_() for i in places]
            y = of_moving(*clones)
        results = gradients(y, clones, grad, create_graph=recorded)
    if recorded:
        # Where f has no double backward, the results have silently lost their graph. This zero
        # leads a second derivative back to the solve that made `grad`, which then refuses it.
        zero = grad.flatten()[:0].sum().real
        results = [result + zero.to(result) for result in results]
    found = dict(zip(places, results, strict=True))
    return [found.get(i) for i in range(len(x))]


def jvp(
    f: Callable[..., Tensor], x: Sequence[Tensor], dx: Sequence[Tensor | None], like: Tensor
) -> Tensor:
    """`(df/dx) dx`, a tensor `like` this one. Forward mode cannot nest, so it is a vjp of a vjp."""
    moving = [tangent is not None for tangent in dx]

    def paired(grad: Tensor, *x_and_dx: Tensor) -> Tensor:
        """`grad . (df/dx) dx`, whose gradient in `grad` is the result."""
        grad_x = [g for g in vjp(f, x_and_dx[: len(x)], moving, grad) if g is not None]
        pairs = zip(grad_x, x_and_dx[len(x) :], strict=True)
        return torch.stack([(g.conj() * t).sum().real.to(one) for g, t in pairs]).sum()

    one = like.real.new_ones(())
    inputs = [torch.zeros_like(like), *x, *(t for t in dx if t is not None)]
    return vjp(paired, inputs, [i == 0 for i in range(len(inputs))], one)[0]


def gradients(y: Tensor, x: Sequence[Tensor], grad: Tensor, **options: bool) -> Sequence[Tensor]:
    """`torch.autograd.grad`, with zeros where `y` does not depend on `x`."""
    found = (
        torch.autograd.grad(y, x, grad, allow_unused=True, **options)
        if y.requires_grad
        else [None] * len(x)
    )
    return [torch.zeros_like(t) if g is None else g for t, g in zip(x, found, strict=True)]


class Linearisation:
    """The graph of `f(u, *x)`, recorded once. A product with `df/du` is a walk back through it."""

    def __init__(self, f: Callable[..., Tensor], u: Tensor, *x: Tensor) -> None:
        with torch.enable_grad():
            self.u = u.detach().requires_grad_()
            self.r = f(self.u, *x)

    def product(self, v: np.ndarray, transpose: bool) -> np.ndarray:
        end, start = (self.r, self.u) if transpose else self._backward_graph
        return to_array(gradients(end, [start], self.tensor(v), retain_graph=True)[0]).ravel()

    def tensor(self, v: np.ndarray) -> Tensor:
        return to_derivative(v.reshape(self.u.shape), self.u)

    @cached_property
    def _backward_graph(self) -> tuple[Tensor, Tensor]:
        """`J^T grad` and `grad`. A walk back from one to the other multiplies by `J`."""
        grad = torch.zeros_like(self.r, requires_grad=True)
        return gradients(self.r, [self.u], grad, create_graph=True)[0], grad

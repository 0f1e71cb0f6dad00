"""Your first Function."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import Function

from extautograd.course.hints import IGNORED, Wrong, draw, expect, pulled_back


def cube(answer: type[Function]) -> None:
    x, grad = draw(2, 3), draw(2, 3)
    expect("The output", answer.apply(x), x**3)
    (got,) = pulled_back(answer.apply, grad, x)
    expect("grad_x", got, 3 * x**2 * grad, {IGNORED: 3 * x**2})
    _expect_second(answer.apply, lambda x: x**3, x, grad)


def matmul(answer: type[Function]) -> None:
    a, b, grad = draw(2, 3), draw(3, 4), draw(2, 4)
    expect("The output", answer.apply(a, b), a @ b)
    try:
        grad_a, grad_b = pulled_back(answer.apply, grad, a, b)
    except RuntimeError as error:
        if "shape" not in str(error) and "size" not in str(error):
            raise
        raise Wrong(
            "The shapes do not fit. Here a is 2 x 3, b is 3 x 4 and grad_y is 2 x 4. "
            "Each gradient has its input's shape, and they go back in the order of the inputs."
        ) from error
    expect("grad_a", grad_a, grad @ b.T, {IGNORED: torch.ones_like(grad) @ b.T})
    expect("grad_b", grad_b, a.T @ grad, {IGNORED: a.T @ torch.ones_like(grad)})


def reciprocal(answer: type[Function]) -> None:
    z, grad = draw(2, 3, dtype=torch.complex128), draw(2, 3, dtype=torch.complex128)
    expect("The output", answer.apply(z), 1 / z)
    slope = -1 / z**2
    mistakes = {
        "The conjugate is missing: a gradient is multiplied by the slope's conjugate.": grad
        * slope,
        "Conjugate the slope alone, not the incoming gradient.": (grad * slope).conj(),
        "Conjugate the slope, not the incoming gradient.": grad.conj() * slope,
        IGNORED: slope.conj(),
    }
    expect("grad_z", pulled_back(answer.apply, grad, z)[0], grad * slope.conj(), mistakes)
    _expect_second(answer.apply, torch.reciprocal, z, grad)


def _expect_second(
    f: Callable[..., Tensor], truth: Callable[..., Tensor], x: Tensor, grad: Tensor
) -> None:
    x = x.clone().requires_grad_()
    got, want = (torch.autograd.grad(g(x), x, grad, create_graph=True)[0] for g in (f, truth))
    if not got.requires_grad:
        raise Wrong(
            "The first derivative is right, but the second is lost. Save the input, or the very "
            "tensor that you return, and compute the slope in backward with torch operations."
        )
    got, want = (torch.autograd.grad(slope, x, grad)[0] for slope in (got, want))
    expect("The second derivative", got, want)

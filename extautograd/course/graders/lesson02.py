"""Your first Function."""

import torch
from torch.autograd import Function

from extautograd.course.hints import Wrong, draw, expect, expect_derivatives


def cube(answer: type[Function]) -> None:
    x = draw(2, 3)
    expect("The output", answer.apply(x), x**3)
    expect_derivatives(answer.apply, x, order=2)


def matmul(answer: type[Function]) -> None:
    a, b = draw(2, 3), draw(3, 4)
    expect("The output", answer.apply(a, b), a @ b)
    try:
        expect_derivatives(lambda a, b: answer.apply(a, b), a, b)
    except RuntimeError as error:
        if "shape" not in str(error) and "size" not in str(error):
            raise
        raise Wrong(
            "The shapes do not fit. Here a is 2 x 3, b is 3 x 4 and grad_y is 2 x 4, "
            "and each gradient has its input's shape."
        ) from error


def reciprocal(answer: type[Function]) -> None:
    z = draw(2, 3, dtype=torch.complex128)
    expect("The output", answer.apply(z), 1 / z)
    expect_derivatives(answer.apply, z, order=2)

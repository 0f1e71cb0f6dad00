"""Through an eigensolver."""

from collections.abc import Callable

import torch
from torch import Tensor

from extautograd.course.hints import IGNORED, draw, expect, pulled_back


def singular_values(answer: Callable[..., Tensor]) -> None:
    a, grad = draw(5, 3), draw(3)
    u, _, vh = torch.linalg.svd(a, full_matrices=False)
    (want,) = pulled_back(torch.linalg.svdvals, grad, a)
    mistakes = {
        IGNORED: u @ vh,
        "That is the transpose. grad_A has the shape of A.": want.T,
        "Vh is already transposed: its rows are the right singular vectors.": u * grad @ vh.T,
    }
    expect("grad_A", answer(grad.clone(), u, vh), want, mistakes)


def growth_rate(answer: Callable[..., Tensor]) -> None:
    a, grad = draw(4, 4).abs(), draw()  # Positive entries make the top eigenpair real.

    def top(matrix: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eig(matrix)
        return values.real.max(), vectors.real[:, values.real.argmax()]

    v, w = 2 * top(a)[1].abs(), 3 * top(a.T)[1].abs()
    lengths = w.norm() * v.norm()
    (want,) = pulled_back(lambda matrix: top(matrix)[0], grad, a)
    mistakes = {
        IGNORED: want / grad,
        "That is the transpose. In w dA v, the row of dA goes with w.": want.T,
        "The vectors come at any scale. Divide by their dot product.": grad * w.outer(v),
        "Divide by the dot product of w and v, not by their lengths.": grad * w.outer(v) / lengths,
        "v with itself serves a symmetric matrix only. Use w too.": grad * v.outer(v) / v.dot(v),
    }
    expect("grad_A", answer(grad.clone(), w, v), want, mistakes)

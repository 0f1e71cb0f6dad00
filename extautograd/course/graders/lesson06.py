"""Functions in C++."""

import torch

from extautograd.course.cpp_answers import compiled
from extautograd.course.hints import Wrong, draw, expect, expect_derivatives


def power(answer: str) -> None:
    f = compiled(answer, "power")
    x = (draw(2, 3).abs() + 0.5).requires_grad_()
    y = f(x, 2.5)
    expect("The output", y, x**2.5)
    if y.grad_fn is None or "CppNode" not in y.grad_fn.name():
        raise Wrong("The output has no node of yours. Call the Function through apply.")
    try:
        expect_derivatives(lambda x: f(x, 2.5), x, order=2)
        expect_derivatives(lambda x: f(x, -1.0), x)
    except Wrong as error:
        if "number of gradients" not in str(error):
            raise
        raise Wrong(
            "backward returns one entry for each argument of forward. For n, that is at::Tensor()."
        ) from error


def node(answer: str) -> None:
    f = compiled(answer, "add_scaled")
    a, b = draw(2, 3).requires_grad_(), draw(2, 3).requires_grad_()
    y = f(a, b, 2.5)
    expect("The output", y, a + 2.5 * b)
    if y.grad_fn is None:
        raise Wrong("The output does not point to the node. That is what set_history does.")
    if "AddScaledBackward" not in y.grad_fn.name():
        raise Wrong(f"The output's node is {y.grad_fn.name()}, and not your AddScaledBackward.")
    if (edges := len(y.grad_fn.next_functions)) != 2:
        raise Wrong(f"The node has {edges} edge(s). It needs one for a and one for b.")
    grad_y = draw(2, 3)
    grad_a, _ = torch.autograd.grad(y, (a, b), grad_y.clone(), allow_unused=True)
    swapped = {"The gradients are swapped. Their order is that of the edges.": 2.5 * grad_y}
    expect("The gradient of a", grad_a, grad_y, swapped)
    expect_derivatives(lambda a, b: f(a, b, 2.5), a, b)
    if not all(f(*pair, 2.5).requires_grad for pair in [(a, b.detach()), (a.detach(), b)]):
        raise Wrong("Record the node if either input needs a gradient, not only if both do.")
    with torch.no_grad():
        recorded = f(a, b, 2.5).requires_grad
    if recorded or f(a.detach(), b.detach(), 2.5).requires_grad:
        raise Wrong("It records a node that nobody wants. Ask compute_requires_grad first.")

"""A graph's lifetime."""

import torch
from torch import Tensor

from extautograd.course.cpp_answers import compiled
from extautograd.course.hints import Wrong, draw, expect


def state(answer: str) -> None:
    step = compiled(answer, "step")
    w = (draw(3, 3) / 2).requires_grad_()
    theirs = whole_history = draw(2, 3)
    for x in draw(3, 2, 3):
        w.grad = None
        alone = (whole_history.detach() @ w + x).tanh()
        whole_history = (whole_history @ w + x).tanh()
        try:
            theirs = step(theirs, x, w)
        except RuntimeError as error:
            if "second time" not in str(error):
                raise
            raise Wrong(
                "The state carries the last step's graph, which its backward has freed."
            ) from error
        expect("The state", theirs, alone)
        if w.grad is None:
            raise Wrong("w got no gradient. Call backward on the loss.")
        if w.grad.requires_grad:
            raise Wrong("The gradient has a graph of its own. Nothing here needs create_graph.")
        retained = "That goes back through every earlier step, and keeps them all. Cut the state."
        mistakes = {retained: _slope(whole_history.square().mean(), w)}
        expect("The gradient of w", w.grad, _slope(alone.square().mean(), w), mistakes)


def steepness(answer: str) -> None:
    f = compiled(answer, "steepness")
    x, w = draw(4, 3).requires_grad_(), draw(3, 2).requires_grad_()
    (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
    want = slope.square().sum()
    got = f((x @ w).tanh(), x)
    expect("The penalty", got, want)
    if x.grad is not None or w.grad is not None:
        raise Wrong("It has added to .grad, which the optimiser would follow. Use grad instead.")
    if not got.requires_grad:
        raise Wrong("The value is right, but it has no graph. That takes create_graph.")
    try:
        grad_w = _slope(got, w)
    except RuntimeError as error:
        if "second time" not in str(error):
            raise
        raise Wrong(
            "The penalty's graph is built on that of y, which has been freed. Retain it too."
        ) from error
    expect("The penalty's gradient", grad_w, _slope(want, w))


def _slope(loss: Tensor, w: Tensor) -> Tensor:
    return torch.autograd.grad(loss, w, retain_graph=True)[0]

"""Judging an answer: values against the truth, and derivatives by `check`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from extautograd.core.arrays import as_numbers
from extautograd.tools.check import check
from extautograd.tools.checking.report import REFUSED, RIGHT


class Todo(Exception):
    """Raised by a stub. Replace the line that raises it with your answer."""


class Wrong(Exception):
    """A wrong answer. The message is the hint."""


def expect(
    what: str,
    got: Any,
    want: Any,
    mistakes: Mapping[str, Any] | None = None,
    *,
    tolerance: float = 1e-9,
) -> None:
    """Raise `Wrong` unless `got` is `want`. `mistakes` maps a hint to the value that earns it."""
    got, want = _numbers(what, got), as_numbers(want, what)
    if _matches(got, want, tolerance):
        return
    _name_the_mistake(what, got, want.shape, mistakes or {}, tolerance)
    factor = np.vdot(want, got).real / np.vdot(want, want).real
    if factor and _matches(got, factor * want, tolerance) and f"{factor:.4g}" != "1":
        raise Wrong(f"{what} is the right one times {factor:.4g}.")
    worst = np.unravel_index(np.abs(got - want).argmax(), want.shape)
    at = f" at {[int(i) for i in worst]}" if worst else ""
    a, b = got[worst], want[worst]
    digits = next((n for n in range(10, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    raise Wrong(f"{what} is {a:.{digits}g}{at}, and should be {b:.{digits}g}.")


def expect_same_dtype(f: Callable[[Tensor], Tensor], x: Tensor) -> None:
    if (dtype := f(x).dtype) != x.dtype:
        raise Wrong(f"An input of {x.dtype} gives an output of {dtype}. Keep the input's dtype.")


def draw(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Random numbers, from the generator that `grade` has seeded."""
    return torch.randn(shape, dtype=dtype)


def expect_derivatives(f: Callable[..., Tensor], *inputs: Tensor, order: int = 1) -> None:
    """Raise `Wrong` with what `check` says of `f`, or let through what `f` raised."""
    report = check(f, *inputs, order=order)
    for lead, row in [("", report.first), ("The second derivative is wrong. ", report.second)][
        :order
    ]:
        if row.verdict == REFUSED and row.error:
            raise row.error
        if row.verdict != RIGHT:
            raise Wrong(lead + row.detail)


def expect_backward(
    forward: Callable[[Tensor], Tensor],
    backward: Callable[[Tensor, Tensor], Any],
    x: Tensor,
    mistakes: Callable[[Tensor], Mapping[str, Tensor]],
) -> None:
    """Judge `backward(grad, x)`. The hint is one of `mistakes(grad)`, or else `check`'s."""

    class Answer(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return torch.as_tensor(result(grad, ctx.saved_tensors[0]))

    def result(grad: Tensor, x: Tensor) -> np.ndarray:
        return _numbers("The result", backward(grad.clone(), x.detach().clone())).copy()

    grad = draw(*forward(x).shape)
    _name_the_mistake("The result", result(grad, x), x.shape, mistakes(grad), 1e-9)
    expect_derivatives(Answer.apply, x)


def _numbers(what: str, got: Any) -> np.ndarray:
    if got is None:
        raise Wrong(f"{what} is None. Is a return missing?")
    return as_numbers(got, what)


def _matches(got: np.ndarray, want: np.ndarray, tolerance: float) -> bool:
    allowed = tolerance * np.abs(want).max()
    return got.shape == want.shape and bool(np.all(np.abs(got - want) <= allowed))


def _name_the_mistake(
    what: str,
    got: np.ndarray,
    shape: tuple[int, ...],
    mistakes: Mapping[str, Any],
    tolerance: float,
) -> None:
    for hint, value in mistakes.items():
        if _matches(got, as_numbers(value, what), tolerance):
            raise Wrong(hint)
    if got.shape != shape:
        raise Wrong(f"{what} has shape {got.shape}, and should have {tuple(shape)}.")

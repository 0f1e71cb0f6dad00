"""Comparing an answer with the truth, and with the mistakes that are likely."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.boundary import as_numbers

IGNORED = "The incoming gradient is ignored. The chain rule multiplies by it."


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
    if got is None:
        raise Wrong(f"{what} is None. Is a return missing?")
    got, want = as_numbers(got, what), as_numbers(want, what)

    def matches(value: np.ndarray) -> bool:
        allowed = tolerance * np.abs(value).max()
        return got.shape == value.shape and bool(np.all(np.abs(got - value) <= allowed))

    if matches(want):
        return
    for hint, value in (mistakes or {}).items():
        if matches(as_numbers(value, what)):
            raise Wrong(hint)
    if got.shape != want.shape:
        raise Wrong(f"{what} has shape {got.shape}, and should have {want.shape}.")
    factor = np.vdot(want, got).real / np.vdot(want, want).real
    if factor and matches(factor * want) and f"{factor:.4g}" != "1":
        raise Wrong(f"{what} is the right one times {factor:.4g}.")
    worst = np.unravel_index(np.abs(got - want).argmax(), want.shape)
    at = f" at {[int(i) for i in worst]}" if worst else ""
    raise Wrong(f"{what} is {got[worst]:.10g}{at}, and should be {want[worst]:.10g}.")


def draw(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Random numbers, from the generator that `grade` has seeded."""
    return torch.randn(shape, dtype=dtype)


def pulled_back(f: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Any, ...]:
    """The gradient of each input, when `grad` arrives at the output of `f`."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    sent = grad.clone()
    grads = torch.autograd.grad(f(*leaves), leaves, sent, allow_unused=True)
    if not torch.equal(sent, grad):
        raise Wrong(
            "backward changes the incoming gradient in place, and other nodes may share it."
        )
    return grads

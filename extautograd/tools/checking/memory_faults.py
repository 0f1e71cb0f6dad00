"""Mistakes that leave the formula right, and that gradcheck may pass.

Each test repeats the call with one thing changed that must not matter, such as the strides or a
second forward before the backward. It is given the gradient that backward usually returns.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from extautograd.tools.checking.flat_function import FlatFunction, ForwardPass, flat
from extautograd.tools.graph import is_custom, nodes, tensors_in

# Training sends gradients of any size. Powers of 2 scale every rounding exactly.
GRADIENT_FACTORS = (2.0**10, 2.0**40, -(2.0**-10))
PROPORTIONAL = 0.01  # The share by which backward may stray from that, as an iterative one does.


class _Snapshots(TorchFunctionMode):
    """Copies each tensor that has a history, to find one that changes while its `grad_fn` stays."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: dict[tuple[Tensor, Any], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in((args, result)):
            if tensor.grad_fn and (tensor, tensor.grad_fn) not in self.taken:
                self.take(tensor)
        return result

    def take(self, tensor: Tensor) -> Tensor:
        self.taken[tensor, tensor.grad_fn] = flat([tensor]).nan_to_num()
        return tensor

    def changes(self) -> Iterator[str]:
        for (tensor, node), old in self.taken.items():
            if tensor.grad_fn is node and not torch.equal(old, new := flat([tensor]).nan_to_num()):
                i = int((old != new).int().argmax())
                yield f"element {i} should stay {old[i]:.4g}, and is {new[i]:.4g}."


def _undeclared_writes(function: FlatFunction, usual: Tensor) -> Iterator[str]:
    with _Snapshots() as recorded:
        run, sent = ForwardPass(function), _Snapshots()
    for change in recorded.changes():
        yield (
            f"forward writes into its input in place, unknown to autograd: {change} Work on a "
            "copy, or pass it to ctx.mark_dirty in forward and return it."
        )
    run.backward(copy=lambda grad: sent.take(grad.clone()))
    for change in recorded.changes():
        yield f"backward writes into its input or output in place: {change} Work on a copy."
    for change in sent.changes():
        yield (
            "backward writes into the incoming gradient in place, which other nodes may share: "
            f"its {change} Make a new tensor."
        )


def _assumed_strides(function: FlatFunction, usual: Tensor) -> Iterator[str]:
    for copy in (_strided_copy, _transposed_copy):
        try:
            found = list(function.misses(usual, ForwardPass(function).backward(copy=copy)))
        except RuntimeError as error:
            found = [f"it raises: {error}"]
        for miss in found:
            yield (
                "backward assumes a contiguous incoming gradient, but sum and cat send other "
                f"strides. With those, {miss} Call .contiguous() on it."
            )
    strided = ForwardPass(function, copy=_strided_copy)
    for miss in function.misses(function.y, flat(strided.outputs)):
        yield f"forward assumes a contiguous input. With other strides, {miss} Call .contiguous()."


def _shared_between_calls(function: FlatFunction, usual: Tensor) -> Iterator[str]:
    run = ForwardPass(function)
    ForwardPass(function, function.nearby)
    for miss in function.misses(function.y, flat(run.outputs)):
        yield f"forward reuses its output buffer: after a second call, {miss} Return a copy."
    for miss in function.misses(usual, run.backward()):
        yield f"backward reads state that a later forward overwrites: {miss} Keep it in ctx."


TESTS = _undeclared_writes, _assumed_strides, _shared_between_calls


def not_proportional(function: FlatFunction, usual: Tensor) -> Iterator[str]:
    """Clipping and the like, which show only for an incoming gradient of another size."""
    for factor in GRADIENT_FACTORS:
        got = function.gradient(factor * function.grad_y) / factor
        # An overflow is not silent.
        for miss in function.misses(usual, got.where(got.isfinite(), usual), PROPORTIONAL):
            yield (
                "backward is not proportional to the incoming gradient, as the chain rule makes "
                f"it: times {factor:.0e} and divided by it again, {miss} Clip after backward."
            )


def first_found(function: FlatFunction, *tests: Callable[..., Iterator[str]]) -> str | None:
    usual = function.gradient()
    for test in tests:
        with suppress(Exception):  # To refuse an unusual call is no silent fault.
            return next(test(function, usual))
    return None


def leak(function: FlatFunction) -> str:
    """A remark if a Function keeps its own output as an attribute."""
    for node in filter(is_custom, nodes(ForwardPass(function).outputs)):
        for name, value in getattr(node, "__dict__", {}).items():
            if any(tensor.grad_fn is node for tensor in tensors_in(value)):
                return (
                    f"But ctx.{name} keeps the output alive until gc runs. Use save_for_backward."
                )
    return ""


def _strided_copy(tensor: Tensor) -> Tensor:
    """Every other element of a larger block, so that code which ignores strides stays inside it."""
    return torch.stack([tensor, torch.full_like(tensor, 7)], -1)[..., 0]


def _transposed_copy(tensor: Tensor) -> Tensor:
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order).clone()

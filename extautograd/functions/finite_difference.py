"""A NumPy function whose derivative is estimated by central differences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor
from torch.autograd import Function

from extautograd.boundary import Layout, is_variable, to_array, to_derivative, working_dtype
from extautograd.functions import tables
from extautograd.functions.probing import BlackBox, Call, each_setting
from extautograd.functions.tables import differences, from_table, to_table
from extautograd.functions.transforms import Rule, map_samples, uncompiled
from extautograd.functions.wrapping import (
    ArrayFunction,
    Wrapper,
    as_tuple,
    name_of,
    output_tensors,
    save,
    saved,
    with_keywords,
)


def finite_difference(
    fn: ArrayFunction | None = None,
    *,
    step: Any = None,
    bounds: Any = None,
    batch_dims: int = 0,
    vectorized: bool = True,
    dtype: DTypeLike = np.float64,
) -> Callable[..., Any]:
    """Make `fn`, a smooth function on NumPy arrays, a function on tensors with estimated gradients.

    Column `j` of the Jacobian is estimated as `(fn(x + h e_j) - fn(x - h e_j)) / 2h`, so a
    backward calls `fn` twice for each input element.

    - `step` is `h`, absolute. None takes it in proportion to each element, assuming that `fn` is
      accurate to the last digits of `dtype`. Give a larger one if `fn` is noisy or rounds.
    - `bounds=(low, high)`: `fn` is never called outside them, and an input outside raises.
    - `batch_dims=k` says that the first `k` axes of every tensor and output hold independent
      samples, which are then probed together. With `vectorized=False`, `fn` gets one at a time.

    `step` and the bounds are numbers or arrays; for each argument its own, pass a dict by
    position. Supports reverse mode, forward mode and vmap; a second derivative raises. Without
    `fn`, this returns a decorator.

    >>> import torch
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> finite_difference(lambda x: np.sum(x**3))(x).backward()
    >>> x.grad
    tensor([ 3., 12.])
    """
    if fn is None:
        settings = {"bounds": bounds, "batch_dims": batch_dims, "vectorized": vectorized}
        return partial(finite_difference, step=step, dtype=dtype, **settings)
    for own in each_setting(step):
        tables.checked_step(own)
    box = BlackBox(fn, working_dtype(dtype), bounds, batch_dims, vectorized)
    return FiniteDifferenceWrapper(box, step)


class FiniteDifferenceWrapper(Wrapper):
    def __init__(self, box: BlackBox, step: Any) -> None:
        super().__init__(box.fn)
        self._box, self._step = box, step

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        box = replace(self._box, fn=with_keywords(self._fn, keywords)) if keywords else self._box
        return FiniteDifference.apply(box, self._step, *args)


class FiniteDifference(Function):
    """`grad_x[j] = grad_y . (fn(x + h e_j) - fn(x - h e_j)) / 2h`, an estimate.

    Call as `FiniteDifference.apply(fn, step, *inputs)`.
    """

    @staticmethod
    @uncompiled
    def forward(fn: ArrayFunction | BlackBox, step: Any, *inputs: Any) -> Any:
        call = Call(_boxed(fn), inputs)
        tables.steps_of(call, step)  # A bad step is refused here, where the caller can be seen.
        return output_tensors(call.evaluate(), call.box.fn, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        fn, step, *args = inputs
        ctx.settings = _boxed(fn), step, [Layout.of(y) for y in as_tuple(output)]
        ctx.label = f"finite_difference({name_of(_boxed(fn).fn)})"
        ctx.several = isinstance(output, tuple)
        save(ctx, args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        pull_back = partial(_pull_back, ctx.needs_input_grad[2:], *ctx.settings)
        return None, None, *Rule(pull_back, ctx.label, stacks=True)(grads, saved(ctx))

    @staticmethod
    def jvp(ctx: Any, _fn: None, _step: None, *tangents: Tensor | None) -> Any:
        push_forward = partial(_push_forward, *ctx.settings)
        results = Rule(push_forward, ctx.label, stacks=True)(tangents, saved(ctx))
        return results if ctx.several else results[0]

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        return map_samples(FiniteDifference.apply, info, in_dims, inputs)


def _pull_back(
    needed: Sequence[bool],
    box: BlackBox,
    step: Any,
    outputs: Sequence[Layout],
    grads: Sequence[Tensor],
    args: Sequence[Any],
) -> tuple[Tensor | None, ...]:
    """Each column is dotted with `grad_y` and dropped, so the Jacobian is never held."""
    call, k = Call(box, args), box.batch_dims
    pairs = zip(grads, outputs, strict=True)
    grad_y = np.concatenate([to_table(to_array(grad), y, k) for grad, y in pairs], axis=-1)
    results: list[Tensor | None] = [None] * len(args)
    for position in np.flatnonzero(needed).tolist():
        along = differences(call, position, step, outputs)
        grad_x = np.zeros((*grad_y.shape[:-1], along.x.shape[1]))
        for j, column in along.columns(range(grad_x.shape[-1] if grad_y.size else 0)):
            grad_x[..., j] = np.einsum("...sm,sm->...s", grad_y, column)
        results[position] = to_derivative(from_table(grad_x, args[position]), args[position])
    return tuple(results)


def _push_forward(
    box: BlackBox,
    step: Any,
    outputs: Sequence[Layout],
    tangents: Sequence[Any],
    args: Sequence[Any],
) -> tuple[Tensor, ...]:
    """The columns, weighted by the tangent. One probe along it could not respect every scale."""
    call, k = Call(box, args), box.batch_dims
    dxs = {i: to_table(to_array(tangents[i]), x, k) for i, x in enumerate(args) if is_variable(x)}
    widths = [tables.width(y, k) for y in outputs]
    dy = np.zeros((*next(iter(dxs.values())).shape[:-1], sum(widths)))
    for position, dx in dxs.items():
        moving = np.flatnonzero(dx.any(axis=tuple(range(dx.ndim - 1)))).tolist()
        for j, column in differences(call, position, step, outputs).columns(moving):
            dy += dx[..., j, None] * column
    parts = np.split(dy, np.cumsum(widths)[:-1], axis=-1)
    return tuple(to_derivative(from_table(p, y), y) for p, y in zip(parts, outputs, strict=True))


def _boxed(fn: ArrayFunction | BlackBox) -> BlackBox:
    return fn if isinstance(fn, BlackBox) else BlackBox(fn)

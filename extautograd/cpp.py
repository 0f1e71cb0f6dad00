"""The C++ counterparts of the Functions, compiled against the installed torch on first use.

They support reverse mode alone. torch gives C++ Functions neither forward mode nor `torch.func`,
and raises if either is tried: use the Python Function of the same name there.

The work and its checks are in native/include/extautograd/. This file only puts the user's
functions on NumPy arrays into the form that C++ calls, functions on tensors.
"""

import math
import reprlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.compiled.extension import compile_cpp
from extautograd.core.arrays import (
    plain_number,
    require_tensor,
    roundoff,
    to_array,
    to_tensor,
)
from extautograd.core.call import Call, flatten_call
from extautograd.core.torch_private import uncompiled
from extautograd.core.wrapping import (
    ArrayFunction,
    Wrapper,
    output_arrays,
    require_callable,
)
from extautograd.eigen.solver import as_pair
from extautograd.resources import NATIVE

__all__ = ["eig", "eigh", "finite_difference", "mul_constant", "polynomial"]

_PRECISIONS = {torch.finfo(d).eps: d for d in (torch.float16, torch.float32, torch.float64)}


@cache
def _bindings() -> ModuleType:
    # The first flag has torch declare only the operators in use, and not all of its thousands.
    flags = ["-DAT_PER_OPERATOR_HEADERS", "-Wall", "-Wextra"]
    return compile_cpp(NATIVE / "bindings.cpp", flags=flags)


@uncompiled
def mul_constant(x: Tensor, constant: complex) -> Tensor:
    """`x * constant`, for a real or complex number. Derivatives of any order.

    >>> x = torch.ones(2, requires_grad=True)
    >>> mul_constant(x, 5.5).sum().backward()
    >>> x.grad
    tensor([5.5000, 5.5000])
    """
    require_tensor(x, "x")
    constant = plain_number(constant)
    return _bindings().mul_constant(x, constant)


@uncompiled
def polynomial(params: Tensor, points: Tensor) -> Tensor:
    """`p0*u**2 + p1*u + p2 + p3*v`, as `ea.polynomial` and over the same C. Any order.

    >>> polynomial(torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([2.0, 10.0]))
    tensor(51.)
    """
    require_tensor(params, "params")
    require_tensor(points, "points")
    return _bindings().polynomial(params, points)


@uncompiled
def eig(A: Tensor, *, solver: ArrayFunction | None = None) -> tuple[Tensor, Tensor]:
    """Complex `(values, vectors)` of `A (..., n, n)`, ordered and normalised as by `ea.eig`.

    `solver(matrix) -> (values, vectors)` gets one NumPy matrix at a time; the default is ATen's.
    Derivatives of any order. At repeated eigenvalues, any derivative raises.

    >>> eig(torch.tensor([[3.0, 2.0], [0.0, 1.0]]))[0]
    tensor([1.+0.j, 3.+0.j])
    """
    require_tensor(A, "A")
    on_tensors = _solver_on_tensors(solver)
    return _bindings().eig(A, on_tensors)


@uncompiled
def eigh(A: Tensor, *, solver: ArrayFunction | None = None) -> tuple[Tensor, Tensor]:
    """As `eig`, for `(A + A^H) / 2`: real values, and orthonormal vectors that are real if `A` is.

    >>> eigh(torch.tensor([[2.0, 1.0], [1.0, 2.0]]))[0]
    tensor([1., 3.])
    """
    require_tensor(A, "A")
    on_tensors = _solver_on_tensors(solver)
    return _bindings().eigh(A, on_tensors)


def finite_difference(
    fn: ArrayFunction | None = None, *, step: float | None = None
) -> Callable[..., Any]:
    """Make `fn`, a smooth function on NumPy arrays, a function on tensors with estimated gradients.

    `step` is one absolute number. None takes it in proportion to each element, assuming that `fn`
    is accurate to the last digits that it returns: only `ea.finite_difference` measures that. A
    second derivative raises. Without `fn`, this returns a decorator.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> finite_difference(lambda x: np.sum(x**3))(x).backward()
    >>> x.grad
    tensor([ 3., 12.])
    """
    if step is not None and not isinstance(step, Real):
        raise TypeError(
            f"step must be one real number, not {reprlib.repr(step)}. For a step for each "
            "element or argument, use ea.finite_difference."
        )
    if step is not None and not 0 < float(step) < math.inf:
        raise ValueError(f"step must be positive and finite, or None to choose one, not {step!r}.")
    return partial(finite_difference, step=step) if fn is None else _FiniteDifference(fn, step)


class _FiniteDifference(Wrapper, kind="cpp.finite_difference"):
    def __init__(self, fn: ArrayFunction, step: float | None) -> None:
        super().__init__(fn)
        self._step = None if step is None else float(step)

    @uncompiled
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        x, form = flatten_call(args, keywords)
        call = Call(self, form)

        def on_tensors(tensors: list[Tensor]) -> list[Tensor]:
            fn = call.again(call.fn) if call.forward_runs else call.forward()
            arrays, results = output_arrays(fn(*map(to_array, tensors)), call.name)
            call.keep_form(results)
            return _as_precise(arrays)

        outputs = _bindings().finite_difference(on_tensors, x, self._step)
        call.end_forward()
        return call.results.fill(outputs)

    def _to_dict(self) -> dict[str, Any]:
        return {"step": self._step}


def _solver_on_tensors(solver: ArrayFunction | None) -> Callable[[Tensor], list[Tensor]] | None:
    if solver is None:
        return None
    require_callable(solver, "solver")
    return lambda matrix: _as_precise(as_pair(solver(to_array(matrix))))


def _as_precise(arrays: Sequence[np.ndarray]) -> list[Tensor]:
    """Each in its own precision, from which C++ learns how many digits to trust."""
    return [to_tensor(a, _PRECISIONS[roundoff([a])], torch.device("cpu")) for a in arrays]

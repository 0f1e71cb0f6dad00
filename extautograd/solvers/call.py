"""Calling the user's solver, residual and linear solver, and checking what they return."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd import Function

from extautograd.core.arrays import as_numbers, placement, to_argument, to_array, to_tensor
from extautograd.core.structure import snapshot
from extautograd.core.transforms import full_precision
from extautograd.core.warning import WarningCounter
from extautograd.core.wrapping import ArrayFunction, Unflattened, name_of, name_of_argument
from extautograd.solvers.settings import Settings


class SolverCall:
    """The user's functions, given all the arguments of one call except its tensors, `x`."""

    def __init__(
        self,
        solver: ArrayFunction,
        settings: Settings,
        warn: WarningCounter,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> None:
        self.solver, self.settings, self.label = solver, settings, name_of(solver)
        self.warn = warn
        self.places = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.constants = [None if isinstance(arg, Tensor) else to_argument(arg) for arg in args]
        self.keywords = {name: to_argument(value) for name, value in keywords.items()}
        self.names = [name_of_argument(solver, i) for i in self.places]

    def call(self, fn: Any, front: Sequence[Any], x: Sequence[Any]) -> Any:
        if isinstance(self.solver, Unflattened) and fn is not self.solver:
            fn = Unflattened(fn, self.solver.form)  # It gets the same containers as the solver.
        given = dict(zip(self.places, x, strict=True))
        rest = (given.get(i, to_argument(c)) for i, c in enumerate(self.constants))
        return fn(*front, *rest, **{k: to_argument(v) for k, v in self.keywords.items()})

    def solve(self, *x: Tensor) -> Tensor:
        result = self.call(self.solver, (), [to_array(tensor) for tensor in x])
        if isinstance(result, tuple):
            raise TypeError(
                f"{self.label} returned a tuple, and implicit needs the unknowns in one array. "
                "Leave out any status, and join several unknowns with np.concatenate."
            )
        u = as_numbers(result, f"The output of {self.label}")
        self._require_settings_fit(u)
        if self.keywords or len(self.places) < len(self.constants):  # The caller may change them.
            self.constants, self.keywords = snapshot((self.constants, self.keywords))
        return to_tensor(u, *placement(x))

    def residual(self, u: Tensor, *x: Tensor) -> Tensor:
        with full_precision(u):
            # Copies, since it runs many times on these tensors, and may work in place.
            r = self.call(self.settings.residual, [u.clone()], [t.clone() for t in x])
        if not isinstance(r, Tensor):
            raise TypeError(
                f"The residual of {self.label} returned {type(r).__name__}, and must return one "
                "tensor. Write it in torch, and join several equations with torch.stack or cat."
            )
        if r.numel() != u.numel() or r.is_complex() != u.is_complex():
            raise ValueError(
                f"{self.label} returned {u.numel()} unknown(s) of {u.dtype}, and its residual has "
                f"{r.numel()} equation(s) of {r.dtype}. There must be one equation for each "
                "unknown, and both must be real or both complex."
            )
        return r.reshape(u.shape).to(u.dtype)

    def solve_linear(self, rhs: np.ndarray, transpose: bool, u: Tensor, *x: Tensor) -> np.ndarray:
        front = rhs.copy(), transpose, to_array(u)
        result = self.call(self.settings.linear_solver, front, [to_array(t) for t in x])
        v = as_numbers(result, "The output of linear_solver")
        if v.size != rhs.size:
            raise ValueError(f"linear_solver returned shape {v.shape} for a rhs of {rhs.shape}.")
        return v.reshape(rhs.shape)

    def refuse_captured_tensors(self, u: Tensor, x: Sequence[Tensor]) -> None:
        """With its arguments detached, the residual must be a constant to autograd."""
        try:
            _Constant.apply(self.residual(u.detach(), *(t.detach() for t in x)), self.label)
        except RuntimeError as error:
            error.add_note(
                "A residual that is a gradient needs torch.func.grad, not autograd.grad."
            )
            raise

    def _require_settings_fit(self, u: np.ndarray) -> None:
        batch_dims, sparsity = self.settings.batch_dims, self.settings.sparsity
        if batch_dims > u.ndim:
            raise ValueError(f"batch_dims is {batch_dims}, and u has only the shape {u.shape}.")
        n = math.prod(u.shape[batch_dims:])
        if sparsity is not None and sparsity.shape != (n, n):
            raise ValueError(
                f"sparsity has shape {sparsity.shape}, and must have {(n, n)}: a row for each "
                "equation of one sample, and a column for each unknown."
            )


class _Constant(Function):
    """Raises if its input is being differentiated, in any mode and at any level of `torch.func`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(r: Tensor, label: str) -> Tensor:
        return r.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.label = inputs[1]
        if inputs[0].requires_grad:
            _Constant.jvp(ctx)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise RuntimeError(
            f"The residual of {ctx.label} uses a tensor that needs a gradient and is not one of "
            "the inputs, so that gradient would be lost. Pass it as an input (a module's weights "
            "go through torch.func.functional_call), or detach it if it is a constant."
        )

"""Calling the solver, residual and linear solver that a user gave `implicit`.

All the unknowns travel as one real tensor `u`, shaped `(*batch, n)`, and so do the equations.
A complex number counts as two real ones, so the residual need not be holomorphic.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from extautograd.core import arrays
from extautograd.core.arrays import as_numbers, is_variable, to_array, to_tensor
from extautograd.core.flat import Flattening
from extautograd.core.structure import flatten_result, map_tensors
from extautograd.core.torch_private import pytree
from extautograd.core.transforms import full_precision
from extautograd.solvers.call import TorchCall
from extautograd.solvers.settings import Settings


class SolverCall(TorchCall):
    def __init__(self, wrapper: Any, args: Any, keywords: Any) -> None:
        self.settings: Settings = wrapper._settings
        super().__init__(wrapper, self.settings.residual, args, keywords)

    def solve(self, *x: Tensor) -> Tensor:
        result = self.run(self.fn, (), [tensor.detach() for tensor in x], to_array)
        leaves, form = flatten_result(result, _is_unknown)
        found = [as_numbers(leaf, f"The output of {self.name}") for leaf in leaves]
        batch = self.settings.batch_of(found)
        pairs = zip(form.constants.values(), self.results.constants.values(), strict=False)
        if not all(np.array_equal(new, old) for new, old in pairs):
            raise ValueError(f"Under vmap, {self.name} must return one status for all samples.")
        self.keep_form(form)
        self.table = Flattening(found, len(batch))
        place = arrays.wide_placement if any(self.table.is_complex) else arrays.placement
        u = to_tensor(self.table.flatten(found).reshape(*batch, self.table.size), *place(x))
        self.record(self.residual, (u, *x))
        return u

    def unknowns(self, u: Tensor) -> Any:
        """`u`, arranged as the solver returned it."""
        table = self.table
        pairs = zip(table.columns, table.real_shapes, strict=True)
        parts = [u[..., columns].reshape(u.shape[:-1] + shape) for columns, shape in pairs]
        kinds = zip(parts, table.is_complex, strict=True)
        return self.results.fill([torch.complex(*p.unbind(-1)) if c else p for p, c in kinds])

    def residual(self, u: Tensor, *x: Tensor) -> Tensor:
        with full_precision(u):  # On copies, since it runs many times and may work in place.
            r = self.run(self.settings.residual, [self.unknowns(u.clone())], x, torch.clone)
        return self._joined(r, u, f"The residual of {self.name}")

    def solve_linear(self, point: Sequence[Tensor], b: np.ndarray, transpose: bool) -> np.ndarray:
        u, *x = point
        rhs = torch.from_numpy(b).view(u.shape)
        front = map_tensors(to_array, (self.unknowns(rhs), transpose, self.unknowns(u)))
        leaves, _ = flatten_result(
            self.run(self.settings.linear_solver, front, x, to_array), _is_unknown
        )
        found = tuple(
            torch.from_numpy(arrays.widened(as_numbers(v, "linear_solver's output")))
            for v in leaves
        )
        return self._joined(found, rhs, "linear_solver").numpy().ravel()

    def element(self, index: int) -> str:
        """What a message calls an entry of the flattened `u`."""
        sample, column = divmod(index, self.table.size)
        return self.table.element(
            ["u" + pytree.keystr(p) for p in self.results.paths], column, sample
        )

    def refuse_captured_tensors(self, u: Tensor, x: Sequence[Tensor]) -> None:
        """With its arguments detached, the residual must be a constant to autograd."""
        try:
            _Constant.apply(self.residual(u.detach(), *(t.detach() for t in x)), self.name)
        except RuntimeError as error:
            error.add_note(
                "A residual that is a gradient needs torch.func.grad, not autograd.grad."
            )
            raise

    def _joined(self, result: Any, u: Tensor, source: str) -> Tensor:
        parts, _ = flatten_result(result, is_variable)
        if not parts or not all(map(torch.is_tensor, parts)):
            raise TypeError(
                f"{source} returned {type(result).__name__}, and must return one tensor, or a "
                "tuple or dict of tensors. Write it in torch."
            )
        real = [torch.stack([p.real, p.imag], -1) if p.is_complex() else p for p in parts]
        if (count := sum(part.numel() for part in real)) != u.numel():
            raise ValueError(
                f"{source} returned shape {', '.join(str(tuple(p.shape)) for p in parts)}: {count} "
                f"real number(s) for {u.numel()} unknown(s). There must be one equation for each "
                "floating number that the solver returns, both real or both complex."
            )
        samples = math.prod(u.shape[:-1])
        rows = [part.reshape(samples, part.numel() // max(samples, 1)).to(u.dtype) for part in real]
        return torch.cat(rows, 1).reshape(u.shape)


def _is_unknown(leaf: object) -> bool:
    """Strings and integers, such as a status, are not."""
    return is_variable(leaf) or np.asarray(leaf).dtype.kind in "fc"


class _Constant(Function):
    """Raises if its input is being differentiated, in any mode and at any level of `torch.func`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(r: Tensor, name: str) -> Tensor:
        return r.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        r, ctx.solver = inputs
        if r.requires_grad:
            _Constant.jvp(ctx)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise RuntimeError(
            f"The residual of {ctx.solver} uses a tensor that needs a gradient and is not one of "
            "the inputs, so that gradient would be lost. Pass it, or the module that holds it, as "
            "an argument. If it is a constant, detach it."
        )

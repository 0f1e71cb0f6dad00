"""`J = dr/du` at one solution of `implicit`: choosing its solve, and checking what that rests on.

`J` must be far from singular, autograd must see all of the residual, and `u` must solve it.
Each check is a ratio of two things in the same units.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import to_derivative
from extautograd.solvers import colouring, linear, products
from extautograd.solvers.linear import random_signs
from extautograd.solvers.miss import LANDS_ON_ZERO, NOISE, measure_miss
from extautograd.solvers.residual import SolverCall
from extautograd.solvers.residual_checks import attempt, cut_message, find_cut, flat, shaken

DENSE_LIMIT = 2000  # With no pattern, J is assembled up to DENSE_LIMIT**2 entries (32 MB),
SMALL_SAMPLE = 200  # and past that if each sample has at most this many real unknowns.
DOUBTFUL = 1e-3  # A derivative with a larger relative error than this warns,
SINGULAR = 0.3  # and one that rounding alone can change by more than this is refused.


class Jacobian:
    """`J` at `point`, which is `(u, *x)`. Making one runs the checks."""

    def __init__(self, call: SolverCall, point: Sequence[Tensor], moving: Sequence[bool]) -> None:
        self.call, self.point, self.moving = call, point, moving
        self.u, self.eps, self.warned = flat(point[0]), torch.finfo(point[0].dtype).eps, False
        at, subject = products.Linearisation(call.residual, *point), f"The residual of {call.name}"
        if not at.r.requires_grad:
            raise RuntimeError(cut_message(subject, "u"))
        if not np.isfinite(flat(at.r)).all():
            raise RuntimeError(
                f"{subject} is not finite at the u that it returned, so there is no derivative. "
                "See whether the solver failed for these inputs."
            )
        # Rounding is measured by the terms of each equation, and not by their sum, which is 0.
        pairs = zip(point, [True, *moving], strict=True)
        near = [x + self.eps**0.5 * shaken(x) if moves else x for x, moves in pairs]
        terms = np.nan_to_num(abs(attempt(call.residual, near) - flat(at.r)) / self.eps**0.5)
        self.rounding = linear.ROUNDING * self.eps * terms
        call.require_unchanged(call.residual, point, self.rounding)
        self.system = self._system(at)
        du, adjoint, self.scales = self.system.most_sensitive(self.u)
        self.weights = at.tensor(adjoint / abs(adjoint).max())
        self.worst_rounding = self.eps * abs(adjoint * self.scales).max()
        if self.worst_rounding > SINGULAR:
            self.system.refuse("rounding alone decides its answer")
        self.grads = products.vjp(call.residual, point, [False, *moving], self.weights)[1:]
        for i, grad in enumerate(self.grads):
            if grad is not None and not grad.isfinite().all():
                raise RuntimeError(
                    f"{subject} has no finite derivative in {call.name_of(i)} here. Write the "
                    "equation in a form that has one, such as u**2 - x for u - x.sqrt()."
                )
        if (cut := find_cut(call.residual, point, moving, self.weights, at.tensor(du))) is not None:
            call.wrapper._warn("cut", cut_message(subject, call.name_in_point(cut)))
        self._check_solution(at, terms)

    def solve(self, b: Tensor, transpose: bool) -> Tensor:
        # A graph that is retained outlives the first test.
        self.call.require_unchanged(self.call.residual, self.point, self.rounding)
        v = self.system.solve(grad := flat(b), transpose)
        if transpose and np.isfinite(grad).all():  # grad_u * miss is the error of the loss.
            weighted = abs(grad) * self.miss
            if weighted.sum() > self.call.settings.tolerance * abs(grad * self.u).sum():
                self._warn_of_miss(weighted.argmax())
        return to_derivative(v.reshape(b.shape), self.point[0])

    def _system(self, at: products.Linearisation) -> linear.LinearSystem:
        settings, table = self.call.settings, self.call.table
        samples, n = len(self.u) // table.size, table.size
        # Both parts of a complex unknown are one element of the pattern: 0, 0, 1, 1 and so on.
        is_part = np.repeat(table.is_complex, [own.stop - own.start for own in table.columns])
        elements = np.ceil(np.cumsum(1 - is_part / 2)).astype(int) - 1
        causes = ["the samples of batch_dims depend on each other"] * (samples > 1)
        own = settings.linear_solver and partial(self.call.solve_linear, self.point)
        pattern = None
        if own:
            causes = ["linear_solver is inexact or wrong (it must use J^H when transpose is True)"]
        elif settings.sparsity is not None or colouring.is_diagonal(
            at.product, np.tile(elements, samples)
        ):
            pattern = settings.colouring(elements)
            causes += ["the sparsity pattern misses entries of dr/du"] * (
                settings.sparsity is not None
            )
        elif n <= SMALL_SAMPLE or samples * n * n <= DENSE_LIMIT**2:
            pattern = colouring.full(n)
        else:
            causes = [
                "the matrix-free iterations do not converge: pass sparsity= or linear_solver="
            ]
        failure = (
            f"The linear solve for a derivative of {self.call.name} failed in {at.r.dtype}: {{}}. "
            + "".join(f"It may be that {cause}. " for cause in causes)
            + "dr/du may be singular or not finite, and then u has no derivative. That happens at "
            "a double root or a kink, and where the equations leave u free to move: then replace "
            "a redundant one by one that pins it down."
        )
        J = pattern and colouring.assemble(at.product, pattern, samples)
        return linear.LinearSystem(
            at.product, J, own, np.arange(samples).repeat(n), self.eps, failure
        )

    def _check_solution(self, at: products.Linearisation, terms: np.ndarray) -> None:
        """How far one Newton step would move `u`, and how much that would change a derivative."""
        system, u, tolerance = self.system, self.u, self.call.settings.tolerance
        self.step = system.solve(flat(at.r), False)
        noise = system.solve(self.eps * terms * random_signs(len(u)), False)
        tiny = torch.finfo(at.r.dtype).tiny
        relative, self.miss = measure_miss(u, self.step, noise, system.groups, tiny)
        if relative.max() > tolerance:
            return self._warn_of_miss(relative.argmax())

        # Take J again at a u that is as good as this one, and see how much the adjoint changes.
        better = at.tensor(u - self.step - noise), *self.point[1:]
        grad_u, *grads = products.vjp(
            self.call.residual, better, [True, *self.moving], self.weights
        )
        change = system.solve(flat(grad_u) - at.product(flat(self.weights), True), True)
        moved, size = (
            abs(v * self.scales).reshape(at.r.shape).max(-1) for v in (change, flat(self.weights))
        )
        error = max((moved / size).max(), self.worst_rounding / np.sqrt(at.r.shape[-1]))
        if not relative.any() and not error <= SINGULAR:
            system.refuse("rounding alone decides its answer")
        # A large offset makes u's miss look small, though dr/dx may feel it.
        for x, old, new in zip(self.point[1:], self.grads, grads, strict=True):
            if new is not None and self.miss.any():
                moved, size = (float((g * x).abs().sum()) for g in (new - old, new))
                # A gradient of zero has no digits to lose.
                error = max(error, moved / size if size > LANDS_ON_ZERO * moved else 0)
        if not error <= max(DOUBTFUL, tolerance, NOISE * self.eps):  # Half precision has no more.
            self.call.wrapper._warn(
                "sensitive",
                f"The derivative of {self.call.name} may be off by {error:.0e}, relatively: it is "
                "that sensitive to rounding and to the error in u. dr/du is nearly singular, or "
                "has a kink here, or the residual reads a small difference of u. Use float64, "
                "tighten the solver, or move away from this point.",
            )

    def _warn_of_miss(self, worst: np.intp) -> None:
        old, new = self.u[worst], self.u[worst] - self.step[worst]
        if not self.warned:
            self.call.wrapper._warn(
                "miss",
                f"{self.call.name} returned a u that misses its equation, so the derivative is off "
                f"too. A Newton step would move {self.call.element(int(worst))} from {old:.6g} to "
                f"{new:.6g}, which is by {abs(new - old) / max(abs(old), abs(new)):.1e} of its "
                f"size (tolerance is {self.call.settings.tolerance:g}). Let the solver converge. "
                "A bound or a constraint that holds u belongs in the residual (docs/solvers.md).",
            )
        self.warned = True

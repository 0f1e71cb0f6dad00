"""`J = dr/du` at one solution: choosing its solve, and checking all that a derivative rests on.

There are three checks: that autograd sees all of the residual, that `u` solves it, and that `J` is
far from singular. Each is a ratio of two things in the same units.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from extautograd.solvers import colouring, linear, products, residual_checks
from extautograd.solvers.call import SolverCall
from extautograd.solvers.linear import random_signs
from extautograd.solvers.linearisation import Linearisation
from extautograd.solvers.miss import LANDS_ON_ZERO, NOISE, Miss

DENSE_LIMIT = 2000  # With no pattern, J is assembled up to DENSE_LIMIT**2 entries (32 MB),
SMALL_SAMPLE = 200  # and past that if each sample has at most this many real unknowns.
DOUBTFUL = 1e-3  # A derivative with a larger relative error than this warns,
SINGULAR = 0.1  # and one that rounding alone changes by more than this is refused.


class Jacobian:
    """`J` at `point`, which is `(u, *x)`. Making one runs the checks."""

    def __init__(self, call: SolverCall, point: Sequence[Tensor], moving: Sequence[bool]) -> None:
        self.call, self.label, self.settings = call, call.label, call.settings
        self.at = Linearisation(call, *point)
        self.u, self.eps, self.warned = self.at.flat(point[0]), self.at.eps, False
        self.twice_differentiable: set[int] = set()  # The arguments that are known to be.
        r = self.at.flat(self.at.r)
        if not self.at.r.requires_grad:
            raise RuntimeError(residual_checks.unseen(self.at, "u"))
        if not np.isfinite(r).all():
            raise RuntimeError(
                f"The residual of {self.label} is not finite at the u that it returned, so there "
                "is no derivative. See whether the solver failed for these inputs."
            )
        with self._explained():
            self.system = self._system()
            self.probe, self.adjoint = self.system.probe()
            if self.system.rounding(self.adjoint) > np.sqrt(self.eps):
                self._try_other_scales()
                if self.system.worst_rounding(self.adjoint) > SINGULAR:
                    raise linear.SingularError
            places = [i for i, moves in enumerate([True, *moving]) if moves]
            terms = np.sum([residual_checks.term_sizes(self.at, i) for i in places], 0)
            self._check_solution(r, terms, moving)

    def solve(self, b: Tensor, transpose: bool) -> Tensor:
        flat = self.at.flat(b)
        with self._explained():
            v = self.system.solve(flat, transpose)
        if transpose and np.isfinite(flat).all():  # grad_u * miss is the error of the loss.
            weighted = np.abs(flat) * self.miss.absolute
            if weighted.sum() > self.settings.tolerance * np.abs(flat * self.u).sum():
                self._warn_of_miss(weighted.argmax())
        return self.at.tensor(v)

    def require_double_backward(self, moving: Sequence[bool]) -> None:
        for i, moves in enumerate([True, *moving]):
            if moves and i not in self.twice_differentiable:
                residual_checks.require_double_backward(self.at, self.system.rows, i)
                self.twice_differentiable.add(i)

    def _system(self) -> linear.LinearSystem:
        samples, n, settings = self.at.table.samples, self.at.table.size, self.settings
        small = n <= SMALL_SAMPLE or samples * n * n <= DENSE_LIMIT**2
        self.causes = ["the samples of batch_dims depend on each other"] * (samples > 1)
        if settings.linear_solver or not (small or settings.sparsity is not None):
            own = self.at.solve_by_user if settings.linear_solver else None
            self.causes = [
                "linear_solver is inexact or wrong (it must use J^H when transpose is True)"
                if own
                else "the matrix-free iterations do not converge: pass sparsity= or linear_solver="
            ]
            return linear.matrix_free(self.at.product, own, np.arange(samples).repeat(n), self.eps)
        if settings.sparsity is None:
            pattern = colouring.full(n)
        else:
            pattern = (
                settings.complex_colouring if self.at.r.is_complex() else settings.real_colouring
            )
            self.causes.insert(0, "the sparsity pattern misses entries of dr/du")
        return linear.factored(
            self.at.product, colouring.assemble(self.at.product, pattern, samples), self.eps
        )

    def _try_other_scales(self) -> None:
        """Rescale by the sizes of `u` if that conditions `J` better: bad units are no fault."""
        with suppress(linear.SingularError, linear.SolveError):
            other = self.system.rescaled(self.u)
            probe, adjoint = other.probe()
            if other.rounding(adjoint) < self.system.rounding(self.adjoint):
                self.system, self.probe, self.adjoint = other, probe, adjoint

    def _check_solution(self, r: np.ndarray, terms: np.ndarray, moving: Sequence[bool]) -> None:
        """How far one Newton step would move `u`, and how much that would change a solve."""
        system, u, tolerance = self.system, self.u, self.settings.tolerance

        def size(adjoint: np.ndarray) -> np.ndarray:
            return np.abs(adjoint / system.rows).reshape(self.at.table.samples, -1).max(1)

        step = system.solve(r, False)
        signs = random_signs(np.random.default_rng(0), len(u))
        noise = system.solve(self.eps * terms * signs, False)
        self.miss = Miss(u, step, noise, system.groups, torch.finfo(self.at.r.dtype).tiny)
        if self.miss.relative.max() > tolerance:
            return self._warn_of_miss(self.miss.relative.argmax())

        # Take J again at a u that is as good as this one, and see how much the adjoint changes.
        probe, adjoint = self.probe, self.adjoint
        moved = Linearisation(self.call, self.at.tensor(u - step - noise), *self.at.point[1:])
        change = size(system.solve(probe - moved.product(adjoint, True), True)) / size(adjoint)
        error = np.maximum(change.max(), system.rounding(adjoint))
        if not self.miss.relative.any() and not error <= SINGULAR:
            raise linear.SingularError
        if self.miss.absolute.any():
            error = np.maximum(error, self._change_in_grad_x(moved, moving))
        if not error <= max(DOUBTFUL, tolerance, NOISE * self.eps):  # Half precision has no more.
            self.call.warn(
                "sensitive",
                f"The derivative of {self.label} may be off by {error:.0e}, relatively: it is that "
                "sensitive to rounding and to the error in u. dr/du is nearly singular, or has a "
                "kink here, or the residual reads a small difference of u. Use float64, tighten "
                "the solver, or move away from this point.",
            )

    def _change_in_grad_x(self, moved: Linearisation, moving: Sequence[bool]) -> float:
        """How much `dr/dx` differs at the better `u`. A large offset makes u's miss look small."""
        x, adjoint = self.at.point[1:], self.at.tensor(self.adjoint)
        here, there = (
            products.vjp(partial(self.call.residual, at.point[0]), x, moving, adjoint)
            for at in (self.at, moved)
        )
        changes = [0.0]
        for value, old, new in zip(x, here, there, strict=True):
            if new is not None:
                change, size = (float((g * value).abs().sum()) for g in (new - old, new))
                if size > LANDS_ON_ZERO * change:  # A gradient of zero has no digits to lose.
                    changes.append(change / size)
        return max(changes)

    def _warn_of_miss(self, worst: np.intp) -> None:
        if not self.warned:
            sample, column = divmod(int(worst), self.at.table.size)
            value, step = self.miss.u[worst], self.miss.step[worst]
            name = self.at.table.element(["u"], column, sample)
            self.call.warn(
                "miss",
                f"{self.label} returned a u that misses its equation, so the derivative is off "
                f"too. A Newton step would move {name} from "
                f"{value:.6g} to {value - step:.6g}, which is by "
                f"{abs(step) / max(abs(value), abs(value - step)):.1e} of its size (tolerance is "
                f"{self.settings.tolerance:g}). Let the solver converge, and make sure that the "
                "residual is the equation that it solves.",
            )
        self.warned = True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except linear.SingularError:
            raise RuntimeError(
                f"The Jacobian dr/du of {self.label} is singular or not finite at this solution, "
                f"in {self.at.r.dtype}, so u has no derivative. That happens at a double root or a "
                "kink, and where the equations leave u free to move: then replace a redundant one "
                "by one that pins it down." + "".join(f" Or else {c}." for c in self.causes)
            ) from None
        except linear.SolveError as failure:
            causes = ", or ".join([*self.causes, "dr/du is singular"])
            raise RuntimeError(
                f"The linear solve for the derivative of {self.label} failed: put back into its "
                f"equation, it leaves {failure.args[0]:.1e} of the right-hand side. "
                f"Either {causes}."
            ) from None

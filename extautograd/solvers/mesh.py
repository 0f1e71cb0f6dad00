"""The steps on which `odeint` differentiates a path, and the linear solve of their equations.

A step depends only on the end of the one before it. So the Jacobian of all the equations is block
triangular, and is solved step by step: forwards for a tangent, and backwards for an adjoint.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import to_array
from extautograd.solvers.linear import random_signs
from extautograd.solvers.products import Linearisation
from extautograd.solvers.rates import RatesCall
from extautograd.solvers.residual_checks import shaken

# Radau IIA, of order 5. Row i of WEIGHTS integrates, from 0 to node i, the parabola through them.
NODES = torch.from_numpy(np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1]))
_POWERS = torch.vander(NODES, increasing=True)
WEIGHTS = _POWERS * NODES[:, None] / torch.arange(1, 4, device="cpu") @ _POWERS.inverse()
MOST_NUMBERS = 250_000_000  # In the blocks of one mesh, which is 2 GB.
FEWEST_STEPS, MOST_STEPS = 64, 1_000_000
LINEAR = 1e-6  # A relative change of the path to which its derivatives respond in proportion.
DIES = -12  # A mode whose logarithm falls by more than this in a step need not be followed.


class Mesh:
    """Steps between `times`, among which `outputs` index the user's. `states` is the path."""

    def __init__(
        self,
        call: RatesCall,
        x: Sequence[Tensor],
        states: Callable[[Tensor], Tensor],
        times: Tensor,
        outputs: Tensor,
    ) -> None:
        self.call, self.x, self.states, self.times, self.outputs = call, x, states, times, outputs
        self.h = to_array(times.diff())
        nodes = times[:-1, None] + times.diff()[:, None] * NODES
        self.stages = states(nodes)
        # Each unknown's largest value, and what the solver would still call small.
        self.sizes = self.stages.abs().amax((0, 1)) + call.atol
        self.derivatives = self._derivatives(nodes)

    def split(self, pieces: np.ndarray) -> "Mesh":
        """The mesh in which each step is cut into so many equal ones."""
        require_room(self.call, pieces.sum())
        ends = np.r_[0, pieces.astype(int).cumsum()]
        times = torch.from_numpy(np.interp(np.arange(ends[-1] + 1), ends, to_array(self.times)))
        return Mesh(self.call, self.x, self.states, times, torch.from_numpy(ends)[self.outputs])

    def resolved(self) -> "Mesh":
        """Cut until no mode turns by more than a radian in a step, or grows by a factor above e.

        A path at rest has long steps. Radau damps such a mode away on them and on their halves
        alike, so comparing those two would not show it.
        """
        modes = np.linalg.eigvals(self.derivatives[:, -1]) * self.h[:, None, None]
        turns = np.where(modes.real > DIES, abs(modes.imag) + modes.real.clip(0), 0).max((1, 2))
        pieces = np.ceil(turns).clip(1)
        return self.split(pieces) if pieces.max() > 1 else self

    def solve(self, b: Tensor, transpose: bool) -> Tensor:
        """`J^-1 b` or `J^-T b`, where `J` is the Jacobian of the residual in the stages."""
        v, inverses, n = to_array(b.transpose(1, 2)), self._inverses, self.call.n
        # How each step's stages follow from its start: `(steps, samples, 3 n, n)`.
        carries = inverses.reshape(*inverses.shape[:3], 3, n).sum(3)
        column = v.reshape(*v.shape[:2], 3 * n, 1)
        with np.errstate(all="ignore"):  # An overflow is refused in the result.
            if transpose:
                ends, backwards = column[:, :, -n:], carries[::-1].swapaxes(2, 3)
                for carry, later, end in zip(backwards, column[::-1], ends[-2::-1], strict=False):
                    end += carry @ later
                column = inverses.swapaxes(2, 3) @ column
            else:
                column = inverses @ column
                for carry, step, end in zip(
                    carries[1:], column[1:], column[:, :, -n:], strict=False
                ):
                    step += carry @ end
        return torch.from_numpy(column.reshape(v.shape)).transpose(1, 2).contiguous()

    @cached_property
    def error(self) -> Tensor:
        """A Newton step on the equations, which is the error that the solver has gathered."""
        return self.solve(self.call.residual(self, self.stages, *self.x), False)

    @cached_property
    def nudged(self) -> tuple["Mesh", float]:
        """This mesh with a share of that error taken off, and the share.

        It is small, since a late path differs from the true one in no linear way at a steep front.
        """
        share = LINEAR / max(LINEAR, float((self.error / self.sizes).abs().max()))
        stages = self.stages - share * self.error
        return Mesh(self.call, self.x, lambda _: stages, self.times, self.outputs), share

    @cached_property
    def weights(self) -> Tensor:
        """The adjoint of a random loss, by which the checks weigh the equations."""
        adjoint = self.solve(shaken(1 / self.sizes).expand_as(self.stages), True)
        return adjoint / adjoint.abs().max()

    @cached_property
    def _inverses(self) -> np.ndarray:
        """Of each step's block, `I - h WEIGHTS d(rates)/dy`."""
        size, weights = 3 * self.call.n, -self.h[:, None, None] * to_array(WEIGHTS)
        blocks = np.einsum("kij,kjsab->ksiajb", weights, self.derivatives, order="C")
        blocks = blocks.reshape(len(self.h), -1, size, size)
        for part in np.array_split(blocks, 8):  # In place, to save memory.
            part[:] = np.linalg.inv(part + np.eye(size))
        return blocks

    def _derivatives(self, nodes: Tensor) -> np.ndarray:
        """`d(rates)/dy` at each stage. A backward pass gives one row for all stages and samples."""
        call, shape = self.call, self.stages.shape
        at = Linearisation(lambda y: call.slopes(nodes, y, self.x), self.stages)
        rows = [at.product(np.broadcast_to(unit, shape), True) for unit in np.eye(call.n)]
        found = np.stack([row.reshape(shape) for row in rows], -2)
        if not (finite := np.isfinite(found).all(-1) & np.isfinite(to_array(at.r))).all():
            raise RuntimeError(
                f"{call.name} has no finite derivative in y at t = "
                f"{nodes[~torch.from_numpy(finite.all((2, 3)))][0]:.6g}, as a root has none at 0. "
                "Keep the state inside its domain, as (y.clamp(min=0) + 1e-12).sqrt() does."
            )
        signs = random_signs(shape)
        miss = at.product(signs, True).reshape(shape) - (signs[..., None, :] @ found)[..., 0, :]
        columns = abs(found).max((0, 1, 3))  # Each is judged alone, or a stiff one would hide it.
        if (abs(miss) > 1e-5 * columns + 1e-14 * columns.max()).any():
            raise RuntimeError(f"In {call.name}, the samples of batch_dims depend on each other.")
        return found


def first_mesh(call: RatesCall, x: Sequence[Tensor], steps: np.ndarray, states: Any) -> Mesh:
    """The output times, an even grid, and every second of the solver's `steps`."""
    t = to_array(x[0])
    grid = np.linspace(t[0], t[-1], FEWEST_STEPS + 1)[1:-1]  # For what the path does not show.
    times = np.r_[t, grid, steps[(steps > t.min()) & (steps < t.max())][1::2]]
    require_room(call, 2 * len(times))
    order = np.argsort(times * np.sign(t[-1] - t[0]), kind="stable")
    outputs = torch.from_numpy(order.argsort()[: len(t)])
    return Mesh(call, x, states, torch.from_numpy(times[order]), outputs).resolved()


def has_room(call: RatesCall, steps: float) -> bool:
    return steps <= min(MOST_STEPS, MOST_NUMBERS / call.samples / (3 * call.n) ** 2)


def require_room(call: RatesCall, steps: float) -> None:
    if not has_room(call, steps):
        raise MemoryError(
            f"A derivative of this path takes {steps:,.0f} steps of {call.samples:,} sample(s) "
            f"with {call.n} unknown(s), which is too much to store. Solve fewer samples or a "
            "shorter time at once, or loosen rtol. A large neural ODE belongs in torchdiffeq."
        )

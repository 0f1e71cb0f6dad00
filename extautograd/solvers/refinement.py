"""The derivatives of `odeint`, each taken on finer meshes until it holds still.

The solver's steps resolve the path, and not always its derivatives.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import placement, to_array, to_derivative, to_tensor
from extautograd.core.derivative import OutsideCall
from extautograd.core.structure import BARE
from extautograd.core.torch_private import keeps_graph, may_be_differentiated
from extautograd.core.transforms import Vector
from extautograd.solvers import products
from extautograd.solvers.call import digest
from extautograd.solvers.mesh import Mesh, first_mesh, has_room
from extautograd.solvers.path_checks import require_differentiable, warn_of_error
from extautograd.solvers.rates import RatesCall

DOUBTFUL = 1e-3  # A larger relative error warns, unless rtol itself allows it.
MOST_HALVINGS, FEW_STEPS = 4, 10_000  # A mesh with few steps is cheap, and is halved further.


@dataclass
class Path:
    """One solve, with the meshes that its derivatives share."""

    x: list[Tensor]
    steps: np.ndarray
    states: Callable[[Tensor], Tensor]
    y: Tensor  # The result.
    meshes: list[Mesh] = field(default_factory=list)
    checked: set[tuple[bool, ...]] = field(default_factory=set)  # By which inputs moved.


class RefinedCall(RatesCall, OutsideCall):
    """A subclass gives the equations on a mesh, and the solution as a function of the inputs."""

    order, results = sys.maxsize, BARE
    solution: Callable[..., Tensor]

    @cached_property
    def paths(self) -> dict[bytes, Path]:
        return {}

    def evaluate(self, x: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (to_tensor(to_array(self._path(x).y), *placement(x[1:])),)

    def pull_back(self, needed: Sequence[bool], point: Vector, *vectors: Vector) -> Vector:
        path, grad = self._path(point), _copied(vectors[0][0])
        found = self._refined(path, needed, grad, vectors[1:])
        pairs = zip(found, point, strict=True)
        return [own if own is None else to_derivative(to_array(own), x) for own, x in pairs]

    def push_forward(self, point: Vector, *tangents: Vector, nested: bool) -> Vector:
        (found,) = self._refined(self._path(point), [False] * len(point), None, tangents)
        return [to_tensor(to_array(found), *placement(point[1:]))]

    def release(self, point: Vector) -> None:
        if not (may_be_differentiated() or keeps_graph()):
            self.paths.pop(digest(point), None)

    def _path(self, point: Vector) -> Path:
        if (key := digest(point)) not in self.paths:
            x = list(map(_copied, point))
            steps, states = self.solve(x)
            y = torch.cat([x[1][None], self.unpacked(states(x[0][1:]))])
            self.paths[key] = Path(x, steps, states, y)
        return self.paths[key]

    def _mesh(self, path: Path, halvings: int) -> Mesh:
        if not path.meshes:
            path.meshes.append(first_mesh(self, path.x, path.steps, path.states))
        while len(path.meshes) <= halvings:
            path.meshes.append(path.meshes[-1].split(np.full(len(path.meshes[-1].h), 2)))
        return path.meshes[halvings]

    def _refined(self, path: Path, needed: Sequence[bool], grad: Any, given: Vector) -> Vector:
        """The derivative along each of the `given` tangents, pulled back by any `grad`."""
        self.require_same_rates(path.x)
        # torch gives zeros for an input that is held fixed. The rates need no derivative in that.
        tangents = [[_copied(t) if t is not None and t.any() else None for t in dx] for dx in given]
        for dx in tangents:  # A jvp needs one tangent at least, and y0 can always have one.
            dx[1] = torch.zeros_like(path.x[1]) if dx[1] is None else dx[1]
        moving = tuple(n or any(dx[i] is not None for dx in tangents) for i, n in enumerate(needed))

        def derivative(mesh: Mesh) -> Vector:
            f = partial(self.solution, mesh)
            for dx in tangents:
                f = partial(_along, f, dx, path.y)
            return [f(*path.x)] if grad is None else products.vjp(f, path.x, needed, grad)

        if moving not in path.checked:
            require_differentiable(self._mesh(path, 0), moving)
            path.checked.add(moving)
        new, rtol = derivative(self._mesh(path, 0)), self.integrator.rtol
        if not all(v is None or v.isfinite().all() for dx in [[grad], *tangents] for v in dx):
            return new  # Loss scaling relies on overflows passing through.
        change, warn_above = partial(self._change, path, grad, tangents), max(DOUBTFUL, 30 * rtol)
        changes = []
        for halvings in count(1):
            old, new = new, derivative(mesh := self._mesh(path, halvings))
            at_limit = halvings >= MOST_HALVINGS and len(mesh.h) > FEW_STEPS
            changes.append(change(old, new, _at_least_one))
            # Slow convergence means rough rates, on which two meshes can agree by chance.
            error = max(changes[-2:]) if halvings > 2 else changes[-1]
            # Each halving costs twice as much as the last, so less is asked of it.
            converged = error <= min(25 * rtol * 4**halvings, warn_above)
            if converged or at_limit or not has_room(self, 2 * len(mesh.h)):
                break
        if not converged and (error := change(old, new, _own_size)) > warn_above:
            self.wrapper._warn(
                "mesh",
                f"The derivative through {self.name} still changed by {error:.1e} on going to "
                f"{len(mesh.h):,} steps. The rates may be rough, or vary faster than the path "
                "shows. Tighten rtol and atol, or solve shorter spans of time.",
            )
            return new
        # No mesh mends an error in the path itself, so see what that does to the derivative.
        nudged, share = self._mesh(path, halvings - 1).nudged
        pairs = zip(old, derivative(nudged), strict=True)
        corrected = [a if a is None else a + (b - a) / share for a, b in pairs]
        warn_of_error(mesh, change(corrected, old, _own_size), warn_above)
        return new

    def _change(
        self, path: Path, grad: Any, tangents: Vector, old: Vector, new: Vector, size: Any
    ) -> float:
        """How far two results differ, relatively, beyond what the solver's tolerance blurs.

        `size(x)` is the unit of an input. That of an output is its size as the solver sees it.
        """
        rtol = self.integrator.rtol
        y_unit = path.y.abs() + self.unpacked(self.atol).abs() / rtol
        blur = rtol * (1 if grad is None else float((grad.abs() * y_unit).sum()))
        for dx in tangents:
            pairs = zip(dx, path.x, strict=True)
            blur *= max(_largest(t / size(x)) for t, x in pairs if t is not None)
        worst = 0.0
        for i, (a, b) in enumerate(zip(old, new, strict=True)):
            if b is None:
                continue
            if not b.isfinite().all():
                raise RuntimeError(
                    f"The derivative through {self.name} is not finite. The rates have none in an "
                    "argument here, as a root has none at 0, or the system is so unstable that "
                    "it overflows. Move that argument, or shorten the time."
                )
            unit = 1 / y_unit if grad is None else size(path.x[i])
            if (change := _largest((b - a) * unit)) > blur:
                worst = max(worst, change / (_largest(b * unit) + blur))
        return worst


def _along(f: Callable[..., Tensor], dx: Vector, like: Tensor, *x: Tensor) -> Tensor:
    return products.jvp(f, x, dx, like)


def _own_size(x: Tensor) -> Tensor:
    return x.abs().where(x != 0, 1)


def _at_least_one(x: Tensor) -> Tensor:
    """A tiny input may be near zero, or in small units. That is cause to refine, not to warn."""
    return x.abs().clamp(min=1)


def _copied(tensor: Tensor) -> Tensor:
    return torch.from_numpy(to_array(tensor))


def _largest(tensor: Tensor) -> float:
    return float(np.abs(to_array(tensor)).max(initial=0))

"""What a derivative of `odeint` rests on: rates that autograd sees whole, and an accurate path."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from extautograd.solvers.mesh import Mesh
from extautograd.solvers.residual_checks import cut_message, find_cut, shaken

SMALLEST_JUMP = 1e-4  # As a share of the rates beside it.
HALVINGS = 40  # They leave 1e-12 of a step, and a switch that is nudged leaves that bracket.
STATE_NUDGE, ARGUMENT_NUDGE = 1e-10, 1e-5  # An argument may be a small offset to a large time.


def require_differentiable(mesh: Mesh, moving: Sequence[bool]) -> None:
    call, point = mesh.call, (mesh.stages, *mesh.x)
    residual = partial(call.residual, mesh)
    with torch.enable_grad():
        if residual(*point).requires_grad:
            raise TypeError(
                f"{call.name} reads a tensor that needs a gradient from a closure or an object. "
                "Pass it, or the module that holds it, in args."
            )
    if (time := find_switch(mesh, moving)) is not None:
        raise RuntimeError(
            f"{call.name} jumps at t = {time:.6g}, at a switch that depends on the state or on an "
            "argument, or lies at a time in t that needs a gradient. The derivative would miss how "
            "that time moves. Find the time with implicit, and call odeint on each side, as "
            "docs/odes.md shows. Or smooth it with a sigmoid."
        )
    # The response to a steady push, in which a term counts as much as it does in a gradient.
    tangent = mesh.solve(mesh.stages.abs() * shaken(torch.ones_like(mesh.sizes)), False)
    tangent /= (tangent / mesh.sizes).abs().max() or 1
    if (cut := find_cut(residual, point, moving, mesh.weights, tangent)) is not None:
        raise RuntimeError(cut_message(call.name, call.name_of(cut - 1) if cut else "the state"))


def find_switch(mesh: Mesh, moving: Sequence[bool]) -> float | None:
    """The time of a jump in the rates that moves with the state, or with an input that is moving.

    Each step is halved again and again, towards the larger second difference of the rates.
    That shrinks to nothing on a curve or at a kink, and stays as it is at a jump.
    """
    call, x, times = mesh.call, mesh.x, mesh.times
    states = torch.cat([call.packed(x[1])[None], mesh.stages[:, -1]])
    size = call.slopes(times, states, x).abs()
    unseen = (call.integrator.rtol * mesh.sizes + call.atol) / abs(times[-1] - times[0])
    least = SMALLEST_JUMP * (size[:-1] + size[1:]) + unseen
    t, y = (torch.stack([v[:-1], v[1:]], 1) for v in (times, states))  # The ends of each bracket.
    step = torch.arange(len(t), device="cpu")
    for _ in range(HALVINGS):
        t, y = _with_middles(_with_middles(t)), _with_middles(_with_middles(y))
        bends = call.slopes(t, y, x).diff(n=2, dim=1)[:, ::2].abs() / least[:, None]
        worst, half = bends.nan_to_num().amax((2, 3)).max(1)
        if not len(kept := (worst > 1).nonzero()):
            return None
        ends = 2 * half[kept] + torch.tensor([0, 2], device="cpu")
        t, y, least, step = t[kept, ends], y[kept, ends], least[kept[:, 0]], step[kept[:, 0]]

    # A time in t that moves drags its two steps along, and any jump in them.
    dragged = torch.isin(step, torch.cat([mesh.outputs - 1, mesh.outputs]))
    if moving[0] and dragged.any():
        return float(t[dragged][0, 0])
    # Elsewhere a switch at a fixed time is harmless. Any other leaves its bracket when nudged.
    jump, point = call.slopes(t, y, x).diff(dim=1)[:, 0], [y, *x]
    nudges = {0: STATE_NUDGE * shaken(mesh.sizes)}
    for i, argument in enumerate(x[2:], start=3):  # In `point`, they follow y, t and y0.
        if moving[i - 1]:
            nudges[i] = ARGUMENT_NUDGE * shaken(argument.where(argument != 0, 1))
    for (i, nudge), sign in product(nudges.items(), (1, -1)):
        nudged = [*point[:i], point[i] + sign * nudge, *point[i + 1 :]]
        change = call.slopes(t, nudged[0], nudged[1:]).diff(dim=1)[:, 0] - jump
        left = ((jump.abs() > least) & (change.abs() > jump.abs() / 2)).flatten(1).any(1)
        if left.any():
            return float(t[left][0, 0])
    return None


def _with_middles(points: Tensor) -> Tensor:
    """With one more point between each two, along the second axis."""
    doubled = points.repeat_interleave(2, 1)
    return (doubled[:, :-1] + doubled[:, 1:]) / 2


def warn_of_error(mesh: Mesh, in_derivative: float, tolerance: float) -> None:
    """Warn if the solver's error matters, at the output times or in a derivative."""
    call, sizes = mesh.call, mesh.stages.abs().amax((0, 1))
    # An unknown may stay below atol. If all of them do, atol is too large for these units.
    small = torch.minimum(100 * call.atol / tolerance, sizes.amax(1, keepdim=True))
    errors = mesh.error[mesh.outputs[1:] - 1, -1] / (sizes + small)
    in_result = float(errors.nan_to_num().abs().max())
    if max(in_result, in_derivative) > tolerance:
        call.wrapper._warn(
            "miss",
            f"The solver's path misses the ODE of {call.name}, so the result may be off by "
            f"{in_result:.0e} and this derivative by {in_derivative:.0e}, relatively. Tighten rtol "
            'and atol, try method="Radau", or shorten the time if the system is chaotic. A '
            "solver= must solve these same rates.",
        )

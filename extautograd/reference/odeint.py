"""The solution of an ODE from any outside solver, differentiated by an equation that it satisfies.

Whichever method found the path, it obeys Radau's collocation equations on a fine enough mesh.
A step of length `h` from `(t, y)` has three stages `Y`, of which the last starts the next step:

    Y = y + h WEIGHTS @ rates(t + h NODES, Y).

So that is the residual of an `Implicit`, and one batched call of `rates` evaluates all of it.
The equations are stable on stiff problems, and nothing is integrated backwards in time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from extautograd.core.function import function_named
from extautograd.core.torch_private import uncompiled
from extautograd.reference.implicit import Implicit
from extautograd.solvers.equation import Equation
from extautograd.solvers.integrator import Integrator
from extautograd.solvers.mesh import NODES, WEIGHTS, Mesh
from extautograd.solvers.refinement import RefinedCall

_apply = function_named("Odeint")


@uncompiled
def odeint(
    rates: Callable[..., Tensor],
    y0: Tensor,
    t: Any,
    *,
    args: Sequence[Any] = (),
    method: Any = "LSODA",
    rtol: float = 1e-7,
    atol: Any = 1e-9,
    batch_dims: int = 0,
    solver: Callable[..., Any] | None = None,
) -> Tensor:
    """Solve `dy/dt = rates(t, y, *args)` from `y(t[0]) = y0`. Returns `y` at each of the times `t`.

    `rates` is torch code or a module. Gradients reach `y0`, `t`, the tensors in `args`, and the
    parameters of a module that is `rates` or one of `args`.

    - `method`, `rtol` and `atol` are those of SciPy's `solve_ivp`. The default handles stiffness.
    - `batch_dims` leading axes of `y0` count independent samples, of up to 200 unknowns each.
    - `solver(y0, t, *args)` replaces SciPy. It is any code on NumPy arrays, and returns what
      SciPy's `OdeSolution` offers: the times `.ts` of its steps, and the states when it is called.

    Supports higher derivatives, forward mode and vmap. A derivative warns if the path is inaccurate
    or the mesh cannot resolve it. It raises if `rates` leaves torch, or jumps at a state.

    >>> k = torch.tensor(0.5, requires_grad=True)
    >>> odeint(lambda t, y, k: -k * y, torch.tensor(1.0), [0, 2], args=(k,))[-1].backward()
    >>> k.grad  # -2 exp(-1)
    tensor(-0.7358)
    """
    call = Collocation(rates, y0, t, args, batch_dims, Integrator(method, rtol, atol, solver))
    return _apply(call, call.take_inputs())


class Collocation(RefinedCall):
    """The ODE as equations on a mesh. `x` is `(t, y0, *others)`, and a state is `(samples, n)`."""

    def residual(self, mesh: Mesh, stages: Tensor, *x: Tensor) -> Tensor:
        t, y0 = x[:2]
        times = mesh.times.index_put((mesh.outputs,), t)  # The output times can have gradients.
        h = times.diff()
        slopes = self.slopes(times[:-1, None] + h[:, None] * NODES, stages, x)
        starts = torch.cat([self.packed(y0)[None], stages[:-1, -1]])
        return stages - starts[:, None] - torch.einsum("k,ij,kj...->ki...", h, WEIGHTS, slopes)

    def solution(self, mesh: Mesh, *x: Tensor) -> Tensor:
        """`y(t)`. The outside solver has found the stages, and the mesh solves with `dr/dY`."""
        residual = partial(self.residual, mesh)
        equation = Equation(
            self, solve=lambda *_: mesh.stages.clone(), residual=residual, factorise=lambda *_: mesh
        )
        stages = Implicit.apply(equation, *x)
        return self.unpacked(torch.cat([self.packed(x[1])[None], stages[:, -1]])[mesh.outputs])

"""Running the outside solver of `odeint`, SciPy's or the user's, until it ends or fails."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy import integrate

from extautograd.core.wrapping import require_callable

METHODS = "LSODA", "RK23", "RK45", "DOP853", "Radau", "BDF"
MOST_STEPS = 100_000


@dataclass
class Integrator:
    method: Any
    rtol: float
    atol: Any
    solver: Callable[..., Any] | None

    def __post_init__(self) -> None:
        self.atol = np.asarray(self.atol, float)
        if self.method in METHODS:
            self.method = getattr(integrate, self.method)
        if not (isinstance(self.method, type) and issubclass(self.method, integrate.OdeSolver)):
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}.")
        if not (0 < self.rtol < 1 and np.all(self.atol > 0) and np.isfinite(self.atol).all()):
            raise ValueError("rtol must lie between 0 and 1, and atol must be positive and finite.")
        if self.solver is not None:
            require_callable(self.solver, "solver")

    def integrate(self, rates: Any, y0: np.ndarray, t: np.ndarray, atol: np.ndarray) -> Any:
        """What `solve_ivp` does, but with an end. `y0` and `atol` are `(samples, n)`."""
        (samples, n), options = y0.shape, {"rtol": self.rtol, "atol": atol.ravel()}
        if samples > 1 and self.method is integrate.LSODA:
            options |= {"lband": n - 1, "uband": n - 1}
        elif samples > 1 and self.method in (integrate.Radau, integrate.BDF):
            options["jac_sparsity"] = scipy.sparse.block_diag([np.ones((n, n))] * samples)
        stepper = self.method(rates, t[0], y0.ravel(), t[-1], **options)
        times, pieces = [t[0]], []
        while stepper.status == "running":
            failure = stepper.step()
            if not np.isfinite(stepper.y).all():
                failure = "The state is no longer finite."
            elif stepper.t == times[-1]:
                failure = failure or "Its steps have shrunk to nothing."
            elif len(times) > MOST_STEPS:
                failure = f"It has taken {MOST_STEPS:,} steps. Solve a long span in several calls."
            if failure:
                raise RuntimeError(
                    f"The solver stopped at t = {times[-1]:.6g}, short of {t[-1]:.6g}. {failure} "
                    "The solution may blow up there, or leave the domain of the rates, or chatter "
                    'at a switch. A stiff problem needs method="LSODA", "BDF" or "Radau".'
                )
            times.append(stepper.t)
            pieces.append(stepper.dense_output())
        return integrate.OdeSolution(times, pieces)


def require_whole_path(path: Any, t: np.ndarray, size: int) -> None:
    """What the user's own solver returned must cover the times `t`, with states of this size."""
    if not (callable(path) and hasattr(path, "ts")):
        raise TypeError(
            f"solver returned {type(path).__name__}, and must return a function of time that has "
            "the times of its steps in .ts, such as solve_ivp(..., dense_output=True).sol."
        )
    first, last, slack = np.min(path.ts), np.max(path.ts), 1e-9 * np.ptp(t)  # Summed steps round.
    if not (first <= t.min() + slack and last >= t.max() - slack):
        raise RuntimeError(
            f"solver covered only t = {first:.6g} to {last:.6g}, of {t.min():.6g} to "
            f"{t.max():.6g}. See whether it failed, or stopped at an event."
        )
    states = np.asarray(path(t))
    if states.shape[-1:] != t.shape or states.size != size * len(t):
        raise ValueError(
            f"Called on {len(t)} times, the result of solver gave shape {states.shape}. It must "
            f"give {(size, len(t))}, with the times along the last axis."
        )
    if not np.isfinite(states).all():
        raise RuntimeError("solver returned states that are not finite. See whether it failed.")

"""odeint's error and time beside torchdiffeq and finite_difference, and its growth with the steps.

torchdiffeq is optional: pip install torchdiffeq
"""

import importlib.util
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from jacobian import peak_bytes
from scipy.integrate import solve_ivp
from solvers import seconds
from torch import Tensor

import extautograd as ea

RTOL, ATOL = 1e-7, 1e-9  # odeint's defaults, which every method gets.
PATIENCE = 30  # Seconds.


def predators(t: Any, y: Any, k: Any, stack: Callable[..., Any] = torch.stack) -> Any:
    return stack([k[0] * y[0] - y[0] * y[1], y[0] * y[1] - k[1] * y[1]])


def kinetics(t: Any, y: Any, k: Any, stack: Callable[..., Any] = torch.stack) -> Any:
    first, second, third = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return stack([third - first, first - second - third, second])


@dataclass
class Problem:
    """The loss is the sum of the last component. Slopes are in the logarithms of `k`."""

    rates: Callable[..., Any]
    y0: np.ndarray
    t: np.ndarray
    k: np.ndarray

    def solve(self, k: np.ndarray, method: Any = "LSODA", tighter: float = 1) -> np.ndarray:
        span, y0 = (self.t[0], self.t[-1]), self.y0.astype(k.dtype)
        options: Any = {"rtol": RTOL / tighter, "atol": ATOL / tighter}
        return solve_ivp(self.rates, span, y0, method, self.t, args=(k, list), **options).y.T

    def by_complex_step(self, method: str) -> np.ndarray:
        points = self.k + 1e-20j * np.diag(self.k)
        return np.array([self.solve(k, method, 1e5)[:, -1].sum().imag * 1e20 for k in points])

    def gradient(self, route: Callable[["Problem", Tensor], Tensor]) -> np.ndarray:
        k = torch.tensor(self.k, requires_grad=True)
        return torch.autograd.grad(route(self, k)[:, -1].sum(), k)[0].numpy() * self.k


PLAIN = Problem(predators, np.array([2.0, 1]), np.linspace(0, 10, 11), np.array([1.2, 0.9]))
STIFF = Problem(
    kinetics, np.eye(3)[0], np.r_[0, np.geomspace(1e-2, 1e3, 10)], np.array([0.04, 3e7, 1e4])
)


def ours(problem: Problem, k: Tensor) -> Tensor:
    return ea.odeint(problem.rates, torch.tensor(problem.y0), torch.tensor(problem.t), args=(k,))


def by_differences(problem: Problem, k: Tensor) -> Tensor:
    return ea.finite_difference(problem.solve)(k)


def by_torchdiffeq(problem: Problem, k: Tensor, adjoint: bool) -> Tensor:
    peer = importlib.import_module("torchdiffeq")
    solve = partial(peer.odeint_adjoint, adjoint_params=(k,)) if adjoint else peer.odeint
    y0, t = torch.tensor(problem.y0), torch.tensor(problem.t)
    return solve(partial(problem.rates, k=k), y0, t, rtol=RTOL, atol=ATOL)


def give_up(*_: object) -> NoReturn:
    raise TimeoutError


def beside_peers(title: str, problem: Problem, truth: np.ndarray) -> None:
    routes: dict[str, Any] = {"odeint": ours, "finite_difference": by_differences}
    if importlib.util.find_spec("torchdiffeq"):
        routes["torchdiffeq, adjoint"] = partial(by_torchdiffeq, adjoint=True)
        routes["torchdiffeq, direct"] = partial(by_torchdiffeq, adjoint=False)
    signal.signal(signal.SIGALRM, give_up)
    for name, route in routes.items():
        run = partial(problem.gradient, route)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                signal.alarm(PATIENCE)
                error = np.linalg.norm(run() - truth) / np.linalg.norm(truth)
            except TimeoutError:
                print(f"{title}, {name}: not finished in {PATIENCE} s")
                continue
            signal.alarm(0)
            taken = min(seconds(run) for _ in range(5))
        said = ", ".join(sorted({w.category.__name__ for w in caught})) or "no warning"
        print(f"{title}, {name}: error {error:.0e}, {taken:.3f} s, {said}")
    runs = partial(ours, problem, torch.tensor(problem.k)), partial(problem.gradient, ours)
    alone, both = np.min([[seconds(run) for run in runs] for _ in range(9)], 0)
    print(f"{title}, odeint and its gradient / its solve alone: {both / alone:.2f}x")


def pendulum(t: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """It is driven and damped, so each span of time takes the same number of steps."""
    return torch.stack([y[1], k[0] * t.cos() - k[1] * y[1] - y[0].sin()])


def at_length(end: int) -> None:
    PLAIN.gradient(ours)  # torch imports more on its first backward.
    problem = Problem(pendulum, np.zeros(2), np.linspace(0, end, 11), np.array([0.3, 0.5]))
    start = peak_bytes()
    taken = seconds(partial(problem.gradient, ours))
    print(f"A pendulum to t = {end}: {taken:.2f} s, {(peak_bytes() - start) / 1e6:.0f} MB")


def main() -> None:
    torch.set_num_threads(1)
    if len(sys.argv) > 1:
        return at_length(int(sys.argv[1]))
    for end in (500, 5000):  # A process each, since a process's peak never falls.
        subprocess.run([sys.executable, __file__, str(end)], check=True)
    beside_peers("Lotka-Volterra", PLAIN, PLAIN.by_complex_step("DOP853"))
    beside_peers("Robertson", STIFF, STIFF.by_complex_step("BDF"))


if __name__ == "__main__":
    main()

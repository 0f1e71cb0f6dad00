"""Right digits of the automatic step, beside SciPy's differentiators with their defaults."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.differentiate import derivative
from scipy.optimize import approx_fprime

import extautograd as ea

Scalar = Callable[[Any], Any]
NOISE = np.random.default_rng(0)
CASES: dict[str, tuple[Scalar, Scalar, float]] = {
    "tanh near 0.5": (np.tanh, lambda x: np.cosh(x) ** -2, 0.5),
    "1 / x near 1e-7": (lambda x: 1 / x, lambda x: -(x**-2), 1e-7),
    "cos near 1e6": (np.cos, lambda x: -np.sin(x), 1e6),
    "sin in float32": (lambda x: np.sin(np.float32(x)).astype(float), np.cos, 0.4),
    "exp to 4 decimals": (lambda x: np.exp(x).round(4), np.exp, 0.4),
    "sin with noise of 1e-5": (
        lambda x: np.sin(x) + 1e-5 * NOISE.normal(size=x.shape),
        np.cos,
        0.4,
    ),
}


def ours(f: Scalar, x: float) -> tuple[float, int]:
    found = ea.finite_difference(f).estimate(torch.tensor(x, dtype=torch.float64))
    return found.jacobian.item(), found.calls


def adaptive(f: Scalar, x: float) -> tuple[float, int]:
    found = derivative(f, x)
    return float(found.df), int(found.nfev)


def fixed(f: Scalar, x: float) -> tuple[float, int]:
    return approx_fprime(np.array([x]), lambda v: f(v)[0]).item(), 2


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"{'median digits (calls) over 21 points':<40}ours        derivative  approx_fprime")
    for name, (f, truth, near) in CASES.items():
        points, cells = near * np.linspace(1, 1.1, 21), []
        for method in (ours, adaptive, fixed):
            slopes, calls = np.array([method(f, x) for x in points]).T
            errors = np.nan_to_num(abs(slopes / truth(points) - 1), nan=1).clip(1e-16, 1)
            cells.append(f"{abs(np.log10(np.median(errors))):4.1f} ({np.median(calls):2.0f})   ")
        print(f"{name:<40}{''.join(cells)}")


if __name__ == "__main__":
    main()

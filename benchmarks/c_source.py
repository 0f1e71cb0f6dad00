"""differentiate_c beside one plain call of the same C: time, the tape's memory, and the build."""

import ctypes
import os
import re
import tempfile
import time
import timeit
from collections.abc import Callable

import numpy as np
import torch

import extautograd as ea

RING = """
#include <math.h>
#include <string.h>
void f(int n, const double *x, double *y) {
  double u[n], v[n];
  memcpy(u, x, sizeof u);
  for (int step = 0; step < STEPS; step++) {
    for (int i = 0; i < n; i++) {
      double left = u[i ? i - 1 : n - 1], here = u[i], right = u[i + 1 < n ? i + 1 : 0];
      v[i] = here + 0.1 * (CHANGE);
    }
    memcpy(u, v, sizeof u);
  }
  for (int i = 0; i < n; i++) y[0] += u[i] * u[i];
}
"""
CHANGES = {
    "tanh, sin and exp": "tanh(right - here) - tanh(here - left) + sin(here) * exp(-here * here)",
    "arithmetic alone": "left - 2 * here + right + 0.1 * x[i] * here * (1 - here)",
}
INPUTS, ROUNDS = 1000, 2000


def tape_mb(gradient: Callable[[], object]) -> int:
    """What the refusal says that it needs, given no room."""
    os.environ["EXTAUTOGRAD_TAPE_MB"] = "0"
    try:
        gradient()
    except RuntimeError as refusal:
        return int(re.findall(r"needs (\d+) MB", str(refusal))[0])
    finally:
        del os.environ["EXTAUTOGRAD_TAPE_MB"]
    raise AssertionError("The tape's limit was ignored.")


def measure(name: str, steps: int) -> None:
    source = RING.replace("CHANGE", CHANGES[name]).replace("STEPS", str(steps))
    start = time.perf_counter()
    f = ea.differentiate_c(source, "f", outputs=1)
    build = time.perf_counter() - start
    plain = ea.compile_c(source).f
    plain.argtypes = [ctypes.c_int, *[np.ctypeslib.ndpointer(np.float64)] * 2]
    x = torch.rand(INPUTS, dtype=torch.float64, requires_grad=True)
    array, y = x.detach().numpy(), np.zeros(1)
    runs = [lambda: torch.autograd.grad(f(x), x), lambda: plain(INPUTS, array, y)]
    runs[0]()  # The first derivative has the full test, and later ones have it now and again.
    # By the clock, since the routine runs in another process. In turn, so that load slows both.
    times = [[timeit.timeit(run, number=1) for run in runs] for _ in range(ROUNDS)]
    ours, peer = np.mean(times, 0)
    label = f"differentiate_c / plain C ({1000 * peer:.2f} ms), {name}, {steps} steps"
    print(f"{label:<66} {ours / peer:7.2f}x  tape {tape_mb(runs[0])} MB, build {build:.1f} s")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EXTAUTOGRAD_CACHE"] = cache
        for name in CHANGES:
            for steps in (20, 200):
                measure(name, steps)


if __name__ == "__main__":
    main()

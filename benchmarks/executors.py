"""How much sooner a slow function's gradient comes from several workers than from one."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import loky
import numpy as np
import torch
from distributed import Client, LocalCluster

import extautograd as ea


def computes(x: np.ndarray) -> np.ndarray:
    end = time.process_time() + 0.02
    while time.process_time() < end:
        pass
    return np.sin(x)


def sleeps(x: np.ndarray) -> np.ndarray:
    time.sleep(0.05)
    return np.sin(x)


def seconds(
    fn: Callable[..., Any], inputs: int, executor: Executor | None, rounds: int = 3
) -> float:
    """The best time of forward and backward. The first round starts the workers."""
    f = ea.finite_difference(fn, step=1e-5, executor=executor, progress=False)
    x, times = torch.rand(inputs, dtype=torch.float64, requires_grad=True), []
    for _ in range(rounds):
        start = time.perf_counter()
        (grad,) = torch.autograd.grad(f(x).sum(), x)
        times.append(time.perf_counter() - start)
        torch.testing.assert_close(grad, x.cos())
    return min(times)


def main() -> None:
    with loky.ProcessPoolExecutor(1) as one, loky.ProcessPoolExecutor(2) as two:
        gain = seconds(computes, 32, one) / seconds(computes, 32, two)
    print(f"{'speed-up of 2 processes over 1, 20 ms of work, 32 inputs':<66} {gain:7.2f}x")
    workers = {"n_workers": 1, "threads_per_worker": 16, "silence_logs": logging.ERROR}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    local = LocalCluster(
        host="127.0.0.1", dashboard_address=None, scheduler_kwargs=scheduler, **workers
    )
    with local, Client(local) as client:
        gain = seconds(sleeps, 128, None, rounds=1) / seconds(sleeps, 128, client.get_executor())
    print(f"{'speed-up of 16 Dask threads over none, 50 ms of sleep, 128 inputs':<66} {gain:7.2f}x")


if __name__ == "__main__":
    main()

"""Time as a ratio to a peer in the same run, which carries over between machines."""

import timeit
from collections.abc import Callable

import torch


def compare(name: str, ours: Callable[[], object], peer: Callable[[], object], rounds: int) -> None:
    """Print the ratio of the best times, having checked that both compute the same."""
    torch.testing.assert_close(ours(), peer(), rtol=1e-4, atol=1e-5)
    # In turn, so that a busy spell slows both.
    times = [[timeit.timeit(run, number=1) for run in (ours, peer)] for _ in range(rounds)]
    best_ours, best_peer = map(min, zip(*times, strict=True))
    print(f"{name:<66} {best_ours / best_peer:7.2f}x", flush=True)

"""The time and memory of batch_jacobian, and the time of check on a large input."""

import resource
import sys
import time
from functools import partial

import torch
from timing import compare
from torch import nn
from torch.func import jacfwd, jacrev, vmap

import extautograd as ea


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, outputs))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def memory() -> None:
    """This runs first, since a process's peak never falls."""
    model, x = mlp(3, 300), torch.randn(1024, 64, 3)
    ea.batch_jacobian(model, x[:1, :1], batch_dims=2)  # Loads torch's code, which is not the job's.
    before = peak_bytes()
    result = ea.batch_jacobian(model, x, batch_dims=2, chunk_size=32)
    name = "batch_jacobian's peak memory / its result, 1,024 x 64, 3 -> 300"
    print(f"{name:<66} {(peak_bytes() - before) / result.nbytes:7.2f}x")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    memory()
    for inputs, outputs, mode in ((3, 300, jacfwd), (300, 3, jacrev)):
        model, x = mlp(inputs, outputs).requires_grad_(False), torch.randn(64, 32, inputs)
        ours, peer = partial(ea.batch_jacobian, model, x, batch_dims=2), vmap(vmap(mode(model)))
        name = f"batch_jacobian / vmap({mode.__name__}), 64 x 32, {inputs} -> {outputs}"
        compare(name, ours, partial(peer, x), rounds=20)
    x, start = torch.randn(1000, 1000, dtype=torch.float64), time.perf_counter()
    ea.check(torch.tanh, x).assert_ok()
    print(f"{'check on tanh, 1,000,000 elements':<66} {time.perf_counter() - start:7.1f} s")


if __name__ == "__main__":
    main()

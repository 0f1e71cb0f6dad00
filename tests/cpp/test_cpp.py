"""Where the C++ Functions meet Python: threads, exceptions, memory, and the rest of torch."""

import gc
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import MIX, X, spectrum, through
from helpers import close, gradient, leaf, needs_jit_trace, torch_polynomial
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import extautograd as ea
from extautograd.eigen import conditioning, graded, hermitian, solver, spectra
from extautograd.resources import NATIVE


def with_numpy(solve):
    return lambda a: solve(a, solver=np.linalg.eig)


CASES = {
    "polynomial": (through(ea.cpp.polynomial), through(torch_polynomial)),
    "eig": (spectrum(with_numpy(ea.cpp.eig), MIX), spectrum(torch.linalg.eig, MIX)),
    "eigh": (spectrum(ea.cpp.eigh, MIX + MIX.T), spectrum(torch.linalg.eigh, MIX + MIX.T)),
    "finite_difference": (ea.cpp.finite_difference(np.sin), torch.sin),
}
cases = pytest.mark.parametrize(("ours", "truth"), CASES.values(), ids=CASES)


def run(program):
    """In a process of its own, so that a deadlock or a crash fails one test and ends."""
    ea.cpp._bindings()  # Built here, outside the time limit.
    header = "import numpy as np, pytest, torch, extautograd as ea\n"
    done = subprocess.run(
        [sys.executable, "-c", header + program], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_compiles_with_no_warning():
    """It is built with -Wall and -Wextra, and the cache keeps what the compiler said."""
    assert Path(ea.cpp._bindings().__file__).with_suffix(".log").read_text() == ""


def test_the_eigensolvers_of_both_languages_share_their_constants():
    detail = NATIVE / "include/extautograd/detail"
    header = (detail / "spectra.h").read_text() + (detail / "graded.h").read_text()
    constants = re.findall(r"constexpr \w+ k(\w+) = (.+);", header)
    assert len(constants) == header.count("constexpr") > 0
    in_python = vars(spectra) | vars(conditioning) | vars(hermitian) | vars(graded) | vars(solver)
    for name, value in constants:
        assert float(value) == in_python[re.sub(r"\B([A-Z])", r"_\1", name).upper()], name


@cases
def test_what_torch_denies_cpp_raises(ours, truth):
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(RuntimeError, match="functorch"):
            transform(ours)(X)
    with pytest.raises(RuntimeError, match=r"vmap.*Python Function"):
        torch.func.vmap(ours)(X[None])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        ours(forward_ad.make_dual(X, X))


@pytest.mark.parametrize("name", ["polynomial", "finite_difference"])
def test_batched_gradients_are_refused_by_outside_code(name):
    with pytest.raises(NotImplementedError, match="vectorize=True"):
        torch.autograd.functional.jacobian(CASES[name][0], X, vectorize=True)


@cases
def test_tracing_is_refused(ours, truth):
    with pytest.raises(NotImplementedError, match="make_fx"):
        make_fx(lambda x: ours(x))(X)


@cases
@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(ours, truth):
    with pytest.raises(NotImplementedError, match=r"jit\.trace"):
        torch.jit.trace(lambda x: ours(x), X)


@cases
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
        lambda f: torch.compile(lambda x: f(x), backend="eager"),
    ],
    ids=["checkpoint", "compile"],
)
def test_the_rest_of_torch(ours, truth, wrap):
    x = X.clone().requires_grad_()
    close(gradient(wrap(ours), x), gradient(truth, x), 1e-9)


@cases
def test_a_second_backward_needs_the_graph_retained_and_is_identical(ours, truth):
    loss = ours(x := X.clone().requires_grad_()).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert torch.equal(*first, *torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, x)


def test_the_graph_keeps_fn_alive_and_then_lets_it_go():
    def square(x):
        return x * x

    gc.disable()
    try:
        x, alive = leaf(3.0), weakref.ref(square)
        y = ea.cpp.finite_difference(square)(x)
        del square
        close(torch.autograd.grad(y, x)[0], 6, 1e-9)
        del y
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), KeyboardInterrupt()])
def test_an_exception_in_backward_arrives_as_itself(error):
    def fragile(x):
        if x != 1:
            raise error
        return x

    y = ea.cpp.finite_difference(fragile)(leaf(1.0))
    with pytest.raises(type(error)) as caught:
        y.backward()
    assert caught.value is error


def test_callbacks_from_many_threads_and_within_each_other_do_not_deadlock():
    program = """
import time
from concurrent.futures import ThreadPoolExecutor

def solver(a):
    time.sleep(0)  # Hands the GIL to another thread.
    return np.linalg.eigh(a)

@ea.cpp.finite_difference
def cosine(x):
    with torch.enable_grad():  # A whole backward, through C++, within a callback.
        x = torch.tensor(x, requires_grad=True)
        sines = ea.cpp.finite_difference(np.sin, step=1e-3)(x)
        values = ea.cpp.eigh(sines.diag(), solver=solver)[0]
        return torch.autograd.grad(values.sum(), x)[0].numpy()

x = torch.tensor([0.3, 0.7], dtype=torch.float64, requires_grad=True)
shared = cosine(x).sum()
def work(k):
    return torch.autograd.grad(shared if k % 2 else cosine(x).sum(), x, retain_graph=True)[0]
with ThreadPoolExecutor(4) as pool:
    print(all(g.allclose(-x.sin(), atol=1e-5) for g in pool.map(work, range(40))))
# It exits with `shared` alive, so a graph lets go of a Python function during shutdown.
"""
    assert run(program) == "True\n"


def test_another_device_whose_backward_runs_on_another_thread():
    """torch's lazy device needs no GPU. It can be set up only once in a process."""
    pytest.importorskip("torch._lazy.ts_backend")
    program = """
import torch._lazy.ts_backend
torch._lazy.ts_backend.init()

def slope(x):
    values = ea.cpp.eigh(x[:4].reshape(2, 2), solver=np.linalg.eigh)[0]
    y = ea.cpp.finite_difference(np.sin)(ea.cpp.polynomial(x, values))
    assert y.device == x.device
    return torch.autograd.grad(y, x)[0]

x = torch.tensor([1.0, 0.5, 0.5, 2.0], dtype=torch.float64)
lazy = x.to("lazy").requires_grad_()
print(slope(lazy).cpu().allclose(slope(x.requires_grad_())))
with pytest.raises(ValueError, match="two devices"):
    ea.cpp.polynomial(lazy, torch.ones(2))
with pytest.raises(KeyError):
    ea.cpp.finite_difference(lambda x: {1.0: x}[x[0]])(lazy).sum().backward()
"""
    assert run(program) == "True\n"

"""Every Python Function under torch's transforms, against the same formula in plain torch."""

import gc
import weakref

import numpy as np
import pytest
import torch
from cases import ALL, SMOOTH, X
from helpers import close, gradient, leaf, needs_jit_trace, random
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint

import extautograd as ea


def pair(f):
    return lambda x: vmap(f, 1)(torch.stack([x, 2 * x], 1))


def pulled_back_later(f):
    def run(x):
        y, pull_back = torch.func.vjp(f, x)
        with torch.no_grad():
            return pull_back(y)[0]

    return run


FIRST = {
    "grad": lambda f: grad(lambda x: f(x).sum()),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "vmap": pair,
    "vmap twice": lambda f: pair(pair(f)),
    "vmap of jacrev": lambda f: pair(jacrev(f)),
    "vmap of jacfwd": lambda f: pair(jacfwd(f)),
    "jacrev of vmap": lambda f: jacrev(pair(f)),
    "jacfwd of vmap": lambda f: jacfwd(pair(f)),
    "vjp": pulled_back_later,
    "checkpoint": lambda f: (
        lambda x: gradient(
            lambda x: checkpoint(f, x, use_reentrant=False), x.clone().requires_grad_()
        )
    ),
}


@pytest.mark.parametrize("transform", FIRST)
@pytest.mark.parametrize("name", ALL)
def test_first_derivatives(name, transform):
    close(*(FIRST[transform](f)(X) for f in ALL[name]), 1e-9)


@pytest.mark.parametrize("modes", ["rr", "rf", "fr", "ff", "fff", "rrr", "frf", "rfr", "ffr"])
@pytest.mark.parametrize("name", SMOOTH)
def test_higher_derivatives_in_any_mix_of_modes(name, modes):
    ours, truth = SMOOTH[name]
    for mode in modes:
        ours, truth = {"r": jacrev, "f": jacfwd}[mode](ours), jacrev(truth)
    close(ours(X), truth(X), 1e-9)


def test_second_derivatives_that_plain_functions_lose():
    def square(x):
        return ea.polynomial(x.new_tensor([1, 0, 0, 0]), torch.stack([x, x]))

    def cube(x):
        return ea.polynomial(x * x.new_tensor([1, 0, 0, 0]), torch.stack([x, x]))

    x = leaf(2.0)
    close(torch.autograd.functional.hessian(lambda x: cube(x) + x**2, x), 14)
    close(torch.autograd.functional.hessian(cube, x), 12)
    close(jacfwd(jacfwd(square))(x), 2)


@pytest.mark.parametrize("name", sorted(ALL.keys() - {"mul_constant"}))
def test_tracing_that_would_freeze_an_outside_call_is_refused(name):
    with pytest.raises(NotImplementedError, match="linearize"):
        torch.func.linearize(ALL[name][0], X)


@pytest.mark.parametrize("name", sorted(ALL.keys() - {"mul_constant"}))
@pytest.mark.parametrize("strict", [False, True])
def test_export_is_refused_with_the_way_out(name, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ALL[name][0](x)

    kind = RuntimeError if strict else NotImplementedError
    with pytest.raises(kind, match=r"torch\.export.* record torch.*custom_op"):
        torch.export.export(Model(), (X,), strict=strict)


@pytest.mark.parametrize("name", ["polynomial", "external", "finite_difference"])
def test_the_old_batching_is_refused_with_the_way_out(name):
    with pytest.raises(NotImplementedError, match=r"vectorize=True.*jacrev"):
        torch.autograd.functional.jacobian(ALL[name][0], X, vectorize=True)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: ea.mul_constant(x, 2.0),
        lambda x: ea.cpp.mul_constant(x, 2.0),
        ALL["polynomial"][0],
        lambda x: ea.eig(torch.diag(x))[1],
        lambda x: ea.eigh(torch.diag(x))[1],
        ALL["external"][0],
        ALL["finite_difference"][0],
    ],
)
def test_outputs_are_freed_without_the_garbage_collector(f):
    gc.disable()
    try:
        y = f(X.clone().requires_grad_())
        alive = weakref.ref(y)
        del y
        assert alive() is None
    finally:
        gc.enable()


@pytest.fixture(scope="module", params=["lazy", "cuda"])
def device(request):
    """A GPU, and torch's lazy device, which NumPy cannot read either and which needs no GPU."""
    if request.param == "lazy":
        pytest.importorskip("torch._lazy.ts_backend").init()
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.mark.parametrize("name", [*ALL, "cpp"])
def test_other_devices(device, name):
    ours, truth = ALL.get(name, (lambda x: ea.cpp.mul_constant(x, 2.0), lambda x: 2 * x))
    x = X.to(device).requires_grad_()
    y = ours(x)
    (got,) = torch.autograd.grad(y.sum(), x)
    assert y.device == got.device == x.device
    close(y.cpu(), truth(X), 1e-9)
    close(got.cpu(), jacrev(truth)(X).sum(0), 1e-9)


def test_two_devices_are_refused_unless_one_holds_a_cpu_scalar(device):
    f = ea.external(np.multiply, vjp=lambda g, y, a, b: (g * b, (g * a).sum()))
    with pytest.raises(ValueError, match="two devices"):
        f(X.to(device), X)
    scalar = leaf(2.0)
    close(gradient(lambda b: f(X.to(device), b), scalar), X.sum())


@needs_jit_trace
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["external", "finite_difference", "implicit"])
def test_a_trace_is_refused_with_the_way_out(name):
    with pytest.raises(NotImplementedError, match=r"jit\.trace.* record torch.*custom_op"):
        torch.jit.trace(lambda x: ALL[name][0](x), X)


@pytest.mark.parametrize("name", ["external", "finite_difference", "implicit"])
def test_a_full_graph_is_refused_with_the_way_out(name):
    f = torch.compile(lambda x: ALL[name][0](x), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=r"fullgraph=True.* record torch.*custom_op"):
        f(X)


@pytest.mark.parametrize("in_dims", [(0, 0), (1, 0), (0, None)])
def test_vmap_joins_its_axis_to_the_batch(in_dims):
    def product(x, k):
        calls.append(x.shape)
        return np.sin(x) * k

    def of(f):
        return vmap(grad(lambda x, k: f(x, k).square().sum(), (0, 1)), in_dims)(x, k)

    calls = []
    f = ea.external(
        product, vjp=lambda g, y, x, k: (g * np.cos(x) * k, g * np.sin(x)), batch_dims=1
    )
    x, k = random(5, 5, 3), random(5, 3) if in_dims[1] is None else random(5, 5, 3)
    for got, expected in zip(of(f), of(lambda x, k: x.sin() * k), strict=True):
        close(got, expected)
    assert calls == [(25, 3)]

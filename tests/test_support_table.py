"""The manual's table of what each Function supports: "yes" is right, and "raises" raises."""

import functools
import re

import numpy as np
import pytest
import torch
from cases import ALL, MIX, X, sine_rule, spectrum, through
from helpers import ROOT, close, torch_polynomial

import extautograd as ea

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
HEAD, _, *ROWS = (
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in re.search(r"\| Function \|.*?\n\n", (ROOT / "docs/api.md").read_text(), re.S)[0]
    .strip()
    .splitlines()
)
CLAIMS = [
    (row[0].strip("`"), *pair) for row in ROWS for pair in zip(HEAD[1:], row[1:], strict=True)
]


def hermitian(solve, count=3):
    def f(x):
        a = x.outer(x.flip(0)) + x.diag()
        values, vectors = solve(a + a.mH)
        return values[:count] + vectors[0, :count].abs().square()

    return f


def sparse(a):
    places = torch.ones(3, 3).nonzero().T
    return torch.sparse_coo_tensor(places, a.flatten(), check_invariants=True)


def linear(x):
    return 2 * x[::-1]


@functools.cache
def c_sine():
    body = "for (int i = 0; i < n; i++) y[i] = sin(x[i]);"
    source = f"#include <math.h>\nvoid f(int n, const double *x, double *y) {{ {body} }}"
    return ea.differentiate_c(source, "f", outputs=len(X))


FUNCTIONS = {
    "mul_constant": ALL["mul_constant"],
    "polynomial": ALL["polynomial"],
    "eig": ALL["eig"],
    "eigh": (hermitian(ea.eigh), hermitian(torch.linalg.eigh)),
    "matrix_function": (
        lambda x: ea.matrix_function(x.diag() + MIX, "exp"),
        lambda x: torch.linalg.matrix_exp(x.diag() + MIX),
    ),
    "eigsh": (hermitian(lambda a: ea.eigsh(sparse(a), 1), 1), hermitian(torch.linalg.eigh, 1)),
    "external": (
        ea.external(np.sin, vjp=lambda g, y, x: g * np.cos(x).conj(), jvp=sine_rule),
        torch.sin,
    ),
    "external(fn, hvp=...)": (
        ea.external(
            np.sin,
            vjp=lambda g, y, x: g * np.cos(x).conj(),
            jvp=sine_rule,
            hvp=lambda t, g, y, x: -g * (t * y).conj(),
        ),
        torch.sin,
    ),
    "implicit": (ea.implicit(np.sqrt, lambda u, x: u * u - x), torch.sqrt),
    "odeint": (
        lambda x: ea.odeint(lambda t, y: -y * y, x, [0, 0.2], rtol=1e-10)[-1],
        lambda x: x / (1 + x / 5),
    ),
    "differentiate_c": (lambda x: c_sine()(x), torch.sin),
    "finite_difference": ALL["finite_difference"],
    "smoothed": (ea.smoothed(linear, seed=0), lambda x: 2 * x.flip(0)),
    "surrogate(fn)": (ea.surrogate(linear, seed=0), lambda x: 2 * x.flip(0)),
    "surrogate(fn, model=...)": (ea.surrogate(np.sin, model=torch.sin), torch.sin),
    "cpp.mul_constant": (lambda x: ea.cpp.mul_constant(x * x, 1.5), lambda x: 1.5 * x * x),
    "cpp.polynomial": (through(ea.cpp.polynomial), through(torch_polynomial)),
    "cpp.eig": (spectrum(ea.cpp.eig, MIX), spectrum(torch.linalg.eig, MIX)),
    "cpp.eigh": (hermitian(ea.cpp.eigh), hermitian(torch.linalg.eigh)),
    "cpp.finite_difference": (ea.cpp.finite_difference(np.sin), torch.sin),
}


def slope(f, x=X, create_graph=False):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(f(x).abs().square().sum(), x, create_graph=create_graph)[0]


def forward_mode(f):
    with torch.autograd.forward_ad.dual_level():
        dual = f(torch.autograd.forward_ad.make_dual(X, X.flip(0)))
        return torch.autograd.forward_ad.unpack_dual(dual).tangent


def compiled(f):
    torch.compiler.reset()
    return slope(torch.compile(f, backend="aot_eager"))


USES = {
    "Second order": lambda f: slope(lambda x: slope(f, x, create_graph=True)),
    "Forward mode": forward_mode,
    "`vmap`, `torch.func`": lambda f: torch.vmap(torch.func.jacrev(f))(torch.stack([X, 1.1 * X])),
    "`torch.compile`": compiled,
    "Complex": lambda f: slope(f, X + 0.3j * X.flip(0)),
}


REFUSALS = {
    "Second order": "has no second derivative",
    "Complex": "the C routine is real|takes a real tensor",
}
# torch refuses these before our code runs: a C++ Function, and a sparse tensor.
BY_TORCH = {
    ("cpp", "Forward mode"): r"jvp is not implemented for the c\+\+ API",
    ("cpp", "`vmap`, `torch.func`"): "with functorch transforms",
    ("eigsh", "Forward mode"): "forward AD with _sparse_coo_tensor",
    ("eigsh", "`vmap`, `torch.func`"): "doesn't have storage|SparseCPU",
}


def test_the_table_has_every_function():
    rest = {"batch_jacobian", "check", "diagnose", "draw_graph", "find_breaks", "cpp"}
    rest |= {"compile_c", "compile_cpp", "row_pointers"}
    public = {name for name in ea.__all__ if name.islower()} - rest
    public |= {f"cpp.{name}" for name in ea.cpp.__all__}
    assert {name.partition("(")[0] for name, _, _ in CLAIMS} == public


@pytest.mark.parametrize(("name", "use", "claim"), CLAIMS)
def test_the_table_is_true(name, use, claim):
    ours, truth = FUNCTIONS[name]
    if claim == "raises":
        words = BY_TORCH.get((name.partition(".")[0], use)) or REFUSALS[use]
        with pytest.raises((RuntimeError, TypeError), match=words):
            USES[use](ours)
    else:
        assert claim == "yes"
        close(USES[use](ours), slope(truth) if use == "`torch.compile`" else USES[use](truth), 1e-6)

"""`odeint` is right on sound problems. Any warning fails a test."""

import math

import numpy as np
import pytest
import torch
from helpers import leaf
from scipy.integrate import solve_ivp
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint

import extautograd as ea

A = torch.tensor([[-0.3, 2], [-1, -0.1]], dtype=torch.float64)
Y0 = torch.tensor([1, 0.5], dtype=torch.float64)
T = torch.linspace(0, 2, 5, dtype=torch.float64)


def near(got, want, tolerance=1e-5):
    want = torch.as_tensor(want, dtype=got.dtype)
    assert got.shape == want.shape
    assert (got - want).abs().max() <= tolerance * want.abs().max()


def gradient(f, x):
    return grad(lambda x: f(x).sum())(x)


def linear(A, y0=Y0, t=T, **options):
    return ea.odeint(lambda t, y, A: A @ y, y0, t, args=(A,), **options)


def formula(A, y0=Y0, t=T):
    return torch.linalg.matrix_exp((t - t[0])[:, None, None] * A) @ y0


def prey(t, y, k, stack=torch.stack):
    return stack([k[0] * y[0] - y[0] * y[1], y[0] * y[1] - k[1] * y[1]])


def robertson(t, y, k, stack=torch.stack):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return stack([c - a, a - b - c, b])


def van_der_pol(t, y, k, stack=torch.stack):
    return stack([y[1], k[0] * (1 - y[0] ** 2) * y[1] - k[1] * y[0]])


def lorenz(t, y, k, stack=torch.stack):
    return stack([k[0] * (y[1] - y[0]), y[0] * (k[1] - y[2]) - y[1], y[0] * y[1] - k[2] * y[2]])


def epidemic(t, y, k, stack=torch.stack):
    return stack([-k[0] * y[0] * y[1], k[0] * y[0] * y[1] - k[1] * y[1]])


def kepler(t, y, k, stack=torch.stack):
    pull = -k[0] * (y[0] ** 2 + y[1] ** 2) ** -1.5
    return stack([y[2], y[3], pull * y[0], pull * y[1]])


@pytest.mark.parametrize(
    ("rates", "y0", "end", "k", "method", "tolerance"),
    [
        *((prey, [2, 1], 10, [1.2, 0.9], m, 1e-5) for m in ("LSODA", "RK45", "DOP853", "Radau")),
        (prey, [2, 1], 5, [1.2, 0.9], "BDF", 1e-4),
        (robertson, [1, 0, 0], 1e3, [0.04, 3e7, 1e4], "LSODA", 1e-5),
        (van_der_pol, [2, 0], 12, [10, 1], "LSODA", 1e-4),
        (lorenz, [1, 1, 20], 2, [10, 28, 8 / 3], "LSODA", 1e-4),
        (epidemic, [8e7, 10], 150, [4e-9, 0.1], "LSODA", 1e-4),
        (kepler, [0.4, 0, 0, 2], 7, [1], "LSODA", 1e-3),
    ],
)
def test_it_agrees_with_the_complex_step(rates, y0, end, k, method, tolerance):
    y0, k, t = np.array(y0, float), np.array(k, float), np.linspace(0, end, 7)
    weights = np.cos(np.arange(7 * len(y0))).reshape(7, -1)

    def slope(unit):
        own = "BDF" if rates is robertson else "DOP853"
        args = k + 1e-20j * k * unit, list
        found = solve_ivp(rates, (0, end), y0 + 0j, own, t, args=args, rtol=1e-10, atol=1e-13)
        return (found.y.T * weights).sum().imag * 1e20

    constants = leaf(k.tolist())
    y = ea.odeint(rates, torch.tensor(y0), t, args=(constants,), method=method)
    y.backward(torch.tensor(weights))
    near(constants.grad * torch.tensor(k), [slope(unit) for unit in np.eye(len(k))], tolerance)


def loss_of(f):
    return lambda *x: f(*x).square().sum()


def checkpointed(f):
    a = leaf(A.tolist())
    return torch.autograd.grad(checkpoint(f, a, use_reentrant=False).square().sum(), a)[0]


USES = {
    "value": lambda f: f(A),
    "initial state": lambda f: jacrev(f, 1)(A, Y0),
    "times": lambda f: jacrev(f, 2)(A, Y0, T),
    "times, in forward mode": lambda f: jacfwd(f, 2)(A, Y0, T),
    "times, twice": lambda f: hessian(loss_of(f), 2)(A, Y0, T[:3]),
    "repeated times": lambda f: grad(loss_of(f), 2)(A, Y0, T[[0, 0, 2, 2, 4, 4]]),
    "backwards": lambda f: grad(loss_of(f))(A, Y0, T.flip(0)),
    "late start": lambda f: grad(loss_of(f))(A, Y0, T + 1e4),
    "forward mode": lambda f: jacfwd(f)(A),
    "reverse twice": lambda f: torch.autograd.functional.hessian(loss_of(f), A),
    "forward twice": lambda f: jacfwd(jacfwd(lambda a: f(a * A)))(Y0[0]),
    "three times": lambda f: grad(grad(grad(lambda a: f(a * A).sum())))(Y0[0]),
    "vmap": lambda f: vmap(grad(loss_of(f)))(torch.stack([A, A.T])),
    "around vmap": lambda f: torch.autograd.grad(vmap(f)(a := leaf([A.tolist()] * 2)).sum(), a)[0],
    "at rest": lambda f: jacrev(f, 1)(20 * A, 0 * Y0),
    "at rest, and unstable": lambda f: jacrev(f, 1)(10 * A.abs(), 0 * Y0),
    "at rest, beside a slow mode": lambda f: grad(lambda y0: f(FAST, y0)[-1].sum())(0 * FAST[0]),
    "complex": lambda f: grad(lambda a: f(a, Y0 + 1j).abs().sum())(A * (0.3 + 1j)),
    "checkpoint": checkpointed,
}
FAST = torch.block_diag(torch.tensor([[0, 300], [-300, 0.0]]), A[:1, :1])


@pytest.mark.parametrize("use", USES)
def test_a_linear_system_agrees_with_its_formula(use):
    near(USES[use](linear), USES[use](formula), 1e-4)


def test_a_second_backward_and_a_penalty_on_a_gradient():
    def penalised(f):
        a, y0 = leaf(A.tolist()), leaf(Y0.tolist())
        y = f(a, y0)
        (slope,) = torch.autograd.grad(y.sin().sum(), y0, create_graph=True)
        y.sum().backward(retain_graph=True)
        slope.square().sum().backward()
        return a.grad

    near(penalised(linear), penalised(formula))


def test_float32_with_a_constant_matrix_and_a_list_of_times():
    matrix, y0 = A.float(), Y0.float().requires_grad_()
    y = ea.odeint(lambda t, y: matrix @ y, y0, T.tolist())
    y.sum().backward()
    assert y.dtype == y0.grad.dtype == torch.float32
    near(y0.grad, gradient(lambda y0: formula(A, y0).sum(), Y0))


def test_rates_that_fill_a_float32_buffer_in_place():
    def rates(t, y, A):
        out = torch.zeros(2)
        y *= 2
        out[0], out[1] = A[0] @ y / 2, A[1] @ y / 2
        return out

    near(
        grad(lambda A: ea.odeint(rates, Y0, T, args=(A,)).sum())(A),
        grad(lambda A: formula(A).sum())(A),
    )


@pytest.mark.parametrize("method", ["LSODA", "RK45", "BDF"])
def test_a_batch_of_matrix_states_with_a_shared_argument(method):
    y0 = torch.randn(3, 4, 2, 2, dtype=torch.float64)
    got = gradient(lambda a: linear(a, y0, batch_dims=2, method=method).sin().sum(), A)
    want = gradient(lambda a: (torch.matrix_exp(T.view(5, 1, 1, 1, 1) * a) @ y0).sin().sum(), A)
    near(got, want, 1e-4)


def test_heat_flow_on_a_fine_grid():
    n, t = 60, T / 20
    ones = torch.ones(n - 1, dtype=torch.float64)
    laplacian = (ones.diag(1) + ones.diag(-1) - 2 * torch.eye(n)) * n**2
    y0 = (torch.arange(n) < 20).double()  # An edge, which excites the stiffest modes.
    got, want = (
        grad(lambda a, f=f: loss_of(f)(a * laplacian, y0, t))(Y0[0]) for f in (linear, formula)
    )
    near(got, want)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2, bias=False)
        self.register_buffer("speed", torch.tensor(2.0))

    def forward(self, t, y):
        return self.speed * self.layer(y)


@pytest.mark.parametrize("how", ["rates", "method", "argument"])
def test_a_modules_parameters_get_gradients(how):
    field = Field()
    rates, args = {
        "rates": (field, ()),
        "method": (field.forward, ()),
        "argument": (lambda t, y, parts: parts["field"](t, y), ({"field": field},)),
    }[how]
    ea.odeint(rates, Y0.float(), T, args=args).sum().backward()
    weight = field.layer.weight
    assert weight.dtype == torch.float32
    near(weight.grad, gradient(lambda w: formula(2 * w).sum(), weight.detach().double()))


def end_of(rates, y0=0.0, **options):
    """The gradient of `y(2)` in a constant `k = 1.3`."""
    k = leaf(1.3)
    ea.odeint(rates, torch.tensor(y0).double(), T, args=(k,), **options)[-1].backward()
    return k.grad


@pytest.mark.parametrize(
    ("rates", "slope"),
    [
        (lambda t, y, k: k * torch.where(t < 0.7, 1, 0.1), 0.7 + 0.13),
        (lambda t, y, k: k if t < 1 else -y, math.exp(-1)),
        (lambda t, y, k: k * math.cos(t), math.sin(2)),
        (lambda t, y, k: (k - 1.3) * (100 * t).cos(), math.sin(200) / 100),
        # A kink: y = k t up to 1, and then exp(k t - 1).
        (lambda t, y, k: k * y.clamp(min=1), 2 * math.exp(1.6)),
        (lambda t, y, k: 1e6 * (k - y), 1),
    ],
    ids=["timed switch", "if", "math", "unseen forcing", "kink", "steady"],
)
def test_rough_rates_that_have_a_derivative(rates, slope):
    near(end_of(rates), slope, 1e-3)


def test_a_steep_switch_warns_until_the_tolerance_resolves_it():
    def fills_to_one(t, y, k):
        return 0.1 + (k - 0.1) * (1e5 * (1 - y)).sigmoid()

    with pytest.warns(ea.EstimateWarning, match="this derivative by 1e-02.*Tighten rtol"):
        end_of(fills_to_one)
    near(end_of(fills_to_one, rtol=1e-10, atol=1e-12), 0.1 / 1.3**2, 1e-3)


def test_a_relaxation_oscillation_with_steep_fronts():
    def end(k, **options):
        return ea.odeint(van_der_pol, Y0 * 2, [0, 200], args=([k, 1],), **options)[-1, 0]

    k, tight = torch.tensor(100.0).double(), {"rtol": 1e-10, "atol": 1e-12}
    near(grad(end)(k), (end(k + 0.05, **tight) - end(k - 0.05, **tight)) / 0.1, 1e-3)


def test_a_network_with_kinks():
    net = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)).double()

    def slope(end):
        return torch.autograd.grad(end.square().sum(), net[0].weight)[0]

    y, h = Y0, 2 / 2000
    for _ in range(2000):  # The midpoint rule, which autograd goes through.
        y = y + h * net(y + h / 2 * net(y))
    near(slope(ea.odeint(lambda t, y, net: net(y), Y0, T, args=(net,))[-1]), slope(y), 2e-3)


@pytest.mark.parametrize(("length", "time"), [(1e-12, 1), (1e9, 1), (1, 1e-9), (1, 1e9)])
def test_any_units(length, time):
    a = leaf((A / time).tolist())
    linear(a, Y0 * length, T * time, atol=1e-9 * length).sum().backward()
    near(a.grad / length / time, gradient(lambda A: formula(A).sum(), A))


def test_the_users_own_solver_runs_once_on_arrays():
    calls = []

    def solver(y0, t, A):
        calls.append((y0, t, A))
        options = {"dense_output": True, "rtol": 1e-9, "atol": 1e-11}
        return solve_ivp(lambda t, y: A @ y, t[[0, -1]], y0, "DOP853", **options).sol

    near(
        hessian(lambda A: linear(A, solver=solver).sum())(A), hessian(lambda A: formula(A).sum())(A)
    )
    assert [type(value) for call in calls for value in call] == [np.ndarray] * 3


def test_an_overflow_in_the_incoming_gradient_passes_through():
    y0 = leaf([1.0, 0.5])
    (linear(A, y0).sum() * math.inf).backward()
    assert not y0.grad.isfinite().any()

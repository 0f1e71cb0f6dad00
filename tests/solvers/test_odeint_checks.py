"""What `odeint` refuses, and what it warns of."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from helpers import leaf
from scipy.integrate import solve_ivp
from torch import nn

import extautograd as ea
from extautograd.solvers import integrator, mesh

T = torch.linspace(0, 2, 5, dtype=torch.float64)


def differentiate(rates, y0=0.0, t=T, **options):
    k = leaf(1.3)
    ea.odeint(rates, leaf(y0), t, args=(k,), **options)[-1].sum().backward()
    return k.grad


def decay(t, y, k):
    return -k * y


@pytest.mark.parametrize("method", ["LSODA", "RK45"])
@pytest.mark.parametrize(
    "rates",
    [
        lambda t, y, k: torch.where(y < 1, k, 0.1),
        lambda t, y, k: k if y < 1 else k / 2,
        lambda t, y, k: torch.where(t < k, 1.0, 0.1).to(y),
        lambda t, y, k: torch.where(y < k, 1.0, 0).to(y),
        lambda t, y, k: k + 0.01 * y.floor(),
    ],
    ids=["state", "if", "time from an argument", "stops at an argument", "small"],
)
def test_a_switch_that_moves_is_refused(rates, method):
    with pytest.raises(RuntimeError, match=r"jumps at t = (0\.769|1\.3|1\.53).*implicit"):
        differentiate(rates, method=method)


def test_a_switch_in_one_sample_of_many_is_refused():
    y0 = [-9.0] * 30 + [0.0]
    with pytest.raises(RuntimeError, match="jumps at"):
        differentiate(lambda t, y, k: torch.where(y < 1, k, 0.1), y0, batch_dims=1)


@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        (lambda t, y, k: -k * y - 0.1 * y.detach() ** 2, "depends on the state"),
        (lambda t, y, k: -k * y + torch.tensor(y.item()).sin(), "depends on the state"),
        (lambda t, y, k: -k.detach() * y, "depends on k"),
        (lambda t, y, k: -k * y + k.item(), "depends on k"),
        (lambda t, y, k: torch.as_tensor(np.sin(y.numpy())), "Write them in torch"),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_rates_that_leave_torch_are_refused(rates, cause):
    with pytest.raises(RuntimeError, match=cause):
        differentiate(rates, 2.0)


def test_a_cut_term_is_found_beside_stiff_ones():
    def rates(t, u, k):
        padded = nn.functional.pad(u, (1, 1))
        return (padded[2:] - 2 * u + padded[:-2]) * 60**2 + k - 10 * u.detach() ** 3

    with pytest.raises(RuntimeError, match="depends on the state"):
        differentiate(rates, [1.0] * 60, T / 10)


@pytest.mark.parametrize("start", [0, 0.3])
def test_a_trainable_tensor_in_a_closure_is_refused(start):
    weight = leaf(1.0)
    with pytest.raises(TypeError, match="needs a gradient"):
        differentiate(lambda t, y, k: weight * k if start <= t < 0.6 else k)


def test_a_module_in_a_closure_is_refused_unless_nothing_trains():
    layer, y0 = nn.Linear(1, 1, bias=False), torch.ones(1)
    with pytest.raises(TypeError, match="Pass it as an argument"):
        ea.odeint(lambda t, y: layer(y), y0, T)
    with torch.no_grad():
        end = ea.odeint(lambda t, y: layer(y), y0, T)[-1]
    assert end.item() == pytest.approx(math.exp(2 * layer.weight.item()), rel=1e-5)


def test_rates_that_read_a_loops_variable_are_refused():
    y0, ends = leaf(1.0), []
    for k in (1, 2):
        ends.append(ea.odeint(lambda t, y: -k * y, y0, T)[-1])  # noqa: B023
    with pytest.raises(RuntimeError, match="changed since the call"):
        sum(ends).backward()


def test_random_rates_are_refused_before_the_solve():
    with pytest.raises(RuntimeError, match="random"):
        ea.odeint(lambda t, y: nn.functional.dropout(y), torch.ones(8), T)


@pytest.mark.parametrize("method", ["LSODA", "RK45", "Radau"])
@pytest.mark.parametrize(
    "rates", [lambda t, y: y**2, lambda t, y: (1 - t).log() * y, lambda t, y: -y.sign()]
)
@pytest.mark.filterwarnings("ignore")
def test_a_solver_that_fails_or_never_ends_raises(rates, method, monkeypatch):
    monkeypatch.setattr(integrator, "MOST_STEPS", 1000)
    with pytest.raises(RuntimeError, match=r"stopped at t = (0\.99|1\b).*short of 2"):
        ea.odeint(rates, torch.ones(1), T, method=method)


def own(rate, end=2.0):
    options = {"dense_output": True, "rtol": 1e-8}
    return solve_ivp(lambda t, y: -rate * y, (0, end), [1.0], **options)


@pytest.mark.parametrize(
    ("solver", "error", "cause"),
    [
        (lambda y0, t, k: own(k), TypeError, r"dense_output=True\)\.sol"),
        (lambda y0, t, k: own(k, 1.5).sol, RuntimeError, "covered only t = 0 to 1.5"),
        (lambda y0, t, k: own(2 * k).sol, ea.EstimateWarning, "misses the ODE"),
    ],
)
def test_a_wrong_solver_of_the_users_is_named(solver, error, cause):
    with pytest.raises(error, match=cause):
        differentiate(decay, [1.0], solver=solver)


def test_a_chaotic_path_that_has_drifted_warns():
    def lorenz(t, y, k):
        x, y, z = y
        return torch.stack([10 * (y - x), x * (21.5 * k - z) - y, x * y - 8 / 3 * z])

    with pytest.warns(ea.EstimateWarning, match="chaotic"):
        differentiate(lorenz, [1.0, 1, 20], 10 * T, rtol=1e-5)


def test_states_below_atol_warn():
    with pytest.warns(ea.EstimateWarning, match="Tighten rtol and atol"):
        differentiate(lambda t, y, k: -1e12 * k * y**2, 1e-10)


def test_a_derivative_that_never_holds_still_warns():
    with pytest.warns(ea.EstimateWarning, match="still changed by"):
        differentiate(lambda t, y, k: (k - 1.3) * (1e7 * t).cos())


@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        (lambda t, y, k: k * y.sqrt(), "no finite derivative in y at t"),
        (lambda t, y, k: (k - 1.3).sqrt() - y, "not finite"),
    ],
)
def test_an_infinite_slope_is_refused(rates, cause):
    with pytest.raises(RuntimeError, match=cause):
        differentiate(rates)


def test_samples_that_depend_on_each_other_are_refused():
    with pytest.raises(RuntimeError, match="depend on each other"):
        differentiate(lambda t, y, k: -k * y.mean() - y, [1.0, 2.0], batch_dims=1)


def test_a_mesh_too_large_to_store_is_refused(monkeypatch):
    monkeypatch.setattr(mesh, "MOST_NUMBERS", 100)
    with pytest.raises(MemoryError, match="fewer samples"):
        differentiate(decay, 1.0)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"y0": torch.ones(201)}, ValueError, "takes 200.*torchdiffeq"),
        ({"y0": [1.0]}, TypeError, "y0 must be a tensor"),
        ({"y0": torch.ones(0)}, ValueError, "no states"),
        ({"y0": torch.tensor([math.nan])}, ValueError, "not finite"),
        *(({"t": t}, ValueError, "t must be") for t in (2, [0], [1, 1], [0, 2, 1], [0, math.inf])),
        ({"args": torch.ones(1)}, TypeError, "args must be a tuple"),
        ({"method": "dopri5"}, ValueError, "one of LSODA"),
        ({"rtol": 0}, ValueError, "rtol must"),
        ({"atol": [1e-9] * 3}, ValueError, "atol"),
        ({"rates": lambda t, y: [-y[0], y[1]]}, TypeError, "torch.stack"),
        ({"rates": lambda t, y: y.sum()}, ValueError, r"shape \(\)"),
        ({"rates": lambda t, y: 1j * y}, ValueError, "complex"),
    ],
)
def test_bad_input_is_named(change, error, cause):
    with pytest.raises(error, match=cause):
        ea.odeint(**{"rates": lambda t, y: -y, "y0": torch.ones(2), "t": T} | change)


def test_backward_frees_the_path_while_the_result_lives():
    paths = []

    def solver(y0, t, k):
        paths.append(weakref.ref(path := own(k).sol))
        return path

    y = ea.odeint(decay, torch.ones(1), T, args=(leaf(1.0),), solver=solver)
    gc.disable()
    try:
        y.sum().backward(retain_graph=True)
        assert paths[0]() is not None
        y.sum().backward()
        assert [path() for path in paths] == [None]
    finally:
        gc.enable()


def test_an_output_time_on_a_switch_is_refused_only_if_it_needs_a_gradient():
    def rates(t, y, k):
        return k * torch.where(t < 1, 1.0, 3.0)

    with pytest.raises(RuntimeError, match="a time in t that needs a gradient"):
        differentiate(rates, t=leaf([0, 1, 2]))
    assert differentiate(rates, t=[0, 1, 2]).item() == pytest.approx(4, 1e-5)
    differentiate(rates, t=(t := leaf([0, 0.7, 2])))
    assert t.grad.tolist() == pytest.approx([-1.3, 0, 3.9], abs=1e-6)


@pytest.mark.parametrize("start", [1.0, 1e3, 1e6])
def test_a_switch_that_an_argument_delays_slightly_is_refused(start):
    with pytest.raises(RuntimeError, match="jumps at t"):
        differentiate(lambda t, y, k: torch.where(t < start + k / 10, 1.0, 3.0), t=[0, 2 * start])


def test_a_stiff_unknown_does_not_hide_samples_that_interact():
    def rates(t, y, k):
        return torch.stack([-1e6 * y[:, 0], y[:, 1].mean() - k * y[:, 1]], 1)

    with pytest.raises(RuntimeError, match="depend on each other"):
        differentiate(rates, [[0, 1], [0, 2]], batch_dims=1)


@pytest.mark.parametrize("middle", [0.7, 1.4, 1.6])
def test_a_narrow_control_that_starts_at_zero_has_its_gradient(middle):
    def rates(t, y, k):
        return (k - 1.3) * (-(((t - middle) / 0.001) ** 2)).exp() / 0.001

    assert differentiate(rates, 1.0).item() == pytest.approx(math.sqrt(math.pi), 1e-4)


def test_rates_that_change_between_two_backward_passes_are_refused():
    gain, k = 2, leaf(1.0)
    y = ea.odeint(lambda t, y, k: gain * k - y, leaf(1.0), [0, 1], args=(k,))[-1]
    y.backward(retain_graph=True)
    gain = 5
    with pytest.raises(RuntimeError, match="have changed since the call"):
        y.backward()

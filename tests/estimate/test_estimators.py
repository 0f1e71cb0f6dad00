"""What the wrappers that probe have in common: state, seeds, bounds, copies and modes."""

import copy
import io
import random as python_random

import numpy as np
import pytest
import torch
from helpers import close, eight_bits, gradient, leaf, random, recording
from torch import nn
from torch.func import grad, jacfwd, jacrev, vmap

import extautograd as ea

MIX = np.array([[1.0, -0.5], [0.75, 2.0], [-1.5, 0.25]])
pytestmark = pytest.mark.parametrize("wrap", [ea.finite_difference, ea.smoothed, ea.surrogate])


def linear(x):
    return x @ MIX


def rough(x):
    return eight_bits(np.sin(x / 2) @ MIX)


@ea.smoothed(seed=0)
def decorated(x):
    return 2 * x


class Layer(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f, self.other, self.weight = f, decorated, nn.Parameter(torch.ones(3).double())

    def forward(self):
        return self.f(self.weight).sum() + self.other(self.weight).sum()


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_linear_function_in_both_modes(wrap, jacobian, vectorized):
    f, x = wrap(linear, batch_dims=1, vectorized=vectorized, seed=0), random(4, 3)
    close(f(x), x @ torch.tensor(MIX))
    close(jacobian(f)(x), jacrev(lambda x: x @ torch.tensor(MIX))(x), 1e-7)


def test_complex_numbers_several_arguments_and_keywords(wrap):
    def fn(z, label, t, *, turn):
        return z * turn + t, 2 * t

    inputs = random(2, dtype=torch.complex128), random(2)
    got, want = (g(inputs[0], "a", inputs[1], turn=2j) for g in (wrap(fn, seed=0), fn))
    weights = [torch.randn_like(y) for y in want]
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (got, want)))


def test_each_sample_under_vmap_gets_its_own_gradient(wrap):
    f, x = wrap(lambda x: np.sum(x**2), seed=0), leaf([[1.0, 2.0], [1.5, 1.0]]).detach()
    close(vmap(grad(f))(x), 2 * x, 0.05)


def test_a_second_derivative_is_refused(wrap):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jacrev(jacrev(wrap(np.square)))(leaf(2.0))


def test_forward_changes_nothing_and_a_second_backward_is_identical(wrap):
    f, twin, x = wrap(rough, seed=1), wrap(rough, seed=1), leaf([0.1, 0.5, 0.9])
    for _ in range(3):
        f(x + 1)
        y = f(x).sum()
        (first,) = torch.autograd.grad(y, x, retain_graph=True)
        assert torch.equal(first, gradient(twin, x))
        assert torch.equal(*(gradient(g, x * 1.1) for g in (f, twin)))
        assert torch.equal(first, torch.autograd.grad(y, x)[0])


def test_reset_starts_afresh_and_the_global_generators_are_left_alone(wrap):
    def states():
        legacy = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state().tolist(), python_random.getstate(), str(legacy)

    fn, x, before = recording(rough), leaf([0.1, 0.5, 0.9]), states()
    f, runs = wrap(fn), []
    for reset in (False, True, False):
        fn.calls.clear()
        runs.append((gradient(f, x), len(fn.calls)))
        if reset:
            f.reset()
    assert runs[1][1] < runs[0][1] == runs[2][1] and torch.equal(runs[0][0], runs[2][0])
    assert states() == before


def test_a_copy_keeps_the_memory_and_a_saved_module_searches_again(wrap):
    layer = Layer(wrap(rough))
    layer().backward()
    torch.save(layer, file := io.BytesIO())
    layers = (
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        layer,
    )
    grads = [torch.autograd.grad(one(), one.weight)[0] for one in layers]
    assert torch.equal(grads[0], grads[2])
    close(grads[1], grads[2], 0.03)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bounds_hold_at_the_very_edge(wrap, dtype):
    fn, x = recording(linear), leaf([[0.0, 0.1, 0.05], [0.1, 0.1, 0.1]])
    got = gradient(wrap(fn, bounds=(0, 0.1), batch_dims=1, dtype=dtype, seed=0), x)
    close(got, np.tile(MIX.sum(1), (2, 1)), 1e-3)
    assert all(probe.min() >= 0 and float(probe.max()) <= 0.1 for (probe,) in fn.calls)


def test_a_probe_that_fails_retreats(wrap):
    def fn(x):
        if x.min() <= 0:
            raise ValueError("not positive")
        return linear(x)

    close(gradient(wrap(fn, seed=0), leaf([1e-3, 1.0, 2.0])), MIX.sum(1), 1e-4)


def test_the_exception_at_x_is_the_users_own(wrap):
    error = KeyError("mine")

    def fn(x):
        raise error

    with pytest.raises(KeyError) as caught:
        wrap(fn)(random(2))
    assert caught.value is error and not hasattr(error, "__notes__")


def test_a_function_that_exists_nowhere_nearby_is_refused(wrap):
    with pytest.raises(ValueError, match=r"returned infinity or NaN at .*bounds"):
        gradient(wrap(lambda x: np.where(x == 0, 0, np.nan)), leaf([0.0]))


def test_a_zero_is_never_silent(wrap):
    with pytest.warns(ea.EstimateWarning, match="flat"):
        close(gradient(wrap(np.ones_like), random(2)), [0, 0], 0)


def test_max_calls(wrap):
    fn = recording(linear)
    with pytest.raises(ValueError, match="max_calls is 20"):
        gradient(wrap(fn, max_calls=20), random(3))
    assert len(fn.calls) == 1


def test_a_bar_only_for_slow_work_that_wants_one(wrap, monkeypatch, capsys):
    gradient(wrap(linear, progress=True), random(1, 3))
    monkeypatch.setattr("extautograd.estimate.problem.PATIENCE", 0)
    gradient(wrap(linear, progress=False), random(1, 3))
    assert not capsys.readouterr().err
    gradient(wrap(linear), random(1, 3))
    assert "probing linear" in capsys.readouterr().err


def test_an_empty_batch(wrap):
    assert gradient(wrap(linear, batch_dims=1), random(0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bound": (0, 1)}, "no keyword bound=.*bounds"),
        ({"seed": -1}, "seed must be"),
        ({"max_calls": 0}, "max_calls must be"),
        ({"in_flight": 1.5}, "in_flight must be"),
        ({"executor": 4}, "get_executor"),
    ],
)
def test_bad_settings(wrap, settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        wrap(linear, **settings)

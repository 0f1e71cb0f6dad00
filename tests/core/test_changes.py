"""What a function reads may change between forward and backward. That is right, or refused."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from helpers import close, gradient, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import extautograd as ea

ESTIMATORS = [ea.finite_difference, ea.smoothed, ea.surrogate]


def scaled_sine(wrap):
    """`sin(x) * read(options)`, through each kind of wrapper."""
    if wrap is ea.external:
        return ea.external(
            lambda x, read, options: np.sin(x) * read(options),
            vjp=lambda g, y, x, read, options: (g * np.cos(x) * read(options), None, None),
        )
    if wrap is ea.implicit:
        return ea.implicit(
            lambda x, read, options: np.sin(x) * read(options),
            lambda u, x, read, options: u - x.sin() * float(read(options)),
        )
    if wrap is ea.FiniteDifference:
        return lambda *args: wrap.apply(lambda x, read, own: np.sin(x) * read(own), 1e-5, *args)
    return wrap(lambda x, read, options: np.sin(x) * read(options))


@dataclasses.dataclass
class Options:
    gain: float = 0.0


CONTAINERS = {
    "dict": (dict, lambda own, t: own.update(t=t), lambda own: own["t"]),
    "list": (lambda: [0.0], lambda own, t: own.__setitem__(0, t), lambda own: own[0]),
    "dataclass": (Options, lambda own, t: setattr(own, "gain", t), lambda own: own.gain),
    "array in a dict": (
        lambda: {"a": [np.zeros(2)]},
        lambda own, t: own["a"][0].fill(t),
        lambda own: own["a"][0][1],
    ),
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("wrap", [ea.external, ea.implicit, ea.FiniteDifference, *ESTIMATORS])
def test_settings_that_are_reused(wrap, kind):
    (make, write, read), f, x = CONTAINERS[kind], scaled_sine(wrap), leaf(0.5)
    options, y = make(), 0
    for t in (1.0, 2.0, 3.0):
        write(options, t)
        y = y + f(x, read, options)
    close(torch.autograd.grad(y, x)[0], 6 * np.cos(0.5), 1e-2)


def test_settings_in_a_keyword_and_what_forward_writes_there():
    def fn(x, *, notes):
        notes["slope"] = np.cos(x)
        return np.sin(x)

    f, notes, x = ea.external(fn, vjp=lambda g, y, x, notes: g * notes["slope"]), {}, leaf(0.5)
    close(
        gradient(lambda x: f(x, notes=notes) + f(2 * x, notes=notes), x),
        np.cos(0.5) + 2 * np.cos(1),
    )
    assert notes["slope"] == np.cos(1)


@pytest.mark.parametrize("first_call", [True, False])
@pytest.mark.parametrize(
    "wrap", [*ESTIMATORS, ea.finite_difference(step=1e-5), ea.smoothed(width=0.01)]
)
def test_a_scene_that_changes_before_backward_is_refused(wrap, first_call):
    scene, x = {"angle": 0.0}, leaf([1.0, 2.0])
    render = wrap(lambda x: np.cos(scene["angle"]) * x**2)
    if not first_call:
        gradient(render, x)
    y = render(x)
    scene["angle"] = 1.2
    with pytest.raises(RuntimeError, match=r"no longer gives the value.*Pass that as an argument"):
        y.sum().backward()


def test_a_random_function_is_not_taken_for_one_that_has_changed():
    rng = np.random.default_rng(0)
    f = ea.smoothed(lambda x: float(rng.random() < 1 / (1 + np.exp(-x))), width=1.0, seed=0)
    with warnings.catch_warnings(action="ignore", category=ea.EstimateWarning):
        slopes = [gradient(f, leaf(x)).item() for x in np.linspace(0, 4, 200)]
    assert np.mean(slopes) == pytest.approx((1 / (1 + np.exp(-4)) - 0.5) / 4, rel=0.15)


GAIN = leaf(1.5)


def reads_a_global(x):
    return x * GAIN.item()


@pytest.mark.parametrize(
    "wrap", [ea.external, *ESTIMATORS, lambda fn: lambda x: ea.FiniteDifference.apply(fn, 0.1, x)]
)
def test_a_trainable_tensor_in_a_closure_or_a_global_is_refused(wrap):
    gain, x = leaf(2.0) * 1, leaf(1.0)
    cases = [
        (lambda a: a * gain.detach().numpy(), r"at `.*a \* gain\.detach"),
        (lambda a: a * gain.numpy(), r"at `.*a \* gain\.numpy"),
        (reads_a_global, r"at `return x \* GAIN"),
        (lambda a: reads_a_global(a), r"of shape \(\).* at `return x \* GAIN"),
    ]
    for fn, words in cases:
        f = wrap(fn)
        for _ in range(2):  # A call that was refused does not count as watched.
            with pytest.raises(TypeError, match=words + ".*Pass it as an argument"):
                f(x)


def test_a_function_may_use_autograd_and_modules_of_its_own():
    constant = torch.tensor(3.0)

    def fn(a):
        nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        own = torch.from_numpy(a)
        own.requires_grad = True
        y = constant * own.sin() + 0 * torch.func.grad(torch.sin)(own)
        return y.item(), (own, y)

    def vjp(grad, output, a, state):
        return grad * torch.autograd.grad(state[1], state[0])[0].numpy()

    f = ea.external(torch.enable_grad()(fn), vjp=vjp, has_state=True)
    close(gradient(f, leaf(0.5)), 3 * np.cos(0.5))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_generator_under_a_checkpoint_is_refused_and_a_seed_works(reentrant):
    noisy, x = ea.finite_difference(lambda x, rng: x * rng.uniform()), leaf(1.0)
    rng = np.random.default_rng(100 + reentrant)
    with pytest.raises(RuntimeError, match=r"generator has moved on.*a seed"):
        checkpoint(lambda x: noisy(x, rng) ** 2, x, use_reentrant=reentrant).backward()

    def seeded(x):
        return noisy(x, np.random.default_rng(0)) ** 2

    checkpoint(seeded, x, use_reentrant=reentrant).backward()
    close(x.grad, 2 * np.random.default_rng(0).uniform() ** 2, 1e-8)


class Workspace:
    def __init__(self):
        self.slope = np.zeros(())


@pytest.mark.parametrize("held", [lambda w: w.slope, lambda w: {"own": (w.slope,)}, lambda w: w])
def test_a_workspace_that_is_reused_as_the_state(held):
    work = Workspace()

    def fn(x):
        np.cos(x, out=work.slope)
        return np.sin(x), held(work)

    f = ea.external(fn, vjp=lambda g, y, x, state: g * work.slope, has_state=True)
    close(gradient(lambda x: f(x) + f(2 * x), leaf(0.5)), np.cos(0.5) + 2 * np.cos(1))

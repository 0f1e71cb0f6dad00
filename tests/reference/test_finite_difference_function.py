"""`FiniteDifference.apply`. tests/estimate has the wrapper that remembers its steps."""

import warnings

import numpy as np
import pytest
import torch
from helpers import close, gradient, leaf, random, recording
from torch.autograd import gradcheck
from torch.func import jacfwd, jacrev

import extautograd as ea


@pytest.mark.parametrize("step", [1e-5, None])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_several_inputs_and_outputs(dtype, step):
    def f(a, x):
        return ea.FiniteDifference.apply(lambda a, x: (a @ x**2, abs(x) * a[0]), step, a, x)

    assert gradcheck(f, (random(3, 2), random(2, dtype=dtype)), check_forward_ad=True)


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_jacobian_takes_two_calls_an_element(jacobian):
    fn, x = recording(np.cumprod), leaf([1.0, 2.0, 3.0])
    got = jacobian(lambda x: ea.FiniteDifference.apply(fn, 1e-5, x))(x)
    close(got, [[1, 0, 0], [2, 1, 0], [6, 3, 2]], 1e-9)
    assert len(fn.calls) == 2 + 2 * 3  # Backward evaluates x again, in full precision.


def test_a_step_for_each_argument_and_element():
    x, y = leaf([0.0, 0.0]), leaf(0.0)
    z = ea.FiniteDifference.apply(lambda x, k, y: x**3 + k * y**3, {0: [1, 2], 2: 3}, x, 5, y)
    close(torch.hstack(torch.autograd.grad(z.sum(), (x, y))), [1, 4, 2 * 5 * 9])


def test_a_failed_probe_a_lost_step_and_a_zero_from_rounding_are_explained():
    with pytest.raises(ValueError, match=r"not finite .* at a probe, \[-0\.1\].*bounds="):
        gradient(lambda x: ea.FiniteDifference.apply(lambda x: x**1.5, 0.1, x), leaf(0.0))
    with pytest.raises(ValueError, match="lost in rounding"):
        gradient(lambda x: ea.FiniteDifference.apply(np.sin, 1e-6, x), leaf(1e12))
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(9):  # Each call is new, and must not warn anew.
            gradient(lambda x: ea.FiniteDifference.apply(lambda v: v // 4, 1e-3, x), leaf([1.0, 2]))
    assert len(caught) == 1 and "It is flat, or it rounds" in str(caught[0].message)


def test_every_probe_sees_the_draws_of_forward():
    x, (rng, twin) = leaf(1.0), (np.random.default_rng(0) for _ in range(2))
    ea.FiniteDifference.apply(lambda x, rng: x * rng.normal(), 1e-3, x, rng).backward()
    close(x.grad, twin.normal(), 1e-9)


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (ea.finite_difference, "FiniteDifferenceBackward"),
        (ea.smoothed, "SmoothedBackward"),
        (ea.surrogate, "SurrogateBackward"),
        (ea.external, "ExternalBackward"),
    ],
)
def test_each_wrapper_has_a_node_of_its_own_name(wrap, name):
    assert wrap(np.sin)(random(2)).grad_fn.name() == name

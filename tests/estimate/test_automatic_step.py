"""The step that `finite_difference` chooses, remembers and doubts. Truths are closed forms."""

import math
import warnings

import numpy as np
import pytest
import scipy.optimize
import torch
from helpers import close, eight_bits, gradient, leaf, random, recording
from hypothesis import given
from hypothesis import strategies as st
from torch.func import jacrev, vmap

import extautograd as ea


def single(x):
    return float(np.float32(x))


def jitter(x):
    """Noise in -1..1 that is the same whenever x is."""
    return np.random.default_rng(np.float64(x).view(np.uint64)).uniform(-1, 1)


def cube_root(a):
    return scipy.optimize.bisect(lambda x: x**3 - a, 0, 5, xtol=1e-6)


LINEAR, LOG = np.linspace, np.geomspace
CASES = {  # function, derivative, points, digits
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2, LINEAR(-3, 3, 5), 10),
    "exp of a tiny x": (np.exp, np.exp, [1e-320, *LOG(1e-300, 1, 5)], 11),
    "cancellation": (lambda x: np.exp(x) - 1, np.exp, -LOG(1e-200, 1e-3, 5), 11),
    "a term rounded away": (
        lambda x: np.log(1 + x) + x / 10,
        lambda x: 1 / (1 + x) + 0.1,
        LOG(1e-30, 1e-3, 6),
        11,
    ),
    "log, which raises": (math.log, lambda x: 1 / x, LOG(1e-200, 1e200, 6), 9),
    "beside its edge": (lambda x: math.log(x - 1), lambda x: 1 / (x - 1), 1 + LOG(1e-9, 1, 5), 6),
    "beside a pole": (lambda x: 1 / (x - 1), lambda x: -((x - 1) ** -2), 1 + LOG(1e-9, 1, 5), 6),
    "sine of a large x": (np.sin, np.cos, LOG(1e2, 1e10, 5), 7),
    "a trend with waves": (lambda x: 2 * x + np.sin(x), lambda x: 2 + np.cos(x), [1e4, 1e8], 4),
    "nanometres, at 0": (lambda x: np.sin(1e9 * x), lambda x: 1e9, [0.0], 10),
    "ripples": (
        lambda x: x + np.sin(1e4 * x) / 1e3,
        lambda x: 1 + 10 * np.cos(1e4 * x),
        LINEAR(0.1, 2, 4),
        8,
    ),
    "a large offset": (lambda x: 1e12 + np.sin(x), np.cos, LINEAR(-1, 1, 4), 2.5),
    "float32": (lambda x: single(np.exp(single(x))), np.exp, LOG(0.01, 3, 6), 4.5),
    "float32, on one side of 0": (
        lambda x: single(np.exp(single(x))),
        np.exp,
        LOG(1e-9, 5e-3, 6),
        4,
    ),
    "float32 in one term": (
        lambda x: x * x + single(np.exp(single(x))),
        lambda x: 2 * x + np.exp(x),
        LOG(1e-6, 3, 6),
        4.5,
    ),
    "float16 in one factor": (
        lambda x: x * float(np.sin(np.float16(x))),
        lambda x: np.sin(x) + x * np.cos(x),
        LINEAR(0.3, 1.3, 9),
        2,
    ),
    "8 bits in one term": (
        lambda x: x + eight_bits(np.sin(x)),
        lambda x: 1 + np.cos(x),
        LINEAR(-0.9, 1, 7),
        1.5,
    ),
    "four digits": (lambda x: float(f"{np.exp(x):.4g}"), np.exp, LINEAR(-3, 3, 5), 2),
    "8 bits": (lambda x: eight_bits(np.sin(x)), np.cos, LINEAR(-1, 1, 7), 1.5),
    "noise": (lambda x: np.sin(x) + 1e-6 * jitter(x), np.cos, [1e-20, *LINEAR(-1, 1, 4)], 4),
    "relative noise": (
        lambda x: x * x * (1 + 1e-5 * jitter(x)),
        lambda x: 2 * x,
        LOG(1e-8, 1e8, 5),
        3.5,
    ),
    "a solver's tolerance": (
        lambda a: a * cube_root(a),
        lambda a: 4 / 3 * a ** (1 / 3),
        LINEAR(1.5, 7, 4),
        4,
    ),
    "beside a kink": (
        lambda x: 5 + abs(x - 1) + np.sin(x),
        lambda x: 1 + np.cos(x),
        1 + LOG(1e-8, 0.1, 6),
        5,
    ),
    "beside a jump": (lambda x: np.sin(x) + (x > 1), np.cos, 1 + LOG(1e-8, 0.1, 6), 5),
}


@pytest.mark.parametrize("name", CASES)
def test_digits_and_an_honest_bar_with_no_warning(name):
    fn, derivative, points, digits = CASES[name]
    for x in points:
        found = ea.finite_difference(lambda x: fn(float(x))).estimate(leaf(x))
        truth, bar = derivative(x), found.error.item()
        assert abs(found.jacobian.item() - truth) <= min(3 * bar, abs(truth) * 10**-digits)
        assert bar <= abs(truth) * 10 ** (1.5 - digits)


@given(scale=st.floats(-12, 12), size=st.floats(-30, 30), phase=st.floats(0.1, 1.2))
def test_any_units(scale, size, phase):
    scale, size = 10**scale, 10**size
    got = gradient(ea.finite_difference(lambda x: size * np.sin(x / scale)), leaf(phase * scale))
    assert got.item() == pytest.approx(size / scale * np.cos(phase), rel=1e-10, abs=0)


@pytest.mark.parametrize(
    "fn",
    [np.cos, np.square, lambda x: x**3, lambda x: x**5, lambda x: np.maximum(abs(x) - 0.01, 0)],
)
def test_a_true_zero_gives_no_warning(fn):
    close(gradient(ea.finite_difference(fn), leaf(0.0)), 0)


def test_an_unused_input_of_an_exact_function_gets_a_plain_zero():
    f = ea.finite_difference(lambda x: x[0] ** 2)
    for x in ([3.0, 1.0], [0.0, 1.0], [3.1, 1.0]):
        close(gradient(f, leaf(x)), [2 * x[0], 0], 1e-9)


def test_each_output_gets_its_own_step():
    f = ea.finite_difference(lambda x: [np.sin(1000 * x[0]), eight_bits(np.sin(x[0])), 0])
    for _ in range(2):  # No one step serves both, so none is remembered.
        got = jacrev(f)(leaf([0.7]))
        close(got[0, 0], 1000 * np.cos(700), 1e-9)
        close(got[1:, 0], [np.cos(0.7), 0], 0.02)


def test_smooth_functions_are_probed_near_x_and_on_its_side_of_zero():
    for fn, x, far in [(np.exp, 1.0, 0.34), (np.sqrt, 1e-8, 5e-9), (lambda x: 3 * x, 1e-9, 1)]:
        fn = recording(fn)
        gradient(ea.finite_difference(fn), leaf(x))
        assert all(probe > 0 and abs(probe - x) < far for (probe,) in fn.calls)


def test_a_search_shares_its_calls_among_samples():
    x = leaf(np.geomspace(1e-9, 1e9, 200))
    fn = recording(np.log)
    close(gradient(ea.finite_difference(fn, batch_dims=1), x) * x, np.ones(200), 1e-9)
    assert len(fn.calls) < 70


@pytest.mark.parametrize("x", [0.0, 0.02, 1.0])
def test_a_wide_step_keeps_within_bounds(x):
    fn = recording(lambda x: eight_bits(x))
    close(gradient(ea.finite_difference(fn, bounds=(0, 1)), leaf(x)), 1, 0.06)
    assert all(0 <= probe <= 1 for (probe,) in fn.calls)


@pytest.mark.parametrize(
    ("fn", "words", "slope"),
    [
        (lambda t: abs(t - 1), "a kink or a jump at", 0),
        (lambda t: max(t - 1, 0) + t * t, "a kink or a jump at", 2.5),
        (lambda t: t + 0.01 * (t >= 1), "a kink or a jump at", 1),
        (lambda t: abs(t - 1) + 1e-6 * jitter(t), "kink", None),
        (lambda t: np.cbrt(t - 1), "is lost in noise, or in jumps", None),
        (lambda t: float(t >= 1), "is lost in noise, or in jumps", None),
        (lambda t: t + jitter(t), "is lost in noise", None),
    ],
)
def test_one_warning_names_the_element_and_the_way_out(fn, words, slope):
    f = ea.finite_difference(lambda x: [np.sin(x[0]), fn(x[1]), fn(x[2])])
    for x in ([0.5, 1.0, 1.0], [0.501, 1.0, 1.0]):
        with pytest.warns(ea.EstimateWarning, match=words) as caught:
            got = gradient(f, leaf(x))
        assert len(caught) == 1 and got.isfinite().all()
        assert "smoothed" in str(caught[0].message)
        if slope is not None:
            assert "x[1]" in str(caught[0].message)
            close(got[1], slope, 1e-5)


@pytest.mark.parametrize("flat", [np.floor, np.ones_like])
def test_an_output_that_nothing_moves(flat):
    f = ea.finite_difference(lambda x: (x, flat(x)))
    for _ in range(2):
        with pytest.warns(ea.EstimateWarning, match=r"No probe of .* changed .* of output 1"):
            close(gradient(lambda x: sum(f(x)), leaf([0.5])), [1], 1e-9)


def test_a_zero_that_rounding_may_hide_beside_slopes_that_it_does_not():
    f = ea.finite_difference(lambda x: float(f"{1 + x[0] / 1e6 + x[1]:.6g}"))
    for _ in range(2):
        with pytest.warns(ea.EstimateWarning, match=r"No probe of x\[0\] changed"):
            gradient(f, leaf([0.0, 1.0]))
    with pytest.warns(ea.EstimateWarning):
        assert f.estimate(leaf([0.0, 1.0])).error[0] > 1e-6
    with pytest.warns(ea.EstimateWarning, match="changed number 0 .from 0. of output 0"):
        gradient(ea.finite_difference(lambda x: [float(f"{1e6 + x:.6g}"), x]), leaf(0.05))


def test_a_few_weak_slopes_in_a_large_batch_cost_no_search():
    fn = recording(lambda x: np.tanh(x).prod(-1).round(6))
    f, counts = ea.finite_difference(fn, batch_dims=1, progress=False, seed=0), []
    for _ in range(6):
        fn.calls.clear()
        with warnings.catch_warnings(action="ignore", category=ea.EstimateWarning):
            got = gradient(f, x := random(2000, 3))
        close(got, gradient(lambda x: x.tanh().prod(-1), x), 0.01)
        counts.append(len(fn.calls))
    assert np.median(counts) <= 1 + 2 * 3 + 2 + 1  # The last may see whether fn has changed.


def test_the_warning_can_be_filtered_and_does_not_flood_a_loop():
    f = ea.finite_difference(np.abs)
    with warnings.catch_warnings(record=True, action="default") as caught:
        for x in (1.0, 2.0, 3.0):
            gradient(f, leaf([x, 0.0]))
    assert len(caught) == 1
    with warnings.catch_warnings(action="ignore", category=ea.EstimateWarning):
        gradient(f, leaf([0.0]))


MIX = np.random.default_rng(0).normal(size=(4, 5))


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize(
    ("fn", "truth", "tolerance"),
    [
        (lambda p: np.tanh(p @ MIX), lambda p: (p @ torch.tensor(MIX)).tanh(), 1e-8),
        (lambda p: np.log(p * p), lambda p: (p * p).log(), 1e-7),
        (lambda p: np.maximum(p + 1, 0) + p[:, :1], lambda p: (p + 1).relu() + p[:, :1], 1e-8),
        (lambda p: np.sin(p.astype(np.float32)).astype(float), torch.sin, 1e-3),
        (
            lambda p: np.exp(p / 2) * [1, 1e9, 1e-9, 1],
            lambda p: (p / 2).exp() * p.new([1, 1e9, 1e-9, 1]),
            1e-7,
        ),
        (lambda p: np.hstack([p, eight_bits(p)]), lambda p: torch.hstack([p, p]), 0.03),
    ],
)
def test_training_pays_about_two_calls_an_element(fn, truth, tolerance, batch):
    fn, x = recording(fn), random(batch, 4).detach()
    f = ea.finite_difference(fn, batch_dims=1, seed=0)
    gradient(f, x.clone().requires_grad_())
    fn.calls.clear()
    for _ in range(40):
        x = (x + 0.02 * torch.randn_like(x))[torch.randperm(batch)].detach().requires_grad_()
        close(gradient(f, x), gradient(truth, x), tolerance)
    # Forward, a pair for each element and the audit's pair. A sample near a kink may search once.
    assert len(fn.calls) < 40 * (1 + 2 * 4 + 2) + 250


@pytest.mark.parametrize(
    ("fn", "derivative", "tolerance"),
    [
        (lambda x: np.sin(1e5 * x), lambda x: 1e5 * np.cos(1e5 * x), 1e-7),
        (lambda x: 1e9 + np.sin(x), np.cos, 1e-4),
        (lambda x: 1 + 1e-9 * x, lambda x: 1e-9, 1e-4),
        (lambda x: eight_bits(np.sin(x)), np.cos, 0.02),
        (lambda x: np.sin(x) + 1e-7 * jitter(x), np.cos, 1e-4),
    ],
)
def test_a_step_that_no_longer_fits_is_chosen_again(fn, derivative, tolerance):
    f, x = ea.finite_difference(lambda x, which: which(x)), leaf(0.7)
    for which, truth in [(np.sin, np.cos), (fn, derivative)] * 2:
        got = gradient(lambda x: f(x, which), x)  # noqa: B023
        assert got.item() == pytest.approx(truth(0.7), rel=tolerance, abs=0)


def test_one_sample_may_leave_the_scale_of_the_rest():
    f = ea.finite_difference(np.log, batch_dims=1)
    for values in ([1.0, 2.0, 3.0], [1.0, 2.0, 1e9], [1e-9, 2.0], [1.0, 2.0, 3.0, 4.0]):
        x = leaf(values)
        close(gradient(f, x) * x, np.ones(len(x)), 1e-8)


def test_the_estimate_has_the_shapes_of_a_batched_jacobian():
    fn, x = recording(lambda p: np.sin(p)[..., None, :] * [[1], [2]]), random(5, 1, 3)
    f = ea.finite_difference(fn, batch_dims=2)
    found = f.estimate(x)
    want = vmap(vmap(jacrev(lambda p: p.sin() * p.new_tensor([[1], [2]]))))(x)
    assert torch.all((found.jacobian - want).abs() <= 3 * found.error) and found.error.max() < 1e-9
    assert found.jacobian.shape == found.error.shape == (5, 1, 2, 3, 3)
    assert found.step.shape == x.shape and found.calls == len(fn.calls)
    close(gradient(ea.finite_difference(fn, step=found.step), x), want.sum((2, 3)), 1e-8)


def test_the_estimate_of_several_and_of_complex_numbers():
    f = ea.finite_difference(lambda z, k, t: (k * z * z, t * 3))
    found = f.estimate(leaf([1 + 2j], torch.complex128), 2, leaf(1.0))
    close(found.jacobian[0][0], [[[[4, -8]], [[8, 4]]]], 1e-9)
    close(found.jacobian[1][1], 3, 1e-9)
    assert found.jacobian[0][1].shape == (1, 2) and found.step[0].shape == (1, 2)
    with pytest.raises(TypeError, match="needs a floating tensor"):
        f.estimate(1.0, 2, 3.0)


def test_the_estimate_judges_a_given_step_and_its_own_dtype():
    found = ea.finite_difference(lambda x: x**3, step=0.5).estimate(leaf(2.0))
    close(torch.stack([found.jacobian, found.error, found.step]), [12.25, 0.25, 0.5], 1e-8)
    found = ea.finite_difference(np.exp).estimate(torch.tensor(1.0))
    assert abs(found.jacobian.item() - np.e) <= found.error < 1e-6


def test_too_many_calls_are_refused_before_the_first_and_never_exceeded():
    fn = recording(np.sum)
    y = ea.finite_difference(fn)(x := random(60_000))
    with pytest.raises(ValueError, match=r"max_calls is 100,000.*batch_dims.*smoothed"):
        y.backward()
    assert len(fn.calls) == 1 and x.grad is None
    fn = recording(lambda x: np.sin(1e7 * x))
    with pytest.raises(ValueError, match="max_calls is 50"):  # Its search needs more rungs.
        gradient(ea.finite_difference(fn, max_calls=50), leaf([1.0]))
    assert len(fn.calls) <= 51

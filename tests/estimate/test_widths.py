"""The widths that `smoothed` and `surrogate` choose: right, or with a warning, and seldom both."""

import io
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import close, gradient, leaf, recording
from PIL import Image
from rough_families import FAMILIES, printed, tally
from torch.func import jacrev

import extautograd as ea

both = pytest.mark.parametrize("wrap", [ea.smoothed, ea.surrogate])
# Where a warning is the right outcome: nothing can be seen, or one model cannot fit all samples.
BEYOND = {
    "smoothed": {"drowned_in_noise"},
    "surrogate": {"drowned_in_noise", "samples_of_unlike_scale", "samples_of_unlike_sharpness"},
}


@pytest.mark.parametrize("method", BEYOND)
def test_the_families_pooled_are_seldom_silent_and_seldom_warn_for_nothing(method):
    counts = {family: tally(family, method, 8) for family in FAMILIES}
    within = sum((counts[family] for family in FAMILIES.keys() - BEYOND[method]), Counter())
    assert within["silent"] <= 3 and within["right"] >= 0.97 * within.total(), counts
    beyond = sum((counts[family] for family in BEYOND[method]), Counter())
    assert beyond["silent"] <= beyond.total() / 8 and beyond["warned"] >= beyond.total() / 2, counts


@both
@pytest.mark.parametrize("x", [0, 1e-4, 0.05, 0.125, 0.25, -0.3, 7.0])
def test_the_trend_of_a_function_that_jumps(wrap, x):
    close(gradient(wrap(lambda x: x + np.round(4 * x), seed=0), leaf(x)), 5, 0.1)


@both
def test_a_narrow_line_far_from_zero(wrap):
    f = wrap(lambda x: 1 / (1 + ((x - 1550) / 0.1) ** 2), seed=0)
    close(gradient(f, leaf(1549.95)), 6.4, 1e-3)


@both
@pytest.mark.parametrize("digits", [6, 17])
@pytest.mark.parametrize("response", [lambda t: 1 + t, lambda t: 1 / (1 + t)])
def test_a_small_capacitor_is_never_probed_below_zero(wrap, response, digits):
    fn = recording(lambda p: printed(response(1e6 * p[0] * p[1]), digits))
    x = leaf([4.7e3, 5e-12])
    (want,) = torch.autograd.grad(response(1e6 * x.prod()), x)
    close(gradient(wrap(fn, seed=0), x) / want, [1, 1], 0.02)
    assert min(p[1] for (p,) in fn.calls) > 0


@both
def test_a_small_input_is_probed_far_off_when_nothing_nearer_moves(wrap):
    close(gradient(wrap(lambda x: np.round(x, 1), seed=0), leaf(1e-9)), 1, 0.05)


def test_a_remembered_width_is_audited_at_every_backward():
    """At the middle of a sigmoid, only probes at another width can show that it has sharpened."""
    f, x = ea.smoothed(lambda x, k: np.tanh(k * (x - 1)) / k, seed=0), leaf(1.0)
    for k in (1, 1e5):
        close(gradient(lambda x, k=k: f(x, k), x), 1, 0.01)


def test_each_row_of_a_jacobian_counts():
    f = ea.smoothed(lambda x: np.array([1e8 * x, np.sin(1e4 * x)]), seed=0)
    close(jacrev(f)(leaf(1.0)) / leaf([1e8, 1e4 * np.cos(1e4)]), [1, 1], 0.01)


@both
def test_a_lone_jump_has_no_steady_width(wrap):
    with pytest.warns(ea.EstimateWarning, match="No width gives .* steady|No fitted stand-in"):
        gradient(wrap(np.sign, seed=0), leaf(0.3))


def test_a_warning_ends_when_its_cause_does():
    rng = np.random.default_rng(0)
    f = ea.smoothed(lambda x, noise: np.sin(x) + noise * rng.normal(), seed=0)
    with pytest.warns(ea.EstimateWarning, match="No width gives"):
        for noise in [10] + [0] * 9:
            gradient(lambda x, noise=noise: f(x, noise), leaf(0.7))
    close(gradient(lambda x: f(x, 0), leaf(0.7)), np.cos(0.7), 0.01)


@both
def test_failures_that_cost_accuracy_are_counted_and_quoted(wrap):
    rng = np.random.default_rng(0)

    def fn(x):
        if abs(x - 1) > 0.01:
            raise RuntimeError("no convergence")
        return x + 0.1 * rng.normal()

    with pytest.warns(ea.EstimateWarning, match=r"\d+ probes failed.*no convergence"):
        gradient(wrap(fn, seed=0), leaf(1.0))


def test_a_stray_failure_is_tried_again_beside_a_given_width():
    def fn(x):
        if zlib.crc32(x.tobytes()) % 8 == 0:
            failures.append(x)
            raise RuntimeError("no convergence")
        return 3 * x

    failures = []
    close(gradient(ea.smoothed(fn, width=0.1, seed=0), leaf([1.0, 2.0])), [3, 3], 1e-9)
    assert failures


def test_few_directions_among_many_inputs_are_no_noisier_than_at_one_width():
    x = torch.randn(200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    f = ea.smoothed(lambda x: np.sum((x - 1) ** 2), directions=50, seed=0)
    error = gradient(f, x.requires_grad_()) - 2 * (x - 1)
    assert error.norm() < 1.3 * (200 / 50) ** 0.5 * (2 * (x - 1)).norm()


@both
def test_an_element_that_starts_to_matter_gets_a_width_of_its_own(wrap):
    f = wrap(lambda x: 100 * x[0] + 1e-3 * (x[0] > 0) * np.sin(20 * x[1]), seed=0)
    gradient(f, leaf([-1.0, 0.7]))
    assert gradient(f, leaf([1.0, 0.7]))[1] == pytest.approx(0.02 * np.cos(14), rel=0.05)


@both
def test_an_infinite_slope_at_a_bound_is_a_warning(wrap):
    with pytest.warns(ea.EstimateWarning, match="No width gives"):
        gradient(wrap(np.sqrt, bounds=(0, None), seed=0), leaf([0.0, 1.0]))


@pytest.mark.parametrize(
    "wrap", [ea.smoothed(width=1e-6), lambda fn: lambda x: ea.FiniteDifference.apply(fn, 1e-6, x)]
)
def test_a_rounded_output_is_not_hidden_by_one_that_the_loss_leaves_out(wrap):
    with pytest.warns(ea.EstimateWarning, match="flat"):
        gradient(lambda x: wrap(lambda x: (x, np.round(x, 3)))(x)[1], leaf(0.3))


@both
def test_a_formula_that_cancels_is_not_followed_along_one_tooth(wrap):
    for x in np.geomspace(1e-9, 1e-6, 12):
        close(gradient(wrap(lambda x: (np.exp(x) - 1) / x, seed=0), leaf(x)), 0.5, 0.1)


@pytest.mark.parametrize("seed", range(2))
def test_a_codec_gets_a_stand_in_that_points_the_right_way_with_no_warning(seed):
    def codec(pixels):
        image = Image.fromarray(np.uint8(255 * pixels[::-1].reshape(16, 16) + 0.5))
        image.save(file := io.BytesIO(), "JPEG", quality=30)
        return np.asarray(Image.open(file)).ravel() / 255

    rng = np.random.default_rng(seed)
    x, rows = leaf(rng.uniform(0.05, 0.3, (8, 256))), np.linspace(0, 3, 16)
    settings = {"batch_dims": 1, "vectorized": False, "bounds": (0, 1), "progress": False}
    found = ea.diagnose(codec, x, seed=seed, **settings)
    smooth = torch.tensor(np.outer(np.cos(rows), np.sin(rows)).ravel())  # JPEG keeps this much.
    got = gradient(lambda x: found.recommended(x) * smooth, x)
    assert found.method == "surrogate"
    assert torch.cosine_similarity(got, smooth.flip(0)[None]).min() > 0.9


@pytest.mark.parametrize("seed", range(6))
def test_effects_that_cancel_along_one_line_do_not_hide_a_slope(seed):
    x = leaf(np.random.default_rng(0).normal(size=24))
    error = gradient(ea.smoothed(np.sum, seed=seed), x) - 1
    assert error.square().mean() < 1.5  # 16 directions of 24 leave about 0.5.


@both
@pytest.mark.parametrize(
    ("fn", "x", "truth"),
    [
        (lambda p: p[0] * np.exp(-p[1]), [0, 1.5], [np.exp(-1.5), 0]),
        (lambda x: np.linalg.inv(x)[0, 0], np.eye(2), [[-1, 0], [0, 0]]),
    ],
)
def test_an_element_with_no_slope_that_multiplies_another(wrap, fn, x, truth):
    assert (gradient(wrap(fn, seed=0), leaf(x)) - leaf(truth)).abs().max() < 0.03


@pytest.mark.parametrize(
    ("wrap", "most_calls"), [(ea.finite_difference, 30), (ea.smoothed, 60), (ea.surrogate, 120)]
)
def test_descent_to_a_smooth_minimum_stays_right_quiet_and_cheap(wrap, most_calls):
    data, calls = np.random.default_rng(0).normal(size=(30, 3)) + 0.3, []

    def loss(w):
        calls.append(w)
        return np.logaddexp(0, data @ w).mean() + 0.05 * w @ w

    f, w = wrap(loss, seed=0), np.zeros(3)
    for _ in range(40):
        truth = 1 / (1 + np.exp(-data @ w)) @ data / 30 + 0.1 * w
        got = gradient(f, leaf(w)).numpy()
        assert np.linalg.norm(got - truth) < 0.2 * np.linalg.norm(truth)
        w = w - 1.5 * got
    assert np.linalg.norm(truth) < 1e-6 and len(calls) < 40 * most_calls

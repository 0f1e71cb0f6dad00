"""What `finite_difference` does about a result that may be wrong."""

import warnings
import zlib
from collections import Counter
from contextlib import suppress

import families
import numpy as np
import pytest
import torch
from families import printed, single
from helpers import close, gradient, leaf, random, recording
from torch.func import jacfwd, jacrev

import extautograd as ea


def test_the_families_pooled_are_seldom_silent_and_seldom_warn_for_nothing():
    others = [f for f in families.FAMILIES if f is not families.adaptive_solver]
    counts = sum((families.tally(family, 12, seed=1) for family in others), Counter())
    assert counts["wrong, silent"] == 0 and counts["right"] >= 0.97 * counts.total(), counts


def test_an_adaptive_solver_at_its_defaults_is_seldom_silent():
    counts = families.tally(families.adaptive_solver, 30, seed=1)
    assert counts["wrong, silent"] <= 6, counts


@pytest.mark.parametrize("x", [1.013, 1.533, 1.791])
def test_a_sharp_bend_between_small_jumps_is_not_taken_for_the_trend(x):
    # As a solver's error does: it bends sharply, and jumps only well beyond the bend.
    def fn(u):
        return u + 1e-3 * np.tanh((u - x) / 1e-4 + 0.5) + 0.01 * (np.floor(50 * u) % 2)

    with pytest.warns(ea.EstimateWarning, match="two slopes"):
        assert gradient(ea.finite_difference(fn), leaf(x)) == pytest.approx(1, abs=0.25)


def test_poles_keep_their_own_slopes():
    for x in np.random.default_rng(0).uniform(1, 300, 10):
        assert gradient(ea.finite_difference(np.tan), leaf(x)) == pytest.approx(np.cos(x) ** -2)


def test_an_angle_that_wraps_is_seldom_taken_for_a_solver():
    def phase(u):
        return np.angle(np.exp(1j * u) + 0.5)

    verdicts = [
        families.verdict(families.wrap(phase), x, 1, (1 / (1 + 0.5 * np.exp(-1j * x))).real)
        for x in np.random.default_rng(0).uniform(10, 300, 40)
    ]
    assert verdicts.count("right") >= 32 and "wrong, silent" not in verdicts


def test_a_step_is_found_for_the_loss_and_then_kept():
    fn = recording(lambda x: np.array([np.sin(x), 1e11 + x]))
    f = ea.finite_difference(fn)
    for _ in range(3):
        fn.calls.clear()
        close(gradient(lambda x: f(x)[1], leaf(0.5)), 1, 1e-3)
    assert len(fn.calls) == 1 + 2 + 2


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_every_row_of_a_jacobian_is_judged(jacobian):
    f = ea.finite_difference(lambda x: single([1e4 * np.sin(x), np.tanh(1000 * (x - 1))]))
    for x in (0.6, 1.0):
        with warnings.catch_warnings(action="ignore" if x == 0.6 else "error"):
            got = jacobian(f)(torch.tensor(x, dtype=torch.float64))
    close(got, [1e4 * np.cos(1), 1000], 1e-3)


def test_a_function_with_a_trend_is_not_taken_for_its_trend():
    f = ea.finite_difference(lambda x: printed(x / 1e-9 + np.sin(x / 1e-9)))
    for u in (np.pi / 2, 3.0, 0.5):  # At the first, the sine adds nothing to the slope.
        close(gradient(f, leaf(u * 1e-9)) * 1e-9, 1 + np.cos(u), 0.002)


def test_a_second_backward_is_identical_even_after_a_failed_audit():
    f = ea.finite_difference(lambda x, k: np.sin(k * x))
    gradient(lambda x: f(x, 1.0), x := random(3))
    for k in (1.0, 1e5):
        y = f(x, k).sum()
        first, second = (torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, second)
        close(first / k, (k * x).cos(), 1e-7)


def test_an_error_bar_as_large_as_the_product_is_a_warning():
    f = ea.finite_difference(lambda x: printed([np.sin(x), np.sin(x) + x / 1e7]))
    for _ in range(2):
        with pytest.warns(ea.EstimateWarning, match=r"along x is lost .* error bar is \d+%"):
            gradient(lambda x: f(x).diff(), leaf(0.5))
    close(gradient(f, leaf(0.5)), 2 * np.cos(0.5), 1e-3)


def test_terms_that_cancel_exactly_are_no_warning():
    f = ea.finite_difference(lambda x: [np.sin(x) ** 2, np.cos(x) ** 2])
    for _ in range(2):
        close(gradient(f, leaf(0.5)), 0, 1e-9)


def test_a_kink_in_an_output_that_the_loss_leaves_out_is_no_warning():
    f = ea.finite_difference(lambda x: [np.sin(x), abs(x - 1)])
    close(gradient(lambda x: f(x)[0], leaf(1.0)), np.cos(1), 1e-9)


def test_a_remembered_step_on_a_kink_is_a_warning():
    f = ea.finite_difference(lambda x: max(x - 1, 0) + x)
    close(gradient(f, leaf(1.5)), 2, 1e-9)
    with pytest.warns(ea.EstimateWarning, match="a kink or a jump"):
        gradient(f, leaf(1.0))


def test_samples_that_interact_are_a_warning():
    f = ea.finite_difference(lambda x: np.sin(x) + np.roll(x, 1), batch_dims=1, seed=0)
    with pytest.warns(ea.EstimateWarning, match="samples are not independent"):
        gradient(f, leaf([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]))


def cancels(x):
    return (1 - np.cos(x)) / x


def test_a_formula_that_cancels_gets_the_slope_of_its_trend():
    for x in (1.1e-8, 1.4e-8, 2e-8, 3e-7, 4e-6):
        close(gradient(ea.finite_difference(cancels), leaf(x)), 0.5, 1e-5)


def sawtooth(x):
    return x + 0.05 * np.floor(20 * x)


def test_two_slopes_are_both_given():
    words = r"two slopes along x = 1\.02.*: (1\.[89]|2|2\.[12]), which is used, and 1\. .*cancels"
    with pytest.warns(ea.EstimateWarning, match=words):
        found = ea.finite_difference(sawtooth).estimate(leaf(1.02))
    assert max(abs(found.jacobian - slope) for slope in (1, 2)) <= found.error + 1e-9
    diagnosis = ea.diagnose(sawtooth, leaf(1.02), seed=0)
    assert not diagnosis.smooth and "two slopes along x = 1.02" in str(diagnosis)


def test_cancellation_gives_the_trend_or_a_warning():
    with warnings.catch_warnings(action="ignore", category=ea.EstimateWarning):
        found = ea.finite_difference(lambda x: (np.exp(x) - 1) / x).estimate(leaf(1e-6))
    assert abs(found.jacobian - (1 / 2 + 1e-6 / 3)) < min(0.05, found.error)


def failing(fn, fails):
    def simulator(x):
        if fails(x):
            raise RuntimeError("no convergence")
        return fn(x)

    return simulator


def test_a_stray_failure_costs_an_exact_function_no_digits():
    def fails(x):
        return x != 0.7 and zlib.crc32(x.tobytes()) % 5 == 0

    f = ea.finite_difference(failing(np.exp, fails))
    close(f.estimate(leaf(0.7)).jacobian, np.exp(0.7), 1e-11)


def test_failures_that_cost_accuracy_are_counted_and_their_step_is_not_kept():
    reach = [1e-6]
    f = ea.finite_difference(failing(printed, lambda x: abs(x - 2) > reach[0]))
    words = r"\d+ of \d+ probes failed.*RuntimeError\('no convergence"
    with pytest.warns(ea.EstimateWarning, match=words):
        gradient(f, leaf(2.0))
    reach[0] = 1
    close(gradient(f, leaf(2.0)), 1, 1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_small_input_that_hardly_matters_keeps_its_sign(sign):
    fn = recording(lambda p: printed([np.sin(p[0]) + 1 / (1 + abs(p[1]) * 1e6), p[0]]))
    f = ea.finite_difference(fn)
    for _ in range(2):
        got = gradient(f, leaf([1.0, sign * 5e-12]))
        close(got / got.new([1, -sign * 1e6]), [1 + np.cos(1), 1], 0.01)
    assert all(sign * p[1] > 0 for (p,) in fn.calls)


@pytest.mark.parametrize(
    "settings", [{}, {"batch_dims": 1}, {"batch_dims": 1, "vectorized": False}]
)
@pytest.mark.parametrize("max_calls", [250, 300, 400])
def test_retries_and_audits_keep_within_max_calls(max_calls, settings):
    def fails(x):
        return zlib.crc32(x.tobytes()) % 8 == 0 and not np.isin(x, points).all()

    points = np.array([[[1e-7, 3], [2, 0]], [[2e-7, 1], [5, 0.5]]])
    fn = recording(failing(lambda x: np.sin(1e7 * x).round(5) + np.floor(x), fails))
    f = ea.finite_difference(fn, max_calls=max_calls, seed=0, **settings)
    for x in points:
        y = f(leaf(x))
        fn.calls.clear()
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):  # It may be refused.
            y.sum().backward()
        assert 0 < len(fn.calls) <= max_calls


def test_after_two_slopes_a_narrow_step_is_not_trusted_nearby():
    f = ea.finite_difference(lambda x, rough: sawtooth(x) if rough else np.sin(x))
    for rough in (True, False, True):
        with warnings.catch_warnings(record=True, action="always") as caught:
            gradient(lambda x, rough=rough: f(x, rough), leaf(1.02))
        assert len(caught) == rough


def test_a_rounded_hinge_is_not_blended_with_the_flat_beside_it():
    f = ea.finite_difference(lambda x: np.maximum(x - 1, 0).sum().round(4))
    for x in (0.9, 0.93, 0.99, 1.01):
        with warnings.catch_warnings(action="ignore", category=ea.EstimateWarning):
            close(gradient(f, leaf([x, 2])), [float(x > 1), 1], 0.02)


def test_a_search_at_a_minimum_does_not_switch_off_the_test_for_kinks():
    f = ea.finite_difference(lambda x: x[0] ** 2 + max(x[1] - 1, 0) + 1)
    gradient(f, leaf([0.0, 0.0]))
    with pytest.warns(ea.EstimateWarning, match="a kink or a jump"):
        gradient(f, leaf([0.0, 1.0]))


def test_a_slope_that_is_lost_but_negligible_costs_no_warning_and_no_search():
    fn = recording(lambda p: np.logaddexp.reduce(30 * p))
    f = ea.finite_difference(fn, seed=0)
    for _ in range(2):
        fn.calls.clear()
        close(gradient(f, leaf([1.0, -0.3])), [30, 0], 1e-7)
    assert len(fn.calls) == 1 + 2 * 2 + 2


def test_two_wrappers_with_no_seed_make_the_same_probes():
    first, second = recording(np.exp), recording(np.exp)
    for fn in (first, second):
        gradient(ea.finite_difference(fn), leaf([1.0, 0.7]))
    assert np.array_equal(first.calls, second.calls)

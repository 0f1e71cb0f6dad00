"""Each wrapper shows each kind of doubt the 1st, 10th, 100th time and so on."""

import warnings

import numpy as np
import pytest
from helpers import gradient, leaf

import extautograd as ea


def shown(action, *runs):
    with warnings.catch_warnings(record=True, action=action) as caught:
        for f, x in runs:
            gradient(f, leaf(x))
    return [str(warning.message) for warning in caught]


def inexact_root(x):
    return 1.001 * np.cbrt(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ea.finite_difference(np.round, step=1e-3),
        lambda: ea.smoothed(np.round, width=1e-3, directions=1),
        lambda: ea.implicit(inexact_root, lambda u, x: u**3 - x),
        lambda: lambda x: ea.Implicit.apply(inexact_root, lambda u, x: u**3 - x, x),
    ],
)
def test_a_doubt_that_goes_on_is_counted(make):
    f = make()
    first, tenth, hundredth = shown("default", *((f, 1 + i / 1000) for i in range(120)))
    assert "times" not in first and "10 times" in tenth and "100 times" in hundredth


def test_wrappers_and_kinds_of_doubt_do_not_hide_each_other():
    def fn(x):
        return abs(x) if x < 5 else 1.0

    f, g = ea.finite_difference(fn), ea.finite_difference(fn)
    messages = shown("default", (f, 0.0), (f, 0.0), (g, 0.0), (f, 100.0))
    assert ["kink" in message for message in messages] == [True, True, False]


def test_always_and_error_get_every_warning_and_ignore_none():
    f = ea.finite_difference(np.round, step=1e-3)
    assert len(shown("default", *[(f, 1.0)] * 2)) == 1
    assert len(shown("always", *[(f, 1.0)] * 3)) == 3
    with pytest.raises(ea.EstimateWarning, match="6 times"):
        shown("error", (f, 1.0))
    assert not shown("ignore", *[(f, 1.0)] * 5)

"""From a comparison to a row: right, wrong at some element, or beyond finite differences.

There is one reason why a slope cannot be judged: steps of different sizes disagree on it. A right
backward must not be blamed for a forward that is rounded, inexact or not smooth here.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from extautograd.tools.checking.differences import ERROR_BARS, WIDEST, Comparison
from extautograd.tools.checking.flat_function import FlatFunction
from extautograd.tools.checking.report import CANNOT_JUDGE, RIGHT, WRONG, Row

# A step that should change the output: this share of x, and at least this many roundings of it.
# Quantisation on a finer scale is round-off, which the error bars allow for.
SMALL_STEP, SMALL_ROUNDINGS = 1e-4, 16
REPEATS = 3  # Calls that look for randomness. A small dropout layer can draw one mask twice.
INEXACT_SHARE = 0.1  # A solver's error is at most this share of a slope, and so are its kinks.
KINK_GAIN = 30  # The error is at most this many times the change of slope at one of its kinks.
GRID = 33  # Points on which to look for a kink, over the widest step on both sides.
GRIDS = 3  # Each spans the roughest part of the last. A kink stays rough, and a wave does not.
ORDER = 6  # Differences of this order remove nearly all of a smooth function, but not of a kink.
WORTH_QUOTING = 1e-3  # Of the largest miss. The values of a smaller one may be mostly round-off.
_DISAGREE = (
    "Steps of different sizes disagree. There may be a jump or a kink at {}, or the function may "
    "fail on one side of it. Or the output is flat, quantised or noisy, as from an inexact solver "
    "or a formula that cancels. Check in float64, at another point, or with a tighter tolerance."
)
_NOT_FINITE = (
    "backward returns NaN or infinity as the gradient of {}. Look for 0 / 0, 0 * inf, or a branch "
    "of torch.where that is not finite."
)
_SYMMETRIC = (
    "An input is symmetric, and the gradient holds only for changes that keep it so. If that is "
    "meant, check a function that first takes (a + a.mH) / 2. If not, check on a general matrix."
)


def unmeasurable(function: FlatFunction) -> str | None:
    """What rules out finite differences at any step."""
    if not len(function.y):
        return "The function returns no floating values, and integers have no derivative."
    for values, name in ((function.x, function.input_name), (function.y, function.output_name)):
        if not values[i := int(values.isfinite().int().argmin())].isfinite():
            return f"{name(i)} is {'NaN' if values[i].isnan() else 'infinite'}. Check elsewhere."
    if any(
        any(function.misses(function.y, function.y + function.change(0 * function.x)))
        for _ in range(REPEATS)
    ):
        return (
            "The output is random: two calls on the same input differ. Seed the function on "
            "every call, or put the module in eval mode."
        )
    return None


def judge(comparison: Comparison, explain: Callable[[Comparison], str]) -> Row:
    """The row for a comparison. If it is refuted, `explain` gives the detail."""
    if not comparison.jvp and not (finite := comparison.gradients[-1].isfinite()).all():
        name = comparison.function.input_name(int(finite.int().argmin()))
        return Row(WRONG, _NOT_FINITE.format(name))
    if comparison.refuted.any() and not _is_rough(comparison):
        return Row(WRONG, explain(comparison))
    if comparison.confirmed.all():
        return Row(RIGHT)
    direction = comparison.directions[_first(~comparison.confirmed)[0]]
    where = comparison.function.input_name(int(direction.abs().argmax()))
    return Row(CANNOT_JUDGE, _DISAGREE.format(where if _is_unit(direction) else "the input"))


def judge_backward(comparison: Comparison, explain: Callable[[Comparison], str]) -> Row:
    """The same, allowing for an output in steps, and for a gradient such as Cholesky's."""
    function, refuted = comparison.function, comparison.refuted.any()
    sloped = ~comparison.admits(torch.zeros(()), comparison.best)
    if (refuted or not sloped.any(1).all()) and _is_quantised(comparison):
        return Row(CANNOT_JUDGE, _DISAGREE.format("the input"))

    def symmetrised(*inputs: Tensor) -> list[Tensor]:
        pairs = zip(inputs, function.inputs, strict=True)
        return function.call(*((x + x.mH) / 2 if _is_symmetric(at) else x for x, at in pairs))

    suspect = refuted and any(map(_is_symmetric, function.inputs))
    if suspect and Comparison(function.like(symmetrised)).confirmed.all():
        return Row(CANNOT_JUDGE, _SYMMETRIC)
    return judge(comparison, explain)


def first_miss(comparison: Comparison) -> tuple[int, int]:
    """The first direction, and its row, whose miss is large enough to quote."""
    return _first(comparison.misses >= WORTH_QUOTING * comparison.misses.max())


def example(comparison: Comparison) -> str:
    """Where a slope is refuted, with the value expected and the value got."""
    function, (i, row) = comparison.function, first_miss(comparison)
    if not _is_unit(comparison.directions[i]):
        comparison, i = Comparison(function, _bisect(comparison, i)[None], comparison.jvp), 0
        row = int(comparison.misses.argmax()) if comparison.refuted.any() else -1
    j = int(comparison.directions[i].abs().argmax())
    pair = torch.stack([comparison.best.slope[i, row], comparison.claimed[i, row]])
    noise = ERROR_BARS * comparison.best.error[i, row]  # Shown as the 0 that it stands for.
    pair[pair.abs() <= min(noise, WORTH_QUOTING * comparison.misses[i, row])] = 0
    want, got = (pair / comparison.directions[i, j] + 0).tolist()  # Adding 0 turns -0 into 0.
    digits = next((d for d in range(4, 9) if f"{want:.{d}g}" != f"{got:.{d}g}"), 4)
    values = f"{function.input_name(j)} should be {want:.{digits}g}, and is {got:.{digits}g}."
    if _is_unit(comparison.weights[row]) and 0 <= row < len(function.y):
        return f"The slope of {function.output_name(row)} along {values}"
    return f"For a random weighting of the outputs, the slope along {values}"


def _bisect(comparison: Comparison, i: int) -> Tensor:
    """Halve a refuted direction down to one element, keeping the half that misses more."""
    row, direction = int(comparison.refuted[i].nonzero()[-1]), comparison.directions[i]
    h, weights, jvp = comparison.best.step[i, row], comparison.weights[row], comparison.jvp
    change, miss = comparison.function.change, (comparison.best.slope - comparison.claimed)[i, row]
    while len(moving := direction.nonzero()[:, 0]) > 1:
        half = direction.index_fill(0, moving[len(moving) // 2 :], 0)
        claimed = weights @ jvp(half) if jvp else comparison.gradients[row] @ half
        part = weights @ (change(h * half) - change(-h * half)) / (2 * h) - claimed
        # Misses add up, so the other half's needs no call.
        halves = (half, part), (direction - half, miss - part)
        direction, miss = max(halves, key=lambda pair: abs(pair[1]))
    return direction


def _is_quantised(comparison: Comparison) -> bool:
    """Whether a small step changes no output, or most of them change only with a large one."""
    function, direction = comparison.function, comparison.function.direction
    small = max(SMALL_STEP, SMALL_ROUNDINGS * function.eps)
    moved = [function.change(h * direction) != 0 for h in (small, -small, WIDEST, -WIDEST)]
    if not (near := moved[0] | moved[1]).any():  # Unless x is tiny, and a wider step found a slope.
        return not (comparison.confirmed & (comparison.claimed != 0)).any()
    return bool((~near & moved[2] & moved[3]).sum() > near.sum())


def _is_rough(comparison: Comparison) -> bool:
    """Whether small kinks nearby explain the largest miss, as where a solver takes one more step.

    Between them its output is smooth, but has not quite the slope of the exact function.
    """
    i, row = _first(comparison.misses == comparison.misses.max())
    direction, weights = comparison.directions[i], comparison.weights[row]
    steps, miss = np.linspace(-WIDEST, WIDEST, GRID), comparison.misses.max().item()
    for zoom in range(GRIDS):
        changes = [(weights @ comparison.function.change(h * direction)).item() for h in steps]
        slopes = np.diff(changes) / np.diff(steps)
        kinks = np.nan_to_num(np.abs(np.diff(slopes, ORDER - 1))) / math.comb(ORDER - 1, ORDER // 2)
        # A larger kink is the function's own, as in relu. On a finer grid, any jump looks large.
        small = zoom > 0 or max(miss, kinks.max()) <= INEXACT_SHARE * np.nanmedian(np.abs(slopes))
        if not small or miss > KINK_GAIN * kinks.max():
            return False
        steps = np.linspace(steps[kinks.argmax()], steps[kinks.argmax() + ORDER], GRID)
    return True


def _first(marked: Tensor) -> tuple[int, int]:
    return divmod(int(marked.int().argmax()), marked.shape[1])


def _is_unit(vector: Tensor) -> bool:
    return int(vector.count_nonzero()) == 1


def _is_symmetric(x: Tensor) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 and torch.allclose(x, x.mH, atol=0)

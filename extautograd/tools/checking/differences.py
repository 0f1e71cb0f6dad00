"""A claimed Jacobian beside finite differences, as products `weights @ J @ direction`.

For a small input or output these are unit vectors, which test every entry, and for a large one
they are random. An estimate is Richardson's extrapolation of central differences at three steps.
No one step suits every function, so this starts from the likeliest, and tries wider and then
narrower ones for as long as a claim is in doubt.

It shares no code with `estimate/`, so that `check` is a second opinion on `finite_difference`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from extautograd.tools.checking.flat_function import ZERO_ROUNDINGS, FlatFunction, random_entries

ONE_BY_ONE = 64  # Up to this many real inputs, or outputs, are cheap enough to test one at a time.
DIRECTIONS = 3  # Random ones for a larger input. Faults may cancel along one, but hardly along all.
SHRINK = 2.3  # Between an estimate's three steps. Not a power of 2, whose roundings would repeat.
STEP_RATIO = 12  # Between estimates. Each spans a factor of 5, so closer ones add little.
MOST_STEPS = 8  # Estimates in one sweep, which bounds the calls of fn.
WIDEST = 0.25  # Of x, so that a step keeps its sign; of 1 as well, where x is small.
ERROR_BARS = 10  # A claim may miss by this many, since three steps give only a rough bar.
RESOLVED = 0.02  # An estimate with a larger relative error decides nothing.
BACKWARD_SHARE = 1e-5  # A backward may be off by this share: it may use float32 inside.
SPILL = 0.1  # The share of an output's other slopes whose round-off may end up in this one.
STEADY = 0.1  # At a kink, the gap between the one-sided slopes varies by less with the step.


class Estimate(NamedTuple):
    """Slopes measured at one step. Each tensor is `(directions, rows of weights)`."""

    slope: Tensor
    error: Tensor  # The disagreement of the three steps, plus round-off.
    step: Tensor
    converged: Tensor  # Whether the three steps agreed, so that the error bar means something.
    has_kink: Tensor  # Whether the two sides disagreed, by the same amount at every step.
    unchanged: Tensor  # Whether the narrowest step left the output exactly as it was.


class Comparison:
    """The slopes `claimed` by backward, or by `jvp` if given, and the `best` estimate of each."""

    def __init__(
        self,
        function: FlatFunction,
        directions: Tensor | None = None,
        jvp: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.function, self.jvp, one_by_one = function, jvp, 0 if jvp else ONE_BY_ONE
        self.directions = _directions(function, one_by_one) if directions is None else directions
        self.lengths = self.directions.abs().amax(1, keepdim=True)
        self.weights = _weights(function, one_by_one)  # Each row is an incoming gradient.
        # `others` is the size of a row's other slopes; by `sensitivity`, x's rounding reaches it.
        if jvp:
            terms = torch.stack([self.weights * jvp(direction) for direction in self.directions])
            self.claimed = terms.sum(2)
            self.others = sensitivity = terms.norm(dim=2).nan_to_num(0, 0)
        else:
            self.gradients = torch.stack([function.gradient(row) for row in self.weights])
            finite = self.gradients.nan_to_num(0, 0, 0)
            self.claimed = self.directions @ finite.T
            sensitivity = (finite * function.scales).norm(dim=1)
            # Whether the inputs share a unit is unknown, so take the smaller of the two readings.
            alone = torch.minimum(sensitivity, finite.norm(dim=1) * self.lengths)
            mixed = torch.stack([(finite * d).norm(dim=1) for d in self.directions])
            self.others = mixed.where(self.directions.count_nonzero(1)[:, None] > 1, alone)
        self.output_size = (self.weights * function.y).norm(dim=1)
        cancelled = function.cancelled * self.weights.norm(dim=1)
        self.noise = function.eps * (self.output_size + sensitivity + cancelled)  # Of one value.
        self.zero_error = ZERO_ROUNDINGS * function.eps * sensitivity.max()  # Of a claimed zero.
        self.backward_share = max(BACKWARD_SHARE, function.eps**0.5)
        self.best, steps_disagree = self._search()
        self.confirmed = self._confirms(self.best)
        self.refuted = ~self.admits(self.claimed, self.best) & self.best.converged & ~steps_disagree
        self.misses = (self.claimed - self.best.slope).abs().nan_to_num(math.inf)
        self.misses[~self.refuted] = 0

    def admits(self, claimed: Tensor, found: Estimate) -> Tensor:
        of_backward = self.backward_share * (found.slope.abs() + SPILL * self.others)
        tolerance = ERROR_BARS * found.error + of_backward + self.zero_error * found.unchanged
        return (claimed - found.slope).abs() <= tolerance

    def _confirms(self, found: Estimate) -> Tensor:
        """Agreement counts only if the error bar is small beside the slopes, or the output."""
        small = found.error <= RESOLVED * torch.maximum(found.slope.abs(), self.others)
        negligible = self.backward_share * (self.output_size + 1) * self.lengths.clamp(max=1)
        flat = (found.error <= negligible) & ~found.has_kink
        zero = found.unchanged & (self.claimed == 0)
        return self.admits(self.claimed, found) & (small | flat | zero)

    def _search(self) -> tuple[Estimate, Tensor]:
        """The best estimates, and where a wider step contradicts them and sides with the claim."""
        # eps^(1/3) balances round-off against truncation. The three steps lie around it.
        first = torch.full_like(self.lengths, min(4 * self.function.eps ** (1 / 3), WIDEST))
        widest = torch.full_like(first, WIDEST)
        best = self._estimate(first, settled=torch.zeros_like(self.claimed, dtype=torch.bool))
        tried = [best]
        sharp = self.backward_share * torch.maximum(self.claimed.abs(), self.others)
        # Wider steps lower the round-off. Beyond x, a formula may no longer cancel.
        for step in _steps(first, widest) + _steps(widest, widest / self.lengths.clamp(max=1)):
            final = (best.error <= sharp) | (best.unchanged & (self.claimed == 0)) | (step > WIDEST)
            tried.append(new := self._estimate(step, self._confirms(best) & final))
            best = _choose(new.converged & (~best.converged | (new.error < best.error)), new, best)
        # Narrower ones get clear of a kink or a fast wave, unless they are rounded away.
        for step in _steps(first, ZERO_ROUNDINGS * self.function.eps):
            new = self._estimate(step, self._confirms(best))
            measured = new.converged & ~(new.unchanged & best.error.isfinite())
            best = _choose((measured & ~best.converged) | self._overturns(new, best), new, best)
        return best, torch.stack([self._overturns(wide, best, True) for wide in tried]).any(0)

    def _overturns(self, new: Estimate, old: Estimate, wide: bool = False) -> Tensor:
        """Whether `new` contradicts `old`, and is precise enough to support the claim."""
        gap = (new.slope - old.slope).abs()
        precise = new.error <= RESOLVED * new.slope.abs()
        if wide:  # It may not resolve a small claim, and yet rule out the slope of a rounding.
            precise |= (new.error <= RESOLVED**2 * gap) & (self.claimed != 0)
        differs = gap > ERROR_BARS * (new.error + old.error)
        return differs & precise & self.admits(self.claimed, new)

    def _estimate(self, step: Tensor, settled: Tensor) -> Estimate:
        """At a step for each direction. One whose rows are all `settled` gets NaN, unmeasured."""
        steps, change = torch.stack([step, step / SHRINK, step / SHRINK**2]), self.function.change
        ahead, behind = torch.full((2, 3, *self.claimed.shape), math.nan, dtype=torch.float64)
        for i in (~settled).any(1).nonzero()[:, 0]:
            for k, move in enumerate(steps[:, i] * self.directions[i]):
                ahead[k, i], behind[k, i] = (self.weights @ change(m) for m in (move, -move))
        # The mean of the two one-sided slopes, and the gap between them.
        central, gap = (ahead - behind) / (2 * steps), (ahead + behind) / steps
        # Richardson's extrapolation of both to a step of 0. Where f is smooth, the gap vanishes.
        slopes = central[1:] + (central[1:] - central[:-1]) / (SHRINK**2 - 1)
        gaps = gap[1:] + (gap[1:] - gap[:-1]) / (SHRINK - 1)
        rounding = self.noise / steps[-1]
        spread = (slopes[0] - slopes[1]).abs() + gaps.abs().amax(0) / 2
        agree = (spread <= RESOLVED * slopes[1].abs()) | (spread <= ERROR_BARS * rounding)
        kink = ((gaps[0] - gaps[1]).abs() < STEADY * gaps[1].abs()) & ~agree
        unchanged = (ahead[-1] == 0) & (behind[-1] == 0)
        error = (spread + rounding).nan_to_num(math.inf, math.inf)
        return Estimate(slopes[1], error, step, agree & error.isfinite(), kink, unchanged)


def _choose(better: Tensor, new: Estimate, old: Estimate) -> Estimate:
    return Estimate(*(torch.where(better, *pair) for pair in zip(new, old, strict=True)))


def _steps(start: Tensor, end: Tensor | float) -> list[Tensor]:
    """Steps from just after `start` to `end`, evenly spaced in their logarithm."""
    count = min(MOST_STEPS, math.ceil((end / start).log().abs().max() / math.log(STEP_RATIO)))
    return [start ** (1 - i / count) * end ** (i / count) for i in range(1, count + 1)]


def _directions(function: FlatFunction, one_by_one: int) -> Tensor:
    """Each moves one input only, so that a fault can be put down to that input."""
    blocks = [
        torch.eye(n).double() if n <= one_by_one else random_entries(DIRECTIONS, n, seed=2)
        for n in (own.stop - own.start for own in function.columns)
    ]
    return torch.block_diag(*blocks) * function.scales


def _weights(function: FlatFunction, one_by_one: int) -> Tensor:
    """Unit vectors if there are few outputs, and last the random incoming gradient."""
    rows = torch.stack([random_entries(len(function.y), seed=1), function.grad_y])
    size = function.y.abs()
    if len(size) <= one_by_one:
        return torch.cat([torch.eye(len(size)), rows[1:]])
    # One row divides each output by its size, or a fault in a small one would hide behind a
    # large one. Outputs below `floor` may be mere round-off, which must not be magnified.
    in_float64 = function.eps == torch.finfo(torch.float64).eps
    floor = size.max() * function.eps ** (3 / 4) if in_float64 else size.mean() / 10
    if floor > 0:
        rows[0] *= floor / size.where(size > floor, size.max())
    return rows

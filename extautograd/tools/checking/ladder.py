"""Judging claimed slopes along one direction, by finite differences with error bars.

No one step suits float32, a wavelength and a frequency. So this starts from the likeliest, and
tries wider and then narrower ones for as long as a claim is in doubt.

It shares no code with `numerics`, so that `check` is a second opinion on `finite_difference`.
"""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from extautograd.tools.checking.subject import Subject

SHRINK = 2.3  # Between a trial's three steps. Not a power of 2, whose roundings would repeat.
RUNG = 12  # At least this much between trials,
RUNGS = 8  # and at most this many of them each way.
WIDEST = 0.25  # Of x, so that a step keeps its sign; of 1 as well, where x is small.
BARS = 10  # A claim may miss by this many error bars.
RESOLVED = 0.02  # An estimate with a larger relative error decides nothing.
NEGLIGIBLE = 1e-6  # An error bar this small, beside the output, confirms a slope of zero.


@dataclass
class Trial:
    """One entry for each weighting of the outputs."""

    slope: Tensor
    error: Tensor
    clean: Tensor  # The steps agreed, so the error bar means something.
    kink: Tensor  # The two sides disagreed, by the same amount at every step.
    still: Tensor  # Nothing changed at all.

    def replaced(self, where: Tensor, other: "Trial") -> "Trial":
        pairs = ((getattr(other, f.name), getattr(self, f.name)) for f in fields(self))
        return Trial(*(torch.where(where, new, old) for new, old in pairs))


class Ladder:
    """The slopes of `weights @ f` along `direction`, beside the slopes claimed.

    `peers` is how large other slopes of the same outputs are, and `steep` is `|gradient * x|`,
    through which the rounding of x reaches them.
    """

    def __init__(
        self,
        subject: Subject,
        weights: Tensor,
        direction: Tensor,
        claim: Tensor,
        peers: Tensor,
        steep: Tensor,
    ) -> None:
        self.subject, self.weights, self.direction = subject, weights, direction
        self.claim, self.peers = claim, peers
        self.level = (weights * subject.y).norm(dim=1)
        self.noise = subject.eps * (self.level + steep + subject.cancelled * weights.norm(dim=1))
        # What other slopes' round-off leaves in a zero.
        self.dust = 100 * subject.eps * steep.max()
        # A backward has round-off too, and may use float32 where its inputs are float64.
        self.slack = max(1e-5, subject.eps ** (1 / 2))
        self.first = min(4 * subject.eps ** (1 / 3), WIDEST)
        self.best = self.trial(self.first)
        self.step, self.stepped = self.first, torch.zeros_like(self.best.clean)
        self._climb()

    @property
    def tolerance(self) -> Tensor:
        return self._tolerance(self.best)

    @property
    def confirmed(self) -> Tensor:
        return self._confirms(self.best)

    @property
    def refuted(self) -> Tensor:
        missed = ~((self.claim - self.best.slope).abs() <= self.tolerance)
        return missed & self.best.clean & ~self.stepped

    def trial(self, step: float) -> Trial:
        steps = torch.tensor([[step], [step / SHRINK], [step / SHRINK**2]], dtype=torch.float64)
        ahead, behind = (
            torch.stack([self.change(s * h) for h in steps[:, 0].tolist()]) for s in (1, -1)
        )
        central, bend = (ahead - behind) / (2 * steps), (ahead + behind) / steps
        # Richardson's extrapolation to a step of 0. Where f is smooth, `jump` vanishes.
        slopes = central[1:] + (central[1:] - central[:-1]) / (SHRINK**2 - 1)
        jump = bend[1:] + (bend[1:] - bend[:-1]) / (SHRINK - 1)
        rounding = self.noise / steps[-1]
        spread = (slopes[0] - slopes[1]).abs() + jump.abs().amax(0) / 2
        spread = spread.nan_to_num(math.inf, math.inf)
        clean = (spread <= RESOLVED * slopes[1].abs()) | (spread <= BARS * rounding)
        kink = ((jump[0] - jump[1]).abs() < 0.1 * jump[1].abs()) & ~clean
        still = (ahead[-1] == 0) & (behind[-1] == 0)
        return Trial(slopes[1], spread + rounding, clean & spread.isfinite(), kink, still)

    def change(self, step: float, direction: Tensor | None = None) -> Tensor:
        x = self.subject.x + step * (self.direction if direction is None else direction)
        try:
            return self.weights @ (self.subject.value(x) - self.subject.y)
        except Exception:  # Outside fn's domain, where another step may not be.
            return torch.full_like(self.claim, math.nan)

    def _climb(self) -> None:
        reach = WIDEST * max(1.0, 1 / self.direction.abs().max().item())
        wider = sorted({*_rungs(self.first, WIDEST), *_rungs(WIDEST, reach)})
        for step in wider:
            sharp = self.best.error <= self.slack * torch.maximum(self.claim.abs(), self.peers)
            if (self.confirmed & (sharp | (self.best.still & (self.claim == 0)))).all():
                return
            decided = self.confirmed | (self.refuted & self._resolves(self.best))
            if step > WIDEST and decided.all():
                break
            new = self.trial(step)
            # The claim holds on a coarse scale and not on a fine one: f moves in stairs.
            self.stepped |= self._overturns(new)
            self._keep(new.clean & (~self.best.clean | (new.error < self.best.error)), new, step)
        for step in _rungs(self.first, 100 * self.subject.eps):
            if self.confirmed.all():
                return
            new = self.trial(step)
            # A narrow step that changes nothing has been rounded away, and has measured nothing.
            measured = new.clean & ~(new.still & self.best.error.isfinite())
            self._keep((measured & ~self.best.clean) | self._overturns(new), new, step)

    def _keep(self, better: Tensor, new: Trial, step: float) -> None:
        self.best = self.best.replaced(better, new)
        self.step = step if better[-1] else self.step

    def _overturns(self, new: Trial) -> Tensor:
        differs = (new.slope - self.best.slope).abs() > BARS * (new.error + self.best.error)
        return differs & self._confirms(new) & self._resolves(new)

    def _resolves(self, trial: Trial) -> Tensor:
        return trial.error <= RESOLVED * trial.slope.abs()

    def _tolerance(self, trial: Trial) -> Tensor:
        rounding = self.slack * (trial.slope.abs() + self.peers / 10)
        return BARS * trial.error + rounding + self.dust * trial.still

    def _confirms(self, trial: Trial) -> Tensor:
        near = (self.claim - trial.slope).abs() <= self._tolerance(trial)
        size = self.direction.abs().max().clamp(max=1)
        small = trial.error <= RESOLVED * torch.maximum(trial.slope.abs(), self.peers)
        floor = max(NEGLIGIBLE, self.slack) * (self.level + 1) * size
        flat = ((trial.error <= floor) & ~trial.kink) | (trial.still & (self.claim == 0))
        return near & (small | flat)


def _rungs(start: float, end: float) -> list[float]:
    """Steps from just after `start` to `end`, evenly spaced in their logarithm."""
    count = min(RUNGS, math.ceil(abs(math.log(end / start)) / math.log(RUNG)))
    return [start * (end / start) ** (i / count) for i in range(1, count + 1)]

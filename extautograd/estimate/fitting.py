"""`surrogate` with no model: a stand-in that is fitted to probes, and tested at every backward.

The first backward chooses widths (`widths.py`), probes random pairs, and fits a model to their
changes (`stand_in.py`). Each later one adds a few pairs. If the model mispredicts them it is fitted
again, and if it then still misses pairs that were held out, there is a warning. A "miss" is the
error of such predictions, from 0 to 2: see `stand_in.miss`.
"""

from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from extautograd.core.arrays import widened
from extautograd.core.flat import Flattening
from extautograd.core.function import function_named
from extautograd.estimate import stand_in
from extautograd.estimate.estimator import Estimator
from extautograd.estimate.problem import FEW, MANY, Problem
from extautograd.estimate.product import Product
from extautograd.estimate.stand_in import GOOD, PROGRESS, Observations, StandIn
from extautograd.estimate.widths import ROUGH, Widths, probe_pairs, random_moves, slide

# A miss of 0.05 is an error of about 30%. That much is allowed beyond what noise explains, but past
# USELESS the gradients are little better than a guess, whatever the cause.
ALLOWED, USELESS = 0.05, 0.7
KEPT = 2048  # The pairs that are kept, unless the inputs need more.
MOST_INPUTS, MOST_WEIGHTS = 4096, 2**25  # Fitting costs the cube of the one, and holds the other.
_ADVICE = "Pass a model= of your own, or use smoothed."


class Fit(NamedTuple):
    """What the wrapper keeps from one backward to the next."""

    form: tuple[object, ...]  # The kind of call that it is for.
    unit: np.ndarray  # (n,). The model's unit for each input: its width when it was first fitted.
    probes: Observations  # The latest pairs, in those units.
    model: StandIn
    miss: float  # On pairs that it had not seen, when it was fitted,
    miss_by_sample: float  # and the same with every sample counting equally.
    ranges: Any = None  # Of the widths.


class FittedSurrogate(Estimator, kind="fitted surrogate"):
    """What `surrogate` returns when it is given no model."""

    _method, _apply = "surrogate", function_named("Surrogate")

    def _to_dict(self) -> dict[str, Any]:
        fit = self._memory
        plain = fit and (*fit[:2], tuple(fit.probes), tuple(fit.model), *fit[4:6])
        return super()._to_dict() | {"fit": plain}

    def _from_dict(self, fields: dict[str, Any]) -> None:
        fit = fields.pop("fit")
        super()._from_dict(fields)
        if fit:
            self._memory = Fit(fit[0], fit[1], Observations(*fit[2]), StandIn(*fit[3]), *fit[4:])

    def _multiply(self, problem: Problem, product: Product, fit: Any, again: bool) -> Any:
        fitter = _Fitter(problem, product)
        fit = fit if again else fitter.updated(fit)
        # Noise adds its square to a miss. A sample has few pairs, so its own miss varies more.
        noise = fit.ranges.scatter
        misses = fit.miss > min(ALLOWED + noise**2, USELESS) or fit.miss_by_sample > ALLOWED + noise
        if misses or not fit.probes.change.any():
            problem.warn(
                "fit",
                f"No fitted stand-in agrees with {problem.name} on probes that it has not seen, so "
                f"its gradients are not to be trusted: {problem.name} is flat, or mostly noise, or "
                f"too intricate. {_ADVICE}",
            )
        else:  # A fit averages noise away, so only a bias that stands out from it counts.
            fitter.widths.warn_if_rough(fit.ranges, np.clip(0.75 * noise, ROUGH, USELESS))
        at = problem.x / fit.unit, fitter.context
        if product.reverse:
            product.total += fit.model.pull_back(*at, product.vector) / fit.unit
        else:
            product.total += fit.model.push_forward(*at, product.vector / fit.unit)
        return fit


class _Fitter:
    """The work of one backward."""

    def __init__(self, problem: Problem, product: Product) -> None:
        n, m, arguments = problem.x.shape[1], problem.y.shape[1], problem.arguments
        if n > MOST_INPUTS or n * m > MOST_WEIGHTS:
            raise ValueError(
                f"{problem.name} has {n:,} inputs and {m:,} outputs a sample, too many to fit a "
                f"stand-in to. If there are several samples, pass batch_dims=. {_ADVICE}"
            )
        self.problem, self.rng = problem, problem.rng()
        self.widths = Widths(problem, product, np.isnan(problem.given_lengths()[0]))
        # The tensors that are not probed tell the model which sample is which.
        others = [widened(a) for i, a in enumerate(arguments.arrays) if i not in problem.positions]
        others = others or [np.zeros((*arguments.batch, 0))]
        table = Flattening(others, len(arguments.batch)).flatten(others)
        self.context = np.nan_to_num(table, posinf=0, neginf=0)
        self.samples: list[int] = []  # The sample of each new pair.
        self.form = *problem.form, self.context.shape[1]
        # The pairs for a first fit, which has n unknowns for each output, and the pairs to keep.
        self.fewest, self.most = max(2 * n, 2 * MANY), max(8 * n, KEPT)

    def updated(self, old: Fit | None) -> Fit:
        """A fit that has predicted new pairs at this `x`, or else the best new one."""
        weights, old = self.widths.weights, old if old and old.form == self.form else None
        ranges = self.widths.renewed(old.ranges if old else None)
        table = self.widths.table(ranges)
        unit, enough = old.unit if old else table.max(0), GOOD
        fresh = self._probe(table, unit, FEW if old else self.fewest)
        if old:
            # A test may miss by half as much again by chance. But a nearly exact fit must stay so,
            # or a small entry of its gradient could go wrong.
            enough = min(1.5 * old.miss + min(GOOD, 30 * old.miss + 1e-9), old.miss + ALLOWED)
            if old.model.miss(fresh, weights) > enough:
                fresh = fresh.then(self._probe(table, unit, 2 * MANY))
            if old.model.miss(fresh, weights) <= enough:
                kept = old.probes.then(fresh).rows(np.s_[-self.most :])
                return old._replace(probes=kept, ranges=ranges)

        before = np.inf
        while True:  # Fit, and double the pairs while that helps. The newest quarter is held out.
            count = len(fresh.change)
            kept, unseen = fresh.rows(np.s_[: -count // 4]), fresh.rows(np.s_[-count // 4 :])
            kept = old.probes.then(kept).rows(np.s_[-self.most :]) if old else kept
            model, miss = stand_in.fit(kept, unseen, weights, self.rng)
            if old and miss > 2 * enough:  # The old pairs no longer describe `fn` at this `x`.
                old, enough = None, GOOD
                continue
            stalled = count >= 2 * self.fewest and miss > PROGRESS * before
            calls_left = self.problem.settings.max_calls - self.problem.calls
            if miss <= enough or stalled or 2 * count > min(self.most, calls_left):
                samples = np.array(self.samples[-count // 4 :])
                each = [model.miss(unseen.rows(samples == i), weights) for i in np.unique(samples)]
                return Fit(self.form, unit, kept.then(unseen), model, miss, fmean(each), ranges)
            before, fresh = miss, fresh.then(self._probe(table, unit, count))

    def _probe(self, width: np.ndarray, unit: np.ndarray, count: int) -> Observations:
        """At least `count` new pairs, centred on the samples of this call."""
        problem, found = self.problem, []
        for moves in problem.blocks(width * random_moves(problem, self.rng, count)):
            at = _, samples = np.nonzero(moves.any(-1))
            middles, changes = problem.x + slide(problem, moves), probe_pairs(problem, moves)
            found.append([middles[at] / unit, moves[at] / unit, changes[at], self.context[samples]])
            self.samples += samples.tolist()
        return Observations(*map(np.concatenate, zip(*found, strict=True)))

"""A call as a function between two real tables, which is the form that the numerics need.

`x (samples, n)` holds the arguments that get a derivative, and `y (samples, m)` the outputs. A
*probe* is an evaluation near `x`. All go through `Problem.evaluate`, which keeps them within the
bounds and the budget, and gives NaN for one that fails.
"""

from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

from extautograd.core.arrays import roundoff, widened
from extautograd.core.flat import Flattening
from extautograd.estimate.arguments import Arguments

BLOCK = 2**15  # Work is done on about this many numbers at once, which bounds the memory.
PATIENCE = 3.0  # Work that ends sooner than this, in seconds, shows no progress bar.
SMALL = 0.01  # An input below this size, such as a capacitance in farads, keeps its sign.
FEW, MANY = 4, 16  # The samples or probes for a quick look, and for a statistic.
STRAY = 7  # The times that a pair is tried again right beside, in case a solver did not converge.
SAME = 1e-3  # A solver that starts from its last result may repeat a value only to this share.
OVERFLOW = "The derivative overflows float64. Change the units of fn or of x."


class Problem:
    """`y` as a function of the arguments at `positions`, for the derivative numbered `draw`."""

    def __init__(self, call: Any, arguments: Arguments, positions: list[int], draw: int) -> None:
        self.wrapper, self.fn, self.arguments = call.wrapper, call.again(call.fn), arguments
        self.name, self.settings = arguments.name, arguments.settings
        self.positions, self.draw = positions, draw
        self.result = call.value_at(arguments)
        xs, ys = [arguments.arrays[i] for i in positions], list(map(widened, self.result.outputs))
        self.inputs, self.outputs = (Flattening(own, len(arguments.batch)) for own in (xs, ys))
        self.x, self.y = self.inputs.flatten(xs), self.outputs.flatten(ys)
        # These three are shaped as `x`. The parts of a complex number share its modulus as size.
        self.size = self.inputs.per_column([np.abs(x).astype(float) for x in xs])
        self.size[self.size < 1e-300] = 0
        bounds = zip(*map(arguments.bounds.__getitem__, positions), strict=True)
        self.low, self.high = map(self.inputs.per_column, bounds)
        self.eps = roundoff([self.x, *self.result.outputs])
        # What a wrapper remembers holds only for calls of the same form, whatever their batch.
        self.form = tuple(positions), tuple(c.stop for c in self.inputs.columns), self.outputs.size
        self.calls, self.failed, self.repeated = 0, 0, False
        self.moved = np.zeros(self.y.shape, bool)  # The outputs that some probe has changed.
        self.failure: Any = [np.inf]  # The nearest: its distance, exception, sample and move.
        for at in np.argwhere(~np.isfinite(self.x)):
            raise ValueError(f"{self.element(*at)} is not finite. Mend the code that computed it.")
        if not np.isfinite(self.y).all():
            raise ValueError(f"{self.name} is not finite at the input itself, so it has no slope.")
        shown = {"delay": PATIENCE, "leave": False, "disable": not self.settings.progress}
        self.bar = tqdm(desc=f"probing {self.name}", unit="call", total=0, **shown)

    def evaluate(self, moves: np.ndarray) -> np.ndarray:
        """The change of `y` at `x + moves (..., samples, n)`. A sample with NaN is not probed."""
        shape, moves = (*moves.shape[:-1], -1), moves.reshape(-1, *self.x.shape)
        active = ~np.isnan(moves[..., 0])
        points = np.minimum(np.maximum(self.x + moves, self.low), self.high)
        np.copyto(points, self.x, where=~active[..., None])
        calls = active if self.arguments.one_by_one else active.any(-1, keepdims=True)
        self.require_calls(int(calls.sum()), "Its search is a long one.")
        moved = dict(zip(self.positions, self.inputs.unflatten(points), strict=True))
        outputs, errors = self.arguments.probe(self.fn, moved, calls, self.result, self.bar.update)
        changes = self.outputs.flatten(outputs) - self.y
        failed = active & ~np.isfinite(changes).all(-1)
        self.calls += int(calls.sum())
        if failed.any():
            self.failed += int(failed.reshape(*calls.shape, -1).any(-1).sum())
            distance = np.where(failed, np.abs(moves / np.fmax(self.size, 1e-300)).max(-1), np.inf)
            point, sample = at = np.unravel_index(distance.argmin(), failed.shape)
            if distance[at] <= self.failure[0]:
                error = errors.get((point, sample % calls.shape[1]))
                self.failure = distance[at], error, sample, moves[at]
        changes[~active | failed] = np.nan
        self.moved |= (np.abs(changes) > 0).any(0)
        return changes.reshape(shape)

    def evaluate_pairs(self, moves: np.ndarray, retries: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for `moves (2, pairs, samples, n)`, and first the share of each that is used."""
        changes, active = self.evaluate(moves), ~np.isnan(moves[0, ..., 0])
        share = np.ones(active.shape)
        for retry in range(retries):
            if (failed := active & np.isnan(changes[..., 0]).any(0)).any():
                share[failed] *= 0.99 if retry < STRAY else 0.25  # Retreat from the domain's edge.
                again = self.evaluate(moves * np.where(failed, share, np.nan)[..., None])
                changes[:, failed] = again[:, failed]
        # If both probes of every pair changed an output alike, it may be `y` that has shifted.
        beside = np.abs(changes[0] + changes[1]) > 10 * np.abs(changes[0] - changes[1])
        self.require_unchanged((beside | ~active[..., None]).all(0).any(-1) & active.any(0))
        return share, changes

    def repeat(self, times: int, samples: np.ndarray) -> np.ndarray:
        """What `fn` gives at `x` itself, less `y`, for the `samples` that are True."""
        moves = np.where(samples[:, None], np.zeros((times, *self.x.shape)), np.nan)
        return self.evaluate(moves)[:, samples]

    def require_unchanged(self, suspects: np.ndarray) -> None:
        """Raise if `fn` no longer gives forward's value. This looks once, at a cost of one call."""
        if self.repeated or not suspects.any():
            return
        self.repeated, wrapper = True, self.wrapper
        suspects = suspects & (suspects.cumsum() == 1 if self.arguments.one_by_one else True)
        shift = np.abs(self.repeat(1, suspects)).max()
        if shift > max(SAME * np.abs(self.y[suspects]).max(), 10 * wrapper._scatter):
            scatter = np.ptp(self.repeat(MANY, suspects), axis=0).max()
            if shift > 10 * scatter:
                raise RuntimeError(
                    f"{self.name} no longer gives the value that it gave in forward. Something "
                    "that it reads has changed, such as a scene, a global or a random generator. "
                    "Pass that as an argument, or call backward before you change it."
                )
            wrapper._scatter = max(wrapper._scatter, scatter)

    def refuse(self) -> NoReturn:
        """Raise for the nearest probe that failed, with its place."""
        if not self.failed:
            raise ValueError(f"The bounds leave no room to probe {self.name} in. Widen them.")
        _, error, sample, move = self.failure
        place = "a probe that moved every element a little. If some cannot go there, pass bounds=."
        if np.count_nonzero(move) == 1:
            x, element = self.x[sample, j := np.abs(move).argmax()], self.element(sample, j)
            place = f"{element} = {x + move[j]:.9g}, a probe beside {x:.9g}. If {element} cannot "
            negative = x + move[j] < 0 <= x
            place += "be negative, pass bounds=(0, inf)." if negative else "go there, pass bounds=."
        if error is None:
            raise ValueError(f"{self.name} returned infinity or NaN at {place}")
        several = "a probe of several samples, one with " * (len(self.x) > self.arguments.cost)
        error.add_note(f"This happened at {several}{place}")
        raise error

    def require_calls(self, calls: int, advice: str) -> None:
        """Refuse work that would take this derivative past `max_calls`, before it starts."""
        self.bar.total = total = max(self.bar.total, self.calls + calls)
        if total > self.settings.max_calls:
            raise ValueError(
                f"This derivative of {self.name} may take {total:,} calls, and max_calls is "
                f"{self.settings.max_calls:,}. {advice} Or raise max_calls."
            )

    def given_lengths(self) -> np.ndarray:
        """The user's step or width, as a table like `x`, with NaN where there is none."""
        name = self.wrapper._length
        lengths = self.arguments.lengths(self.wrapper._own.get(name), name)
        table = self.inputs.per_column([lengths[i] for i in self.positions])
        step = np.fmin(table, (self.high - self.low) / 16).astype(self.x.dtype)
        for at in map(tuple, np.argwhere(np.abs(self.x) + step == np.abs(self.x))):
            raise ValueError(
                f"{self.element(*at)} = {self.x[at]:.6g} cannot be moved: its {name} is lost in "
                f"rounding, or its bounds leave no room. Pass a larger {name} or wider bounds."
            )
        return table

    def rooms(self, user_set: bool = False) -> np.ndarray:
        """How far each entry of `x` may move down, and up. A `user_set` step may cross zero."""
        rooms = np.array([self.x - self.low, self.high - self.x], float)
        towards_zero = np.array([self.x > 0, self.x < 0]) & (rooms[::-1] > SMALL)
        keeps_sign = towards_zero & (self.size > 0) & (self.size < SMALL) & (not user_set)
        return np.where(keeps_sign, np.minimum(rooms, self.size / 2), rooms)

    def turned_inward(self, move: np.ndarray) -> np.ndarray:
        """`move`, with each entry that lacks room for it on a side turned to the roomier side."""
        down, up = self.rooms()
        return np.where(np.minimum(down, up) < np.abs(move), np.copysign(move, up - down), move)

    def blocks(self, items: Any, probes: int = 2) -> list[np.ndarray]:
        """`items`, each of which takes this many probes, in parts to work on at once."""
        # Workers idle at the end of each block, so it holds several times the calls in flight.
        busy = 4 * self.settings.in_flight // (probes * self.arguments.cost)
        size = max(BLOCK // (self.x.size + self.y.size), busy if self.settings.executor else 1, 1)
        return [np.asarray(items[start : start + size]) for start in range(0, len(items), size)]

    def rng(self, stream: int = 0) -> np.random.Generator:
        """The same numbers for the same draw, so that a second backward can repeat them."""
        return np.random.default_rng([self.wrapper._entropy, self.draw, stream])

    def element(self, sample: Any, column: Any) -> str:
        """What a message calls `x[sample, column]`."""
        return self.inputs.element(list(map(self.arguments.label, self.positions)), column, sample)

    def warn(self, kind: str, message: str) -> None:
        """Warn of a doubt, and of any probes that failed, since they may be its cause."""
        if self.failed:
            cause = repr(self.failure[1]) if self.failure[1] else "infinity or NaN"
            message += f" {self.failed} of {self.calls} probes failed, the nearest with {cause}."
        self.wrapper._warn(kind, message)

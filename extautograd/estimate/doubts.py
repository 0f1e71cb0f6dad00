"""What is doubtful in a derivative by finite differences, told in one warning."""

import numpy as np

from extautograd.estimate.audit import Audit
from extautograd.estimate.ladder import RESOLVED
from extautograd.estimate.line import Line
from extautograd.estimate.problem import Problem
from extautograd.estimate.search import Slopes

ROUNDED = 1e-12  # Noise above this share of an output is more than float64's rounding.
FEW_OUTPUTS = 32  # Among this many, each is expected to move. An image may have a background.


class Doubts:
    """The doubts about one derivative. Only the outputs that are `used (samples, m)` count."""

    def __init__(self, problem: Problem, used: np.ndarray) -> None:
        self.problem, self.name, self.used = problem, problem.name, used
        self.said: dict[str, str] = {}  # A message of each kind, the most telling first.
        self.moving = np.zeros(problem.x.shape, bool)  # The elements that moved some output.

    def note_search(self, line: Line, found: Slopes) -> None:
        self.moving[line.entry] = found.rate.any(-1)
        broken = (found.kink | ~np.isnan(found.other)) & self.used[line.sample]
        if broken.any() and not self.said:
            at = tuple(np.argwhere(broken)[0])
            element = self.problem.element(line.sample[at[0]], line.column[at[0]])
            if found.kink[at]:
                self.said["kink"] = (
                    f"{self.name} has a kink or a jump at {element}, and so no derivative there. "
                    f"The mean of the slopes on its two sides is used. If {element} stays on one "
                    "side, say so with bounds=. To average over the break, use smoothed."
                )
            else:
                self.said["two slopes"] = (
                    f"{self.name} has two slopes along {element} = {line.x[at[0]]:.6g}, between "
                    f"its jumps and across them: {found.slope[at]:.2g}, which is used, and "
                    f"{found.other[at]:.2g}. The likely cause is a formula that cancels, or a "
                    "solver that stops at a tolerance or adapts its steps. Rewrite the formula, "
                    "or use odeint for an ODE and implicit for another solver."
                )

    def note_audit(self, audit: Audit, missed: np.ndarray) -> None:
        if (errors := audit.relative_error()).max() > RESOLVED:
            element = self.problem.element(s := errors.argmax(), audit.by_entry[s].argmax())
            self.said["error bar"] = (
                f"The slope of {self.name} along {element} is lost in noise, or in jumps: its "
                f"error bar is {min(errors[s], 9.99):.0%} of the gradient's size. Near an optimum "
                f"that is to be expected. Elsewhere make {self.name} more precise, or use "
                "smoothed. If it solves an ODE, use odeint."
            )
        if missed.any():
            self.said["miss"] = (
                f"The slopes of {self.name} along single elements do not predict its change when "
                "they move together. It may have a kink here, keep a state between calls or be "
                "random, or its samples are not independent. Try diagnose, or use smoothed."
            )

    def warn(self, columns: np.ndarray, rounded: bool, given: bool) -> None:
        """Say the first doubt. A zero is one too, if a given step or rounding may have made it."""
        problem, name, zeros = self.problem, self.name, []
        # First, an element that moved nothing. For an exact function, that is only unused.
        idle = ~self.moving[:, columns] & self.used.any(1, keepdims=True) & (rounded or given)
        for sample, j in np.argwhere(idle)[:1]:
            zeros.append(f"{problem.element(sample, columns[j])} changed the output")
        # Then an output array that nothing moved, or among a few outputs a single number. That is
        # suspect only if all the inputs were probed.
        whole = idle.shape == problem.x.shape and problem.positions == [*problem.arguments.bounds]
        for i, own in enumerate(problem.outputs.columns if whole else [slice(None)]):
            moved, y = problem.moved[:, own], problem.y[:, own]
            counts_alone = (y != 0) & (whole and not given and y.shape[1] <= FEW_OUTPUTS)
            still = self.used[:, own] & ~np.where(counts_alone, moved, moved.any(1, keepdims=True))
            for _, j in np.argwhere(still & (len(columns) > 0))[:1]:
                zeros.append(f"any element changed number {j} (from 0) of output {i}")
        if zeros:
            cure = "leave step= out" if given else "use smoothed"
            self.said["flat"] = (
                f"No probe of {zeros[0]} of {name}. If {name} is flat there, a derivative of 0 is "
                f"right. If it rounds (printed digits, pixels), pass a wider step=, or {cure}."
            )
        if self.said:
            problem.warn(*next(iter(self.said.items())))

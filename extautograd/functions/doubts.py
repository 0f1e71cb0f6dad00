"""What is wrong with a Jacobian by finite differences, told in one warning."""

from collections.abc import Sequence

import numpy as np

from extautograd.functions.estimating import warn
from extautograd.functions.tables import Tables


class Doubts:
    """The warning quotes no values, so that Python's filter shows it once in a training loop."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.heard = tables, np.zeros(tables.y.shape, bool)
        self.places: dict[str, str] = {}

    def note(self, j: int, heard: np.ndarray, broken: np.ndarray, lost: np.ndarray) -> None:
        self.heard |= heard
        for kind, where in (("broken", broken), ("lost", lost)):
            if where.any() and kind not in self.places:
                self.places[kind] = self.tables.element(int(where.argmax()), j)

    def warn(self, probed: Sequence[int], step_given: bool) -> None:
        name, said = self.tables.name, []
        if element := self.places.get("broken"):
            said.append(
                f"{name} has a kink or a jump at {element}, and so no derivative there. The mean "
                f"of the slopes on its two sides is used. If {element} stays on one side, say so "
                "with bounds=. To average over the break, use smoothed."
            )
        if element := self.places.get("lost"):
            said.append(
                f"The slope of {name} along {element} is lost in noise, or in jumps or kinks, at "
                f"every step that was tried. Make {name} more precise, pass a wider step=, or use "
                "smoothed or surrogate."
            )
        if probed and not said and (unmoved := self._unmoved(len(probed))):
            output, sample = unmoved
            others = ", or of any element beside it," * (len(probed) > 1)
            cure = "leave step= out, to have one chosen" if step_given else "use smoothed"
            said.append(
                f"No probe of {self.tables.element(sample, probed[0])}{others} changed {output} of "
                f"{name} by more than its noise. If {name} is flat there, a derivative of 0 is "
                f"right. If it rounds (printed digits, 8-bit pixels), pass "
                f"a wider step=, or {cure}."
            )
        if said:
            warn(" ".join(said))

    def _unmoved(self, probed: int) -> tuple[str, int] | None:
        """The first output, and sample, in which nothing was heard."""
        tables = self.tables
        sizes = [y.size // len(tables.y) * (1 + np.iscomplexobj(y)) for y in tables.outputs]
        # An output may well depend only on elements that were not probed.
        whole = probed == tables.x.shape[1] and len(tables.positions) == len(tables.call.bounds)
        parts = np.split(self.heard, np.cumsum(sizes)[:-1], 1) if whole else [self.heard]
        for i, heard in enumerate(parts):
            if heard.size and not heard.any(-1).all():
                return f"output {i}" if len(parts) > 1 else "the output", int(
                    heard.any(-1).argmin()
                )
        return None

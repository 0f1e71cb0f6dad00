"""The width of random probes: given, remembered, or chosen."""

from typing import NamedTuple

import numpy as np

from extautograd.functions.tables import Tables
from extautograd.numerics.directions import MOST_WIDTHS, WITNESSES, Region, choose_width


class Width(NamedTuple):
    form: tuple[object, ...]  # The arguments that it is for.
    scale: np.ndarray  # (n,). Theirs when it was chosen.
    width: np.ndarray  # (n,)

    def suits(self, tables: Tables) -> bool:
        if self.form != tables.form:
            return False
        # An input may shrink to nothing within one width. One that was wider has changed scale.
        now, then = np.maximum([_scale(tables).mean(0), self.scale], self.width)
        return bool(np.all((now < 16 * then) & (then < 16 * now)))


def region(tables: Tables) -> Region:
    return Region(tables.x.astype(float), tables.low.astype(float), tables.high.astype(float))


def choose(tables: Tables, given: np.ndarray | None, rng: np.random.Generator) -> Width:
    """Probe for the width of each element whose `given` one is NaN."""
    scale = _scale(tables)
    given = scale * np.nan if given is None else np.minimum(given, region(tables).widest())
    (width,) = tables.run([choose_width(region(tables), scale, given, rng)])
    return Width(tables.form, scale.mean(0), width.mean(0))


def calls_to_choose(tables: Tables) -> int:
    """The most that `choose` takes, unless probes fail."""
    return 2 * WITNESSES * MOST_WIDTHS if tables.call.each else WITNESSES * MOST_WIDTHS


def _scale(tables: Tables) -> np.ndarray:
    """The span of an element's bounds, or else the mean size of its argument, or else 1."""
    call, span = tables.call, tables.high.astype(float) - tables.low
    arrays = {i: np.abs(call.arrays[i]).astype(float) for i in tables.positions}
    sizes = {i: np.full(a.shape, (a.size and a.mean()) or 1.0) for i, a in arrays.items()}
    return np.where(np.isfinite(span), span, tables.per_column(sizes))

"""How far `u` is from the solution, as a share of its size, in any units.

The Newton step is that distance. An unknown may be tiny because a field passes through zero there,
and then its digits do not matter. Or it may be tiny because of its units, and then they do.
So each step is compared with the largest unknown that seems to have the same units.
"""

import numpy as np

GAP = 1e6  # Sorted sizes that jump by this factor are taken to be in different units.
ALL_ZERO = 1e-4  # The size to compare with if all of u should be 0. Solvers stop near 1e-8.
LANDS_ON_ZERO = 1e-3  # If a step ends within this share of its length from 0, the solution is 0.
NOISE = 10  # One random sample of rounding error may be this much below the real one,
ENTRY_NOISE = 1000  # and a single entry of it this much.


def measure_miss(
    u: np.ndarray, step: np.ndarray, noise: np.ndarray, groups: np.ndarray, tiny: float
) -> tuple[np.ndarray, np.ndarray]:
    """What of `step` is beyond rounding: as a share of that size, and entry by entry.

    `noise` is a step that rounding alone could cause, and `tiny` the smallest normal number.
    """
    distance, solution = np.abs(step), np.abs(u - step)
    groups = _split_at_gaps(groups, solution)

    def largest(v: np.ndarray) -> np.ndarray:
        """For each unknown, the largest `|v|` among those in its units."""
        found = np.zeros(groups.max() + 1)
        np.maximum.at(found, groups, np.abs(v))
        return found[groups]

    # An unknown that should be 0 has no size of its own, and goes by that of the largest.
    zero = solution <= ENTRY_NOISE * largest(noise) + LANDS_ON_ZERO * distance + tiny
    sizes = np.where(largest(~zero), largest(u), ALL_ZERO if zero.all() else np.abs(u).max())
    relative = (distance - NOISE * largest(noise) - tiny).clip(0) / (sizes + tiny)
    return relative, np.where(zero, 0, distance - ENTRY_NOISE * np.abs(noise)).clip(0)


def _split_at_gaps(groups: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """New labels, which also part the members of a group wherever their sizes leave a gap."""
    sizes = sizes.clip(sizes.max() * np.finfo(float).eps ** 2)  # Ignore gaps among the tiniest.
    order = np.lexsort((sizes, groups))
    starts = (np.diff(groups[order]) != 0) | (sizes[order][1:] / GAP > sizes[order][:-1])
    labels = np.zeros_like(order)
    labels[order[1:]] = starts.cumsum()
    return labels

"""A model of a function's slopes, fitted by ridge regression to pairs of probes.

The model is a matrix, plus Gaussian radial basis functions ("bumps") if they predict held-out
probes better. Inputs are in a fixed unit for each element, about the width of its probes. A
`context` of further inputs, which were not probed, tells the bumps which sample is which.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from extautograd.estimate.widths import norm

BUMPS = 256  # The most, since a fit costs the cube of their number.
PROGRESS = 0.8  # Bumps, or more probes, must cut the miss to this share to be worth having.
GOOD = 0.002  # A model that misses by less than this needs no more probes, and no bumps.
RIDGES = 1e-10, 1e-4, 1e-2, 0.3  # Times the mean eigenvalue: from exact data to mostly noise.


class Observations(NamedTuple):
    """One row for each pair of probes, oldest first."""

    middle: np.ndarray  # (pairs, n). The two probes are at `middle + offset`
    offset: np.ndarray  # (pairs, n). and at `middle - offset`.
    change: np.ndarray  # (pairs, m). Half the difference of their values.
    context: np.ndarray  # (pairs, c). The inputs that were not probed.

    def rows(self, which: Any) -> "Observations":
        return Observations(*(field[which] for field in self))

    def then(self, later: "Observations") -> "Observations":
        return Observations(*map(np.concatenate, zip(self, later, strict=True)))

    def per_length(self, table: np.ndarray) -> np.ndarray:
        """Each row over its offset's length, so that narrow probes count as much as wide ones."""
        return table / np.linalg.norm(self.offset, axis=1, keepdims=True)


class StandIn(NamedTuple):
    """`f(x) = [x, radius[0] * bumps(x)] @ weights`, up to a constant."""

    weights: np.ndarray  # (n + bumps, m). The matrix, and then the height of each bump.
    centres: np.ndarray  # (bumps, n + c). Where each bump is.
    radius: np.ndarray  # (n + c,). Their extent along each input.

    def bumps(self, x: np.ndarray, context: np.ndarray) -> np.ndarray:
        """The value of each bump at each row of `x`."""
        points = np.hstack([x, context]) / self.radius
        return np.exp(-cdist(points, self.centres / self.radius, "sqeuclidean") / 2)

    def features(self, pairs: Observations) -> np.ndarray:
        """What `weights` multiply to predict the pairs' slopes."""
        middle, offset, _, context = pairs
        ahead, behind = (self.bumps(middle + side * offset, context) for side in (1, -1))
        return pairs.per_length(np.hstack([offset, (ahead - behind) / 2 * self.radius[0]]))

    def miss(self, pairs: Observations, weights: np.ndarray) -> float:
        return miss(self.features(pairs) @ self.weights, pairs.per_length(pairs.change), weights)

    def pull_back(self, x: np.ndarray, context: np.ndarray, grad_y: np.ndarray) -> np.ndarray:
        """`grad_y` times the Jacobian. A bump's gradient is `bump * (centre - x) / radius**2`."""
        n, grad = x.shape[1], grad_y @ self.weights.T
        share = grad[..., n:] * self.bumps(x, context)
        towards = share @ self.centres[:, :n] - share.sum(-1, keepdims=True) * x
        return grad[..., :n] + towards * self.radius[0] / self.radius[:n] ** 2

    def push_forward(self, x: np.ndarray, context: np.ndarray, dx: np.ndarray) -> np.ndarray:
        """The Jacobian times `dx`."""
        n = x.shape[1]
        scaled = dx * self.radius[0] / self.radius[:n] ** 2
        towards = scaled @ self.centres[:, :n].T - (scaled * x).sum(-1, keepdims=True)
        return np.concatenate([dx, towards * self.bumps(x, context)], -1) @ self.weights


def miss(predicted: np.ndarray, found: np.ndarray, weights: np.ndarray) -> float:
    """0 if the slopes `(pairs, m)` are equal, 1 if they are unrelated, and 2 if opposite."""
    error, a, b = (norm(weights * table) for table in (predicted - found, predicted, found))
    return float(error / (np.hypot(a, b) or 1)) ** 2


def fit(
    seen: Observations, unseen: Observations, weights: np.ndarray, rng: np.random.Generator
) -> tuple[StandIn, float]:
    """The model, fitted to `seen`, that misses `unseen` least, and that miss."""
    points = np.hstack([seen.middle, seen.context])
    # Distances are relative to how far each input has ranged, counting the probes' own moves.
    spread = np.hstack([np.hypot(seen.middle.std(0), seen.offset.std(0)), seen.context.std(0)])
    spread[spread == 0] = 1
    centres = np.unique(points[rng.permutation(len(points))[:BUMPS]], axis=0)
    # A bump's radius is a few times the usual distance from a centre to its eighth neighbour.
    spacing = np.median(np.sort(cdist(centres / spread, centres / spread))[:, :9][:, -1]) or 1
    shapes = [(centres[:0], spread), *((centres, k * spacing * spread) for k in (1, 2, 4))]
    best, least = StandIn(np.empty(0), *shapes[0]), np.inf
    for own, radius in shapes:
        blank = StandIn(np.empty(0), own, radius)
        features, held_out = blank.features(seen), blank.features(unseen)
        values, vectors = np.linalg.eigh(features.T @ features)  # This serves all the ridges.
        along = vectors.T @ (features.T @ seen.per_length(seen.change))
        for ridge in RIDGES:
            solution = vectors / (np.abs(values) + ridge * (values.mean() or 1)) @ along
            score = miss(held_out @ solution, unseen.per_length(unseen.change), weights)
            if (score := score / (PROGRESS if len(own) else 1)) < least:
                best, least = blank._replace(weights=solution), score
        if least <= GOOD and not len(own):
            break
    return best, best.miss(unseen, weights)

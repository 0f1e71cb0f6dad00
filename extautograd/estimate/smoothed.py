"""`smoothed`: the gradient of a rough function, averaged over a neighbourhood by random probes.

This is randomised smoothing, known in optimisation as SPSA. A backward moves `x` along a random
direction `u` and against it. The difference is the slope along `u`, and that slope times `u`,
averaged over the directions, is the gradient. `widths` chooses how far to move.
"""

from functools import partial
from typing import Any

import numpy as np

from extautograd.core.function import function_named
from extautograd.core.wrapping import ArrayFunction
from extautograd.estimate.estimator import Estimator
from extautograd.estimate.problem import MANY, Problem
from extautograd.estimate.product import Product
from extautograd.estimate.settings import lists_shared_keywords, require_count
from extautograd.estimate.widths import FEW_INPUTS, Widths, probe_pairs, within_bounds


@lists_shared_keywords
def smoothed(
    fn: ArrayFunction | None = None, *, width: Any = None, directions: Any = None, **settings: Any
) -> Any:
    """Make `fn`, which may be rough or have many inputs, a function on tensors.

    Forward returns `fn`'s own value. Backward estimates the gradient of `fn` averaged over a
    neighbourhood, from two calls for each of `directions` (16 by default) random `u`:

        grad_x = mean of (grad_y . (fn(x + w u) - fn(x - w u)) / 2) u / w

    `width` is `w`, the typical move of an element: a number, an array, or a dict of those by
    position. None chooses one for each element by probing, and warns if the slope changes with
    every width. With as many directions as a sample has inputs, a linear function's gradient is
    exact. With fewer it is noisy, and right on average. `seed` fixes the draws, and the other
    keywords and the modes are those of `finite_difference`.

    >>> import torch
    >>> x = torch.tensor(0.3, requires_grad=True)
    >>> smoothed(lambda x: np.round(100 * x) / 50, seed=0)(x).backward()
    >>> round(x.grad.item(), 1)
    2.0
    """
    if fn is None:
        return partial(smoothed, width=width, directions=directions, **settings)
    require_count(directions := MANY if directions is None else directions, "directions")
    return SmoothedWrapper(fn, settings, width=width, directions=directions)


class SmoothedWrapper(Estimator, kind="smoothed"):
    """What `smoothed` returns."""

    _method, _apply = "smoothed", function_named("Smoothed")

    def _multiply(self, problem: Problem, product: Product, ranges: Any, again: bool) -> Any:
        width, count, rng = problem.given_lengths(), self._own["directions"], problem.rng()
        (samples, n), free = width.shape, np.isnan(width[0])
        problem.require_calls(2 * count * problem.arguments.cost, "Ask for fewer directions=.")
        widths = Widths(problem, product, free)
        if free.any():
            ranges = ranges if again else widths.renewed(ranges)
            width = np.where(free, widths.table(ranges), width)
        # With directions enough, move one element at a time, so that no element's roughness leaks
        # into another's gradient. Otherwise take rows of the Hartley matrix. They are orthogonal,
        # so that `n` of them give a linear function's gradient exactly, and they are bounded.
        axes, width = free.any() and n <= min(count, FEW_INPUTS), within_bounds(problem, width)
        signs, rows = rng.choice([-1, 1], width.shape), np.resize(rng.permutation(n)[:count], count)
        # With these weights, the sum of outer(u, u) averages to the identity.
        weights = (n if axes else 1) / (min(n, count) * np.bincount(rows)[rows])
        lengths = rng.uniform(0.5, 1.5, (count, samples, 1))
        problem.moved[...] = False  # The search may have gone much further.
        for block in problem.blocks(range(count)):
            row = rows[block, None, None]
            angles = 2 * np.pi / n * (row * np.arange(n) % n)
            u = signs * (row == np.arange(n) if axes else np.cos(angles) + np.sin(angles))
            changes = probe_pairs(problem, lengths[block] * width * u, user_set=not free.any())
            product.add(changes / lengths[block], weights[block, None, None] * u / width)

        used = product.weights > 0
        if (flat := used.any(-1) & ~(used & problem.moved).any(-1)).any():
            problem.warn(
                "flat",
                f"No probe of {problem.element(flat.argmax(), 0)}, or of any element beside "
                f"it, changed the output of {problem.name}. If {problem.name} is flat there, a "
                "derivative of 0 is right. If it is not flat further out, pass a larger width=.",
            )
        elif ranges:
            widths.warn_if_rough(ranges)
        return ranges

"""Whether autograd gets the residual's derivatives right, since the rule is built from them.

Each check takes one argument of the residual, where 0 is `u`, and `D` is the Jacobian in it.
Both weight the equations so that they count alike, whatever their units.
"""

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import to_array
from extautograd.solvers import products
from extautograd.solvers.linear import random_signs
from extautograd.solvers.linearisation import Linearisation

UNSEEN = 0.1  # The share of one equation's change that autograd may miss,
INEXACT = 1e-3  # and the share that it may miss in all of them, as an inner solver's rule does.
STEPS = 16, -16, 1, -1  # In units of sqrt(eps), which suits a one-sided difference.


def term_sizes(at: Linearisation, i: int) -> np.ndarray:
    """The size of the terms that argument `i` puts in each equation, by a difference.

    Warns unless autograd finds the same difference: the residual has then cut its graph.
    """
    argument = at.point[i]
    signs = torch.as_tensor(random_signs(np.random.default_rng(i), argument.shape)).to(argument)
    has_size = bool(argument.any())  # One that is all zeros is probed too, and adds no terms.
    slopes, grad, agrees = _compare(at, i, signs * argument if has_size else signs.abs())
    if agrees and not grad.all():
        # Larger terms can hide a cut element, so those with no gradient are moved on their own.
        # They all move one way, or kinks on opposite sides could add up to a steady slope.
        direction = signs.abs() * argument.where(argument != 0, 1) * (grad == 0)
        agrees = _compare(at, i, direction)[2]
    if not agrees:
        at.call.warn("cut", unseen(at, at.names[i]))
    return np.abs(slopes) * has_size


def _compare(at: Linearisation, i: int, direction: Tensor) -> tuple[np.ndarray, Tensor, bool]:
    """The equations' slopes along `direction`, their weighted gradient, and whether those agree."""
    point, start = at.point, at.flat(at.r)

    def r(argument: Tensor) -> Tensor:
        return at.call.residual(*point[:i], argument, *point[i + 1 :])

    unit = max(at.eps, torch.finfo(direction.dtype).eps) ** 0.5
    with np.errstate(all="ignore"):  # A step may leave the residual's domain.
        found = [(at.flat(r(point[i] + k * unit * direction)) - start) / (k * unit) for k in STEPS]
        slopes = np.nan_to_num((found[0] + found[1]) / 2, posinf=0, neginf=0)
        # Curvature, kinks and rounding spread the differences, and a cut graph does not.
        spread = np.ptp(found, axis=0) / np.abs(slopes)
        steady = (spread < UNSEEN) & (np.abs(slopes) > torch.finfo(at.r.dtype).tiny ** 0.5)
        weights = np.where(steady, 1 / slopes, 0)  # So each steady one adds 1, in any units.
    (grad,) = products.vjp(r, [point[i]], [True], at.tensor(weights))
    seen = np.vdot(to_array(grad), to_array(direction)).real
    if not np.isfinite(seen):
        raise RuntimeError(
            f"The residual of {at.call.label} has no finite derivative in {at.names[i]} here. "
            "Write the equation in a form that has one, such as u**2 - x for u - x.sqrt()."
        )
    return slopes, grad, abs(seen - steady.sum()) <= UNSEEN + (spread[steady] + INEXACT).sum()


def require_double_backward(at: Linearisation, rows: np.ndarray, i: int) -> None:
    """`w . (D d)` must equal `(D^T w) . d`. Where it fails, torch silently gives 0 for `D d`."""
    point, r = at.point, at.call.residual
    w = at.tensor(rows * random_signs(np.random.default_rng(i), len(rows)))
    grads = products.vjp(r, point, [i == j for j in range(len(point))], w)
    dr = products.jvp(r, point, [g if g is None else g.sgn() for g in grads], like=w)
    forward, reverse = at.flat(w) @ at.flat(dr), abs(to_array(grads[i])).sum()
    eps = max(at.eps, torch.finfo(point[i].dtype).eps)
    if not abs(forward - reverse) <= np.sqrt(eps) * reverse:
        raise NotImplementedError(
            f"Forward mode and second derivatives of {at.call.label} differentiate the "
            f"backward of its residual, which torch cannot do in {at.names[i]}. In the "
            "residual, replace a sparse tensor that is built from it by index_add, and "
            "give any Function a backward in torch operations."
        )


def unseen(at: Linearisation, name: str) -> str:
    return (
        f"The residual of {at.call.label} depends on {name} in a way that autograd does not see, "
        "so the derivative is wrong. Avoid detach, item, NumPy and torch.tensor([...]) in it, "
        "and use torch.stack. find_breaks names the line. If it finds none, look for a kink."
    )

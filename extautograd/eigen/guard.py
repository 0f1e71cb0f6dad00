"""The check that an eigenproblem's derivative makes before it divides by the eigenvalue gaps.

Its two rules are in conditioning.py and degeneracy.py. This file runs them from inside `backward`
or `jvp`, also under `torch.func`, and applies the mask that they return.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import to_array, to_mask
from extautograd.core.torch_private import transforms_active, uncompiled
from extautograd.core.transforms import Rule, Vector
from extautograd.eigen.conditioning import Spectrum, refuse_parallel, require_accurate
from extautograd.eigen.degeneracy import terms_to_drop

_first_order_only = Rule(
    lambda X, _: (X[0].clone(),),
    "This eigenproblem's rule",
    stacks=True,
    advice="the rule drops terms at repeated or nearly repeated eigenvalues. No second derivative "
    "is given there. Take finite differences of the gradient, use float64 if they are only close, "
    "or compute the loss without eigenpairs (trace, torch.logdet).",
)


@uncompiled
def guard_degenerate(ctx: Any, X: Tensor, point: Any, grads: Any = (), V_inv: Any = None) -> Tensor:
    """`X`, with zeros where it must not be divided by a gap. Raises if the rule would be wrong.

    In backward, `X` is `grad_C` and `grads` is `(grad_L, grad_V)`. In forward mode, `X` is `P`.
    `point` is `(A, L, V)`, then `M` if there is one. `V_inv` is None if A is Hermitian.
    """
    findings = []  # For each sample under vmap: whether it drops any term, and one that matters.

    def find_mask(directions: Vector, point: Vector) -> tuple[Tensor]:
        arrays = [t if t is None else to_array(t) for t in point]
        grads = directions if len(directions) > 1 else ()
        with np.errstate(all="ignore"):  # A NaN from upstream passes through to the result.
            s = Spectrum(torch.finfo(X.dtype).eps, *arrays)
            refuse_parallel(~np.isfinite(s.conditions), s.conditions)
            if ctx.strict and (V_inv is not None or ctx.solver):  # LAPACK's eigh needs no test.
                require_accurate(s, ctx.solver is None, grads)
            drop, first_order_only = terms_to_drop(s, grads, ctx.strict)
        findings.append((drop.any(), first_order_only))
        return (to_mask(drop, directions[0]),)

    if not point[1].numel():
        return X
    tensors: Vector = (X, *grads), (V_inv, *point)
    if transforms_active():  # An `if` on tensor values fails there, so the tests need a Rule.
        tensors = [[t if t is None else t.detach() for t in group] for group in tensors]
        (drop,) = Rule(find_mask, "eig", stacks=True)(*tensors)
    else:
        (drop,) = find_mask(*tensors)
    if not any(drops for drops, _ in findings):
        return X
    if any(first_order_only for _, first_order_only in findings):
        (X,) = _first_order_only([X], ())
    return X - X.detach() * drop  # This zeroes an entry's value, and keeps its derivative.

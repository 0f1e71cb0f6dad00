"""The second rule of the guard: refuse a loss that tells the members of a cluster apart.

`grad_C[i, j]` is the rate at which the loss changes as eigenvector i is mixed into eigenvector j.
Backward divides it by their gap. Within a cluster the gap is zero, so the rule serves only a loss
that ignores the cluster's basis and order: `grad_C` must vanish there, and `grad_L` must be the
same for all members. Across a small gap, an entry that is only round-off is dropped.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from extautograd.core.arrays import to_array
from extautograd.eigen.clusters import describe_pair
from extautograd.eigen.conditioning import MAX_ERROR, MAX_MIXING, Spectrum, refuse_parallel
from extautograd.eigen.spectra import EPS64, ROUND_OFF, adjoint, gaps_of, indices_of

# At gaps below this fraction of the spectrum, dividing round-off by the gap costs over two digits.
SMALL_GAP = 3e-3
# V^-1 magnifies round-off, so each eigenvalue's condition number widens that limit, by at most
# this factor. Without the cap, every gap of an ill-conditioned matrix would count as small.
MAX_WIDENING = 10
CANCELLATION = 4  # An entry of grad_V may carry the round-off of numbers this many times larger.
# A loss tells degenerate eigenpairs apart if it treats them differently by this fraction, or by
# sqrt(eps) if that is more. This admits a loss that is computed in float32 from float64 pairs.
INVARIANCE = 1e-5
SAFETY = 4  # A margin on estimates of round-off, which give only its order of magnitude.


def terms_to_drop(s: Spectrum, grads: Sequence[Any], strict: bool) -> tuple[Any, bool]:
    """A mask on `grad_C`, and whether a second derivative would need the terms that it drops."""
    degenerate, widening = s.gaps == 0, np.minimum(s.balanced, MAX_WIDENING)
    close = s.gaps <= SMALL_GAP * s.scale * widening[..., None] * widening[..., None, :]
    for where in indices_of(degenerate) if strict and not grads else ():
        raise RuntimeError(
            f"{describe_pair(s.L, where)}, and forward mode cannot see whether the loss tells them "
            "apart. Use backward or jacrev, or matrix_function for V f(L) V^-1. If the loss uses "
            "only their sum and their projector, pass strict=False."
        )
    if not grads or not close.any():
        return degenerate, degenerate.any()
    grad_C, grad_L, grad_V = map(to_array, grads)
    sizes = np.abs(grad_C)
    most_terms = np.linalg.norm(s.V, axis=-2).max() * np.linalg.norm(grad_V, axis=-2).max()
    most_noise = s.eps * (ROUND_OFF + 2 * s.balanced.max()) * CANCELLATION * most_terms
    if not degenerate.any() and (sizes[..., close] > most_noise).all():
        return degenerate, False  # The usual case, which a cheap bound settles.
    # An entry carries the round-off of the terms that it is summed from. A loss that uses V^-1
    # magnifies that by the condition number, once in its forward and once in its backward.
    terms = np.abs(s.V).mT @ np.abs(grad_V)
    terms, condition = np.maximum(terms, terms.mT), _smaller_of_pair(s.balanced)
    rounding = s.eps * (ROUND_OFF + 2 * condition) * CANCELLATION * terms
    if (s.conditions > SAFETY * s.balanced).any():
        # Bad scaling makes vectors nearly parallel. Column j of the gradient is orthogonal to
        # v_j, so entry (i, j) and its round-off both shrink with the sine of their angle.
        sines = np.sqrt(np.abs(1 - np.abs(adjoint(s.V) @ s.V) ** 2) + s.eps)
        rounding *= np.minimum(1, SAFETY * condition * sines)
    is_noise = close & (sizes <= rounding) & (terms > 0)
    if strict:
        # Between nearly parallel vectors, a true entry is small enough to pass for noise.
        doubtful = 2 * s.eps * _smaller_of_pair(s.conditions) ** 2 > MAX_MIXING
        refuse_parallel((doubtful & is_noise & (sizes > 0)).any(-1), s.conditions)
        _require_invariant(s, sizes, is_noise * rounding, grad_L, terms)
    # A tiny entry may be true if the loss treats the two values differently, as V f(L) V^-1 does.
    # Their gradients then differ by about 1, relatively, and else by about their relative gap.
    size = np.maximum(_largest(np.abs(grad_L[..., None])), CANCELLATION * terms / s.scale)
    distinguished = gaps_of(grad_L) > np.sqrt(s.gaps / s.scale) * size
    # A second derivative divides the same round-off by the gap twice.
    too_close = is_noise & (s.gaps <= (s.eps / MAX_ERROR) ** 0.5 * s.scale)
    return degenerate | (is_noise & ~distinguished), (degenerate | too_close).any()


def _require_invariant(s: Spectrum, sizes: Any, noise: Any, grad_L: Any, terms: Any) -> None:
    """Refuse a loss that depends on a cluster's basis, or on the order of its values."""
    allowed, rounding, degenerate = max(INVARIANCE, s.eps**0.5), ROUND_OFF * s.eps, s.gaps == 0
    # The sizes of the gradient's two parts. Each may leave its round-off in the other.
    from_L = _largest(np.abs(grad_L[..., None]))
    from_V = _largest(np.where(degenerate | (noise > 0), 0, sizes / s.gaps))
    terms = np.maximum(terms, _largest(terms * np.eye(terms.shape[-1])))
    sees_basis = sizes > allowed * terms + rounding * s.scale * from_L
    sees_order = gaps_of(grad_L) > allowed * from_L + rounding * from_V
    sees_order &= ~_converged_fit(s, grad_L)
    # A close pair counts as degenerate too, if its noise could outweigh the whole gradient.
    unresolved = SAFETY * noise > s.gaps * (from_L + from_V)
    for where in indices_of((degenerate & (sees_order | sees_basis)) | (unresolved & sees_order)):
        raise RuntimeError(
            f"{describe_pair(s.L, where)}, and the loss depends on which is which, or on the basis "
            "of their subspace. A loss on V f(L) V^-1, such as a truncation that keeps both, has a "
            "gradient that only matrix_function can give. Otherwise use their sum or their "
            "projector, or float64 if they are only close. Only if the loss already uses nothing "
            "else of them is it safe to pass strict=False."
        )


def _converged_fit(s: Spectrum, grad_L: np.ndarray) -> np.ndarray:
    """Pairs whose `grad_L` differ only as a least-squares fit's do at its optimum.

    There `grad_L` is `L - targets`, which is round-off: a whole number of units in the last place
    (ulps) of L, times 2 for a sum of squares, or over n for a mean. Its size alone would not tell
    such a fit from a loss that is merely small.
    """
    ulp = np.spacing(np.abs(s.L.real[..., None])) * s.eps / EPS64
    step = ulp / (2 * grad_L.shape[-1])
    steps, sizes = gaps_of(grad_L.real) / step, np.abs(grad_L[..., None]) / step
    whole = np.abs(steps - steps.round()) <= s.eps * (ROUND_OFF * steps + 2 * sizes)
    # Near zero an ulp is so fine that any number looks whole. There it must be negligible too.
    most = np.where(ulp > SMALL_GAP * s.eps * s.scale, SMALL_GAP, INVARIANCE / s.scale)
    return whole & (gaps_of(grad_L) <= np.minimum(SAFETY * ROUND_OFF * s.eps * s.scale, most))


def _smaller_of_pair(numbers: np.ndarray) -> np.ndarray:
    return np.minimum(numbers[..., None], numbers[..., None, :])


def _largest(numbers: np.ndarray) -> np.ndarray:
    return numbers.max((-2, -1), keepdims=True)

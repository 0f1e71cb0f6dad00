"""Functions of a matrix, and their Fréchet derivatives: the change of `f(A)` along a change E.

For a Hermitian `A = V diag(L) V^H` the derivative is `V (D * (V^H E V)) V^H`, where
`D[i, j] = (f(L[i]) - f(L[j])) / (L[i] - L[j])`, or `f'(L[i])` at a gap of zero. A general matrix
may lack a basis of eigenvectors, so there it is the top right block of `f([[A, E], [0, A]])`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from extautograd.eigen import graded, spectra
from extautograd.eigen.hermitian import hermitian_part
from extautograd.eigen.spectra import EPS64, ROUND_OFF, STORAGE, adjoint, gaps_of, largest_entry

Elementwise = Callable[[np.ndarray], np.ndarray]
Choice = str | tuple[Elementwise, Elementwise]
NAMED = {
    "exp": (np.exp, np.exp),
    "sqrt": (np.emath.sqrt, lambda x: 0.5 / np.emath.sqrt(x)),
    "log": (np.emath.log, np.reciprocal),
}
# Gauss's rule on [0, 1]. Eight points integrate 1 / (1 + t x) to round-off for |x| up to CLOSE.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
GAUSS = list(zip((_NODES + 1) / 2, _WEIGHTS / 2, strict=True))
CLOSE = 0.25
# A number that is uncertain by more than this fraction is not known well enough to divide by.
MAX_UNCERTAINTY = 0.1
# A jump below this fraction of a function's size is its round-off, even if it works in float32.
NOISE = 1e-6
# To find a jump, f's change across an error bound is compared with that over this many times more.
WIDER = 1e3


def evaluate(matrix: np.ndarray, f: Choice, eps: float, E: np.ndarray | None = None) -> np.ndarray:
    """`f(A)` for `(..., n, n)` matrices known to `eps`, or its derivative along `E`."""
    if not matrix.size:
        return np.zeros_like(matrix if E is None else E)
    with np.errstate(all="ignore"):  # The results are tested instead.
        if not isinstance(f, str):
            name, instead = "A pair (f, df)", 'Use "exp", "sqrt" or "log" for a general matrix'
            matrix = hermitian_part(matrix, eps, name, instead)
            return _hermitian(matrix, f, eps, E, ())
        diagonal = np.sqrt(np.abs(matrix.diagonal(0, -2, -1)))
        sizes = np.abs(matrix) + diagonal[..., None] * diagonal[..., None, :]
        hermitian = (np.abs(matrix - adjoint(matrix)) <= STORAGE * eps * sizes).all((-2, -1))
        if hermitian.all():
            return _hermitian(matrix / 2 + adjoint(matrix) / 2, f, eps, E, ())
        results = [
            (_hermitian if hermitian[index] else _general)(
                matrix[index], f, eps, None if E is None else E[index], index
            )
            for index in np.ndindex(matrix.shape[:-2])
        ]
        return np.reshape(results, matrix.shape)


def _hermitian(A: np.ndarray, f: Choice, eps: float, E: Any, index: tuple[int, ...]) -> np.ndarray:
    L, V = np.linalg.eigh(A)
    graded.refine(A, L, V)
    errors = spectra.error_bounds(A, L, V, adjoint(V), eps)[0] if f != "exp" else 0 * L
    if f in ("sqrt", "log"):
        _require_smooth(A, f, L, errors, (np.abs(L) <= errors).any(-1), E, index)
    elif f != "exp" and E is not None:
        for part in f:
            _require_continuous(part, L, errors)
    pair: Any = NAMED[f] if isinstance(f, str) else f
    if E is None:
        # Round-off must not make the root of a semidefinite matrix complex, or NaN.
        L = np.where((L < 0) & (errors >= -L), 0, L)
        return V * _apply(pair[0], L)[..., None, :] @ adjoint(V)
    return V @ (_differences(L, errors, *pair) * (adjoint(V) @ E @ V)) @ adjoint(V)


def _differences(L: np.ndarray, errors: np.ndarray, f: Elementwise, df: Elementwise) -> np.ndarray:
    """Divided differences of any f. Where the quotient cancels, the mean of df stands in for it."""
    a, steps = L[..., None], L[..., None, :] - L[..., None]
    heights, slopes = _apply(f, L), _apply(df, L)
    rise = heights[..., None, :] - heights[..., None]
    mean = sum(weight * _apply(df, a + node * steps) for node, weight in GAUSS)
    sizes, miss = np.abs(heights), np.abs(rise - mean * steps)
    # Use the mean where the two agree to round-off. An f that cancels inside, such as log(1 + x),
    # has more round-off than its size shows, so a looser match is enough where df is linear.
    straight = abs(2 * mean - slopes[..., None] - slopes[..., None, :]) <= EPS64**0.5 * abs(mean)
    trusted = miss <= ROUND_OFF * EPS64 * (sizes[..., None] + sizes[..., None, :])
    trusted |= straight & (miss <= EPS64**0.5 * sizes.max(-1)[..., None, None])
    trusted |= np.abs(steps) <= errors[..., None] + errors[..., None, :]
    return np.where(trusted, mean, rise / steps)


def _require_continuous(f: Any, L: np.ndarray, errors: np.ndarray) -> None:
    """Refuse a jump. Without one, f changes far less across an error bound than further out."""
    near = errors + np.finfo(float).tiny
    far = np.maximum(WIDER * near, near**0.5 * np.abs(L).max(-1, keepdims=True) ** 0.5)
    first, below, at, above, last = (_apply(f, L + step) for step in (-far, -near, 0, near, far))
    further = np.fmax(np.abs(first - below), np.abs(last - above))  # One may leave f's domain.
    noise = NOISE * np.abs(at).max(-1, keepdims=True)
    change = np.abs(above - at) + np.abs(at - below)
    smooth = np.isfinite(change) & (change <= np.fmax(MAX_UNCERTAINTY * further, noise))
    for *batch, i in spectra.indices_of(~smooth):
        raise RuntimeError(
            f"f has no derivative at the eigenvalue {L[*batch, i]:.6g} of A{batch or ''}: f or df "
            "is not finite there, or jumps within round-off of it. Shift A, smooth f, or use "
            "float64 if f is only steep."
        )


def _apply(f: Elementwise, x: np.ndarray) -> np.ndarray:
    y = np.asarray(f(x.copy()))
    if y.shape not in ((), x.shape) or y.dtype.kind not in "biufc":
        raise TypeError(
            f"f and df must return a number for each number, but one returned {y.dtype} {y.shape} "
            f"for an array {x.shape}. Pass functions that work entry by entry, as np.sin does."
        )
    return np.broadcast_to(y * 1.0, x.shape)


def _general(A: np.ndarray, f: Any, eps: float, E: Any, index: tuple[int, ...]) -> np.ndarray:
    """`f(A) = D f(D^-1 A D) D^-1`, where the diagonal D evens out the units of A's rows."""
    if E is not None and not np.isfinite(E).all():
        return np.full_like(E, np.nan)
    # For exp, not below a norm of 1: its series would stop short of entries that D then magnifies.
    sizes = np.abs(A) + (f == "exp") * np.eye(n := len(A))
    units = scipy.linalg.matrix_balance(sizes, permute=False, separate=True)[1][0]
    ratios = units[:, None] / units
    A, E = A / ratios, None if E is None else E / ratios
    if f == "exp":  # Not expm, which cancels at close diagonal entries of a triangular matrix.
        return ratios * scipy.linalg.expm_frechet(A, 0 * A if E is None else E)[E is not None]
    # From the real Schur form, real eigenvalues come out exactly real, on one side of the cut.
    T, Q = scipy.linalg.schur(A)
    T, Q = (T, Q) if np.iscomplexobj(T) else scipy.linalg.rsf2csf(T, Q)
    L = T.diagonal() + 0j  # Adding turns an imaginary part of -0 into 0.
    singular = _singular(A, L, eps)
    errors = ROUND_OFF * eps * np.full(n, np.abs(L).max())
    if singular:  # Round-off must not make the root complex, nor leave it a 0 / 0.
        zeros = np.abs(L) <= errors
        L = np.where(zeros, np.maximum(np.abs(L), (zeros.sum() > 1) * errors / ROUND_OFF), L)
    errors += STORAGE * eps**0.5 * np.abs(L)  # A defective eigenvalue splits this widely.
    _require_smooth(A, f, L, errors, singular, E, index)
    np.fill_diagonal(T, L)
    scale = 1.0
    if E is not None:  # Scaled down, so that E does not affect how many roots `_log` takes.
        scale = np.abs(L).min() / (n * largest_entry(E).item())
        T = np.block([[T, adjoint(Q) @ (scale * E) @ Q], [0 * T, T]])
    result = Q @ (_log if f == "log" else _sqrt)(T)[:n, -n:] @ adjoint(Q) / scale
    if singular and largest_entry(result) ** 2 * eps**0.5 > MAX_UNCERTAINTY**2 * largest_entry(A):
        return np.full_like(A, np.nan)  # A has no root: one so large comes from round-off.
    real = np.isrealobj(A) and np.isrealobj(E) and not ((L.real < 0) & (L.imag == 0)).any()
    return ratios * (result.real if real else result)


def _sqrt(T: np.ndarray) -> np.ndarray:
    """The root of a triangular matrix, by halves. SciPy's sqrtm loses digits in some versions."""
    if (half := len(T) // 2) == 0:
        return np.sqrt(T)
    R = np.zeros_like(T)
    R[:half, :half] = first = _sqrt(T[:half, :half])
    R[half:, half:] = second = _sqrt(T[half:, half:])
    corner, scale, singular = scipy.linalg.lapack.ztrsyl(first, second, T[:half, half:])
    R[:half, half:] = np.nan if singular else corner / scale
    return R


def _log(T: np.ndarray) -> Any:
    """The logarithm of a triangular matrix. SciPy's logm draws from NumPy's global generator."""
    eye, roots = np.eye(len(T)), 0
    while CLOSE < np.abs(T - eye).sum(0).max() < np.inf:
        T, roots = _sqrt(T), roots + 1
    X = T - eye  # log(I + X) is the integral of X (I + t X)^-1 from 0 to 1.
    solve = scipy.linalg.solve_triangular
    return 2.0**roots * sum(w * solve(eye + t * X, X, check_finite=False) for t, w in GAUSS)


def _singular(A: np.ndarray, L: np.ndarray, eps: float) -> Any:
    """Whether rounding could make det(A) zero, or the product of the eigenvalues contradicts it."""
    sign, logdet = np.linalg.slogdet(A)
    if sign == 0 or not abs(np.log(np.abs(L)).sum() - logdet) < MAX_UNCERTAINTY:
        return np.True_
    return ~(ROUND_OFF * eps * np.linalg.norm(A * np.linalg.inv(A).T) < 1)


def _require_smooth(A: Any, f: Any, L: Any, errors: Any, singular: Any, E: Any, index: Any) -> None:
    """Refuse sqrt or log at their branch point, and a derivative along E where they jump."""
    for where in spectra.indices_of(singular & (E is not None or f == "log")):
        raise (ValueError if E is None else RuntimeError)(
            f"A{[*index, *where] or ''} is singular: an eigenvalue is zero as far as the precision "
            f"can tell, so its {f} has no {'value or ' * (E is None)}derivative. Add a small "
            "multiple of the identity, or use float64 if it is only ill-conditioned."
        )
    jumps = (L.real < 0) & (np.abs(L.imag) <= errors) & (E is not None)
    if np.isrealobj(A):  # A single real eigenvalue stays real. Any other can leave the cut.
        jumps &= (gaps_of(L) <= errors[..., None] + errors[..., None, :]).sum(-1) > 1
    for *batch, i in spectra.indices_of(jumps):
        raise RuntimeError(
            f"The eigenvalue {L[*batch, i]:.6g} of A{[*index, *batch] or ''} lies on the negative "
            f"axis, where {f} jumps, so there is no derivative. Shift A off that axis. If A stays "
            "Hermitian, pass a pair (f, df) instead."
        )

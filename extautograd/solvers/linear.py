"""Solving `J v = b` and `J^T v = b`, on real vectors, and putting each answer back to check it.

Equations and unknowns may each have units of their own. So `J` is first equilibrated: its rows and
columns are scaled until each has a size near 1. Every solve and every test is in those scales.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csgraph, linalg

Product = Callable[[np.ndarray, bool], np.ndarray]  # J v, or J^T v if the flag is set.
SWEEPS = 4  # Rounds of equilibration. Each spreads a scale to the neighbouring equations.
SAME_UNITS = 1e3  # Coefficients within this factor are taken to be in the same units.
SMALLEST = 1e-6  # A probe moves an unknown that is zero by this share of the largest.
DENSE_SHARE = 0.1  # With more of its entries than this, LAPACK factors a matrix faster.
STRONG_DIAGONAL = 0.1  # A diagonal with this share of each column can serve as the pivots.
LINEAR_MISS = 1e-4  # The share of b that an answer may leave. Users' own solves stop near 1e-5.
ROUNDING = 100  # What one product may lose, in units of eps.
KRYLOV_MISS = 1e-10  # Where our own iterations stop, if the precision allows,
KRYLOV_PRODUCTS = 10_000  # and about how many products each method may take.


class LinearSystem:
    """Solves by LU if `J` is assembled, by `own_solve` if there is one, and else by iterations.

    `samples` has the sample of each unknown. `failure` is a message with a place for what failed.
    """

    def __init__(
        self,
        product: Product,
        J: Any,
        own_solve: Any,
        samples: np.ndarray,
        eps: float,
        failure: str,
    ) -> None:
        self.product, self.J, self.own_solve = product, J, own_solve
        self.eps, self.failure, self.entries = eps, failure, J if J is None else abs(J)
        # Unknowns that no chain of equations links may be in any two units.
        self.groups = samples if J is None else csgraph.connected_components(self.entries)[1]
        self.rows = self.columns = np.ones(len(samples))
        for _ in range(SWEEPS):  # Sinkhorn's iteration.
            self.rows = self._balanced(self.rows, self.sizes(self.columns, False))
            self.columns = self._balanced(self.columns, self.sizes(self.rows, True))
        if J is not None:
            self.factors = _lu((J * self.rows[:, None] * self.columns).tocsc())

    def sizes(self, v: np.ndarray, transpose: bool) -> np.ndarray:
        """The product with the magnitudes of `J`'s entries, or an estimate of it."""
        if self.entries is not None:
            return (self.entries.T if transpose else self.entries) @ v
        return np.max([abs(self.product(v * s, transpose)) for s in random_signs((3, len(v)))], 0)

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        size = np.abs(b).max()
        if not 0 < size < np.inf:  # Loss scaling relies on overflows passing through.
            return np.full_like(b, np.nan if size else 0.0)
        b = b / size
        left, right = (self.columns, self.rows) if transpose else (self.rows, self.columns)
        if self.own_solve:
            v = self.own_solve(b, transpose)
        else:
            v = right * (self._iterate if self.J is None else self.factors)(left * b, transpose)
        if not np.isfinite(v).all():
            self.refuse("its answer is not finite")
        # autograd's J^T v exposes a wrong pattern. Its J v would need a double backward.
        found = self.product(v, transpose) if transpose or self.J is None else self.J @ v
        miss, whole = np.abs(left * (b - found)).max(), np.abs(left * b).max()
        if not miss <= LINEAR_MISS * whole + ROUNDING * self.eps * np.abs(v / right).max():
            self.refuse(
                f"put back into its equation, it leaves {miss / whole:.1e} of the right side"
            )
        return v * size

    def most_sensitive(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One round of inverse iteration, which gives the same in any units.

        Returns a change of `u` that the equations resist least, the adjoint of its relative size,
        and the size of each equation's terms. Those two multiply to a condition number.
        """
        size = abs(u) + SMALLEST * self.columns * (abs(u / self.columns).max() or 1 / SMALLEST)
        du = self.solve(self.sizes(size, False) * random_signs(len(u)), False)
        adjoint = self.solve(np.where(du < 0, -1, 1) / (size + abs(du)), True)
        return du / np.median(abs(du) / size), adjoint, self.sizes(size + abs(du), False)

    def refuse(self, what: str) -> NoReturn:
        raise RuntimeError(self.failure.format(what))

    def _balanced(self, scales: np.ndarray, sums: np.ndarray) -> np.ndarray:
        if not np.all((sums > np.finfo(float).tiny) & (sums < np.inf)):
            self.refuse("a row or a column of dr/du is zero or not finite")
        # Estimated sums are noisy, and noisy scales slow the iterations. So only outliers count.
        typical, slack = np.median(sums := scales * sums), SAME_UNITS**0.5 if self.J is None else 1
        return scales / np.where((sums > typical / slack) & (sums < typical * slack), typical, sums)

    def _iterate(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        left, right = (self.columns, self.rows) if transpose else (self.rows, self.columns)
        A = linalg.LinearOperator(
            (len(b), len(b)),
            lambda v: left * self.product(right * v, transpose),
            lambda v: right * self.product(left * v, not transpose),
            dtype=float,
        )
        v = _krylov(A, b, rtol := max(KRYLOV_MISS, ROUNDING * self.eps))
        if left.max() > SAME_UNITS * left.min():  # These scales may have hidden a part of b.
            v += _krylov(A, b - A @ v, rtol)
        return v


def random_signs(shape: Any) -> np.ndarray:
    """Fixed numbers of either sign, from 1/2 to 1 in size, so that none hides an entry."""
    numbers = np.random.default_rng(0).uniform(-0.5, 0.5, shape)
    return numbers + np.copysign(0.5, numbers)


def _lu(A: Any) -> Product:
    """Solves with an equilibrated matrix. One that is singular solves to infinity."""
    if A.nnz > DENSE_SHARE * A.shape[0] ** 2:
        lu, pivots, _ = lapack.dgetrf(A.toarray())
        # SciPy's wrapper writes to the pivots, so threads must not share them.
        return lambda b, transpose: lapack.dgetrs(lu, pivots.copy(), b, trans=transpose)[0]
    # The symmetric ordering has half the fill on a PDE, but far more if rows must be swapped.
    strong = bool(np.abs(A.diagonal()).min() > STRONG_DIAGONAL)
    ordering = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.001} if strong else {}
    try:
        factors = linalg.splu(A, **ordering, options={"SymmetricMode": strong})
    except RuntimeError as error:
        if "singular" not in str(error):
            raise MemoryError("The factors of dr/du do not fit. Pass a linear_solver=.") from error
        return lambda b, transpose: b * np.inf
    # SuperLU frees its memory only in the thread that allocated it, so its factors are copied out:
    # A = L diag(pivots) M^T, up to the order of rows and columns.
    L, U, orders = factors.L, factors.U, (factors.perm_r.copy(), factors.perm_c.copy())
    del factors
    pivots, M = U.diagonal(), U.T.tocsc()
    M.data /= np.repeat(pivots, np.diff(M.indptr))
    L.sort_indices()
    options = {"unit_diagonal": True, "overwrite_A": True}  # It writes only ones, on the diagonal.

    def solve(b: np.ndarray, transpose: bool) -> np.ndarray:
        (first, second), (into, back) = ((M, L), orders[::-1]) if transpose else ((L, M), orders)
        v = linalg.spsolve_triangular(first, b[into.argsort()], **options) / pivots
        return linalg.spsolve_triangular(second.T, v, lower=False, **options)[back]

    return solve


def _krylov(A: Any, b: np.ndarray, rtol: float) -> np.ndarray:
    """QMR is as quick as MINRES on a symmetric `A`, but may break down. LGMRES cannot."""
    size = np.linalg.norm(b) or 1  # QMR's tests for a breakdown are absolute.
    with np.errstate(all="ignore"):
        v, _ = linalg.qmr(A, b / size, rtol=rtol, maxiter=KRYLOV_PRODUCTS // 2)
        if not np.linalg.norm(b / size - A @ v) <= (LINEAR_MISS + rtol * np.linalg.norm(v)) / 10:
            v, _ = linalg.lgmres(A, b / size, rtol=rtol, maxiter=KRYLOV_PRODUCTS // 100)
    return v * size

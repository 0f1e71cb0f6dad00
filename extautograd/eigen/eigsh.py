"""The lowest eigenpairs of a sparse matrix, with a gradient on its stored entries.

The rule is that of `eigh`. Its sum over the eigenvectors that were never computed is one sparse
solve for each one that was, and only the stored entries of the n x n result are formed.
"""

import warnings
from numbers import Integral
from typing import Any

import scipy.sparse
import torch
from torch import Tensor
from torch.autograd import Function

from extautograd.core.arrays import require_tensor, to_array, to_tensor, wide_placement
from extautograd.core.torch_private import transforms_active, uncompiled
from extautograd.core.transforms import full_precision
from extautograd.eigen.hermitian import hermitian_part
from extautograd.eigen.inputs import eps_of, finite
from extautograd.eigen.lowest import Lowest
from extautograd.eigen.rules import Pair, hermitian_backward, phase_backward

LARGE = 5000  # Above this n, one dense matrix takes over 200 MB.


@uncompiled
def eigsh(
    A: Tensor, k: int, *, M: Tensor | None = None, shift: float | None = None, strict: bool = True
) -> Pair:
    """The `k` lowest `values (k,)` and `vectors (n, k)` of a sparse Hermitian `A (n, n)`.

    `A` and `M` are COO or CSR, with both triangles stored. Order, normalisation, repeats, `M` and
    `strict` are as in `eigh`. `shift` is a number below the lowest eigenvalue, for ARPACK to start
    from. Supports first derivatives in reverse mode.

    >>> A = torch.tensor([[2.0, 1, 0], [1, 2, 0], [0, 0, 5]], requires_grad=True)
    >>> eigsh(A.to_sparse(), 1)[0].sum().backward()
    >>> A.grad[0]
    tensor([ 0.5000, -0.5000,  0.0000])
    """
    if transforms_active() or torch.jit.is_tracing():
        raise NotImplementedError(
            "eigsh cannot run under torch.func, which has no sparse tensors, or under jit.trace, "
            "which would replay these eigenpairs for every matrix. Use torch.autograd.grad, a loop "
            "in place of vmap, and torch.compile in place of jit.trace."
        )
    entries, places, matrix = _read(A, "A")
    M_entries, M_places, masses = (None,) * 3 if M is None else _read(M, "M", len(A))
    if not isinstance(k, Integral) or not 1 <= k <= len(A):
        raise ValueError(f"k must be a whole number from 1 to n = {len(A)}, not {k!r}.")
    lowest = Lowest(matrix, masses, int(k), shift, torch.finfo(wide_placement([A, M])[0]))
    return Eigsh.apply(entries, M_entries, places, M_places, lowest, strict)


class Eigsh(Function):
    """`grad_A` is the Hermitian part of `(V grad_P + X) V^H`, with X orthogonal to V.

    `grad_M` is that of `(V grad_Q - X L) V^H`. Here `A` and `M` are the stored entries.
    """

    @staticmethod
    def forward(ctx: Any, A: Tensor, M: Any, places: Tensor, M_places: Any, *settings: Any) -> Pair:
        ctx.solver, ctx.lowest, ctx.strict = None, *settings
        L, V = (to_tensor(x, *wide_placement([A, M])) for x in (ctx.lowest.L, ctx.lowest.V))
        ctx.save_for_backward(A, M, places, M_places, L, V)
        return L, V

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad_L: Tensor, grad_V: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # torch's sparse tensors cut that graph: a Hessian would be 0.
            raise NotImplementedError(
                "eigsh has no second derivative, so it refuses create_graph=True. Take finite "
                "differences of the gradient, or use eigh on a dense matrix."
            )
        A, M, places, M_places, L, V = ctx.saved_tensors
        with full_precision(V):
            point = L.new_tensor(ctx.lowest.norm), L, V, M
            grad_P, grad_Q = hermitian_backward(ctx, point, grad_L, grad_V)
            X = V.new_tensor(ctx.lowest.solve_adjoint(to_array(phase_backward(V, grad_V))))
            grad_A, grad_M = _entries_of(V @ grad_P + X, V, places, A), None
            if ctx.needs_input_grad[1]:
                grad_M = _entries_of(V @ grad_Q - X * L, V, M_places, M)
        return grad_A, grad_M, None, None, None, None


def _entries_of(Y: Tensor, V: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """The Hermitian part of `Y V^H`, at `places` only."""
    (i, j), columns = places, zip(Y.mT.contiguous(), V.mT.contiguous(), strict=True)
    entries: Any = sum(y[i] * v[j].conj() + v[i] * y[j].conj() for y, v in columns) / 2
    return entries if like.is_complex() else entries.real


def _read(A: Tensor, name: str, n: int = 0) -> tuple[Tensor, Tensor, Any]:
    """The stored entries, their rows and columns, and the validated matrix for SciPy."""
    require_tensor(A, name)
    if A.layout not in (torch.sparse_coo, torch.sparse_csr) or A.dense_dim():
        raise TypeError(
            f"{name} must be a sparse COO or CSR matrix of numbers, not layout {A.layout} with "
            f"{A.dense_dim()} dense axes. Call .to_sparse(), or use eigh on a dense matrix."
        )
    if A.shape != (n := n or len(A), n):
        raise ValueError(
            f"{name} must be one square matrix, {n, n}, not {tuple(A.shape)}. Loop over a batch."
        )
    if n > LARGE and type(A.grad_fn).__name__.startswith("SparseCompressedTensor"):
        warnings.warn(
            f"torch.sparse_csr_tensor's own backward can form a dense {n} x {n} matrix. "
            f"Build {name} with torch.sparse_coo_tensor instead.",
            stacklevel=4,
        )
    if A.layout == torch.sparse_coo:
        places = (A := A.coalesce()).indices()
    else:  # to_sparse_coo would refuse complex gradients.
        rows = torch.repeat_interleave(A.crow_indices().diff())
        places = torch.stack([rows, A.col_indices()]).long()
    numbers = finite(to_array(entries := A.values()), name, places)
    matrix = scipy.sparse.csr_array((numbers, to_array(places)), (n, n))
    return entries, places, hermitian_part(matrix, eps_of(A), "eigsh", "Store both triangles", name)

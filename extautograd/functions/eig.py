"""Eigenpairs from an outside solver, with analytic derivatives.

With `A V = V diag(L)` and `F[i, j] = 1 / (L[j] - L[i])` off the diagonal, a change `dA` gives

    P = V^-1 dA V,    dL = diag(P),    dV = V (F * P),

and then a multiple of each vector is added to its `dV`, to keep it normalised. `jvp` is that, and
`backward` is its adjoint. Both are torch operations, so they can be differentiated in turn.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from extautograd.functions.eig_solver import Solver, require_distinct, require_square, solve
from extautograd.functions.transforms import batch_first, differentiable_jvp, full_precision

Pair = tuple[Tensor, Tensor]


def eig(A: Tensor, *, solver: Solver | None = None) -> Pair:
    """Complex `values (..., n)` and `vectors (..., n, n)`, as columns, of `A (..., n, n)`.

    `solver(matrix) -> (values, vectors)` gets one NumPy matrix at a time; the default is LAPACK.
    Whatever it returns, values ascend by real and then imaginary part, and each vector has unit
    norm and its largest entry real and positive. That normalisation is differentiated too.

    Supports higher derivatives, forward mode and vmap. A derivative at repeated eigenvalues raises.

    >>> A = torch.tensor([[1.0, 2.0], [0.0, 3.0]], requires_grad=True)
    >>> values, vectors = eig(A)
    >>> values[1].real.backward()
    >>> torch.allclose(A.grad, torch.tensor([[0.0, 0.0], [1.0, 1.0]]))
    True
    """
    return Eig.apply(A, solver)


def eigh(A: Tensor, *, solver: Solver | None = None) -> Pair:
    """As `eig`, for `(A + A^H) / 2`: real values, and orthonormal vectors that are real if `A` is.

    A matrix that is plainly not Hermitian is refused.

    >>> values, vectors = eigh(torch.tensor([[2.0, 1.0], [1.0, 2.0]]))
    >>> values
    tensor([1., 3.])
    """
    return Eigh.apply(A, solver)


class Eig(Function):
    """`grad_A = V^-H (diag(grad_L) + conj(F) * (V^H grad_V)) V^H`. Call as `apply(A, solver)`."""

    @staticmethod
    def forward(A: Tensor, solver: Solver | None = None) -> Pair:
        return solve(A, solver, hermitian=False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Any], output: Pair) -> None:
        ctx.save_for_backward(inputs[0], *output)
        ctx.save_for_forward(inputs[0], *output)

    @staticmethod
    def backward(ctx: Any, grad_L: Tensor, grad_V: Tensor) -> tuple[Tensor, None]:
        A, L, V = ctx.saved_tensors
        require_distinct(A, L, V, hermitian=False)
        M = V.mH @ _pull_through_normalisation(V, grad_V)
        grad_P = torch.diag_embed(grad_L) + _over_gaps(M, L.conj())
        grad_A = V.mH.inverse() @ grad_P @ V.mH
        return grad_A if A.is_complex() else grad_A.real, None

    @staticmethod
    def jvp(ctx: Any, dA: Tensor, _: None) -> Pair:
        with differentiable_jvp(ctx) as (A, L, V):
            require_distinct(A, L, V, hermitian=False)
            # Not linalg.solve, here or above: torch gets derivatives of its forward mode wrong.
            P = V.inverse() @ dA.to(V.dtype) @ V
            return _diagonal(P), _push_through_normalisation(V, V @ _over_gaps(P, L))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], A: Tensor, solver: Solver | None) -> Any:
        return Eig.apply(_matrices(info, in_dims, A), solver), 0


class Eigh(Function):
    """`Eig` where `V^-1 = V^H`, and only Hermitian changes count. Call as `apply(A, solver)`."""

    @staticmethod
    def forward(A: Tensor, solver: Solver | None = None) -> Pair:
        return solve(A, solver, hermitian=True)

    setup_context = staticmethod(Eig.setup_context)

    @staticmethod
    def backward(ctx: Any, grad_L: Tensor, grad_V: Tensor) -> tuple[Tensor, None]:
        A, L, V = ctx.saved_tensors
        require_distinct(A, L, V, hermitian=True)
        with full_precision(A):  # Eig needs none: autocast leaves complex numbers alone.
            M = V.mH @ _pull_through_normalisation(V, grad_V)
            grad_P = torch.diag_embed(grad_L) + _over_gaps((M - M.mH) / 2, L)
            return V @ grad_P @ V.mH, None

    @staticmethod
    def jvp(ctx: Any, dA: Tensor, _: None) -> Pair:
        with differentiable_jvp(ctx) as (A, L, V):
            require_distinct(A, L, V, hermitian=True)
            P = V.mH @ dA.to(V.dtype) @ V
            P = (P + P.mH) / 2
            return _diagonal(P.real), _push_through_normalisation(V, V @ _over_gaps(P, L))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], A: Tensor, solver: Solver | None) -> Any:
        return Eigh.apply(_matrices(info, in_dims, A), solver), 0


def _over_gaps(X: Tensor, L: Tensor) -> Tensor:
    """`F * X`. The diagonal is 0 / 1: masking a 1 / 0 would leave NaN in the derivative."""
    eye = torch.eye(L.shape[-1], dtype=L.dtype, device=L.device)
    return X * (1 - eye) / (L[..., None, :] - L[..., None] + eye)


def _push_through_normalisation(V: Tensor, dV: Tensor) -> Tensor:
    """Take from each `dv` the multiple of `v` that would stretch it, or turn its largest entry."""
    dV = dV - V * _dot(V, dV).real
    return dV - 1j * V * _dot(_pivots(V), dV).imag if V.is_complex() else dV


def _pull_through_normalisation(V: Tensor, grad_V: Tensor) -> Tensor:
    """The adjoint of `_push_through_normalisation`."""
    along = _dot(V, grad_V)
    grad_V = grad_V - V * along.real
    return grad_V - 1j * _pivots(V) * along.imag if V.is_complex() else grad_V


def _pivots(V: Tensor) -> Tensor:
    """For each column `v`, the vector `e_k / v[k]`, where `v[k]` is the entry held real."""
    if V.numel() == 0:
        return V
    rows = torch.arange(V.shape[-1], device=V.device)[:, None]
    is_pivot = rows == V.real.argmax(-2, keepdim=True)
    return is_pivot / (is_pivot * V.real).sum(-2, keepdim=True)


def _dot(X: Tensor, Y: Tensor) -> Tensor:
    """`x^H y` for each pair of columns."""
    return (X.conj() * Y).sum(-2, keepdim=True)


def _diagonal(P: Tensor) -> Tensor:
    return P.diagonal(dim1=-2, dim2=-1).clone()


def _matrices(info: Any, in_dims: tuple[Any, ...], A: Tensor) -> Tensor:
    (A,) = batch_first(info, in_dims[:1], A)
    require_square(A.shape[1:])  # Or n vectors of length n would pass for one matrix.
    return A

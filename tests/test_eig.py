import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import COMPLEX, REAL, close, gradient, leaf, random, shapes, views
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import vmap

import extautograd as ea

both = pytest.mark.parametrize("solve", [ea.eig, ea.eigh])
fields = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def matrix(solve, *shape, dtype=torch.float64):
    a = torch.randn(*shape, shape[-1], dtype=dtype)
    return (a + a.mH if solve is ea.eigh else a).requires_grad_()


def with_spectrum(solve, values, dtype=torch.float64):
    basis = torch.randn(len(values), len(values), dtype=dtype)
    basis = torch.linalg.qr(basis).Q if solve is ea.eigh else basis
    return (basis * torch.tensor(values, dtype=dtype) @ basis.inverse()).requires_grad_()


def scrambled(a):
    """A right answer in the worst form: complex, shuffled, rescaled, its input destroyed."""
    rng = np.random.default_rng(0)
    values, vectors = scipy.linalg.eig(a.astype(complex))
    a[...] = np.nan
    order, scale = rng.permutation(len(a)), rng.normal(size=(len(a), 2)) @ [1e3, 1e3j]
    return values[order], vectors[:, order] * scale


def in_float32(a):
    solve = scipy.linalg.eigh if scipy.linalg.ishermitian(a) else scipy.linalg.eig
    values, vectors = solve(a.astype(np.complex64))
    return values.astype(complex), vectors.astype(complex)


@both
@fields
@pytest.mark.parametrize("shape", [(1,), (4,), (2, 3)])
@pytest.mark.parametrize("solver", [None, scrambled])
def test_gradcheck_on_raw_values_and_vectors(solve, dtype, shape, solver):
    a = matrix(solve, *shape, dtype=dtype)
    assert gradcheck(lambda a: solve(a, solver=solver), a, check_forward_ad=True)


@both
@fields
def test_second_order(solve, dtype):
    assert gradgradcheck(solve, matrix(solve, 3, dtype=dtype), check_fwd_over_rev=True)


@both
@fields
def test_against_forty_digits(solve, dtype):
    """The derivative of every value and vector entry, phase included, along one direction."""
    a, direction = matrix(solve, 4, dtype=dtype).detach(), matrix(solve, 4, dtype=dtype).detach()
    (values, vectors), tangents = torch.func.jvp(solve, (a,), (direction,))

    def exact(t):
        found, columns = mpmath.eig(
            mpmath.matrix(a.tolist()) + t * mpmath.matrix(direction.tolist())
        )
        rows = []
        for value in values.tolist():
            j = min(range(4), key=lambda j: abs(found[j] - value))
            v = columns[:, j] / max(columns[:, j], key=abs)
            rows.append([found[j], *(v / mpmath.norm(v))])
        return np.array(rows).T

    with mpmath.workdps(40):
        h = mpmath.mpf("1e-15")
        at, slope = exact(0).astype(complex), ((exact(h) - exact(-h)) / (2 * h)).astype(complex)
    np.testing.assert_allclose(np.vstack([values, vectors]), at, atol=1e-12)
    np.testing.assert_allclose(np.vstack(tangents), slope, atol=1e-11)
    weights = [torch.randn_like(tangent) for tangent in tangents]
    (grad,) = torch.func.vjp(solve, a)[1](tuple(weights))
    close((grad.conj() * direction).sum().real, np.vdot(np.vstack(weights), slope).real, 1e-11)


@both
@given(data=st.data(), batch=shapes, n=st.integers(0, 4), dtype=st.sampled_from(REAL + COMPLEX))
def test_any_shape_stride_and_dtype(solve, data, batch, n, dtype):
    a = data.draw(views((*batch, n, n), dtype))
    equal_rows = a.stride(-2) == 0
    if solve is ea.eigh:
        a = (a + a.mH).mH
    values, vectors = solve(a.requires_grad_())
    precision = torch.promote_types(dtype, torch.float32)
    assert vectors.dtype == (precision if solve is ea.eigh else precision.to_complex())
    assert values.dtype == (precision.to_real() if solve is ea.eigh else precision.to_complex())
    close(a.to(vectors.dtype) @ vectors, vectors * values[..., None, :], 1e-5)
    if n < 3 or not equal_rows:  # They would repeat the eigenvalue 0.
        (got,) = torch.autograd.grad(values.real.sum(), a)
        close(got, torch.eye(n, dtype=dtype).expand_as(a), 1e-3)


@both
@fields
def test_order_and_normalisation_whatever_the_solver(solve, dtype):
    a = matrix(solve, 20, 6, dtype=dtype).detach()
    values, vectors = solve(a)
    for row in values.tolist():
        assert row == sorted(row, key=lambda z: (z.real, z.imag))
    close(torch.linalg.vector_norm(vectors, dim=-2), torch.ones(20, 6, dtype=torch.float64))
    largest = vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True))
    assert torch.equal(largest, largest.abs().to(largest.dtype))
    torch.testing.assert_close(solve(a, solver=scrambled), (values, vectors), rtol=0, atol=1e-11)
    torch.testing.assert_close(solve(a, solver=in_float32), (values, vectors), rtol=0, atol=1e-3)


@both
def test_solvers_agree_where_entries_tie(solve):
    chain = torch.tensor(scipy.linalg.toeplitz([2.0, -1, 0, 0, 0]))
    torch.testing.assert_close(solve(chain, solver=scrambled), solve(chain))


@both
@pytest.mark.parametrize("scale", [1e-150, 1e-11, 1e9, 1e150])
@pytest.mark.parametrize("solver", [None, np.linalg.eig])
def test_any_scale(solve, scale, solver):
    def loss(a):
        return solve(a, solver=solver)[1].real.square()[0, 1]

    a = matrix(solve, 4)
    close(gradient(lambda a: loss(a * scale), a), gradient(loss, a), 1e-10)


def test_torchs_own_solvers_are_not_called(monkeypatch):
    for name in ("eig", "eigh", "eigvals", "eigvalsh"):
        monkeypatch.setattr(torch.linalg, name, None)
    for solve in (ea.eig, ea.eigh):
        close(gradient(lambda a, f=solve: f(a)[0].real, matrix(solve, 3)), torch.eye(3).double())


def test_eigh_solves_the_hermitian_part():
    a = leaf([[1.0, 2.0001], [2.0, 1.0]])
    close(ea.eigh(a)[0], [-1.00005, 3.00005])
    close(gradient(lambda a: ea.eigh(a)[0][1], a), [[0.5, 0.5], [0.5, 0.5]])


@pytest.mark.parametrize("solver", [np.linalg.eig, scrambled])
def test_eigh_is_orthonormal_at_repeated_eigenvalues_from_a_general_solver(solver):
    for _ in range(20):
        a = with_spectrum(ea.eigh, [1, 1, 1, 2, 2, 5])
        values, vectors = ea.eigh(a, solver=solver)
        close(vectors * values @ vectors.T, a)


def test_eigh_refuses_vectors_that_miss_part_of_a_subspace():
    a = torch.tensor([2.0, 1.0, 1.0]).diag()
    with pytest.raises(ValueError, match="too nearly parallel"):
        ea.eigh(a, solver=lambda a: (np.diag(a), np.eye(3)[:, [0, 1, 1]] + 1e-9 * np.eye(3)[0]))


def test_integer_matrices():
    close(ea.eigh(torch.tensor([[2, 1], [1, 2]]))[0], [1, 3], 1e-6)


def refused(solve, a, **settings):
    values, vectors = solve(a, **settings)  # These exist, but the loss depends on the basis.
    try:
        (values.real.sum() + vectors.real[0].sum()).backward()
    except RuntimeError as error:
        assert "are repeated" in str(error) or "nearly parallel" in str(error)
        return True
    assert a.grad.isfinite().all()
    return False


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("solver", [None, in_float32])
def test_a_basis_is_refused_at_repeated_eigenvalues_and_not_at_distinct_ones(solve, dtype, solver):
    for _ in range(30):
        assert refused(solve, with_spectrum(solve, [1, 1, 2, 4], dtype), solver=solver)
        assert refused(solve, with_spectrum(solve, [0, 0, 0, 4], dtype), solver=solver)
        assert not refused(solve, matrix(solve, 8, dtype=dtype), solver=solver)


@both
def test_a_basis_is_refused_at_plain_repeats(solve):
    for a in (torch.eye(3), torch.zeros(2, 2), torch.ones(6, 6), torch.tensor([1.0, 1, 2]).diag()):
        assert refused(solve, a.double().requires_grad_())


@pytest.mark.parametrize("n", [2, 3, 5, 30])
def test_defective_matrices_are_refused(n):
    for shift in (0, 2):
        jordan = (shift * torch.eye(n) + torch.ones(n - 1).diag(1)).double()
        basis = torch.randn(n, n).double()
        assert refused(ea.eig, (basis @ jordan @ basis.inverse()).requires_grad_())
        assert refused(ea.eig, jordan.requires_grad_())


def test_nearly_parallel_eigenvectors_are_refused_where_the_precision_is_too_low():
    a = (1 + 0.01 * torch.arange(6.0)).diag() + torch.ones(5).diag(1)
    with pytest.raises(RuntimeError, match=r"nearly parallel.*float64"):
        ea.eig(a.requires_grad_())[0].real.sum().backward()
    close(gradient(lambda a: ea.eig(a)[0].real, a.double()), torch.eye(6).double(), 1e-6)


@both
def test_tiny_gaps_give_no_nan(solve):
    assert refused(solve, torch.tensor([-100.0, -95, 0]).softmax(0).diag().requires_grad_())
    a = torch.tensor([1e-21, 3e-21, 1]).diag()
    assert not torch.autograd.functional.hessian(lambda a: solve(a)[0].real.sum(), a).any()


@both
def test_a_solver_that_misses_a_small_block_gives_no_gradient(solve):
    a = leaf([[1, 0.5, 0], [0.5, 2, 0], [0, 0, 1e6]])
    assert refused(solve, a, solver=lambda a: (np.diag(a), np.eye(3)))


@both
def test_close_and_badly_scaled_eigenvalues_are_resolved(solve):
    a = leaf(np.diag([1e-10, 2e-10, 1.0]))
    close(gradient(lambda a: solve(a)[0].real.log(), a), a.inverse())
    assert not refused(solve, with_spectrum(solve, [1, 1 + 1e-9, 2]))
    assert not refused(solve, matrix(solve, 200, dtype=torch.float32))
    assert not refused(ea.eig, leaf([[0, 1], [-1e18, 0]]))


@pytest.mark.parametrize("solve", [ea.eig, ea.eigh, ea.Eig.apply, ea.Eigh.apply])
@pytest.mark.parametrize(
    ("a", "error", "words"),
    [
        (torch.ones(2, 3), ValueError, r"square matrix.*\(2, 3\)"),
        (torch.ones(3), ValueError, "square matrix"),
        (
            torch.tensor([[1, 0], [0, torch.nan]]),
            ValueError,
            r"finite matrix, but A\[1, 1\] is nan",
        ),
        (torch.tensor([[torch.inf]]), ValueError, "finite matrix"),
        (np.eye(2), TypeError, "A must be a tensor"),
    ],
)
def test_bad_matrices(solve, a, error, words):
    with pytest.raises(error, match=words):
        solve(a)


@both
def test_vmap_does_not_take_vectors_for_a_matrix(solve):
    with pytest.raises(ValueError, match="square matrix"):
        vmap(solve)(torch.eye(3))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize("a", [[[1, 2], [0, 3]], [[1, 2j], [2j, 3]], [[1j, 0], [0, 1]]])
def test_eigh_refuses_what_is_plainly_not_hermitian(a, scale):
    small = scale * torch.tensor(a, dtype=torch.complex128)
    with pytest.raises(ValueError, match=r"needs a Hermitian matrix, but A\[1, .*Use eig"):
        ea.eigh(torch.stack([1e30 * torch.eye(2), small]))


@both
@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda w, v: (w, v.T), ValueError, "do not solve.*columns"),
        (lambda w, v: (w[::-1], v), ValueError, "do not solve"),
        (lambda w, v: (w + 0.01, v), ValueError, "do not solve"),
        (lambda w, v: (w[[0, 0, 2]], v[:, [0, 0, 2]]), ValueError, "there twice"),
        (lambda w, v: (w[:2], v[:, :2]), ValueError, "all the eigenpairs"),
        (lambda w, v: (v, w), ValueError, "all the eigenpairs"),
        (lambda w, v: (w, v * 0), ValueError, "zero vector"),
        (lambda w, v: (w * np.nan, v), ValueError, "NaN"),
        (lambda w, v: w, TypeError, r"the pair \(values, vectors\)"),
        (lambda w, v: (w, None), TypeError, "the vectors, is not numeric"),
    ],
)
def test_a_wrong_solver_is_refused(solve, spoil, error, words):
    with pytest.raises(error, match=words):
        solve(matrix(solve, 3) * 1e-9, solver=lambda a: spoil(*np.linalg.eig(a)))


@both
def test_solver_must_be_callable(solve):
    with pytest.raises(TypeError, match="solver must be a function"):
        solve(random(1, 1), solver="lapack")


@both
@pytest.mark.parametrize(
    ("dtype", "solver"),
    [(torch.float32, None), (torch.float32, np.linalg.eigh), (torch.float64, None)],
)
def test_an_eigenvalue_that_overflows_is_refused(solve, dtype, solver):
    with pytest.raises(ValueError, match=r"overflows float\d\d. Scale A down"):
        solve(torch.full((2, 2), 0.9 * torch.finfo(dtype).max, dtype=dtype), solver=solver)

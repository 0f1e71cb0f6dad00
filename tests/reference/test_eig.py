"""eig and eigh. All but forward mode, vmap and clusters runs on both languages."""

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

SOLVES = {"eig": ea.eig, "eigh": ea.eigh, "cpp.eig": ea.cpp.eig, "cpp.eigh": ea.cpp.eigh}
every = pytest.mark.parametrize("solve", SOLVES.values(), ids=list(SOLVES))
in_python = pytest.mark.parametrize("solve", [ea.eig, ea.eigh])
languages = pytest.mark.parametrize("home", [ea, ea.cpp], ids=["python", "cpp"])
problems = pytest.mark.parametrize("name", ["eig", "eigh"])
fields = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def hermitian(solve):
    return solve.__name__ == "eigh"


def is_python(solve):
    return solve in (ea.eig, ea.eigh)


def matrix(solve, *shape, dtype=torch.float64):
    a = torch.randn(*shape, shape[-1], dtype=dtype)
    return (a + a.mH if hermitian(solve) else a).requires_grad_()


def with_spectrum(solve, values, dtype=torch.float64):
    basis = torch.randn(len(values), len(values), dtype=dtype)
    basis = torch.linalg.qr(basis).Q if hermitian(solve) else basis
    return (basis * torch.tensor(values, dtype=dtype) @ basis.inverse()).requires_grad_()


def scrambled(a):
    """A right answer in the worst form: complex, shuffled, rescaled, its input destroyed."""
    assert a.flags.c_contiguous and a.dtype in (np.float64, np.complex128)
    rng = np.random.default_rng(0)
    values, vectors = scipy.linalg.eig(a.astype(complex))
    a[...] = np.nan
    order, scale = rng.permutation(len(a)), rng.normal(size=(len(a), 2)) @ [1e3, 1e3j]
    return values[order], vectors[:, order] * scale


def in_float32(a):
    solve = scipy.linalg.eigh if scipy.linalg.ishermitian(a) else scipy.linalg.eig
    return solve(a.astype(np.complex64))


def in_float32_but_widened(a):
    return tuple(part.astype(complex) for part in in_float32(a))


@every
@fields
@pytest.mark.parametrize("shape", [(1,), (4,), (2, 3)])
@pytest.mark.parametrize("solver", [None, scrambled])
def test_gradcheck_on_raw_values_and_vectors(solve, dtype, shape, solver):
    a = matrix(solve, *shape, dtype=dtype)
    assert gradcheck(lambda a: solve(a, solver=solver), a, check_forward_ad=is_python(solve))


@every
@fields
def test_second_order(solve, dtype):
    a = matrix(solve, 3, dtype=dtype)
    assert gradgradcheck(solve, a, check_fwd_over_rev=is_python(solve))


@in_python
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


@every
@fields
def test_against_torch_on_a_loss_that_ignores_phase(solve, dtype):
    a, weights = matrix(solve, 2, 3, 7, dtype=dtype), torch.randn(7, 1, dtype=torch.float64)

    def grad(solve):
        values, vectors = solve(a)
        loss = (values.real[..., None, :].sin() * weights * vectors.abs().square()).sum()
        return torch.autograd.grad(loss, a)[0]

    close(grad(solve), grad(getattr(torch.linalg, solve.__name__)), 1e-10)


@problems
@fields
@pytest.mark.parametrize("solver", [None, scrambled])
def test_the_languages_agree_on_order_phase_and_gradient(name, dtype, solver):
    a = matrix(SOLVES[name], 10, 6, dtype=dtype)
    got, want = getattr(ea.cpp, name)(a, solver=solver), getattr(ea, name)(a)
    assert isinstance(got, tuple)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-11)
    largest = got[1].gather(-2, got[1].abs().argmax(-2, keepdim=True))
    assert torch.equal(largest, largest.abs().to(largest.dtype))
    grads = [torch.randn_like(y) for y in want]
    close(*(torch.autograd.grad(pair, a, grads)[0] for pair in (got, want)), 1e-9)


@problems
@pytest.mark.parametrize("solver", [None, scrambled])
def test_the_languages_agree_where_entries_or_real_parts_tie(name, solver):
    chain = torch.tensor(scipy.linalg.toeplitz([2.0, -1, 0, 0, 0]))
    a = chain if name == "eigh" else chain.tril() - chain.triu(1)  # Every real part is 2.
    torch.testing.assert_close(getattr(ea.cpp, name)(a, solver=solver), getattr(ea, name)(a))


@languages
def test_eigh_keeps_its_precision_under_autocast(home):
    a = matrix(home.eigh, 5, dtype=torch.float32)
    want = gradient(lambda a: home.eigh(a)[1][0] ** 4, a)
    with torch.autocast("cpu"):
        close(gradient(lambda a: home.eigh(a)[1][0] ** 4, a), want, 1e-6)


@every
@given(data=st.data(), batch=shapes, n=st.integers(0, 4), dtype=st.sampled_from(REAL + COMPLEX))
def test_any_shape_stride_and_dtype(solve, data, batch, n, dtype):
    a = data.draw(views((*batch, n, n), dtype))
    equal_rows = a.stride(-2) == 0
    if hermitian(solve):
        a = (a + a.mH).mH
    values, vectors = solve(a.requires_grad_())
    precision = torch.promote_types(dtype, torch.float32)
    assert vectors.dtype == (precision if hermitian(solve) else precision.to_complex())
    assert values.dtype == (precision.to_real() if hermitian(solve) else precision.to_complex())
    close(a.to(vectors.dtype) @ vectors, vectors * values[..., None, :], 1e-5)
    if n < 3 or not equal_rows:  # They would repeat the eigenvalue 0.
        (got,) = torch.autograd.grad(values.real.sum(), a)
        close(got, torch.eye(n, dtype=dtype).expand_as(a), 1e-3)


@every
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


@every
def test_solvers_agree_where_entries_tie(solve):
    chain = torch.tensor(scipy.linalg.toeplitz([2.0, -1, 0, 0, 0]))
    torch.testing.assert_close(solve(chain, solver=scrambled), solve(chain))


@every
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


@languages
def test_eigh_solves_the_hermitian_part(home):
    a = leaf([[1.0, 2.0001], [2.0, 1.0]])
    close(home.eigh(a)[0], [-1.00005, 3.00005])
    close(gradient(lambda a: home.eigh(a)[0][1], a), [[0.5, 0.5], [0.5, 0.5]])


@languages
@pytest.mark.parametrize("solver", [np.linalg.eig, scrambled])
def test_eigh_is_orthonormal_at_repeated_eigenvalues_from_a_general_solver(home, solver):
    for _ in range(20):
        a = with_spectrum(home.eigh, [1, 1, 1, 2, 2, 5])
        values, vectors = home.eigh(a, solver=solver)
        close(vectors * values @ vectors.T, a)


@languages
def test_eigh_refuses_vectors_that_miss_part_of_a_subspace(home):
    a = torch.tensor([2.0, 1.0, 1.0]).diag()
    with pytest.raises(ValueError, match="too nearly parallel"):
        home.eigh(a, solver=lambda a: (np.diag(a), np.eye(3)[:, [0, 1, 1]] + 1e-9 * np.eye(3)[0]))


@languages
def test_integer_matrices(home):
    close(home.eigh(torch.tensor([[2, 1], [1, 2]]))[0], [1, 3], 1e-6)


def refused(solve, a, **settings):
    values, vectors = solve(a, **settings)  # These exist, but the loss depends on the basis.
    try:
        (values.real.sum() + vectors.real[0].sum()).backward()
    except RuntimeError as error:
        assert "are repeated" in str(error) or "nearly parallel" in str(error)
        return True
    assert a.grad.isfinite().all()
    return False


@every
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("solver", [None, in_float32, in_float32_but_widened])
def test_a_basis_is_refused_at_repeated_eigenvalues_and_not_at_distinct_ones(solve, dtype, solver):
    for _ in range(30):
        assert refused(solve, with_spectrum(solve, [1, 1, 2, 4], dtype), solver=solver)
        assert refused(solve, with_spectrum(solve, [0, 0, 0, 4], dtype), solver=solver)
        assert not refused(solve, matrix(solve, 8, dtype=dtype), solver=solver)


@every
def test_a_basis_is_refused_at_plain_repeats(solve):
    for a in (torch.eye(3), torch.zeros(2, 2), torch.ones(6, 6), torch.tensor([1.0, 1, 2]).diag()):
        assert refused(solve, a.double().requires_grad_())


@problems
def test_cpp_refuses_any_loss_at_repeats_and_names_them(name):
    batch = leaf([[1, 2, 3], [5, 5, 3]]).diag_embed()
    with pytest.raises(RuntimeError, match=r"Eigenvalues 1 and 2 of A\[1\], 5 and 5.*perturbation"):
        gradient(lambda a: getattr(ea.cpp, name)(a)[0].real, batch)


@languages
@pytest.mark.parametrize("n", [2, 3, 5, 30])
def test_defective_matrices_are_refused(home, n):
    for shift in (0, 2):
        jordan = (shift * torch.eye(n) + torch.ones(n - 1).diag(1)).double()
        basis = torch.randn(n, n).double()
        assert refused(home.eig, (basis @ jordan @ basis.inverse()).requires_grad_())
        assert refused(home.eig, jordan.requires_grad_())


@languages
def test_nearly_parallel_eigenvectors_are_refused_where_the_precision_is_too_low(home):
    a = (1 + 0.01 * torch.arange(6.0)).diag() + torch.ones(5).diag(1)
    with pytest.raises(RuntimeError, match=r"nearly parallel.*float64"):
        home.eig(a.requires_grad_())[0].real.sum().backward()
    close(gradient(lambda a: home.eig(a)[0].real, a.double()), torch.eye(6).double(), 1e-6)


@every
def test_tiny_gaps_give_no_nan(solve):
    assert refused(solve, torch.tensor([-100.0, -95, 0]).softmax(0).diag().requires_grad_())
    a = torch.tensor([1e-21, 3e-21, 1]).diag()
    assert not torch.autograd.functional.hessian(lambda a: solve(a)[0].real.sum(), a).any()


@every
def test_a_solver_that_misses_a_small_block_gives_no_gradient(solve):
    a = leaf([[1, 0.5, 0], [0.5, 2, 0], [0, 0, 1e6]])
    assert refused(solve, a, solver=lambda a: (np.diag(a), np.eye(3)))


@every
def test_close_and_badly_scaled_eigenvalues_are_resolved(solve):
    a = leaf(np.diag([1e-10, 2e-10, 1.0]))
    close(gradient(lambda a: solve(a)[0].real.log(), a), a.inverse())
    assert not refused(solve, with_spectrum(solve, [1, 1 + 1e-9, 2]))
    assert not refused(solve, matrix(solve, 200, dtype=torch.float32))
    assert hermitian(solve) or not refused(solve, leaf([[0, 1], [-1e18, 0]]))


@pytest.mark.parametrize("solve", [*SOLVES.values(), ea.Eig.apply, ea.Eigh.apply])
@pytest.mark.parametrize(
    ("a", "error", "words"),
    [
        (torch.ones(2, 3), ValueError, r"square matrix.*2, 3"),
        (torch.ones(3), ValueError, "square matrix"),
        (
            torch.tensor([[1, 0], [0, torch.nan]]),
            ValueError,
            r"finite matrix, but A\[1, 1\] is nan",
        ),
        (torch.tensor([[1, 0], [torch.nan, 1]]), ValueError, r"finite matrix, but A\[1, 0\] is"),
        (torch.tensor([[torch.inf]]), ValueError, "finite matrix"),
        (torch.eye(2, device="meta"), TypeError, "holds values"),
        (np.eye(2), TypeError, "A must be a tensor"),
    ],
)
def test_bad_matrices(solve, a, error, words):
    with pytest.raises(error, match=words):
        solve(a)


@pytest.mark.parametrize("solve", [ea.eig, ea.eigh, ea.Eig.apply, ea.Eigh.apply])
def test_python_names_a_bad_shape_as_a_tuple(solve):
    with pytest.raises(ValueError, match=r"square matrix.*\(2, 3\)"):
        solve(torch.ones(2, 3))


@in_python
def test_vmap_does_not_take_vectors_for_a_matrix(solve):
    with pytest.raises(ValueError, match="square matrix"):
        vmap(solve)(torch.eye(3))


@languages
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize("a", [[[1, 2], [0, 3]], [[1, 2j], [2j, 3]], [[1j, 0], [0, 1]]])
def test_eigh_refuses_what_is_plainly_not_hermitian(home, a, scale):
    small = scale * torch.tensor(a, dtype=torch.complex128)
    with pytest.raises(ValueError, match=r"needs a Hermitian matrix, but A\[1, 0, .*Use eig"):
        home.eigh(torch.stack([1e30 * torch.eye(2), small]))


@every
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
        (lambda w, v: {}["absent"], KeyError, "absent"),
    ],
)
def test_a_wrong_solver_is_refused(solve, spoil, error, words):
    with pytest.raises(error, match=words):
        solve(matrix(solve, 3) * 1e-9, solver=lambda a: spoil(*np.linalg.eig(a)))


@every
def test_solver_must_be_callable(solve):
    with pytest.raises(TypeError, match="solver must be a function"):
        solve(random(1, 1), solver="lapack")


@every
@pytest.mark.parametrize(
    ("dtype", "solver"),
    [(torch.float32, None), (torch.float32, np.linalg.eigh), (torch.float64, None)],
)
def test_an_eigenvalue_that_overflows_is_refused(solve, dtype, solver):
    with pytest.raises(ValueError, match=r"overflows float\d\d. Scale A down"):
        solve(torch.full((2, 2), 0.9 * torch.finfo(dtype).max, dtype=dtype), solver=solver)


def test_eig_inverts_its_vectors_on_the_cpu(monkeypatch):
    """Apple's GPUs cannot invert a complex matrix. Here only what `.cpu()` returned can be."""
    a, moved, invert = matrix(ea.eig, 3), [], torch.linalg.inv_ex

    def cpu(tensor):
        moved.append(tensor.clone())
        return moved[-1]

    def inv_ex(V):
        assert any(V is tensor for tensor in moved)
        return invert(V)

    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    monkeypatch.setattr(torch.linalg, "inv_ex", inv_ex)
    assert gradcheck(ea.eig, a, check_forward_ad=True)
    assert moved

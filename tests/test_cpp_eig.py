"""eig and eigh: the same tests on both languages, and then what C++ alone does."""

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import COMPLEX, REAL, close, gradient, leaf, random, shapes, views
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import extautograd as ea

languages = pytest.mark.parametrize("home", [ea, ea.cpp], ids=["python", "cpp"])
problems = pytest.mark.parametrize("name", ["eig", "eigh"])
fields = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def matrix(name, *shape, dtype=torch.float64):
    a = torch.randn(*shape, shape[-1], dtype=dtype)
    return (a + a.mH if name == "eigh" else a).requires_grad_()


def with_spectrum(name, values, dtype=torch.float64):
    basis = torch.randn(len(values), len(values), dtype=dtype)
    basis = torch.linalg.qr(basis).Q if name == "eigh" else basis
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


@languages
@problems
@fields
@pytest.mark.parametrize("shape", [(1,), (4,), (2, 3)])
@pytest.mark.parametrize("solver", [None, scrambled])
def test_gradcheck_on_raw_values_and_vectors(home, name, dtype, shape, solver):
    a = matrix(name, *shape, dtype=dtype)
    assert gradcheck(lambda a: getattr(home, name)(a, solver=solver), a)


@languages
@problems
@fields
def test_second_order(home, name, dtype):
    assert gradgradcheck(getattr(home, name), matrix(name, 3, dtype=dtype))


@languages
@problems
@fields
def test_against_torch_on_a_loss_that_ignores_phase(home, name, dtype):
    a, weights = matrix(name, 2, 3, 7, dtype=dtype), torch.randn(7, 1, dtype=torch.float64)

    def loss(solve):
        values, vectors = solve(a)
        return (values.real[..., None, :].sin() * weights * vectors.abs().square()).sum()

    close(*(torch.autograd.grad(loss(getattr(h, name)), a)[0] for h in (home, torch.linalg)), 1e-10)


@problems
@fields
@pytest.mark.parametrize("solver", [None, scrambled])
def test_the_languages_agree_on_order_phase_and_gradient(name, dtype, solver):
    a = matrix(name, 10, 6, dtype=dtype)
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
@problems
@given(data=st.data(), batch=shapes, n=st.integers(0, 4), dtype=st.sampled_from(REAL + COMPLEX))
def test_any_shape_stride_and_dtype(home, name, data, batch, n, dtype):
    a = data.draw(views((*batch, n, n), dtype))
    equal_rows = a.stride(-2) == 0
    if name == "eigh":
        a = (a + a.mH).mH
    values, vectors = getattr(home, name)(a.requires_grad_())
    precision = torch.promote_types(dtype, torch.float32)
    assert vectors.dtype == (precision if name == "eigh" else precision.to_complex())
    assert values.dtype == (precision.to_real() if name == "eigh" else precision.to_complex())
    close(a.to(vectors.dtype) @ vectors, vectors * values[..., None, :], 1e-5)
    if n < 3 or not equal_rows:  # They would repeat the eigenvalue 0.
        (got,) = torch.autograd.grad(values.real.sum(), a)
        close(got, torch.eye(n, dtype=dtype).expand_as(a), 1e-3)


@languages
@problems
@pytest.mark.parametrize("scale", [1e-150, 1e-11, 1e9, 1e150])
@pytest.mark.parametrize("solver", [None, np.linalg.eig])
def test_any_scale(home, name, scale, solver):
    def loss(a):
        return getattr(home, name)(a, solver=solver)[1].real.square()[0, 1]

    a = matrix(name, 4)
    close(gradient(lambda a: loss(a * scale), a), gradient(loss, a), 1e-10)


@languages
def test_eigh_solves_the_hermitian_part(home):
    a = leaf([[1.0, 2.0001], [2.0, 1.0]])
    close(home.eigh(a)[0], [-1.00005, 3.00005])
    close(gradient(lambda a: home.eigh(a)[0][1], a), [[0.5, 0.5], [0.5, 0.5]])
    close(home.eigh(torch.tensor([[2, 1], [1, 2]]))[0], [1, 3], 1e-6)


@languages
def test_eigh_keeps_its_precision_under_autocast(home):
    a = matrix("eigh", 5, dtype=torch.float32)
    want = gradient(lambda a: home.eigh(a)[1][0] ** 4, a)
    with torch.autocast("cpu"):
        close(gradient(lambda a: home.eigh(a)[1][0] ** 4, a), want, 1e-6)


@languages
@problems
@pytest.mark.parametrize(
    ("a", "error", "words"),
    [
        (torch.ones(2, 3), ValueError, r"square matrix.*2, 3"),
        (torch.ones(3), ValueError, "square matrix"),
        (torch.tensor([[1, 0], [torch.nan, 1]]), ValueError, r"finite matrix, but A\[1, 0\] is"),
        (torch.eye(2, device="meta"), TypeError, "holds values"),
        (np.eye(2), TypeError, "A must be a tensor"),
    ],
)
def test_bad_matrices(home, name, a, error, words):
    with pytest.raises(error, match=words):
        getattr(home, name)(a)


@languages
@pytest.mark.parametrize("a", [[[1, 2], [0, 3]], [[1, 2j], [2j, 3]], [[1j, 0], [0, 1]]])
def test_eigh_refuses_what_is_plainly_not_hermitian(home, a):
    small = 1e-20 * torch.tensor(a, dtype=torch.complex128)
    with pytest.raises(ValueError, match=r"needs a Hermitian matrix, but A\[1, 0, .*Use eig"):
        home.eigh(torch.stack([1e30 * torch.eye(2), small]))


@languages
@problems
@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda w, v: (w, v.T), ValueError, "do not solve.*columns"),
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
def test_a_wrong_solver_is_refused(home, name, spoil, error, words):
    with pytest.raises(error, match=words):
        getattr(home, name)(matrix(name, 3) * 1e-9, solver=lambda a: spoil(*np.linalg.eig(a)))


@languages
def test_solver_must_be_callable(home):
    with pytest.raises(TypeError, match="solver must be a function"):
        home.eig(random(1, 1), solver="lapack")


def refused(name, a, **settings):
    # The values exist; only their derivative does not.
    values, vectors = getattr(ea.cpp, name)(a, **settings)
    try:
        (values.real.sum() + vectors.real.sum()).backward()
    except RuntimeError as error:
        assert "are repeated" in str(error) or "nearly parallel" in str(error)
        return True
    assert a.grad.isfinite().all()
    return False


@problems
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("solver", [None, in_float32])
def test_cpp_refuses_repeated_eigenvalues_and_not_distinct_ones(name, dtype, solver):
    for _ in range(30):
        assert refused(name, with_spectrum(name, [1, 1, 2, 4], dtype), solver=solver)
        assert refused(name, with_spectrum(name, [0, 0, 0, 4], dtype), solver=solver)
        assert not refused(name, matrix(name, 8, dtype=dtype), solver=solver)


@problems
def test_cpp_refuses_plain_repeats_and_names_them(name):
    for a in (torch.eye(3), torch.zeros(2, 2), torch.ones(6, 6)):
        assert refused(name, a.double().requires_grad_())
    assert refused(name, torch.tensor([-100.0, -95, 0]).softmax(0).diag().requires_grad_())
    batch = leaf([[1, 2, 3], [5, 5, 3]]).diag_embed()
    with pytest.raises(RuntimeError, match=r"Eigenvalues 1 and 2 of A\[1\], 5 and 5.*perturbation"):
        gradient(lambda a: getattr(ea.cpp, name)(a)[0].real, batch)


@pytest.mark.parametrize("n", [2, 3, 5, 30])
def test_cpp_refuses_defective_matrices(n):
    for shift in (0, 2):
        jordan = (shift * torch.eye(n) + torch.ones(n - 1).diag(1)).double()
        basis = torch.randn(n, n).double()
        assert refused("eig", (basis @ jordan @ basis.inverse()).requires_grad_())
        assert refused("eig", jordan.requires_grad_())


def test_cpp_refuses_nearly_parallel_vectors_where_the_precision_is_too_low():
    a = (1 + 0.01 * torch.arange(6.0)).diag() + torch.ones(5).diag(1)
    with pytest.raises(RuntimeError, match=r"nearly parallel.*float64"):
        ea.cpp.eig(a.requires_grad_())[0].real.sum().backward()
    close(gradient(lambda a: ea.cpp.eig(a)[0].real, a.double()), torch.eye(6).double(), 1e-6)


@problems
def test_cpp_resolves_close_and_badly_scaled_eigenvalues(name):
    a = leaf(np.diag([1e-10, 2e-10, 1.0]))
    close(gradient(lambda a: getattr(ea.cpp, name)(a)[0].real.log(), a), a.inverse())
    assert not refused(name, with_spectrum(name, [1, 1 + 1e-9, 2]))
    assert not refused(name, matrix(name, 200, dtype=torch.float32))


def test_cpp_eigh_is_orthonormal_at_repeated_eigenvalues_from_a_general_solver():
    a = with_spectrum("eigh", [1, 1, 1, 2, 2, 5])
    values, vectors = ea.cpp.eigh(a, solver=scrambled)
    close(vectors * values @ vectors.T, a)
    parallel = np.eye(3)[:, [0, 1, 1]] + 1e-9 * np.eye(3)[0]
    with pytest.raises(ValueError, match="too nearly parallel"):
        ea.cpp.eigh(leaf([2, 1, 1]).diag(), solver=lambda a: (np.diag(a), parallel))

import gc
import tracemalloc
import weakref

import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import torch
from helpers import close, gradient, leaf, needs_jit_trace
from scipy.sparse import linalg
from torch.autograd import gradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import extautograd as ea
from extautograd.eigen import lowest

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")  # torch calls CSR a beta.


def line(n):
    return sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))


def ring(n, phase=1.0):
    return line(n) + sp.coo_array(([-phase, -np.conj(phase)], ([0, n - 1], [n - 1, 0])))


def scattered(n, unit=0):
    """Indefinite, and complex if `unit` is 1j."""
    rng = np.random.default_rng(0)
    a = (rng.normal(size=(n, n)) + unit * rng.normal(size=(n, n))) * (rng.random((n, n)) < 4 / n)
    return sp.coo_array(a + a.conj().T + np.diag(rng.normal(size=n)))


def stored(a, dtype=None):
    """The stored entries as a leaf, and the function that makes a matrix of them."""
    a = sp.coo_array(a)
    places = torch.tensor(np.stack([a.row, a.col]), dtype=torch.int64)
    entries = torch.tensor(a.data, dtype=dtype, requires_grad=True)
    return entries, lambda x: torch.sparse_coo_tensor(places, x, a.shape, check_invariants=True)


def tensor(a):
    entries, build = stored(a)
    return build(entries)


DRUM = sp.kronsum(line(14), line(14))
CUBE = sp.kronsum(sp.kronsum(line(6), line(6)), line(6))
PROBLEMS = {
    "a drum, with a double": (DRUM, 4),
    "a complex drum": (DRUM.astype(complex), 6),
    "a cube, with triples": (CUBE, 7),
    "negative definite": (-DRUM, 3),
    "tiny": (1e-30 * DRUM, 3),
    "huge": (1e30 * DRUM, 3),
    "a plate, far above Gershgorin's bound": (DRUM @ DRUM, 3),
    "singular": (ring(90), 3),
    "a ring with flux": (ring(90, np.exp(0.3j)), 2),
    "indefinite": (scattered(150), 5),
    "complex and indefinite": (scattered(150, 1j), 5),
    "eight copies": (sp.block_diag([line(20)] * 8), 16),
    "three components": (sp.block_diag([ring(30), ring(40), ring(50)]), 5),
    "one deep state": (line(200) - sp.coo_array(([1e3], ([0], [0])), shape=(200, 200)), 3),
    "a double split by 1e-9": (DRUM + sp.diags_array(1e-9 * np.sin(np.arange(196.0))), 3),
    "too small for ARPACK": (scattered(6, 1j), 5),
}


def against_dense(a, k, dtype=None, layout=torch.sparse_coo, **settings):
    """The relative error of the gradient of a loss on the k lowest values and their subspace."""
    a = sp.coo_array(a)
    L, V = scipy.linalg.eigh(a.toarray())
    size, weights = abs(L).max(), np.sin(np.arange(len(L)) ** 2)[:, None]
    entries, build = stored(a, dtype)
    matrix = build(entries) if layout == torch.sparse_coo else build(entries).to_sparse_csr()
    values, vectors = ea.eigsh(matrix, k, **settings)
    assert vectors.dtype == entries.dtype and values.dtype == entries.dtype.to_real()
    close(values / size, L[:k] / size, 100 * torch.finfo(values.dtype).eps)
    loss = (values / size).exp().sum() + (torch.tensor(weights) * vectors.abs().square()).sum()
    low, high = V[:, :k], V[:, k:]
    mixing = high.conj().T @ (2 * weights * low) / (L[:k] - L[k:, None])
    want = (low * np.exp(L[:k] / size) / size + high @ mixing) @ low.conj().T
    want = ((want + want.conj().T) / 2)[a.row, a.col]
    return np.linalg.norm(
        torch.autograd.grad(loss, entries)[0] - torch.tensor(want)
    ) / np.linalg.norm(want)


@pytest.mark.parametrize("name", PROBLEMS)
def test_against_the_whole_spectrum(name):
    assert against_dense(*PROBLEMS[name]) < (1e-8 if "deep" in name else 1e-10)


def test_float32_csr_and_a_shift():
    assert against_dense(DRUM, 4, torch.float32) < 1e-5
    assert against_dense(scattered(50, 1j), 4, torch.complex64) < 1e-5
    assert against_dense(DRUM, 4, layout=torch.sparse_csr) < 1e-12
    first = 8 * np.sin(np.pi / 30) ** 2
    for shift in (-1e30, 0, 0.9 * first, first - 1e-12):
        assert against_dense(DRUM, 4, shift=shift) < 1e-12


def test_a_k_that_ends_at_a_narrow_gap_has_its_steep_gradient():
    assert against_dense(DRUM + sp.diags_array(1e-7 * (np.arange(196) % 14 == 3)), 2) < 1e-5


def test_against_forty_digits():
    a = scattered(22)
    entries, build = stored(a)
    direction = torch.tensor(np.cos(a.row * a.col))

    def exact(t):
        moved = mpmath.matrix(a.toarray().tolist())
        moved += t * mpmath.matrix(build(direction).to_dense().tolist())
        L, V = mpmath.eigsy(moved)
        return L[1] + sum(i * V[i, 0] ** 2 for i in range(22))

    def loss(x):
        values, vectors = ea.eigsh(build(x), 2)
        return values[1] + (torch.arange(22) * vectors[:, 0].square()).sum()

    with mpmath.workdps(40):
        h = mpmath.mpf("1e-15")
        close(gradient(loss, entries) @ direction, float((exact(h) - exact(-h)) / (2 * h)))


@pytest.mark.parametrize(("n", "k", "unit"), [(30, 2, 0), (30, 2, 1j), (4, 4, 1j), (1, 1, 0)])
def test_gradcheck_on_raw_values_and_vectors(n, k, unit):
    entries, build = stored(scattered(n, unit))
    assert gradcheck(lambda x: ea.eigsh(build(x), k), entries, fast_mode=True)


def test_the_same_pairs_as_eigh_even_within_a_cluster():
    a = tensor(CUBE)
    ours, dense = ea.eigsh(a, 4), ea.eigh(a.to_dense())
    close(ours[0], dense[0][:4])
    close(ours[1], dense[1][:, :4])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_sparse_leaf_gets_a_sparse_gradient(layout, dtype):
    a = torch.tensor(line(30).toarray(), dtype=dtype).to_sparse(layout=layout).requires_grad_()
    ea.eigsh(a, 1)[0].sum().backward()
    mode = np.sin(np.arange(1, 31) * np.pi / 31) * (2 / 31) ** 0.5
    assert a.grad.layout == layout
    close(a.grad.to_dense(), np.outer(mode, mode) * (line(30).toarray() != 0))


def test_duplicates_add_up_and_a_stored_zero_gets_its_gradient():
    def lowest_mode(x):
        places = [[0, 0, 1, 0, 1], [0, 0, 1, 1, 0]]
        L, V = ea.eigsh(torch.sparse_coo_tensor(places, x, check_invariants=True), 1)
        return L + V[1]

    close(gradient(lowest_mode, leaf([1, 1, 4, 0, 0])), [1, 1, 0, -0.25, -0.25])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_nothing_is_n_by_n(layout):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.layout == torch.strided:
                Largest.size = max(Largest.size, result.numel())
            return result

    n = 3600
    entries, build = stored(sp.kronsum(line(60), line(60)))
    with Largest():
        matrix = build(entries) if layout == torch.sparse_coo else build(entries).to_sparse_csr()
        tracemalloc.start()  # It sees NumPy's arrays, and not torch's.
        ea.eigsh(matrix, 4)[1][:, 0].pow(4).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert 0 < Largest.size < 100 * n and peak < n * n and entries.grad.any()


def test_the_csr_constructor_earns_a_warning_when_large():
    n = 6000
    entries = torch.arange(n * 1.0, requires_grad=True)
    rows = torch.arange(n + 1)
    a = torch.sparse_csr_tensor(rows, rows[:n], entries, (n, n), check_invariants=True)
    with pytest.warns(UserWarning, match="dense 6000 x 6000.*sparse_coo_tensor"):
        close(ea.eigsh(a, 2)[0], [0, 1], 1e-6)


@pytest.mark.parametrize(
    ("a", "k", "advice"),
    [
        (DRUM, 2, ", or lower it to 1"),
        (DRUM.astype(np.float32), 5, ", or lower it to 4"),
        (CUBE.astype(complex), 3, ", or lower it to 1"),
        (sp.block_diag([line(20)] * 8), 7, ""),
        (sp.eye_array(50), 2, ""),
        (sp.coo_array((50, 50)), 2, ""),
    ],
)
def test_a_k_that_cuts_a_cluster(a, k, advice):
    with pytest.raises(ValueError, match=rf"k={k} cuts a cluster.*takes them all{advice}\."):
        ea.eigsh(tensor(a), k)


def test_a_repeat_that_arpack_misses_is_found(monkeypatch):
    def careless(operator, k, solve=linalg.eigsh, **settings):
        values, vectors = solve(operator, k + (k > 1), **settings)
        return values, np.delete(vectors, -2, 1) if k > 1 else vectors

    monkeypatch.setattr(linalg, "eigsh", careless)
    assert against_dense(DRUM, 3) < 1e-12


def test_a_loss_that_tells_repeats_apart():
    entries, build = stored(DRUM)
    for loss in (lambda L, V: L[1], lambda L, V: V[:, 2].pow(4)):
        with pytest.raises(RuntimeError, match=r"Eigenvalues 1 and 2 of A.*strict=False"):
            loss(*ea.eigsh(build(entries), 3)).sum().backward()
    close(
        gradient(lambda x: ea.eigsh(build(x), 3, strict=False)[0][1], entries) @ entries,
        ea.eigsh(build(entries), 3)[0][1],
    )


def test_solves_that_do_not_converge(monkeypatch):
    monkeypatch.setattr(lowest, "MAX_CG_STEPS", 2)
    with pytest.raises(RuntimeError, match=r"eigenvector 0 did not converge.*Raise k"):
        ea.eigsh(tensor(DRUM), 1)[1].pow(4).sum().backward()
    monkeypatch.setattr(lowest, "RESTARTS", 1)
    with pytest.raises(RuntimeError, match=r"ARPACK did not converge.*shift.*wider gap"):
        ea.eigsh(tensor(PROBLEMS["one deep state"][0]), 3)


@pytest.mark.parametrize("output", [0, 1])
def test_a_second_derivative_is_refused(output):
    entries, build = stored(line(30))
    with pytest.raises(NotImplementedError, match="eigsh has no second derivative"):
        torch.autograd.functional.hessian(lambda x: ea.eigsh(build(x), 1)[output].sum(), entries)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_compile_checkpoint_and_autocast():
    entries, build = stored(DRUM, torch.float32)

    def loss(x):
        values, vectors = ea.eigsh(build(x), 3)
        return values.sum() + vectors[:, 0].pow(4).sum()

    want = gradient(loss, entries)
    close(gradient(torch.compile(loss, backend="aot_eager"), entries), want, 1e-7)
    close(gradient(lambda x: checkpoint(loss, x, use_reentrant=False), entries), want, 1e-7)
    with torch.autocast("cpu"):
        close(gradient(loss, entries), want, 1e-7)


def test_torch_func_is_refused_with_the_way_out():
    a = tensor(line(5)).detach()
    with pytest.raises(NotImplementedError, match=r"torch\.autograd\.grad"):
        torch.func.grad(lambda x: x * ea.eigsh(a, 1)[0].sum())(torch.tensor(1.0))


def test_outputs_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        alive = weakref.ref(ea.eigsh(tensor(DRUM), 1)[1])
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("a", "k", "shift", "error", "words"),
    [
        (torch.eye(3), 1, None, TypeError, r"sparse COO or CSR.*to_sparse\(\)"),
        (torch.eye(3).to_sparse(1), 1, None, TypeError, "1 dense axes"),
        (line(3), 1, None, TypeError, "A must be a tensor"),
        (torch.ones(2, 3).to_sparse(), 1, None, ValueError, "one square matrix"),
        (torch.ones(2, 2, 2).to_sparse(), 1, None, ValueError, "Loop over a batch"),
        (tensor(sp.triu(DRUM)), 1, None, ValueError, r"A\[0, 1\] = -1.*Store both triangles"),
        (tensor(np.diag([1, np.nan])), 1, None, ValueError, r"finite matrix, but A\[1, 1\] is nan"),
        (tensor(DRUM), 0, None, ValueError, "k must be a whole number from 1 to n = 196"),
        (tensor(DRUM), 197, None, ValueError, "k must be"),
        (tensor(DRUM), 1.0, None, ValueError, "k must be"),
        (tensor(DRUM), 1, np.nan, ValueError, "shift must be a finite real number"),
        (tensor(DRUM), 1, 1j, ValueError, "shift must be a finite real number"),
        (tensor(DRUM), 1, 0.1, ValueError, "shift=0.1 does not lie below.*leave it out"),
        (tensor(DRUM), 1, 4, ValueError, "does not lie below"),
        (tensor(np.diag([1, 2.0])), 1, 1, ValueError, "does not lie below"),
    ],
)
def test_bad_input(a, k, shift, error, words):
    with pytest.raises(error, match=words):
        ea.eigsh(a, k, shift=shift)


@pytest.mark.parametrize("half", [sp.triu, sp.tril])
def test_one_triangle_is_refused_beside_a_large_diagonal(half):
    with pytest.raises(ValueError, match="Store both triangles"):
        ea.eigsh(tensor(half(line(30) + 1e4 * sp.eye_array(30))), 1)


def test_the_ends_of_the_range():
    with pytest.raises(ValueError, match="overflows float32"):
        ea.eigsh(torch.full((2, 2), 3e38, dtype=torch.float32).to_sparse(), 2)
    lowest_value = ea.eigsh(tensor(line(30) * 1e-310), 1)[0].item()
    assert lowest_value / 1e-310 == pytest.approx(2 - 2 * np.cos(np.pi / 31))


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match="would replay"):
        torch.jit.trace(lambda x: ea.eigsh(x.diag().to_sparse(), 1)[0], torch.tensor([1.0, 2.0]))

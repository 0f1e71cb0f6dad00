import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import close, gradient, leaf, random
from torch.autograd import gradcheck
from torch.func import jacfwd, jacrev, jvp, vmap

import extautograd as ea

named = pytest.mark.parametrize("name", ["exp", "sqrt", "log"])
fields = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
PAIRS = {
    "exp": (np.exp, np.exp),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "log": (np.log, np.reciprocal),
}
GAPS = [0, 1e-15, 1e-13, 1e-10, 1e-7, 1e-5, 1e-3, 1e-1]


def with_spectrum(values, dtype=torch.float64, hermitian=True):
    z, lean = torch.randn(2, len(values), len(values), dtype=dtype)
    basis = torch.linalg.qr(z).Q + (0 if hermitian else 0.1 * lean)
    return basis * torch.tensor(values, dtype=dtype) @ basis.inverse()


def exact(a, f, direction):
    """The value and the derivative along a direction, through eigenvectors in 150 digits.

    A step off `a` splits any Jordan block, and the digits pay for its ill-conditioned vectors.
    """

    def at(t):
        L, V = mpmath.eig(mpmath.matrix(a.tolist()) + t * mpmath.matrix(direction.tolist()))
        return np.array((V * mpmath.diag([f(mpmath.chop(x, 1e-90)) for x in L]) * V**-1).tolist())

    with mpmath.workdps(150):
        h = mpmath.mpf("1e-30") * a.abs().max().item()
        above, below = at(h), at(-h)
        return ((above + below) / 2).astype(complex), ((above - below) / (2 * h)).astype(complex)


def assert_exact(a, f, truth=None, tolerance=1e-13):
    """The value, forward mode and backward, each against mpmath."""
    direction = torch.randn_like(a)
    direction = direction if isinstance(f, str) else direction + direction.mH
    a = a if isinstance(f, str) else (a + a.mH) / 2
    value, slope = exact(a, truth or getattr(mpmath, f), direction)
    got = jvp(lambda a: ea.matrix_function(a, f), (a,), (direction,))
    for ours, want in zip(got, (value, slope), strict=True):
        assert np.linalg.norm(ours.numpy() - want) <= tolerance * np.linalg.norm(want)
    weights = torch.randn_like(got[0])
    (grad,) = torch.func.vjp(lambda a: ea.matrix_function(a, f), a)[1](weights)
    along = (grad.conj() * direction).sum().real - np.vdot(weights.numpy(), slope).real
    assert abs(along) <= tolerance * np.linalg.norm(slope) * weights.norm()


@named
@fields
@pytest.mark.parametrize("kind", ["hermitian", "general", "pair"])
def test_every_gap(name, dtype, kind):
    for gap in GAPS:
        a = with_spectrum([0.7, 0.7 + gap, 2.9], dtype, hermitian=kind != "general")
        assert_exact(a, PAIRS[name] if kind == "pair" else name, getattr(mpmath, name))


@named
@pytest.mark.parametrize("value", [2, 0.3 + 1j])
@pytest.mark.parametrize("gap", [0, 1e-12, 1e-6])
def test_jordan_blocks(name, value, gap):
    jordan = torch.tensor(np.diag(value + gap * np.arange(3.0)) + np.eye(3, k=1))
    basis = torch.linalg.qr(torch.randn_like(jordan)).Q
    for a in (jordan, jordan.T, basis @ jordan @ basis.mH):
        assert_exact(a, name)


@pytest.mark.parametrize("name", ["sqrt", "log"])
@pytest.mark.parametrize("hermitian", [True, False])
@pytest.mark.parametrize("scale", [1e-100, 1e-11, 1e9, 1e100])
def test_any_scale(name, hermitian, scale):
    f = getattr(mpmath, name)
    a = with_spectrum([1, 1, 3], hermitian=hermitian)
    slope = jvp(lambda a: ea.matrix_function(a * scale, name), (a,), (e := torch.randn_like(a),))[1]
    close(slope / (scale**0.5 if name == "sqrt" else 1), exact(a, f, e)[1].real)


@pytest.mark.parametrize("f", ["sqrt", "log", PAIRS["log"]])
def test_small_eigenvalues_of_a_graded_matrix_are_not_zero(f):
    a = leaf(np.diag([1e-20, 2e-20, 1]))
    want = 0.5 / a.diag().sqrt() if f == "sqrt" else 1 / a.diag()
    close(gradient(lambda a: ea.matrix_function(a, f).trace(), a), want.diag())


def test_exp_of_a_wide_spectrum():
    assert_exact(with_spectrum([-900, 0, 40]), "exp", tolerance=1e-11)
    assert_exact(with_spectrum([-900, 0, 40], hermitian=False), "exp", tolerance=1e-11)


@pytest.mark.parametrize("name", ["sqrt", "log"])
def test_either_side_of_the_branch_cut(name):
    turn = torch.tensor([[-1, -1e-3], [1e-3, -1]], dtype=torch.float64)
    assert ea.matrix_function(turn, name).dtype == torch.float64
    assert_exact(turn, name, tolerance=1e-11)
    assert_exact(with_spectrum([-1 + 1e-3j, -1 - 1e-3j, 2], torch.complex128), name, None, 1e-11)


@pytest.mark.parametrize("name", ["sqrt", "log"])
@pytest.mark.parametrize("hermitian", [True, False])
def test_a_real_matrix_with_negative_eigenvalues_has_a_complex_answer(name, hermitian):
    a = with_spectrum([-2, -1, 3], hermitian=hermitian)
    assert ea.matrix_function(a, name).dtype == torch.complex128
    assert_exact(a, name)
    twice = with_spectrum([-1, -1, 3], hermitian=hermitian)
    turn = torch.linalg.qr(torch.randn_like(a)).Q
    defective = turn @ (torch.tensor(np.diag([1.0, 0], 1)) - torch.eye(3)) @ turn.T
    for on_the_cut in (twice, defective, a.cdouble()):
        with pytest.raises(RuntimeError, match=r"negative axis.*Shift A"):
            ea.matrix_function(on_the_cut.requires_grad_(), name).real.sum().backward()


@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.parametrize(
    ("pair", "truth", "values"),
    [
        ((np.sign, lambda x: 0), lambda x: mpmath.sign(x.real), [1, -1e-2, 1e-2]),
        ((np.abs, np.sign), lambda x: abs(x.real), [0.5, -0.3]),
        ((np.reciprocal, lambda x: -(x**-2)), lambda x: 1 / x, [0.5, -0.5]),
        ((lambda x: np.log(1 + x), lambda x: 1 / (1 + x)), mpmath.log1p, [1e-6, 1]),
        (
            (lambda x: np.exp(9j * x), lambda x: 9j * np.exp(9j * x)),
            lambda x: mpmath.expj(9 * x),
            [1, 2],
        ),
    ],
    ids=["jump", "kink", "pole", "cancelling", "complex"],
)
def test_awkward_pairs(pair, truth, values, gap):
    assert_exact(with_spectrum([*values, values[0] + gap]), pair, truth, tolerance=1e-10)


@pytest.mark.parametrize("f", ["exp", "sqrt", "log", (np.sin, np.cos)])
@fields
def test_gradcheck_on_a_mixed_batch(f, dtype):
    a = torch.stack([with_spectrum([1, 1, 2], dtype, h or not isinstance(f, str)) for h in (1, 0)])
    assert gradcheck(lambda a: ea.matrix_function(a, f), a.requires_grad_(), check_forward_ad=True)


@named
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("a", [[[2, 1], [1, 2]], [[2, -1], [1, 2]]])
def test_low_precision(name, dtype, a):
    x = torch.tensor(a, dtype=dtype)
    y = ea.matrix_function(x, name)
    assert y.dtype == torch.promote_types(dtype, torch.float32)
    close(y.real, getattr(scipy.linalg, name + "m")(np.array(a, float)).real, 1e-6)
    if dtype != torch.int64:
        got = gradient(lambda a: ea.matrix_function(a, name).real, x.requires_grad_())
        want = gradient(lambda a: ea.matrix_function(a, name), leaf(a))
        close(got, want.to(dtype), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)])
def test_empty(shape):
    assert gradient(lambda a: ea.matrix_function(a, "log"), random(*shape)).shape == shape


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_transforms_and_compile():
    def ours(a):
        return ea.matrix_function(a, "exp")

    a = torch.randn(2, 3, 3, dtype=torch.float64)
    for transform in (vmap, jacrev, jacfwd, lambda f: vmap(jacrev(f)), lambda f: jacfwd(vmap(f))):
        close(transform(ours)(a), transform(torch.linalg.matrix_exp)(a))
    compiled = torch.compile(ours, backend="aot_eager")
    close(gradient(compiled, a.requires_grad_()), gradient(torch.linalg.matrix_exp, a))
    for outer, inner in ((jacrev, jacrev), (jacfwd, jacrev), (jacfwd, jacfwd), (jacrev, jacfwd)):
        with pytest.raises(NotImplementedError, match="matrix_function has no second derivative"):
            outer(inner(ours))(a[0])


@pytest.mark.parametrize("hermitian", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_singular_matrix_has_a_root_but_no_log_and_no_derivative(hermitian, dtype):
    for values in [[0, 1, 2], [0, 0, 2]] * 10:
        a = with_spectrum(values, hermitian=hermitian).to(dtype).requires_grad_()
        root = ea.matrix_function(a, "sqrt")
        close(root @ root, a, 1e4 * torch.finfo(dtype).eps)
        with pytest.raises(RuntimeError, match=r"singular.*sqrt has no derivative.*identity"):
            root.sum().backward()
        with pytest.raises(ValueError, match=r"A\[1\] is singular.*log has no value"):
            ea.matrix_function(torch.stack([torch.eye(3), a]), "log")


def test_a_nilpotent_matrix_is_singular_though_round_off_moves_its_eigenvalues():
    nilpotent, basis = leaf(np.eye(3, k=1)), torch.linalg.qr(random(3, 3)).Q
    for a in (nilpotent, basis @ nilpotent @ basis.T):
        with pytest.raises(ValueError, match="singular"):
            ea.matrix_function(a, "log")
        with pytest.raises(ValueError, match="no square root"):
            ea.matrix_function(a, "sqrt")


@pytest.mark.parametrize(
    "pair", [PAIRS["sqrt"], (np.abs, np.sign), (np.cbrt, lambda x: np.cbrt(x) ** -2 / 3)]
)
def test_a_pair_is_refused_where_it_has_no_derivative(pair):
    for a in (leaf(np.diag([0, 1.0])), *(with_spectrum([0, 1, 2]) for _ in range(10))):
        y = ea.matrix_function(a.requires_grad_(), pair)
        with pytest.raises(RuntimeError, match="no derivative at the eigenvalue"):
            y.sum().backward()


@pytest.mark.parametrize(
    "pair",
    [(np.sign, np.zeros_like), (lambda x: abs(x) + x * x, lambda x: np.sign(x) + 2 * x)],
    ids=["step", "kink beside steep slopes"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_step_or_a_slight_kink_is_refused_only_at_an_eigenvalue(pair, dtype):
    def slope(values):
        a = with_spectrum(values).to(dtype).requires_grad_()
        return gradient(lambda a: ea.matrix_function(a, pair).trace(), a).trace().item()

    assert slope([-0.1, 0.1, 100]) == pytest.approx(
        pair[1](np.array([-0.1, 0.1, 100])).sum(), abs=1e-3
    )
    with pytest.raises(RuntimeError, match="no derivative at the eigenvalue"):
        slope([0, 0, 100])


@pytest.mark.parametrize(
    ("f", "df", "values"),
    [
        (lambda x: (x - 1) ** 2, lambda x: 2 * (x - 1), [1, 1, 1]),
        (lambda x: x**4 - 2 * x**2 + 1, lambda x: 4 * x**3 - 4 * x, [-1, 1, 1]),
        (lambda x: 3 * x**2 - 2 * x**3, lambda x: 6 * x - 6 * x**2, [0, 0, 1]),
        (lambda x: x * np.log(x), lambda x: np.log(x) + 1, [1 / np.e] * 3),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_optimum_where_df_is_zero_at_every_eigenvalue(f, df, values, dtype):
    for _ in range(10):
        a = with_spectrum(values).to(dtype).requires_grad_()
        grad = gradient(lambda a: ea.matrix_function(a, (f, df)).trace(), a)
        assert grad.abs().max() <= 256 * torch.finfo(dtype).eps


@named
@pytest.mark.parametrize("units", [[1e-9, 1], [1e-4, 1, 1e4], [1, 1e7, 1e-2]])
def test_a_general_matrix_in_mixed_units(name, units):
    units = torch.tensor(units, dtype=torch.float64)
    a = with_spectrum([1, 2, 3][: len(units)], hermitian=False)
    assert_exact(units[:, None] * a / units, name, tolerance=1e-11)


def test_exp_of_a_one_way_chain_with_a_faint_way_back():
    assert_exact(torch.tensor(np.eye(5, k=1) + 1e-20 * np.eye(5, k=-4)), "exp")


@pytest.mark.parametrize("name", ["sqrt", "log"])
@pytest.mark.parametrize("units", [[1e-4, 1, 1e4], [1, 1e-7, 1e3, 1e-3]])
def test_a_covariance_in_mixed_units(name, units):
    units = torch.tensor(units, dtype=torch.float64)
    assert_exact(units.outer(units) * 0.4 + (0.6 * units**2).diag(), name, tolerance=1e-11)


@named
def test_nan_from_upstream_is_passed_on_and_no_random_number_is_drawn(name):
    state = np.random.get_state()[1:3]  # noqa: NPY002
    a = with_spectrum([1, 2, 3, 4], hermitian=False).requires_grad_()
    assert gradient(lambda a: ea.matrix_function(a, name) * torch.nan, a).isnan().all()
    np.testing.assert_equal(np.random.get_state()[1:3], state)  # noqa: NPY002


@pytest.mark.parametrize(
    ("a", "f", "error", "words"),
    [
        (torch.eye(2), "sin", ValueError, r'f must be "exp".*\(f, df\)'),
        (torch.eye(2), np.sin, TypeError, r"a pair \(f, df\)"),
        (torch.eye(2), (np.diff, np.diff), TypeError, "entry by entry"),
        (torch.ones(2, 2).triu(), PAIRS["exp"], ValueError, r'Hermitian.*Use "exp"'),
        (-torch.eye(2), PAIRS["log"], ValueError, "outside f's domain"),
        (100 * torch.eye(2), "exp", ValueError, "not finite in torch.float32.*overflows"),
        (1e3 * torch.ones(2, 2).triu().double(), "exp", ValueError, "overflows"),
        (torch.ones(2, 3), "exp", ValueError, "square matrix"),
        (torch.tensor([[torch.nan]]), "exp", ValueError, "finite matrix"),
        (np.eye(2), "exp", TypeError, "A must be a tensor"),
    ],
)
def test_bad_input(a, f, error, words):
    with pytest.raises(error, match=words):
        ea.matrix_function(a, f)


def truncated_svd(X, rank):
    """The recipe of docs/eigen.md."""
    squares = torch.linalg.svdvals(X.detach()) ** 2
    cut = squares[rank - 1 : rank + 1].mean().item()
    return X @ ea.matrix_function(X.mH @ X, (lambda x: x > cut, np.zeros_like))


@fields
@pytest.mark.parametrize("shape", [(6, 4), (4, 4), (4, 6)])
@pytest.mark.parametrize("values", [[3, 2, 2, 1], [2, 2, 2, 0], [3, 2, 2 - 1e-11, 1]])
def test_a_truncated_svd_has_its_gradient_at_a_repeat(values, shape, dtype):
    U, _, Vh = torch.linalg.svd(torch.randn(shape, dtype=dtype), full_matrices=False)
    values = torch.tensor(values, dtype=dtype)
    X = (U * values @ Vh).requires_grad_()
    torch.testing.assert_close(truncated_svd(X, 3), U[:, :3] * values[:3] @ Vh[:3])
    assert gradcheck(truncated_svd, (X, 3), check_forward_ad=True)


def test_a_truncated_svd_that_cuts_a_cluster_is_refused():
    X = leaf(np.diag([3.0, 2, 2, 1]))
    with pytest.raises(RuntimeError, match="no derivative at the eigenvalue 4"):
        truncated_svd(X, 2).sum().backward()


def test_a_truncation_through_eigh_is_sent_to_matrix_function_which_gives_its_gradient():
    a, weights = leaf(np.diag([1.0, 2, 2, 3])), torch.randn(4, 4).double()
    L, V = ea.eigh(a)
    with pytest.raises(RuntimeError, match=r"truncation.*has a gradient.*matrix_function") as error:
        (V[:, 1:] * L[1:] @ V[:, 1:].T * weights).sum().backward()
    assert "no gradient" not in str(error.value)
    keep_large = lambda x: x * (x > 1.5), lambda x: x > 1.5
    assert gradcheck(lambda a: ea.matrix_function(a, keep_large), a)

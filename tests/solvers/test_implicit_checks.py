"""What `implicit` warns of or refuses, and what it must pass in silence: here a warning fails."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch
from helpers import close, gradient, leaf
from problems import Bratu, cube, cube_root, line
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, vmap

import extautograd as ea

MISSES = "misses its equation"
A, B = np.array([[3.0, 1, 0.5], [-1, 2, 0.3], [0.2, 0.7, 4]]), np.array([1.0, -2, 3])
UNITS = [np.ones(3), np.array([1e-12, 1, 1e12]), np.array([1e9, 1e-9, 1e3]), np.full(3, 1e-30)]


def linear_system(a, solver=np.linalg.solve, **options):
    matrix = torch.tensor(a)
    return ea.implicit(lambda b: solver(a, b), lambda u, b: matrix @ u - b, **options)


@pytest.mark.parametrize("rows", UNITS)
@pytest.mark.parametrize("columns", UNITS)
@pytest.mark.parametrize(
    "a", [A, np.tril(A), np.diag(np.diag(A))], ids=["full", "lower", "diagonal"]
)
def test_units_neither_hide_a_miss_nor_make_one(a, rows, columns):
    def wrapped(error):
        def solver(_, b):
            return np.linalg.solve(a, b / rows) * columns * error

        return linear_system(rows[:, None] * a / columns, solver)

    b, weights = leaf(B * rows), torch.tensor(1 / columns)
    got = gradient(lambda b: wrapped(1)(b) * weights, b)
    close(got * torch.tensor(rows), np.linalg.solve(a.T, np.ones(3)))
    for error in 1 + 0.01 * np.eye(3):
        with pytest.warns(ea.EstimateWarning, match=MISSES):
            gradient(lambda b, error=error: wrapped(error)(b) * weights, b)


@pytest.mark.parametrize("derivative", [jacrev, jacfwd, lambda f: vmap(grad(f))])
def test_a_miss_in_a_tiny_unknown_is_named_with_its_size(derivative):
    f = ea.implicit(lambda x: np.cbrt(x) * np.where(x < 1, 1.02, 1), cube)
    with pytest.warns(
        ea.EstimateWarning, match=r"u(\[1\])? from 1.02e-09 to 1.000\d+e-09.* 1.9e-02"
    ):
        derivative(f)(leaf([1e27, 1e-27]))


@pytest.mark.parametrize("n", [1, 2500], ids=["linear_solver", "iterations"])
def test_a_miss_in_tiny_unknowns_with_no_assembled_jacobian(n):
    load = np.repeat([1e9, 1e-9], n)
    f = ea.implicit(
        lambda k: load / k * np.repeat([1, 1.1], n),
        lambda u, k: k * u - torch.tensor(load),
        linear_solver=(lambda rhs, transpose, u, k: rhs / k) if n == 1 else None,
    )
    with pytest.warns(ea.EstimateWarning, match=MISSES):
        gradient(f, leaf(np.ones(2 * n)))


def test_iterations_solve_for_unknowns_of_every_size():
    x = leaf(np.logspace(-9, 9, 5000))
    close(gradient(cube_root, x) * 3 * x ** (2 / 3), np.ones(5000), 1e-7)
    a, units = torch.tensor(A[:2, :2]), torch.tensor([1e-7, 1e7], dtype=torch.float64)
    inverse = a.inverse()
    f = ea.implicit(lambda b: b @ inverse.numpy() * units.numpy(), lambda u, b: u / units @ a - b)
    b = leaf(np.ones((1500, 2)))
    want = gradient(lambda b: b @ inverse * units, b)
    close(gradient(f, b) / want, np.ones((1500, 2)), 1e-7)


def test_a_trace_species_that_the_loss_reads():
    """`c = K a b`, with the totals of `a` and `b` given. Nearly all of `b` is bound."""

    def residual(u, k):
        a, b, c = u
        return torch.stack([k * a * b - c, a + c - 2, b + c - 1])

    def wrapped(error):
        return ea.implicit(lambda k: np.array([1 + 1 / k, error / k, 1 - 1 / k]), residual)

    close(gradient(lambda k: wrapped(1)(k)[1].log(), leaf(1e12)) * 1e12, -1, 1e-9)
    with pytest.warns(ea.EstimateWarning, match=r"u\[1\]"):
        gradient(lambda k: wrapped(1.5)(k)[1].log(), leaf(1e12))


def test_tolerance_decides_and_the_warning_comes_once_a_call():
    problem = Bratu(50)
    with pytest.warns(ea.EstimateWarning, match=MISSES) as caught:
        jacrev(problem.wrapped(steps=1))(leaf(problem.heat))
    assert len(caught) == 1
    close(problem.gradient(problem.wrapped(steps=1, tolerance=0.1)) / problem.exact, [1] * 50, 0.1)
    close(problem.gradient(problem.wrapped(steps=3)) / problem.exact, [1] * 50, 1e-6)
    with pytest.warns(ea.EstimateWarning, match=MISSES):
        problem.gradient(problem.wrapped(steps=3, tolerance=1e-12))


def conjugate_gradients(a, b):
    return scipy.sparse.linalg.cg(a, b, rtol=1e-8)[0]


def by_fft(a, b):
    return np.fft.ifft(np.fft.fft(b) / np.fft.fft(a[0])).real


RING = 3 * np.eye(81) - np.roll(np.eye(81), 1, 0) - np.roll(np.eye(81), -1, 0)
HELD = np.vstack([np.eye(81)[0], 1e4 * line(81).toarray()[1:-1], np.eye(81)[-1]])


@pytest.mark.parametrize(
    ("a", "b", "solver"),
    [
        (RING, np.eye(81)[40], conjugate_gradients),
        (RING, np.eye(81)[40], by_fft),
        (RING, np.linspace(-1, 1, 81), conjugate_gradients),
        (RING, np.zeros(81), np.linalg.solve),
        (HELD, np.pad(np.linspace(-1, 1, 79), 1), lambda a, b: np.linalg.lstsq(a, b)[0]),
        (scipy.linalg.hilbert(8), np.ones(8), np.linalg.solve),
    ],
    ids=["a tail", "a tail of rounding", "a node", "all zero", "held ends", "ill-conditioned"],
)
def test_unknowns_near_zero_are_no_miss(a, b, solver):
    want = np.linalg.solve(a.T, np.ones(len(b)))
    close(
        gradient(linear_system(a, solver), leaf(b)) / abs(want).max(), want / abs(want).max(), 1e-6
    )


@pytest.mark.parametrize("rows", [-1, 0, 1])
def test_units_that_drift_along_a_chain_are_not_singular(rows):
    units, a = np.logspace(-12, 12, 81), line(81).toarray() - np.eye(81)

    def solver(_, b):
        return np.linalg.solve(a, b / units**rows) * units

    f, b = linear_system(units[:, None] ** rows * a / units, solver), leaf(units**rows)
    got = gradient(lambda b: f(b) / torch.tensor(units), b)
    close(got * b, np.linalg.solve(a, np.ones(81)))


def test_a_lone_root_at_zero():
    def wrapped(found):
        return ea.implicit(lambda x: found, lambda u, x: 2 * u - x)

    close(gradient(wrapped(1e-12), leaf(0.0)), 0.5)
    with pytest.warns(ea.EstimateWarning, match=MISSES):
        gradient(wrapped(1e-6), leaf(0.0))


def test_a_root_at_zero_among_others():
    @np.vectorize
    def kepler(mean):
        return scipy.optimize.brentq(lambda u: u - 0.5 * np.sin(u) - mean, -1, 7)

    f = ea.implicit(kepler, lambda u, mean: u - 0.5 * u.sin() - mean, batch_dims=1)
    mean = leaf(np.linspace(0, 6, 7))
    assert f(mean)[0] != 0
    close(jacrev(f)(mean).diag(), 1 / (1 - 0.5 * f(mean).cos()))


def test_float32_is_silent_while_it_has_digits_and_then_is_not():
    problem = Bratu(30, 30)
    got = problem.gradient(problem.wrapped(sparsity=problem.laplacian), torch.float32)
    close(got / problem.exact, np.ones(900), 1e-4)
    problem = Bratu(1900)
    with pytest.warns(ea.EstimateWarning, match="float64"):
        problem.gradient(problem.wrapped(sparsity=problem.laplacian), torch.float32)


FREE = 0.1 * line(40).toarray() + np.diag([0.1] + [0] * 38 + [0.1])
SINGULAR = {
    "a double root": (np.sqrt, lambda u, x: u * u - x, 0.0),
    "a double root, rounded": (np.arcsin, lambda u, x: u.sin() - x, 1.0),
    "a fold, nearly found": (lambda x: 1 + 1e-9, lambda u, x: u * u - 2 * u + x, 1.0),
    "one of many": (np.cbrt, cube, [1.0, 0.0, 2.0]),
    "a free constant": (
        lambda b: np.linalg.lstsq(FREE, b)[0],
        lambda u, b: torch.tensor(FREE) @ u - b,
        np.linspace(-1, 1, 40),
    ),
    "a free constant at zero": (np.zeros_like, lambda u, b: torch.tensor(FREE) @ u - b, [0.0] * 40),
    "an infinite slope": (np.square, lambda u, x: u.sqrt() - x, 0.0),
}


@pytest.mark.parametrize("derivative", [jacrev, jacfwd])
@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_jacobian_is_refused(name, derivative):
    solver, residual, x = SINGULAR[name]
    with pytest.raises(RuntimeError, match="singular"):
        derivative(ea.implicit(solver, residual))(leaf(x))


def test_matrices_that_are_singular_but_for_rounding_are_refused():
    rng = np.random.default_rng(0)
    for n in rng.integers(2, 8, 100):
        a = rng.normal(size=(n, n - 1)) @ rng.normal(size=(n - 1, n))
        with pytest.raises(RuntimeError, match="singular"):
            gradient(linear_system(a, lambda a, b: np.linalg.lstsq(a, b)[0]), leaf(a[:, 0]))


def test_near_a_fold_a_small_miss_matters():
    def wrapped(error):
        return ea.implicit(lambda x: 1 + np.sqrt(1 - x) + error, lambda u, x: u * u - 2 * u + x)

    close(gradient(wrapped(0), leaf(1 - 1e-8)), -5000, 1e-6)
    with pytest.warns(ea.EstimateWarning, match="nearly singular"):
        gradient(wrapped(1e-5), leaf(1 - 1e-8))


@pytest.mark.parametrize("keep", [scipy.sparse.triu, lambda a: scipy.sparse.eye_array(50)])
def test_a_pattern_that_misses_entries_is_refused(keep):
    problem = Bratu(50)
    with pytest.raises(RuntimeError, match="sparsity pattern misses"):
        problem.gradient(problem.wrapped(sparsity=keep(problem.laplacian)))


def test_a_pattern_that_misses_one_small_entry_is_refused():
    a = line(200).toarray()
    a[20, 150] = 1e-4
    with pytest.raises(RuntimeError, match="sparsity pattern misses"):
        gradient(linear_system(a, sparsity=line(200)), leaf(np.ones(200)))


def test_samples_that_depend_on_each_other_are_refused():
    with pytest.raises(RuntimeError, match="batch_dims"):
        gradient(linear_system(A, batch_dims=1), leaf(B))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda rhs, transpose, u, b: np.linalg.solve(A, rhs),
        lambda rhs, transpose, u, b: np.linalg.solve(A.T, rhs),
        lambda rhs, transpose, u, b: 0 * rhs,
        lambda rhs, transpose, u, b: np.nan * rhs,
        lambda rhs, transpose, u, b: 1.01 * np.linalg.solve(A.T if transpose else A, rhs),
    ],
)
def test_a_wrong_linear_solver_is_refused(wrong):
    with pytest.raises(RuntimeError, match="linear_solver"):
        gradient(linear_system(A, linear_solver=wrong), leaf(B))


def test_iterations_that_fail_are_refused(monkeypatch):
    monkeypatch.setattr("extautograd.solvers.linear.KRYLOV_PRODUCTS", 40)

    def residual(u, b):
        return torch.nn.functional.pad(u, (1, 1)).diff(n=2) - b

    f = ea.implicit(lambda b: scipy.sparse.linalg.spsolve(line(len(b)).tocsc(), b), residual)
    with pytest.raises(RuntimeError, match="pass sparsity="):
        gradient(f, leaf(np.ones(3000)))


@pytest.mark.parametrize("derivative", [jacrev, jacfwd, lambda f: lambda w: gradient(f, w)])
def test_a_captured_tensor_that_needs_a_gradient_is_refused(derivative):
    def f(w):
        return ea.implicit(np.cbrt, lambda u, x: u**3 - w * x)(leaf([8.0, 1.0]).detach()) + w

    with pytest.raises(RuntimeError, match="not one of the inputs"):
        derivative(f)(leaf(1.0))
    with pytest.raises(RuntimeError, match="not one of the inputs"):
        derivative(lambda w: vmap(lambda x: f(w) * x)(torch.ones(2)))(leaf(1.0))


def test_a_captured_parameter_is_welcome_when_nothing_is_differentiated():
    w = leaf(1.0)
    with torch.no_grad():
        close(ea.implicit(np.cbrt, lambda u, x: u**3 - w * x)(leaf(8.0)), 2)


@pytest.mark.parametrize(
    ("residual", "name"),
    [
        (lambda u, x: u**3 - x.detach(), "x"),
        (lambda u, x: u**3 - torch.stack([x[0], x[1].detach()]), "x"),
        (lambda u, x: u * u.detach() ** 2 - x, "u"),
    ],
)
def test_a_residual_that_cuts_its_graph_warns(residual, name):
    with pytest.warns(ea.EstimateWarning, match=f"depends on {name} in a way"):
        gradient(ea.implicit(lambda x: np.cbrt(x), residual), leaf([1.0, 8.0]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("small", [0.05, 0.0])
def test_a_cut_element_is_not_hidden_by_larger_terms_of_its_equation(small, dtype):
    def kepler(p):
        return scipy.optimize.brentq(lambda u: u - p[1] * np.sin(u) - p[0], 0, 7)

    p = torch.tensor([1, small], dtype=dtype, requires_grad=True)
    gradient(ea.implicit(kepler, lambda u, p: u - p[1] * u.sin() - p[0]), p)
    with pytest.warns(ea.EstimateWarning, match="depends on p in a way"):
        gradient(ea.implicit(kepler, lambda u, p: u - p[1].item() * u.sin() - p[0]), p)


@pytest.mark.parametrize(
    ("n", "residual"),
    [
        (2, lambda u, x: torch.cat([u[:-1] ** 2, u[-1:] * u[-1].item()]) - x),
        (100, lambda u, x: torch.cat([u[:-1] ** 2, u[-1:] * u[-1].item()]) - x),
        (1500, lambda u, x: u**2 - torch.cat([x[:-1], x[-1:].detach()])),
    ],
)
def test_a_cut_in_one_equation_is_not_hidden_by_the_others(n, residual):
    with pytest.warns(ea.EstimateWarning, match="in a way that autograd does not see"):
        gradient(ea.implicit(np.sqrt, residual), leaf(np.geomspace(1e6, 1e-3, n)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "term",
    [
        lambda x: x.relu() - x.roll(1).relu(),
        lambda x: (x - x.roll(1)).abs(),
        lambda x: (x + 100) - 100,
        lambda x: (x**2 + 7) - x**2,
        lambda x: x**3,
        lambda x: (4 * x).round(),
        lambda x: (1e3 * x).tanh(),
    ],
)
def test_kinks_rounding_and_flat_elements_are_no_cut(term, dtype):
    x = torch.tensor(np.random.default_rng(0).normal(size=200).clip(0), dtype=dtype)
    f = ea.implicit(lambda x: term(torch.tensor(x)).numpy() + 9, lambda u, x: u - term(x) - 9)
    want = grad(lambda x: (term(x) + 9).square().sum())(x)
    torch.testing.assert_close(grad(lambda x: f(x).square().sum())(x), want)


def test_an_offset_does_not_hide_a_miss():
    def wall(rise):  # The temperature in kelvin, where it should be 300 + 0.01 / k.
        return ea.implicit(lambda k: 300 + rise / k, lambda T, k: (T - 300) * k - 0.01)

    close(gradient(wall(0.01), leaf(2.0)), -0.0025)
    with pytest.warns(ea.EstimateWarning, match="may be off by 2e-01"):
        gradient(wall(0.012), leaf(2.0))
    for miss in 10.0 ** np.arange(-14, -3):  # At equilibrium the gradient is 0, and has no digits.
        f = ea.implicit(lambda k, miss=miss: 300 + miss + 0 * k, lambda T, k: (T - 300) * k)
        assert abs(gradient(f, leaf(2.0))) <= 2 * miss + 1e-13


def test_an_input_of_zeros_is_probed_for_a_cut_too():
    close(gradient(ea.implicit(lambda x: x**3, lambda u, x: u - x**3), leaf(0.0)), 0)
    with pytest.warns(ea.EstimateWarning, match="in a way that autograd does not see"):
        gradient(ea.implicit(np.exp, lambda u, x: u - x.detach().exp()), leaf(0.0))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return (2 * grad * ctx.saved_tensors[0]).detach()


def sparse_square(x):
    return torch.sparse_coo_tensor([[0, 1]], x * x, check_invariants=True).to_dense()


@pytest.mark.parametrize("square", [Square.apply, sparse_square])
def test_a_residual_with_no_double_backward_gives_no_silent_zero(square):
    f, x = ea.implicit(lambda x: x**-2, lambda u, x: square(x) * u - 1), leaf([1.0, 2.0])
    close(gradient(f, x), -2 / x**3)

    def forward_mode():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent

    def second():
        return torch.autograd.functional.hessian(lambda x: f(x).sum(), x).diag()

    for derivative, want in ((forward_mode, -2 / x**2), (second, 6 / x**4)):
        try:
            close(derivative(), want)  # Another version of torch may have the sparse rule.
        except NotImplementedError as refusal:
            assert "cannot do in x" in str(refusal)


@pytest.mark.parametrize(
    ("solver", "residual", "words"),
    [
        (lambda x: (x, 0.5), lambda u, x: u[0] - x, "one equation for each"),
        (np.cbrt, lambda u, x: [u - x], "must return one tensor"),
        (np.cbrt, lambda u, x: cube(u, x).sum(), "one equation for each"),
        (np.cbrt, lambda u, x: cube(u, x) + 0j, "both complex"),
        (np.cbrt, lambda u, x: cube(u, x).detach(), "does not see"),
        (lambda x: x * np.nan, cube, "not finite"),
        (lambda x: np.sqrt(x - 1), lambda u, x: u - (x - 1).sqrt(), "no finite derivative in x"),
    ],
)
def test_a_bad_solver_or_residual(solver, residual, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        gradient(ea.implicit(solver, residual), leaf([1.0, 8.0]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_dims": -1}, "batch_dims must"),
        ({"batch_dims": 2}, "batch_dims is 2"),
        ({"tolerance": np.nan}, "tolerance must"),
        ({"sparsity": np.eye(2)}, "SciPy sparse"),
        ({"sparsity": line(3)}, r"must have \(2, 2\)"),
        ({"sparsity": line(2), "linear_solver": print}, "Pass one"),
        ({"linear_solver": "cg"}, "linear_solver must"),
        ({"linear_solver": lambda *args: np.ones(3)}, "returned shape"),
    ],
)
def test_bad_settings(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gradient(ea.implicit(np.cbrt, cube, **options), leaf([1.0, 8.0]))


def test_a_result_that_was_edited_in_place_is_refused():
    with pytest.raises(RuntimeError, match="inplace"):
        cube_root(leaf([1.0, 8.0])).add_(1).sum().backward()


def reaction(points, cubed):
    """-u'' + 10 u^3 = f, where `cubed` computes the residual's u^3."""
    bend = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(points, points))
    bend = bend * (points + 1) ** 2

    def jacobian(u):
        return (bend + scipy.sparse.diags_array(30 * u**2)).tocsc()

    def solver(f):
        u = np.ones(points)
        for _ in range(20):
            u = u - scipy.sparse.linalg.spsolve(jacobian(u), bend @ u + 10 * u**3 - f)
        return u

    def residual(u, f):
        rim = u.new_zeros(1)
        return -u.diff(2, 0, rim, rim) * (points + 1) ** 2 + 10 * cubed(u) - f

    f = np.full(points, 20.0)
    truth = scipy.sparse.linalg.spsolve(jacobian(solver(f)), np.ones(points))
    return ea.implicit(solver, residual), leaf(f), truth


@pytest.mark.parametrize("points", [10, 100, 1000])
def test_a_term_that_leaves_torch_is_found_on_any_mesh(points):
    f, source, _ = reaction(points, lambda u: torch.from_numpy(u.numpy(force=True) ** 3))
    with pytest.warns(ea.EstimateWarning, match="depends on u in a way"):
        gradient(f, source)


def test_a_detach_that_changes_no_derivative_is_no_fault():
    def cubed(u):
        scale = u.detach().abs().max()
        return (u / scale) ** 3 * scale**3

    f, source, truth = reaction(100, cubed)
    close(gradient(f, source), truth, 1e-8)


def test_a_residual_that_reads_a_loop_variable_is_refused():
    u = x = leaf([1.0])
    for step in (1.0, 0.01):
        u = ea.implicit(lambda x: x / (1 + step), lambda u, x: u * (1 + step) - x)(u)  # noqa: B023
    with pytest.raises(RuntimeError, match="have changed since the call"):
        torch.autograd.grad(u, x)


def test_dropout_in_a_residual_is_called_random():
    f = ea.implicit(np.copy, lambda u, x: u - torch.nn.functional.dropout(x))
    with pytest.raises(RuntimeError, match="are random"):
        gradient(f, leaf(np.linspace(1, 2, 40)))


def test_a_minimum_on_a_bound_is_told_of_bounds():
    f = ea.implicit(lambda x: np.maximum(x, 0), lambda u, x: u - x)
    with pytest.warns(ea.EstimateWarning, match="A bound or a constraint"):
        gradient(f, leaf([1.0, -1.0]))


def test_a_residual_that_changes_between_two_backward_passes_is_refused():
    gain = 2
    u = ea.implicit(lambda x: gain * x, lambda u, x: u - gain * x)(leaf(1.0))
    u.backward(retain_graph=True)
    gain = 5
    with pytest.raises(RuntimeError, match="have changed since the call"):
        u.backward()

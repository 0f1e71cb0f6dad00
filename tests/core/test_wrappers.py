"""The boundary that `external` and `finite_difference` share."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import COMPLEX, REAL, close, gradient, leaf, random, shapes, views
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev

import extautograd as ea

CLOSE = 1e-8  # What a central difference can do.


def square_vjp(grad, output, x):
    return grad * 2 * x.conj()


def square_jvp(tangent, output, x):
    return tangent * 2 * x


def estimated(fn, vjp=None, jvp=None, **settings):
    return ea.finite_difference(fn, **settings)


both = pytest.mark.parametrize("wrap", [ea.external, estimated])


@both
@given(data=st.data(), shape=shapes, dtype=st.sampled_from([*REAL, *COMPLEX]))
def test_any_shape_stride_and_dtype(wrap, data, shape, dtype):
    wide = torch.complex128 if dtype.is_complex else torch.float64

    def square(x):
        assert isinstance(x, np.ndarray) and x.flags.c_contiguous and x.flags.writeable
        assert (x.shape, torch.from_numpy(x).dtype) == (shape, wide)
        return x * x

    f = wrap(square, vjp=square_vjp, jvp=square_jvp)
    x, direction = (data.draw(views(shape, dtype)) for _ in range(2))
    exact, along = x.to(wide), direction.to(wide)
    y = f(x.requires_grad_())
    torch.testing.assert_close(y, (exact * exact).to(dtype))
    (got,) = torch.autograd.grad(y, x, direction)
    torch.testing.assert_close(got, (2 * exact.conj() * along).to(dtype))
    _, tangent = torch.func.jvp(f, (x.detach().contiguous(),), (direction,))
    torch.testing.assert_close(tangent, (2 * exact * along).to(dtype))


@both
def test_a_function_that_overwrites_its_input(wrap):
    def square(x):
        y = x * x
        x[...] = 10
        return y

    x = leaf(3.0)
    close(gradient(wrap(square, vjp=square_vjp), x), 6, CLOSE)
    assert x == 3


@both
def test_a_function_that_reuses_its_buffer(wrap):
    values, slopes = np.empty(2), np.empty(2)
    f = wrap(
        lambda x: np.square(x, out=values), vjp=lambda g, y, x: np.multiply(g, 2 * x, out=slopes)
    )
    x, z = leaf([1.0, 2.0]), leaf([5.0, 6.0])
    first, second = f(x), f(z)
    close(first, [1, 4])
    close(torch.cat(torch.autograd.grad((first + second).sum(), (x, z))), [2, 4, 10, 12], CLOSE)


@both
def test_the_conjugate_in_a_complex_gradient(wrap):
    f, z = wrap(np.square, vjp=square_vjp), leaf(1 + 1j, torch.complex128)
    close(gradient(lambda z: f(z).real, z), 2 - 2j, CLOSE)
    close(gradient(lambda z: f(z.conj()).conj().real, z), 2 - 2j, CLOSE)


@both
def test_real_to_complex_and_back(wrap):
    turn = wrap(lambda t: np.exp(1j * t), vjp=lambda g, y, t: g * (1j * y).conj())
    size = wrap(np.abs, vjp=lambda g, y, z: g * z / y)
    t = random(3)
    close(
        gradient(lambda t: size(turn(t) + 2), t),
        gradient(lambda t: ((1j * t).exp() + 2).abs(), t),
        CLOSE,
    )


@both
def test_zeros_that_have_no_memory(wrap):
    f = wrap(np.square, vjp=square_vjp)
    close(gradient(lambda x: f(x).sgn() + x, random(3)), [1, 1, 1])


@both
def test_output_precision(wrap):
    half, single, double = (torch.ones(2, dtype=d) for d in (torch.half, torch.float, torch.double))
    assert wrap(np.add)(half, single).dtype == torch.float32
    assert wrap(np.add)(single, double).dtype == torch.float64
    assert wrap(np.add)(half, torch.arange(2)).dtype == torch.float16
    assert wrap(np.abs)(single * 1j).dtype == torch.float32
    assert wrap(np.fft.fft)(half.bfloat16()).dtype == torch.complex64
    assert wrap(np.argmax)(double).dtype == torch.float64
    assert wrap(np.signbit)(single).dtype == torch.float32
    assert wrap(np.negative)(torch.arange(2)).dtype == torch.get_default_dtype()


@both
@pytest.mark.parametrize(
    "make", [list, torch.from_numpy, lambda a: a.astype(">f8"), lambda a: a[::-1].copy()[::-1]]
)
def test_outputs_in_other_forms(wrap, make):
    close(wrap(lambda x: make(2 * x))(leaf([1.0, 2.0])), [2, 4])


@both
@pytest.mark.parametrize(
    ("dtype", "given_as", "seen"),
    [
        (np.float32, torch.float64, np.float32),
        (np.float32, torch.complex128, np.complex64),
        (np.complex128, torch.float32, np.complex128),
    ],
)
def test_dtype(wrap, dtype, given_as, seen):
    def square(x):
        assert x.dtype == seen
        return x * x

    x = leaf([1.0, 3.0], given_as)
    close(gradient(lambda x: wrap(square, vjp=square_vjp, dtype=dtype)(x).real, x), [2, 6], 1e-4)


@both
@pytest.mark.parametrize("dtype", [np.uint8, torch.float32, "nonsense"])
def test_dtype_must_be_floating(wrap, dtype):
    with pytest.raises(TypeError, match="dtype must be a real or complex NumPy"):
        wrap(np.sin, dtype=dtype)


@both
def test_other_arguments_pass_through(wrap):
    token = object()

    def pick(x, index, marker, nothing, *, scale):
        assert index.dtype == np.int32 and marker is token and nothing is None
        return scale * x[index].sum()

    def vjp(grad, output, x, index, marker, nothing, *, scale):
        return grad * scale * np.bincount(index), None, None, None

    f, index = wrap(pick, vjp=vjp), torch.tensor([1, 1, 0], dtype=torch.int32)
    close(gradient(lambda x: f(x, index, token, None, scale=3), random(2)), [3, 6], CLOSE)
    close(grad(lambda x: f(x, index, token, None, scale=3))(random(2)), [3, 6], CLOSE)


@both
def test_array_arguments_are_kept_as_they_were(wrap):
    def scaled(x, a, *, b):
        y = x * a * b
        a[...] = b[...] = -1
        return y

    f = wrap(scaled, vjp=lambda g, y, x, a, *, b: (g * a * b, None))
    x, a, b = leaf([1.0]), np.array([2.0]), np.array([3.0])
    y = f(x, a, b=b)
    assert (a, b) == (2, 3)
    a[0] = b[0] = 100
    close(torch.autograd.grad(y, x)[0], [6], CLOSE)


@both
@pytest.mark.parametrize(
    ("result", "words"),
    [
        (None, "The output of fn is not numeric: got NoneType"),
        ("3", "got str '3'"),
        ({"a": {1}}, r"Output\['a'\] of fn is not numeric: got set"),
        ([np.ones(2), np.ones(3)], "a tuple of those"),
        ((1.0, {2}), "Output 1 of fn is not numeric"),
        ((), "empty tuple"),
        (np.ma.masked_invalid([1, np.nan]), "masked"),
    ],
)
def test_output_must_be_numeric(wrap, result, words):
    with pytest.raises(TypeError, match=words):
        wrap(lambda x: result)(random(2))


@both
def test_the_users_exception_comes_through(wrap):
    with pytest.raises(np.linalg.LinAlgError, match=r"^Singular matrix$"):
        wrap(np.linalg.inv)(torch.zeros(2, 2))


@both
def test_sparse_and_meta_tensors_are_refused(wrap):
    for x in (torch.eye(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(TypeError, match=r"dense tensor that holds values.*pass its entries"):
            wrap(np.sin)(x)


@both
def test_an_input_edited_before_backward_is_caught(wrap):
    x = random(2) * 1
    y = wrap(np.square, vjp=square_vjp)(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def forward_over_backward(f, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        return torch.autograd.grad(f(dual), dual)


@both
@pytest.mark.parametrize(
    "second",
    [
        torch.autograd.functional.hessian,
        forward_over_backward,
        lambda f, x: torch.autograd.grad(torch.autograd.grad(f(x), x, create_graph=True), x),
        *(lambda f, x, a=a, b=b: a(b(f))(x) for a in (jacrev, jacfwd) for b in (jacrev, jacfwd)),
    ],
)
def test_a_second_derivative_raises_and_is_never_partial(wrap, second):
    f = wrap(np.square, vjp=square_vjp, jvp=square_jvp)
    with pytest.raises(NotImplementedError, match=r"square\)? has no second derivative"):
        second(lambda x: f(x) + x**3, leaf(2.0))


@both
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_the_jacobian_of_an_empty_tensor(wrap, jacobian):
    f = wrap(np.square, vjp=square_vjp, jvp=square_jvp)
    assert jacobian(f)(torch.empty(0, 2)).shape == (0, 2, 0, 2)


@both
def test_vmap_over_nothing_says_why_it_cannot(wrap):
    with pytest.raises(ValueError, match="vmap got no samples"):
        torch.vmap(wrap(np.square))(torch.empty(0, 2))


@both
def test_copies_of_a_wrapper(wrap):
    f = wrap(np.square, vjp=square_vjp)
    for twin in (copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        close(gradient(twin, leaf(3.0)), 6, CLOSE)


@pytest.mark.parametrize(
    "decorator",
    [
        ea.finite_difference,
        ea.finite_difference(step=1e-3),
        ea.external(vjp=lambda g, y, *args: (*[None] * (len(args) - 1), 3 * g)),
    ],
)
def test_decorators(decorator):
    @decorator
    def triple(x):
        """Three times."""
        return 3 * x

    class Model:
        factor = 3

        @decorator
        def scale(self, x):
            return self.factor * x

    assert (triple.__name__, triple.__doc__) == ("triple", "Three times.")
    for f in (triple, Model().scale):
        close(gradient(f, leaf(1.0)), 3, CLOSE)


@pytest.mark.parametrize(
    "make", [ea.external, ea.finite_difference, lambda vjp: ea.external(np.sin, vjp=vjp)]
)
def test_functions_must_be_callable(make):
    with pytest.raises(TypeError, match="must be a function on NumPy arrays, not int"):
        make(3)

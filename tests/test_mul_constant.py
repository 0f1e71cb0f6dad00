"""MulConstant, in Python and in C++."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import COMPLEX, REAL, close, gradient, leaf, random, shapes, views
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import extautograd as ea

both = pytest.mark.parametrize("mul", [ea.mul_constant, ea.cpp.mul_constant], ids=["python", "cpp"])


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("constant", [5.5, -3, 0, 2 - 1j])
def test_gradcheck(mul, dtype, constant):
    x, forward = random(2, 3, dtype=dtype), mul is ea.mul_constant
    assert gradcheck(lambda x: mul(x, constant), x, check_forward_ad=forward)
    assert gradgradcheck(lambda x: mul(x, constant) ** 2, x, check_fwd_over_rev=forward)


@both
@given(data=st.data(), shape=shapes, dtype=st.sampled_from([*REAL, *COMPLEX]))
def test_matches_torch_on_any_layout(mul, data, shape, dtype):
    x, grad = (data.draw(views(shape, dtype)) for _ in range(2))
    x.requires_grad_()
    constant = 1.5 - 2j if dtype.is_complex else -2.5
    got, want = mul(x, constant), x * constant
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (got, want)))


@both
def test_fourth_derivative(mul):
    x = leaf(0.3)
    y = mul(x, 2.0).exp()
    for _ in range(4):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    close(y, 16 * np.exp(0.6))


@both
@pytest.mark.parametrize("constant", [2, True, np.int8(2), np.float32(0.5), np.complex64(1j)])
def test_numbers_keep_their_kind(mul, constant):
    x = torch.arange(3)
    torch.testing.assert_close(mul(x, constant), x * np.asarray(constant).item())


@both
def test_fraction(mul):
    close(gradient(lambda x: mul(x, Fraction(1, 4)), leaf(1.0)), 0.25)


@both
def test_incoming_gradient_is_used_and_left_alone(mul):
    x = leaf(3.0)
    close(gradient(lambda x: 0.1 * mul(x, 6), x), 0.6)
    close(gradient(lambda x: x * 1 + mul(x, 2), x), 3)


@both
@pytest.mark.parametrize("constant", [leaf(2.0), "2", None, np.ones(2)])
def test_constant_must_be_a_number(mul, constant):
    with pytest.raises(TypeError, match="constant must be a real or complex number"):
        mul(random(2), constant)


@pytest.mark.parametrize("mul", [ea.mul_constant, ea.MulConstant.apply, ea.cpp.mul_constant])
def test_x_must_be_a_tensor(mul):
    with pytest.raises(TypeError, match="x must be a tensor, not ndarray"):
        mul(np.ones(2), 2.0)


def test_cpp_records_a_cpp_node():
    assert "CppNode<extautograd::MulConstant>" in ea.cpp.mul_constant(random(2), 2.0).grad_fn.name()


def test_cpp_refuses_an_integer_too_large():
    with pytest.raises(ValueError, match="64 bits"):
        ea.cpp.mul_constant(random(2), 2**70)


def test_cpp_refuses_what_torch_denies_it():
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.jacrev(ea.cpp.mul_constant)(x, 2.0)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        ea.cpp.mul_constant(forward_ad.make_dual(x, x), 2.0)

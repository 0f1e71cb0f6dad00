"""What several test files share."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

ROOT = Path(__file__).resolve().parent.parent
REAL = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has removed it")


def leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def gradient(f, x):
    """The gradient of the sum of `f(x)`."""
    return torch.autograd.grad(f(x).sum(), x)[0]


def close(got, want, tolerance=1e-12):
    """Values agree, whatever their containers."""
    got = torch.as_tensor(got).detach()
    want = torch.as_tensor(want, dtype=None if torch.is_tensor(want) else got.dtype).detach()
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def recording(fn):
    """`fn`, keeping the arguments of each call in `.calls`."""

    def recorded(*args):
        recorded.calls.append([np.copy(arg) for arg in args])
        return fn(*args)

    recorded.calls = []
    return recorded


def eight_bits(y):
    return np.round(255 * y) / 255


def torch_polynomial(params, points):
    (p0, p1, p2, p3), (u, v) = params.unbind(-1), points.unbind(-1)
    return p0 * u**2 + p1 * u + p2 + p3 * v


shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)


@st.composite
def views(draw, shape, dtype):
    """A tensor of this shape with values near 1, laid out in one of torch's many ways."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def values(size):
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return (torch.rand(size, dtype=wide, generator=generator) + 0.5).to(dtype)

    layout = draw(st.sampled_from(["packed", "permuted", "sliced", "expanded", "lazy"]))
    if layout == "permuted":
        return values(shape[::-1]).permute(tuple(reversed(range(len(shape)))))
    if layout == "sliced":
        return values([2 * n + 1 for n in shape])[(slice(1, None, 2),) * len(shape)]
    if layout == "expanded":
        return values(shape[1:]).expand(shape)
    if layout == "lazy":
        return values(shape).conj() if dtype.is_complex else (-values(shape))._neg_view()
    return values(shape)

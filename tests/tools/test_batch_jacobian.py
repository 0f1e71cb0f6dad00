import numpy as np
import pytest
import torch
from helpers import close, random, shapes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import Function, gradcheck
from torch.autograd.functional import jacobian

import extautograd as ea
from extautograd.tools import batch_jacobian


def one_at_a_time(fn, x):
    return torch.stack([jacobian(fn, sample[None])[0].select(-x.ndim, 0) for sample in x.detach()])


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs)).double()


@given(batch=shapes, inner=shapes, outer=shapes, chunk=st.none() | st.integers(1, 3))
def test_any_shapes(batch, inner, outer, chunk):
    weight, x, k = torch.randn(outer + inner).double(), random(*batch, *inner), len(batch)

    def spread(x):
        return x.reshape(x.shape[:k] + (1,) * len(outer) + inner)

    def fn(x):
        terms = weight * spread(x).sin()
        return terms.sum(tuple(range(-len(inner), 0))) if inner else terms

    got = ea.batch_jacobian(fn, x, batch_dims=k, chunk_size=chunk if batch else None)
    close(got, weight * spread(x).cos())
    assert not got.requires_grad


@pytest.mark.parametrize("sizes", [(2, 7), (7, 2)])
@pytest.mark.parametrize("chunk", [None, 1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_network(sizes, chunk, dtype):
    model, x = (
        mlp(*sizes, nn.LayerNorm(8), nn.ReLU(inplace=True)).to(dtype),
        random(5, sizes[0], dtype=dtype),
    )
    with torch.no_grad():
        got = ea.batch_jacobian(model, x, chunk_size=chunk)
    torch.testing.assert_close(got, one_at_a_time(model, x))
    assert x.grad is None and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(("inputs", "outputs", "mode"), [(2, 9, "jvp"), (9, 2, "vjp")])
def test_the_cheap_direction_is_taken(inputs, outputs, mode):
    weight, calls = np.random.default_rng(0).normal(size=(inputs, outputs)), []
    f = ea.external(
        lambda x: x @ weight,
        vjp=lambda g, y, x: calls.append("vjp") or g @ weight.T,
        jvp=lambda d, y, x: calls.append("jvp") or d @ weight,
    )
    close(ea.batch_jacobian(f, random(50, inputs)), np.tile(weight.T, (50, 1, 1)))
    assert calls == ["vjp", mode, mode]  # The probe, and then two columns or rows.


class OnlyBackward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.numpy()))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * np.cos(ctx.saved_tensors[0].numpy()))


class WrongJvp(OnlyBackward):
    jvp = staticmethod(lambda ctx, tangent: 0 * tangent)


SINES = {
    "only backward": OnlyBackward.apply,
    "a jvp of zero": WrongJvp.apply,
    "only vjp": ea.external(np.sin, vjp=lambda g, y, x: g * np.cos(x)),
    "only jvp": ea.external(np.sin, jvp=lambda d, y, x: d * np.cos(x)),
    "estimate": ea.finite_difference(np.sin, batch_dims=1),
    "cpp": lambda x: ea.cpp.mul_constant(x.sin(), 1.0),
    "in place": lambda x: x.sin_(),
}


@pytest.mark.parametrize("name", SINES)
@pytest.mark.parametrize("outputs", [2, 6])
def test_whatever_the_function_supports(name, outputs):
    head, x = mlp(3, outputs), random(4, 3)
    want = one_at_a_time(lambda x: head(x.sin()), x)
    close(ea.batch_jacobian(lambda x: head(SINES[name](x)), x), want, 1e-8)


@pytest.mark.parametrize("name", ["only backward", "only jvp", "in place"])
@pytest.mark.parametrize("outputs", [4, 7])
def test_directions_are_sent_in_blocks(name, outputs, monkeypatch):
    monkeypatch.setattr(batch_jacobian, "BLOCK", 3 * 2 * (5 + outputs))  # Three to a block.
    head, x = mlp(5, outputs), random(2, 5)
    want = one_at_a_time(lambda x: head(x.sin()), x)
    close(ea.batch_jacobian(lambda x: head(SINES[name](x)), x), want)
    assert gradcheck(lambda x: ea.batch_jacobian(head, x, create_graph=True), x)


@pytest.mark.parametrize(
    ("shape", "chunk"), [((2, 3_000_000), None), ((2, 3_000_000), 1), ((2_000_000, 2000), 1)]
)
def test_a_result_that_cannot_fit_is_refused(shape, chunk):
    x = torch.ones(()).expand(shape).requires_grad_()
    with pytest.raises(RuntimeError, match=r"GB, more than this device has.*batch_dims=x\.ndim"):
        ea.batch_jacobian(torch.sin, x, chunk_size=chunk, create_graph=True)


@pytest.mark.parametrize("sizes", [(2, 3), (3, 2)])
@pytest.mark.parametrize("chunk", [None, 2])
def test_the_result_can_be_differentiated(sizes, chunk):
    def jacobians(x, weight):
        return ea.batch_jacobian(
            lambda x: (x @ weight).sin(), x, chunk_size=chunk, create_graph=True
        )

    x, weight = random(3, sizes[0]), random(*sizes)
    assert gradcheck(jacobians, (x, weight))
    assert gradcheck(lambda weight: jacobians(x.detach(), weight), weight)


@pytest.mark.parametrize("outputs", [1, 6])
@pytest.mark.parametrize("chunk", [None, 1, 4])
@pytest.mark.parametrize(
    "mix",
    [
        nn.BatchNorm1d(3).double(),
        lambda x: x - x.mean(0),
        lambda x: x.flip(0),
        lambda x: x.cumsum(0),
        lambda x: x.softmax(0),
        lambda x: x / x.norm(),
    ],
)
def test_samples_that_interact_are_refused(mix, chunk, outputs):
    head = mlp(3, outputs)
    with pytest.raises((RuntimeError, ValueError), match=r"samples interact|more than 1 value"):
        ea.batch_jacobian(lambda x: head(mix(x)), random(8, 3), chunk_size=chunk)


@pytest.mark.parametrize("fn", [lambda x: x - x.mean(0), lambda x: x + x.roll(4, 0)])
def test_interaction_that_the_values_do_not_show(fn):
    with pytest.raises(RuntimeError, match="samples interact"):
        ea.batch_jacobian(fn, torch.zeros(8, 3), chunk_size=1)


@pytest.mark.parametrize("chunk", [None, 2])
def test_where_torchs_quick_ways_fail(chunk):
    centres, x = random(5, 3).detach(), random(4, 3)
    got = ea.batch_jacobian(lambda x: torch.cdist(x, centres), x, chunk_size=chunk)
    close(got, nn.functional.normalize(x[:, None] - centres, dim=-1))

    def force(x):
        return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0]

    close(ea.batch_jacobian(force, x, chunk_size=chunk), 6 * x.diag_embed())


def test_one_weak_link_in_a_large_batch_is_found():
    def fn(x):
        return x.sin() + 1e-3 * x[1000] * (torch.arange(2048) == 77)[:, None]

    with pytest.raises(RuntimeError, match=r"sample \[1000\] is tied"):
        ea.batch_jacobian(fn, torch.randn(2048, 3))


def test_points_that_interact_within_a_ray():
    def fn(x):
        return x - x.mean(1, keepdim=True)

    with pytest.raises(RuntimeError, match="lower batch_dims"):
        ea.batch_jacobian(fn, random(2, 4, 3), batch_dims=2)
    close(ea.batch_jacobian(fn, random(2, 4, 3))[1, :, 0, :, 0], np.eye(4) - 0.25)


def test_cancellation_is_not_taken_for_interaction():
    got = ea.batch_jacobian(
        lambda x: x.softmax(1).sum(1, keepdim=True).expand(-1, 9), torch.randn(16, 4)
    )
    assert got.abs().max() < 1e-6


def test_a_refusal_leaves_the_running_statistics_alone():
    model, x = mlp(3, 2, nn.BatchNorm1d(8)), random(6, 3)
    with pytest.raises(RuntimeError, match="eval mode"):
        ea.batch_jacobian(model, x)
    assert not model[1].running_mean.any()
    close(ea.batch_jacobian(model.eval(), x), one_at_a_time(model, x))


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("fn", [nn.Dropout(), lambda x: x * np.random.default_rng().normal()])
def test_randomness_is_refused(fn, chunk):
    with pytest.raises(RuntimeError, match="fn is random"):
        ea.batch_jacobian(fn, random(6, 9), chunk_size=chunk)


@pytest.mark.parametrize(
    ("fn", "x", "settings", "words"),
    [
        (torch.detach, torch.ones(2, 3), {}, "find_breaks"),
        (ea.external(np.sin), torch.ones(2, 3), {}, "has no vjp"),
        (torch.sqrt, torch.tensor([[1.0], [0.0]]), {}, r"sample \[1\] holds NaN or infinity"),
        (torch.sum, torch.ones(2, 3), {}, "one result a sample"),
        (lambda x: (x, x), torch.ones(2, 3), {}, "output must be a tensor"),
        (torch.sin, torch.ones(2, 3) * 1j, {}, "view_as_real"),
        (torch.sin, torch.ones(2, 3).int(), {}, "real and floating"),
        (torch.sin, torch.ones(2), {"batch_dims": 2}, "0 to 1"),
        (torch.sin, torch.ones(2), {"chunk_size": 0}, "positive integer"),
        (torch.sin, torch.ones(2), {"chunk_size": 1, "batch_dims": 0}, "leaves none"),
    ],
)
def test_bad_input(fn, x, settings, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        ea.batch_jacobian(fn, x, **settings)


@pytest.mark.parametrize("tool", [ea.batch_jacobian, ea.check, ea.find_breaks])
@pytest.mark.parametrize(("fn", "words"), [(3, "must be callable"), (ea.MulConstant, r"\.apply")])
def test_every_tool_says_what_it_takes_as_fn(tool, fn, words):
    with pytest.raises(TypeError, match=words):
        tool(fn, torch.ones(2, 2))


def test_every_tool_takes_a_compiled_module():
    layer, x = nn.Linear(2, 3).double(), random(4, 2)
    compiled = torch.compile(layer, backend="eager")
    close(ea.batch_jacobian(compiled, x)[0], layer.weight)
    assert ea.check(compiled, x).ok and not ea.find_breaks(compiled, x)

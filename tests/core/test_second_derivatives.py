"""Losses on a derivative, `hvp=` and `hvp="estimate"`, against the same formula in plain torch."""

import numpy as np
import pytest
import torch
from helpers import close, leaf, random
from torch.autograd import gradgradcheck
from torch.autograd.functional import hessian
from torch.func import grad, jacfwd, jacrev, vmap

import extautograd as ea

MIX = np.array([[1.0, -2.0, 0.5], [0.3, 0.7, -1.1]])


def wave(x, k):
    return np.sin(k * MIX @ x)


def wave_vjp(g, y, x, k):
    inner = g * np.cos(k * MIX @ x).conj()
    return k.conj() * inner @ MIX, inner @ (MIX @ x).conj()


def wave_jvp(t, y, x, k):
    return np.cos(k * MIX @ x) * (MIX @ (k * t[0] + t[1] * x))


def wave_hvp(t, g, y, x, k):
    inner, change = g * np.cos(k * MIX @ x).conj(), -g * (y * (MIX @ (k * t[0] + t[1] * x))).conj()
    of_x = (k.conj() * change + t[1].conj() * inner) @ MIX
    return of_x, change @ (MIX @ x).conj() + inner @ (MIX @ t[0]).conj()


def truth(x, k):
    return (k * torch.from_numpy(MIX).to(x) @ x).sin()


def with_rules(**changes):
    return ea.external(wave, **{"vjp": wave_vjp, "jvp": wave_jvp, **changes})


FIRST_ONLY = {
    "external": with_rules,
    "vjp alone": lambda: with_rules(jvp=None),
    "finite_difference": lambda: ea.finite_difference(wave),
    "smoothed": lambda: ea.smoothed(wave, width=1e-4),
}
K = torch.tensor(0.7, dtype=torch.float64)


def energy(f, x, w):
    return (w * f(x, K)).tanh().sum()


@pytest.mark.parametrize("name", FIRST_ONLY)
def test_a_force_loss_trains_the_weights_behind_a_wrapper(name):
    def loss(f):
        (force,) = torch.autograd.grad(energy(f, x, w), x, create_graph=True)
        return force.square().sum()

    x, w, f = random(3), random(2), FIRST_ONLY[name]()
    loss(f).backward(inputs=[w])
    close(w.grad, torch.autograd.grad(loss(truth), w)[0], 1e-6)
    with pytest.raises(NotImplementedError, match=r'backward\(inputs=.*hvp=.*hvp="estimate"'):
        loss(f).backward()


def test_and_behind_a_fitted_surrogate():
    x, w = random(3), random(2)
    (force,) = torch.autograd.grad(ea.surrogate(lambda x: MIX @ x)(x) @ w, x, create_graph=True)
    close(torch.autograd.grad(force.sum(), w)[0], MIX.sum(1), 1e-4)


@pytest.mark.parametrize("inner", [jacrev, jacfwd])
@pytest.mark.parametrize("outer", [jacrev, jacfwd, torch.func.hessian, lambda f: jacfwd(jacfwd(f))])
@pytest.mark.parametrize("name", ["external", "finite_difference"])
def test_the_same_under_transforms_and_to_higher_order(name, outer, inner):
    def forces(f):
        return lambda w: vmap(inner(lambda x: energy(f, x, w)))(x)

    x, w = random(2, 3).detach(), random(2)
    close(outer(forces(FIRST_ONLY[name]()))(w), outer(forces(truth))(w), 1e-6)


@pytest.mark.parametrize("name", ["external", "finite_difference"])
def test_a_loss_on_a_jacobian_and_on_a_tangent(name):
    def losses(f):
        def loss(w):
            tangent = torch.func.jvp(lambda x: f(x, K), (x,), (w.cumsum(0),))[1]
            return tangent.square().sum() + jacrev(lambda x: w[:2] * f(x, K))(x).pow(3).sum()

        return grad(loss)(w), jacfwd(loss)(w)

    x, w = random(3).detach(), random(3)
    close(*(torch.stack(losses(f)) for f in (FIRST_ONLY[name](), truth)), 1e-6)


def test_weights_before_the_wrapper_are_refused_and_so_is_a_hidden_third_order():
    x, w, f = random(3), random(2), with_rules()
    (force,) = torch.autograd.grad(energy(f, w[0] * x, w), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        torch.autograd.grad(force.sum(), w)
    (force,) = torch.autograd.grad((w * f(x, K)).sum(), x, create_graph=True)
    (of_w,) = torch.autograd.grad(force.sum(), w, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        torch.autograd.grad(of_w.sum(), x)


def test_many_outputs_need_a_jvp():
    x, w = random(1001), random()
    f = ea.external(np.negative, vjp=lambda g, y, x: -g)
    (force,) = torch.autograd.grad(w * f(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"1,001 output numbers.*Give external a jvp="):
        torch.autograd.grad(force.sum(), w)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("jvp", [wave_jvp, None])
@pytest.mark.parametrize("hvp", [wave_hvp, "estimate"])
def test_gradgradcheck(hvp, jvp, dtype):
    inputs = random(3, dtype=dtype) / 2, random(dtype=dtype) / 2
    assert gradgradcheck(with_rules(hvp=hvp, jvp=jvp), inputs, check_fwd_over_rev=bool(jvp))


@pytest.mark.parametrize("modes", [(jacrev, jacrev), (jacfwd, jacrev), (jacrev, jacfwd)])
@pytest.mark.parametrize("argnums", [(0, 0), (0, 1), (1, 0), ((0, 1), (0, 1))])
@pytest.mark.parametrize(("hvp", "tolerance"), [(wave_hvp, 1e-12), ("estimate", 1e-6)])
def test_hessians_under_vmap(hvp, tolerance, argnums, modes):
    def second(f):
        return vmap(modes[0](modes[1](lambda x, k: f(x, k).exp(), argnums[1]), argnums[0]))(x, k)

    x, k = random(2, 3), random(2)
    got, want = second(with_rules(hvp=hvp)), second(truth)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=10 * tolerance)


@pytest.mark.parametrize(
    "higher",
    [
        lambda f: jacfwd(jacfwd(jacfwd(f))),
        lambda f: jacrev(jacrev(jacrev(f))),
        lambda f: jacfwd(jacfwd(jacrev(f))),
    ],
)
def test_what_hvp_cannot_give_raises(higher):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        higher(lambda x: with_rules(hvp=wave_hvp)(x, K))(random(3))


def estimated(fn, slope):
    return ea.external(fn, vjp=lambda g, y, x: g * slope(x), hvp="estimate")


@pytest.mark.parametrize(
    ("fn", "slope", "x", "want"),
    [
        (np.log, np.reciprocal, 1e-6, -1e12),
        (np.sqrt, lambda x: 0.5 / np.sqrt(x), 1e-4, -0.25e6),
        (np.exp, np.exp, 1e-20, 1),
        (np.square, lambda x: 2 * x, 1e12, 2),
        (np.sin, np.cos, 1e5, -np.sin(1e5)),
        (np.sin, np.cos, 0.0, 0),
        (np.abs, np.sign, 1e-4, 0),
        (np.tanh, lambda x: 1 - np.tanh(1e6 * x) ** 2, 1e-6, -2e6 * np.tanh(1) / np.cosh(1) ** 2),
        (np.exp, lambda x: np.exp(np.float32(x)), 1.0, np.e),
    ],
)
def test_the_estimate_finds_its_step(fn, slope, x, want):
    close(hessian(estimated(fn, slope), leaf(x)), want, 1e-3)


def test_the_estimate_for_a_float32_tensor():
    close(hessian(estimated(np.exp, np.exp), leaf(1.0, torch.float32)), np.e, 1e-6)


@pytest.mark.parametrize(
    ("slope", "x"),
    [(np.sign, 0.0), (np.abs, 0.0), (lambda x: np.round(np.exp(x), 3), 1.0), (np.exp, None)],
)
def test_a_doubtful_estimate_warns(slope, x):
    rng = np.random.default_rng(0)
    f = estimated(np.exp, slope if x is not None else lambda x: slope(x) + rng.normal() / 100)
    with pytest.warns(ea.EstimateWarning, match="noisy, or has a kink"):
        hessian(f, leaf(x or 0.0))


def test_an_estimate_at_the_edge_of_the_domain_raises():
    with pytest.raises(RuntimeError, match="fails beside this point"):
        hessian(estimated(np.exp, np.sqrt), leaf(0.0))


def test_a_bad_hvp_is_named():
    with pytest.raises(ValueError, match='a function or "estimate"'):
        with_rules(hvp="auto")
    with pytest.raises(ValueError, match=r"The hvp of wave returned shape \(\) .* argument 0"):
        hessian(lambda x: with_rules(hvp=lambda *args: (0.0, 0.0))(x, K).sum(), random(3))


@pytest.mark.parametrize("hvp", [wave_hvp, "estimate"])
def test_a_loss_on_a_second_derivative_trains_later_weights(hvp):
    def loss(f):
        (slope,) = torch.autograd.grad(energy(f, x, w), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope[0], x, create_graph=True)
        return bend.square().sum()

    x, w, f = random(3), random(2), with_rules(hvp=hvp)
    loss(f).backward(inputs=[w])
    close(w.grad, torch.autograd.grad(loss(truth), w)[0], 1e-5)
    with pytest.raises(NotImplementedError, match="gradient of wave has no second derivative"):
        loss(f).backward()

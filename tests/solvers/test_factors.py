"""The factors of dr/du: shared by threads, too large to fit, and cheap where they are diagonal."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import close, gradient, leaf, random
from problems import cube

import extautograd as ea
from extautograd.solvers import linear


def test_threads_share_one_factorisation():
    a, b, weights = random(60, 60).detach(), random(60), random(400, 60).detach()
    u = ea.implicit(lambda b: np.linalg.solve(a.numpy(), b), lambda u, b: a @ u - b)(b)
    with ThreadPoolExecutor(4) as pool:
        rows = pool.map(lambda w: torch.autograd.grad(u, b, w, retain_graph=True)[0], weights)
        close(torch.stack(list(rows)), torch.linalg.solve(a.T, weights.T).T, 1e-8)


def test_factors_that_do_not_fit_are_not_called_singular(monkeypatch):
    def no_memory(*args, **options):
        raise RuntimeError("SUPERLU_MALLOC fails for buf in intCalloc()")

    monkeypatch.setattr(linear.linalg, "splu", no_memory)
    with pytest.raises(MemoryError, match=r"do not fit.*linear_solver="):
        gradient(ea.implicit(np.cbrt, cube), leaf(np.linspace(1, 2, 50)))


def test_superlu_is_freed_by_the_thread_that_made_it(monkeypatch):
    class Factors:
        def __init__(self, *args, **options):
            self.real = splu(*args, **options)
            made.append(weakref.ref(self))

        def __getattr__(self, name):
            return getattr(self.real, name)

    made, splu = [], linear.linalg.splu
    monkeypatch.setattr(linear.linalg, "splu", Factors)
    x = leaf(np.linspace(1, 2, 50))
    u = ea.implicit(np.cbrt, cube)(x)
    close(torch.autograd.grad(u.sum(), x, retain_graph=True)[0], x ** (-2 / 3) / 3)
    assert [factors() for factors in made] == [None]


@pytest.mark.parametrize("size", [500, 2000, 2001])
def test_elementwise_unknowns_take_few_products(size):
    def residual(u, x):
        if u.requires_grad:
            u.register_hook(products.append)
        return cube(u, x)

    products, x = [], leaf(np.linspace(1, 2, size))
    close(gradient(ea.implicit(np.cbrt, residual), x), x ** (-2 / 3) / 3)
    assert 0 < len(products) < 50

"""`implicit` with several unknowns, and with modules, against the same result in plain torch."""

import numpy as np
import pytest
import torch
from helpers import close, random
from torch.autograd import gradcheck, gradgradcheck

import extautograd as ea


def project(x):
    """The nearest point whose elements sum to 1, and that constraint's multiplier."""
    multiplier = (x.sum() - 1) / len(x)
    return x - multiplier, multiplier


def optimality(point, multiplier, x):
    return point - x + multiplier, point.sum() - 1


def test_a_tuple_of_unknowns():
    f, x = ea.implicit(project, lambda u, x: optimality(*u, x)), random(4)
    for got, expected in zip(f(x), project(x), strict=True):
        close(got, expected)
    assert gradcheck(f, x, check_forward_ad=True)
    assert gradgradcheck(f, x)


def test_a_status_passes_through_a_dict_of_unknowns():
    def solver(x):
        point, multiplier = project(x)
        return {"point": point, "status": "solved", "steps": 3, "multiplier": multiplier}

    f = ea.implicit(solver, lambda u, x: optimality(u["point"], u["multiplier"], x))
    x = random(4)
    assert (f(x)["status"], f(x)["steps"]) == ("solved", 3)
    close(torch.func.jacrev(lambda x: f(x)["point"])(x), np.eye(4) - 1 / 4)


class Equilibrium(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3, dtype=torch.float64)
        self.layer.weight.data /= 2

    def forward(self, u, x):
        return self.layer(u).tanh() + x - u

    def iterate(self, x):
        u = x = torch.as_tensor(x)
        for _ in range(200):
            u = u + self(u, x)
        return u


@pytest.mark.parametrize("role", ["residual", "argument"])
def test_the_parameters_of_a_module_get_gradients(role):
    module, x = Equilibrium(), random(3)
    if role == "residual":
        u = ea.implicit(lambda x: module.iterate(x).detach().numpy(), module)(x)
    else:
        f = ea.implicit(lambda x, m: m.iterate(x).detach().numpy(), lambda u, x, m: m(u, x))
        u = f(x, module)
    inputs = x, *module.parameters()
    truth = torch.autograd.grad(module.iterate(x).square().sum(), inputs)
    for got, expected in zip(torch.autograd.grad(u.square().sum(), inputs), truth, strict=True):
        close(got, expected, 1e-9)

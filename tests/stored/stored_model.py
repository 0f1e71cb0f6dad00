"""The user's module that the stored pickles refer to. Its names must not change."""

import numpy as np
import torch

import extautograd as ea

C_SINE = """
#include <math.h>
void sine(int n, const double *x, double *y) { for (int i = 0; i < n; i++) y[i] = sin(x[i]); }
"""


def sine(x):
    return np.sin(x)


def sine_rule(direction, output, x):
    return direction * np.cos(x)


def sine_hvp(tangent, grad, output, x):
    return -tangent * grad * output


def sine_and_cosine(x):
    return np.sin(x), np.cos(x)


def state_rule(grad, output, x, state):
    return grad * state


def residual(u, x):
    return u - x.sin()


def rounded_wave(x):
    return np.round(255 * np.sin(3 * x)) / 255


@ea.finite_difference(bounds=(0, 1))
def decorated(x):
    return np.sin(x)


def cut(x):
    return x.detach() * x


def no_jvp(x):
    return ea.external(sine, vjp=sine_rule)(x)


class Layer(torch.nn.Module):
    """A wrapper of the module's own method, so that each refers to the other."""

    def __init__(self):
        super().__init__()
        self.wrapped = ea.finite_difference(self.simulate, step=1e-5)

    def simulate(self, x):
        return np.sin(x)

    def forward(self, x):
        return self.wrapped(x)

"""C through ctypes."""

import ctypes
from collections.abc import Callable

import numpy as np

from extautograd.boundary import to_array
from extautograd.compiled.c import compile_c
from extautograd.compiled.pointers import row_pointers
from extautograd.course.exercises import Todo
from extautograd.course.hints import IGNORED, Wrong, draw, expect


def features(answer: str) -> None:
    if "TODO" in answer:  # C cannot raise, so its stub is marked instead.
        raise Todo
    m, n = 6, 4
    # Square tables, larger than needed: swapped indices then earn a hint, and do not crash.
    params, grad_out = to_array(draw(8, 8)), to_array(draw(8, 8))
    unset = 1000.0
    grad_features = np.full((8, 8), unset)
    routine = compile_c(answer).features_backward
    routine.argtypes = [ctypes.c_int, ctypes.c_int, *[row_pointers(np.float64)] * 3]
    routine.restype = None
    routine(m, n, grad_out, params, grad_features)
    want = (grad_out[:m, :1] * params[:m, :n]).T
    if np.all(grad_features[:m, :n] != unset) and np.all(grad_features[:n, n:m] == unset):
        raise Wrong("The table is filled as m x n. Like features, it is n x m: index it [j][i].")
    if np.count_nonzero(grad_features != unset) > m * n:
        raise Wrong("It writes outside the n x m table. Look at the limits of the loops.")
    mistakes = {
        IGNORED: params[:m, :n].T,
        "The table does not start as zeros. Assign with =, not +=.": want + unset,
        "grad_out is m x 1, so row i's entry is grad_out[i][0].": (grad_out * params)[:m, :n].T,
    }
    expect("grad_features", grad_features[:n, :m], want, mistakes)


def running_sum(answer: Callable[..., np.ndarray]) -> None:
    x, grad = to_array(draw(3, 5)), to_array(draw(3, 5))
    adds_up = np.triu(np.ones((5, 5)))  # y = x @ adds_up
    mistakes = {
        "That sums the wrong way: x[j] reaches the outputs from j onwards.": grad @ adds_up,
        "The sums are right, but in reverse order. Flip them back.": (grad @ adds_up.T)[:, ::-1],
        "That sums down the columns. The rows run along axis 1.": grad[::-1].cumsum(0)[::-1],
        "That sums down the columns, and the wrong way. Use axis 1.": grad.cumsum(0),
        IGNORED: np.ones_like(x) @ adds_up.T,
    }
    got = answer(grad.copy(), x @ adds_up, x)
    if isinstance(got, tuple) and len(got) == 1:  # external takes this form too.
        (got,) = got
    expect("The result", got, grad @ adds_up.T, mistakes)

"""Exact derivatives of C source, from a tape.

The source is built twice. The plain build gives the values, and the taped build (taped_build.py)
runs once for each derivative. Both run in another process (worker.py). tape_check.py tests whether
the slopes are the function's.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from extautograd.compiled.c import build_c
from extautograd.compiled.cache import Source, as_file, source_file, split_flags
from extautograd.compiled.compile_error import RoutineError
from extautograd.compiled.tape_check import find_fault
from extautograd.compiled.taped_build import NO_FUSING, build_taped
from extautograd.compiled.worker import PLAIN, PROBE, REPEATED, SIZES_ADVICE, TAPED, Run, Worker
from extautograd.core.external import external
from extautograd.core.stored import Stored

# The full test comes again after this many rows for each point that it took, so it adds about 3%.
ROWS_PER_PROBE = 30
WALKED_ROWS = 4  # Of a batch, that then get the test for stairs.
_WAYS_OUT = (
    "Use implicit if it solves an equation, finite_difference around it for an estimate, or "
    "strict=False to accept the slope of the branch taken."
)


def differentiate_c(
    source: Source,
    name: str,
    *,
    outputs: int,
    flags: str | Iterable[Source] = (),
    strict: bool = True,
    hvp: Literal["estimate"] | None = None,
) -> Callable[..., Tensor]:
    """A function from `(..., n)` to `(..., outputs)` with exact derivatives, from C source.

    `source` is text or a path that defines `void name(int n, const double *x, double *y)`, and `y`
    starts as zeros. In `f(x, *integers)`, each becomes a further `int` or `const int *` after `y`.
    `flags` are as for `compile_c`, and may name more .c files. Supports reverse and forward mode,
    and vmap. A second derivative raises, unless `hvp="estimate"`. So does a branch whose slope is
    not the function's, as in bisection, unless `strict=False`.

    >>> import torch
    >>> source = "void f(int n, const double *x, double *y) { y[0] = x[0] * x[0] * x[1]; }"
    >>> f = differentiate_c(source, "f", outputs=1)
    >>> torch.func.jacrev(f)(torch.tensor([3.0, 5.0]))
    tensor([[30.,  9.]])
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError(f"name must be that of a C function, not {name!r}.")
    if isinstance(outputs, bool) or not isinstance(outputs, int | np.integer) or outputs < 1:
        raise ValueError(f"outputs must be the length of y, 1 or more, not {outputs!r}.")
    source = os.fspath(source_file(source, "C") or source)
    routine = CRoutine(source, name, int(outputs), split_flags(flags), bool(strict))
    return external(routine, vjp=routine.vjp, jvp=routine.jvp, hvp=hvp)


class CRoutine(Stored, kind="C routine"):
    """Both builds of a routine, on arrays. A pickle holds the arguments, and builds again."""

    def __init__(
        self, source: str, name: str, outputs: int, flags: list[str], strict: bool = True
    ) -> None:
        self._arguments = {"source": source, "name": name, "outputs": outputs, "flags": flags}
        self.__name__, self.outputs, self.strict = name, outputs, strict
        plain = build_c(source, [NO_FUSING, *flags])
        others = [Path(flag).absolute() for flag in flags if flag.endswith((".c", ".C"))]
        worker, taped = build_taped([as_file(source, "C"), *others], name, flags)
        self._start = partial(Worker, [worker, plain, taped], name, outputs)
        self._idle = [self._start()]
        self._was_refused = False

    def _to_dict(self) -> dict[str, Any]:
        return self._arguments | {"strict": self.strict}

    def _from_dict(self, fields: dict[str, Any]) -> None:
        CRoutine.__init__(self, **fields)

    def __call__(self, x: np.ndarray, *integers: Any) -> np.ndarray:
        if not isinstance(x, np.ndarray) or x.ndim == 0 or np.iscomplexobj(x):
            got = f"{x.dtype} of shape {x.shape}" if isinstance(x, np.ndarray) else type(x).__name__
            raise TypeError(f"{self.__name__} takes a real tensor of shape (..., n), not {got}.")
        with self._worker() as worker:
            return worker.run(PLAIN, integers, _rows(x)).y.reshape(*x.shape[:-1], self.outputs)

    def vjp(self, grad_y: np.ndarray, y: np.ndarray, x: np.ndarray, *integers: Any) -> Any:
        run = self._derivative(_rows(x), _rows(y), integers, grad_y=_rows(grad_y))
        return run.grad_x.reshape(x.shape), *[None] * len(integers)

    def jvp(self, tangent: Any, y: np.ndarray, x: np.ndarray, *integers: Any) -> np.ndarray:
        dx = tangent[0] if integers else tangent
        return self._derivative(_rows(x), _rows(y), integers, dx=_rows(dx)).dy.reshape(y.shape)

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        """One that no other thread has. After any error or interrupt, it is not used again."""
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._start()
        if worker.process.poll() is not None:  # It was killed, or Python has forked.
            worker = self._start()
        try:
            yield worker
        except BaseException:
            worker.close()
            raise
        self._idle.append(worker)

    @np.errstate(over="ignore")
    def _derivative(self, x: np.ndarray, y: np.ndarray, integers: Any, **vector: np.ndarray) -> Run:
        """A run with `dx` or `grad_y`, whichever is given, that has passed its checks."""
        with self._worker() as worker:
            run = worker.run(TAPED, integers, x, **vector)
            worker.rows_until_test -= len(x)
            is_due = self._was_refused or worker.rows_until_test < 0
            # Compare with plain C if y differs beyond its dtype, and now and again for kept state.
            if is_due or not ((y == run.y) | (y == run.y.astype(np.float32))).all():
                self._require_same_values(run, worker, integers, x)
            has_nan = np.isnan(run.dy).any() or np.isnan(run.grad_x).any()
            if has_nan and np.isfinite(*vector.values()).all() and not np.isnan(x).any():
                raise RoutineError(
                    f"{self.__name__} has no derivative at this input: a step in it gives NaN, or "
                    "has infinite slopes that cancel, as sqrt does at 0.",
                    "Keep the input away from there.",
                )
            tested = run.has_new_branch | run.has_tie | is_due
            if self.strict and x.size and tested.any():
                walked = run.has_new_branch  # The rows that are also tested for stairs.
                walked[:: math.ceil(len(x) / WALKED_ROWS)] |= is_due
                worker.probes, probe = 0, partial(worker.run, PROBE, integers)
                if fault := find_fault(probe, x[tested], walked[tested]):
                    self._was_refused = True
                    raise RoutineError(f"The tape of {self.__name__} is wrong. {fault}", _WAYS_OUT)
            if is_due:
                worker.rows_until_test = ROWS_PER_PROBE * max(worker.probes, len(x))
            return run

    def _require_same_values(self, run: Run, worker: Worker, integers: Any, x: np.ndarray) -> None:
        plain = worker.run(REPEATED, integers, x).y
        # The builds round alike, unless flags such as -ffast-math reorder sums.
        tolerance = np.sqrt(run.epsilon)[:, None]
        if np.isclose(run.y, plain, tolerance, 0, equal_nan=True).all():
            return
        # An output that is near zero by cancellation is judged by how much it can change.
        change = np.nan_to_num(abs(worker.run(TAPED, integers, x, dx=x).dy), posinf=0)
        for at in np.argwhere(~np.isclose(run.y, plain, tolerance, tolerance * change, True)):
            raise RoutineError(
                f"{self.__name__} gives y[{at[1]}] = {plain[*at]:.17g}, but {run.y[*at]:.17g} on "
                "the tape. Either C++ takes two calls in one expression in another order, as with "
                "random draws, or the routine keeps state, or it relies on the bytes of a double "
                "(24 on the tape) or on long double.",
                "Give each call with a side effect its own statement, and keep no state between "
                f"calls. {SIZES_ADVICE}",
            )


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1]).astype(float, copy=False)

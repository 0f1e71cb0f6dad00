"""Calls of `fn`, here or on an executor.

A call that raises gives its exception as its outcome, since a probe may fail without harm. So an
exception that is raised here is always the executor's own.
"""

import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from extautograd.core.structure import BARE, Form
from extautograd.core.wrapping import ArrayFunction, output_arrays


class Result(NamedTuple):
    """What one call returned."""

    outputs: list[np.ndarray]  # Copies, in the dtypes that `fn` gave them.
    form: Form  # How `fn` arranged them.


def attempt(fn: ArrayFunction, name: str, like: Any, args: Iterable[Any]) -> Any:
    """The fields of a `Result`, or an exception. A probe must be `like` the call at the input."""
    try:
        result = fn(*args)
        if type(result) is np.float64 and like == (BARE.paths, [()], [False]):
            return [result], BARE  # A cheap function most often returns this, and needs no copy.
        outputs, form = output_arrays(result, name)
        if like and like != (form.paths, [y.shape for y in outputs], _complex(outputs, like[2])):
            raise ValueError(
                f"{name} returned other keys or shapes at a probe than at the input, or complex "
                "numbers at a probe and real ones at the input, so they cannot be subtracted. "
                "Return the same type and the same shapes everywhere."
            )
        return [y.copy() for y in outputs], form  # fn may fill the same buffer again.
    except Exception as error:
        return error


def _complex(outputs: list[np.ndarray], were: list[bool]) -> list[bool]:
    return [was or y.dtype.kind == "c" for y, was in zip(outputs, were, strict=False)]


def run_all(
    run: Callable[[Any], Any], calls: Iterable[Any], executor: Executor | None, in_flight: int
) -> Generator[Any, None, None]:
    """`run(args)` for each of `calls`, in order. Closing this cancels the rest."""
    if executor is None:
        yield from map(run, calls)
        return
    pending: deque[Future[Any]] = deque()
    try:
        for args in calls:
            if len(pending) == in_flight:
                yield pending.popleft().result()
            pending.append(executor.submit(_Task(run, args)))
        while pending:
            yield pending.popleft().result()
    except Exception as error:
        message = (
            f"The executor could not run fn ({type(error).__name__}: {error}). If a worker died, "
            "fn may have crashed or run out of memory: mend that, and set .executor to a new one. "
            "A ctypes library, an open file or a lock cannot be pickled for a worker: load it "
            "inside fn, or define fn in a module that does."
        )
        if isinstance(executor, ProcessPoolExecutor):
            message += " Nor can this pool send a lambda or a notebook's function. loky's can."
        raise RuntimeError(message) from error
    finally:
        for future in reversed(pending):
            future.cancel()


class _Task:
    """One call for a worker. Dask would print a dataclass's arrays to name it."""

    def __init__(self, run: Callable[[Any], Any], args: Any) -> None:
        self.run, self.args, self.sender = run, args, os.getpid()
        # Probes may leave the domain on purpose, so their sender turns NumPy's warnings off.
        self.ignored: dict[str, Any] = {k: v for k, v in np.geterr().items() if v == "ignore"}

    def __call__(self) -> Any:
        with np.errstate(**self.ignored):
            outcome = self.run(self.args)
        if isinstance(outcome, Exception) and os.getpid() != self.sender:
            try:  # An exception that cannot be unpickled would break the whole pool.
                pickle.loads(pickle.dumps(outcome))
            except Exception:
                return RuntimeError(f"{type(outcome).__name__}: {outcome}")
        return outcome

    def __dask_tokenize__(self) -> str:
        """Dask would hash the call, slowly, and run equal ones once, which would hide noise."""
        return uuid.uuid4().hex

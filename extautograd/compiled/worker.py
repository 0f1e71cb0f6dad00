"""The process that runs a routine, so that a crash or a stray write cannot reach Python.

detail/worker.cpp is the other end, and describes the messages.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from extautograd.compiled.compile_error import RoutineError

# Plain values; the same with printing muted; the tape at the user's input; and the tape anywhere
# else, where a failure gives NaN.
PLAIN, REPEATED, TAPED, PROBE = range(4)
DEFAULT_LIMIT_MB = 1024
_REFUSED = 78  # The worker's exit status once it has printed a cause and advice, a line each.
_START = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1]).serve(*map(os.fsencode, sys.argv[2:]))"
SIZES_ADVICE = (
    "Write each size as sizeof(double), read no double's bytes as a union or fread does, and cast "
    "each constant for a variadic function: `(double)2.0`."
)


class Run(NamedTuple):
    """What the routine gave. Each field has a row for each point."""

    has_new_branch: np.ndarray
    has_tie: np.ndarray
    epsilon: np.ndarray  # Of the narrowest floating type that it used.
    y: np.ndarray
    dy: np.ndarray
    grad_x: np.ndarray


class Worker:
    """One process, for one thread at a time. It ends when this object is dropped."""

    def __init__(self, libraries: Sequence[Any], name: str, outputs: int) -> None:
        self.name, self.outputs = name, outputs
        self.probes = self.rows_until_test = 0
        self._stderr = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(None)
            self._stream, command = ours.makefile("rwb"), [sys.executable, "-IS", "-c", _START]
            # In a session of its own, so that Ctrl-C reaches Python alone.
            self.process = subprocess.Popen(
                [*command, *libraries, name],
                stdin=theirs.fileno(),
                stderr=self._stderr,
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _close, self.process, self._stream, self._stderr)
        if not (line := self._stream.readline()):
            raise self._failure(PLAIN)
        self._parameters = line.decode().strip()  # Those after y, as in ", int, int *".

    def run(self, mode: int, integers: Any, x: np.ndarray, **vector: np.ndarray) -> Run:
        """At each row of `x`: the values, and `J dx` or `J^T grad_y` if that vector is given."""
        (rows, n), m = x.shape, self.outputs
        limit = os.environ.get("EXTAUTOGRAD_TAPE_MB") or str(DEFAULT_LIMIT_MB)
        if not limit.isdecimal():
            raise ValueError(f"EXTAUTOGRAD_TAPE_MB must be a whole number, not {limit!r}.")
        has_dx, has_grad_y = "dx" in vector, "grad_y" in vector
        request = np.array([mode, rows, n, m, has_dx, has_grad_y, min(int(limit), 2**20)], np.int64)
        for part in request, *self._packed(integers), x, *vector.values():
            self._stream.write(part.tobytes())
        self._stream.flush()
        self.probes += rows * (mode == PROBE)
        end_of_dy = 3 + m + m * has_dx
        reply = np.empty((rows, end_of_dy + n * has_grad_y))
        if rows and self._stream.readinto(reply.data) < reply.nbytes:
            raise self._failure(mode)
        if printed := self._printed():
            print(printed, end="", file=sys.stderr)
        y, dy, grad_x = reply[:, 3 : 3 + m], reply[:, 3 + m : end_of_dy], reply[:, end_of_dy:]
        return Run(reply[:, 0] == 1, reply[:, 1] == 1, reply[:, 2], y, dy, grad_x)

    def _packed(self, integers: Sequence[Any]) -> list[np.ndarray]:
        """Each argument's length and entries, as C's ints."""
        arrays = [np.asarray(value) for value in integers]
        given = "".join(", int *" if array.ndim else ", int" for array in arrays)
        if given != self._parameters:
            raise TypeError(f"{self.name} takes (x{self._parameters}), and got (x{given}).")
        for array in arrays:
            if array.size and (array.dtype.kind not in "biu" or (array != np.intc(array)).any()):
                raise TypeError(f"After x, {self.name} takes integers of 32 bits, not {array!r}.")
        return [np.append(array.size, array).astype(np.intc) for array in arrays]

    def _printed(self) -> str:
        self._stderr.seek(0)
        if text := self._stderr.read():
            self._stderr.truncate(0)
        return text.decode(errors="replace")

    def _failure(self, mode: int) -> RoutineError:
        status, lines = self.process.wait(), ["", *self._printed().splitlines()]
        if status == _REFUSED:
            return RoutineError(f"{self.name} {lines[-2]}", lines[-1])
        how = signal.strsignal(-status) if status < 0 else f"exit({status})"
        if mode == TAPED:
            cause = f"{self.name} works as plain C, but stops with `{how}` on the tape"
            return RoutineError(f"{cause}, where a double has 24 bytes.", SIZES_ADVICE)
        assertion = re.search(r"Assertion `(.*)' failed", lines[-1])
        cause = f"{self.name} stops at `{assertion[1] if assertion else how}`. {lines[-1]}"
        return RoutineError(cause.strip(), "Mend the input or the C.")


def _close(process: subprocess.Popen[bytes], *files: Any) -> None:
    process.kill()  # In a fork of Python, whose child it is not, this does nothing.
    process.wait()
    for file in files:
        file.close()

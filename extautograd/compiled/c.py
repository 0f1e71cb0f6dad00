"""C source to a loaded library."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from extautograd.compiled.cache import LINK_ADVICE, Source, build, split_flags


def compile_c(source: Source, *, flags: str | Iterable[Source] = ()) -> ctypes.CDLL:
    """Compile C text, or the file at a path, and load it.

    `flags` go to the compiler, such as `["-llapack"]`. Builds are cached by content: after an
    edit to the source or a header, call this again to get the new code, with no restart.

    >>> import ctypes
    >>> twice = compile_c("double twice(double x) { return 2 * x; }").twice
    >>> twice.argtypes, twice.restype = [ctypes.c_double], ctypes.c_double
    >>> twice(21)
    42.0
    """
    return load(build_c(source, split_flags(flags)))


def build_c(source: Source, flags: list[str]) -> Path:
    # Older compilers assume that an undeclared function returns int, and the result is garbage.
    return build(source, "C", ["-Werror=implicit-function-declaration", *flags, "-lm"])


def load(library: Path) -> ctypes.CDLL:
    try:
        with keeping_subnormals():
            return ctypes.CDLL(str(library))
    except OSError as error:
        raise RuntimeError(
            f"The code compiled, but does not load: {error}\n{LINK_ADVICE}"
        ) from error


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Loading code that was built with -ffast-math may set the processor to flush them to zero."""
    had_them = sys.float_info.min / 2 > 0
    yield
    if had_them:
        torch.set_flush_denormal(False)

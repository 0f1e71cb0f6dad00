"""The one build cache, for C and C++.

A library's file name is a hash of all that went into it. So a file is never stale, and edited
code gets a new path, which matters because the loader would hand back the old code for a path that
it has already opened. Beside each library lies its checksum: loading a damaged one would kill the
process, so it is built again instead.
"""

import hashlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import torch

from extautograd.compiled.compiler import Compiler, find_compiler
from extautograd.core.torch_private import uncompiled

Source = str | os.PathLike[str]

LINK_ADVICE = (
    "Define each function that it declares. If one is in another library, name that in flags, "
    'such as ["-llapack"], with "-Wl,-rpath,FOLDER" if it lies elsewhere.'
)

_SUFFIX = {"C": ".c", "C++": ".cpp"}
_SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
_FORTRAN = (".f", ".for", ".ftn", ".f77", ".f90", ".f95", ".f03", ".f08")
_SHARED = ["-shared", "-fPIC", "-O2"]
if sys.platform == "linux":
    # Or a library's call to its own `step` or `gamma` would reach the C library's.
    _SHARED += ["-Wl,-Bsymbolic"]
elif sys.platform == "darwin":
    # As on Linux, leave missing symbols to the loader, which finds Python's and torch's.
    _SHARED += ["-undefined", "dynamic_lookup"]


@uncompiled
def build(source: Source, language: str, flags: Sequence[str]) -> Path:
    """The path of a shared library built from `source`, text or a file. Compiles only if needed."""
    file = as_file(source, language)
    _refuse_fortran([str(file), *flags])
    compiler = find_compiler(language)
    label = file.name
    if not source_file(source, language):
        label, flags = f"{language} source", [*flags, "-iquote", "."]  # Text has no folder.
    arguments = list(_SHARED)
    for argument in str(file), *flags:  # A compiler would take LEN.C for C++.
        is_c = language == "C" and argument.endswith(".C")
        arguments += ["-xc", argument, "-xnone"] if is_c else [argument]
    variables = [os.environ.get(name) for name in _SEARCH_VARIABLES]
    versions = torch.__version__, torch.version.git_version, torch.__file__, sys.version
    with _folder(compiler, arguments, variables, versions) as folder:
        if library := _built(folder):
            return library
        import fcntl  # Not at the top, so that Windows can import the parts that compile nothing.

        # The system releases this lock when its holder dies, so a killed build blocks nobody.
        with open(folder / "lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say(f"waiting for another process that is compiling {label}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            return _built(folder) or _compile(compiler, arguments, folder, label)


def as_file(source: Source, language: str) -> Path:
    """The file that `source` names, or else one in the cache that holds its text."""
    if file := source_file(source, language):
        return file
    with _folder(source) as folder:
        file, text = folder / f"source{_SUFFIX[language]}", str(source).encode()
        if not file.is_file() or file.read_bytes() != text:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
                partial.write(text)
            os.replace(partial.name, file)
        return file


@contextmanager
def _folder(*key: object) -> Iterator[Path]:
    root = os.environ.get("EXTAUTOGRAD_CACHE") or platformdirs.user_cache_dir("extautograd")
    folder = Path(os.path.expanduser(root)).absolute() / _digest(*key)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise RuntimeError(
            f"The build cache {root} cannot be written or locked ({error}). Set EXTAUTOGRAD_CACHE "
            "to a folder of your own on a local disk, since network disks often have no locks."
        ) from error


def split_flags(flags: str | Iterable[Source]) -> list[str]:
    """A user's `flags=` as a list of arguments."""
    split = shlex.split(flags) if isinstance(flags, str) else [os.fspath(f) for f in flags or ()]
    if listing := [flag for flag in split if flag.startswith(("-M", "-Wp,-M"))]:
        raise ValueError(f"Leave out {listing[0]}: it would hide the headers from the build cache.")
    return split


def _compile(compiler: Compiler, arguments: list[str], folder: Path, label: str) -> Path:
    for leftover in folder.glob("partial-*"):  # From a build that was killed.
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder) as scratch:
        _say(f"compiling {label}; the result will be cached")
        inputs = _inputs(compiler, arguments)
        library = _library(folder, inputs)
        if not _is_whole(library):
            warnings = compiler.run([*arguments, "-o", f"{scratch}/library"]).stderr
            print(warnings, end="", file=sys.stderr)
            if library != _library(folder, inputs):
                raise RuntimeError(f"{label} or a header changed while it compiled. Try again.")
            library.with_suffix(".log").write_text(warnings, encoding="utf-8")
            library.with_suffix(".sha256").write_bytes(_checksum(f"{scratch}/library"))
            os.replace(f"{scratch}/library", library)  # Whole or not at all.
        Path(scratch, "inputs").write_text(json.dumps(inputs))
        os.replace(f"{scratch}/inputs", folder / "inputs.json")
    return library


def _built(folder: Path) -> Path | None:
    """The library for the files as they are now, if there is one. Runs no compiler."""
    try:
        library = _library(folder, json.loads((folder / "inputs.json").read_text()))
    except (OSError, ValueError, TypeError):  # The list is missing, damaged or out of date.
        return None
    return library if _is_whole(library) else None


def _is_whole(library: Path) -> bool:
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False


def _inputs(compiler: Compiler, arguments: list[str]) -> list[str]:
    """The files whose content decides the result: sources, headers, objects and archives."""
    # The recipe's torch build stands for its thousands of headers.
    own = str(Path(torch.__file__).parent) + os.sep
    read = [path for path in compiler.files_read(arguments) if not path.startswith(own)]
    folders = [argument[2:] for argument in arguments if argument.startswith("-L")]
    folders += [argument for argument in arguments if os.path.isdir(argument)]  # As in "-L", dir.
    names = [argument[2:] for argument in arguments if argument.startswith("-l")]
    archives = [f"{folder}/lib{name}.a" for folder in folders for name in names]
    return sorted({*read, *filter(os.path.isfile, [*arguments, *archives])})


def _library(folder: Path, inputs: list[str]) -> Path:
    return folder / f"{_digest(inputs, [_checksum(path) for path in inputs])}.so"


def _checksum(path: Source) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest().encode()


def source_file(source: Source, language: str) -> Path | None:
    """The file that `source` names, or None if it is the code itself."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be {language} text or a path, not {type(source).__name__}.")
    if isinstance(source, str) and not os.path.isfile(source) and set(source) & set("\n;{#"):
        return None
    path = Path(os.path.expanduser(source)).absolute()
    if path.suffix in (".so", ".dylib", ".dll"):
        raise ValueError(f"{path.name} is already compiled. Load it with ctypes.CDLL(path).")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give {language} text, or a file's path.")
    return path


def _refuse_fortran(arguments: list[str]) -> None:
    for name in arguments:
        if name.lower().endswith(_FORTRAN) and os.path.isfile(name):
            raise ValueError(
                f"{name} is Fortran, and not C. Build it with `gfortran -shared -fPIC -O2 "
                f"{shlex.quote(name)} -o routine.so`, load that with ctypes.CDLL, and wrap the "
                'call in external or finite_difference. See "Fortran" in docs/native.md.'
            )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _say(message: str) -> None:
    print_notice(f"extautograd: {message}")


def print_notice(text: str) -> None:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")  # Its stderr is shown in red.
    print(text, file=sys.stdout if in_notebook else sys.stderr, flush=True)

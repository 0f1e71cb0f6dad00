"""C++ source to a Python extension module, built against the installed torch.

This calls the compiler itself. `torch.utils.cpp_extension.load` needs ninja and setuptools,
hashes no headers, and waits for ever on the lock of a killed build.
"""

import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

from extautograd.compiled.c import keeping_subnormals
from extautograd.compiled.cache import LINK_ADVICE, Source, build, split_flags
from extautograd.resources import NATIVE

_MODULE = "extautograd_extension"
# For a module that does not load, by the first pattern that the loader's message fits.
_ADVICE = {
    "PyInit_": "Define the module as PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { ... }.",
    "already registered": "An earlier build bound that class. Give it a py::module_local().",
    "version .(GLIBCXX|CXXABI)": (
        "The compiler is newer than this Python's C++ runtime, as when only one of them is from "
        "conda. Set CXX to the compiler that belongs with this Python."
    ),
    "[Ss]ymbol|shared object": LINK_ADVICE,
    "": "Look at the body of its PYBIND11_MODULE, which runs on loading.",
}


def compile_cpp(source: Source, *, flags: str | Iterable[Source] = ()) -> ModuleType:
    """Compile C++ text, or the file at a path, against the installed torch, and import it.

    The source defines `PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)`, and may include torch's headers
    and `<extautograd/...>`. `flags` go to the compiler. Builds are cached by content: after an
    edit to the source or a header, call this again to get the new code, with no restart.

    >>> module = compile_cpp('''
    ... #include <pybind11/pybind11.h>
    ... int twice(int n) { return 2 * n; }
    ... PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice); }
    ... ''')
    >>> module.twice(21)
    42
    """
    return _load(build(source, "C++", [*_torch_flags(), *split_flags(flags)]))


@cache
def _load(library: Path) -> ModuleType:
    # pybind11 remembers modules by their full name, and would hand back the old code for an old
    # name. Only the last part has to match the source.
    name = f"build_{library.parent.name}_{library.stem}.{_MODULE}"
    loader = ExtensionFileLoader(name, str(library))
    spec = ModuleSpec(name, loader, origin=str(library))
    spec.has_location = True
    try:
        with keeping_subnormals():
            module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        advice = next(text for sign, text in _ADVICE.items() if re.search(sign, str(error)))
        raise RuntimeError(f"The code compiled, but does not load: {error}\n{advice}") from error
    return module


def _torch_flags() -> list[str]:
    root, python = Path(torch.__file__).parent, Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise RuntimeError(
            f"Python's C headers are not in {python}. Install them: `apt install python3-dev` on "
            "Debian or Ubuntu, or `dnf install python3-devel` on Fedora."
        )
    headers = [root / "include", root / "include/torch/csrc/api/include", python]
    # conda-forge keeps libtorch's headers with the environment's others.
    headers += filter(Path.is_dir, [Path(sys.prefix, "include/torch/csrc/api/include")])
    return [
        "-std=c++20",
        "-fvisibility=hidden",  # Or two builds of one cell could share its static variables.
        "-Werror=return-type",  # A missing return compiles, and then crashes the process.
        f"-DTORCH_EXTENSION_NAME={_MODULE}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in headers),
        f"-I{NATIVE / 'include'}",
        f"-L{root / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"),
    ]

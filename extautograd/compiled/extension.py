"""C++ source to a Python extension module, built against the installed torch.

This calls the compiler itself. `torch.utils.cpp_extension.load` needs ninja and setuptools,
hashes no headers, and waits for ever on the lock of a killed build.
"""

import importlib.util
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType

import torch

from extautograd.compiled.cache import Source, build

_MODULE = "extautograd_extension"


def load_extension(source: Source, *, flags: Sequence[str] = ()) -> ModuleType:
    """Build and import a file that defines `PYBIND11_MODULE(TORCH_EXTENSION_NAME, ...)`."""
    library = build(source, "C++", [*_torch_flags(), *flags])
    loader = ExtensionFileLoader(_MODULE, str(library))
    spec = importlib.machinery.ModuleSpec(_MODULE, loader, origin=str(library))
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _torch_flags() -> list[str]:
    root, python = Path(torch.__file__).parent, Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise RuntimeError(
            f"Python's C headers are not in {python}. Install them: `apt install python3-dev` on "
            "Debian or Ubuntu, or `dnf install python3-devel` on Fedora."
        )
    headers = [root / "include", root / "include/torch/csrc/api/include", python]
    return [
        "-std=c++20",
        "-fvisibility=hidden",
        f"-DTORCH_EXTENSION_NAME={_MODULE}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in headers),
        f"-L{root / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"),
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
    ]

"""An answer in C++, as a function that a grader can call."""

import re
from collections.abc import Callable
from typing import Any

from extautograd.compiled.extension import compile_cpp
from extautograd.course.exercises import Todo
from extautograd.course.hints import Wrong

# The GIL is released, since torch refuses a backward from C++ that holds it.
_BINDING = """
#include <torch/csrc/utils/pybind.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{
  m.def("answer", &::{name}, pybind11::call_guard<pybind11::gil_scoped_release>());
}}
"""
_ERRORS_SHOWN = 3


def compiled(answer: object, name: str) -> Callable[..., Any]:
    """The function `name` of the C++ text `answer`. What cannot be right costs no compile."""
    if not isinstance(answer, str):
        raise Wrong(f"The answer should be C++ text in a string, not {type(answer).__name__}.")
    if "TODO" in answer:  # C++ cannot raise Todo, so its stub is marked instead.
        raise Todo
    if not re.search(rf"\b{name}\s*\(", answer):
        raise Wrong(f"There is no function called {name}. Keep the name that the stub came with.")
    try:
        return compile_cpp(answer + _BINDING.format(name=name), flags=["-O0"]).answer
    except RuntimeError as error:
        # One slip in a template can earn pages. Those on the learner's own lines say the most.
        own = re.findall(r"source\.cpp:(\d+):\d+: (?:fatal )?error: (.*)", str(error))
        lines = [f"line {number}: {text}" for number, text in own]
        lines = lines or re.findall(r"error: .*", str(error))
        if not lines:
            raise
        raise Wrong("\n  ".join(["It does not compile.", *lines[:_ERRORS_SHOWN]])) from error

"""The user's line behind a call: where it is, and what it is for."""

import ast
import inspect
import linecache
import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType

import numpy as np
import torch

_LIBRARIES = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, np.__file__))
_TOOLS = str(Path(__file__).parent) + "/"
_PRINTERS = {"print", "pprint", "display", "debug", "info", "warning", "warn", "error", "write"}


def is_internal(frame: FrameType) -> bool:
    """Whether the frame is torch's, NumPy's or these tools'."""
    return frame.f_code.co_filename.startswith((*_LIBRARIES, _TOOLS))


def place(filename: str) -> str:
    """A notebook's name for the cell that `filename` stands for, or else `filename`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(filename) if shell else None
    return " ".join(cell) if cell else filename


def is_printing(frame: FrameType) -> bool:
    """Whether what the frame is evaluating stands among the arguments of `print` or a logger."""
    at = inspect.getframeinfo(frame, context=0).positions
    if at is None or at.lineno is None or at.col_offset is None:
        return False
    text = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return any(start <= (at.lineno, at.col_offset) < end for start, end in _printing_spans(text))


@lru_cache(maxsize=32)
def _printing_spans(text: str) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    try:
        calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return []
    return [
        ((call.lineno, call.col_offset), (call.end_lineno or 0, call.end_col_offset or 0))
        for call in calls
        if getattr(call.func, "id", getattr(call.func, "attr", None)) in _PRINTERS
    ]

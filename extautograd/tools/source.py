"""The user's line behind a call: whose code a frame runs, where it is, and whether it only prints.

Frames are told apart by their module's name, which unlike a path is the same on every platform.
"""

import ast
import inspect
import linecache
import re
import sys
import traceback
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from types import FrameType

_LIBRARIES = {"torch", "numpy", "extautograd", "IPython", *sys.stdlib_module_names}
# Modules that cut on purpose, and make up for it. So does this library, apart from the tools.
_TRUSTED = re.compile(
    r"torch\.(utils\.checkpoint|nn\.(utils|modules\.(lazy|rnn))|_functorch|_dynamo|distributions)"
    r"|extautograd\.(?!tools)"
)
_PRINTERS = {"print", "pprint", "display", "debug", "info", "warning", "warn", "error"}
_SCREEN = {"sys.stdout", "sys.stderr", "tqdm"}  # Text that goes elsewhere may be read back.


def module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs the user's code, and not torch's, NumPy's, Python's or ours."""
    return module_name(frame).partition(".")[0] not in _LIBRARIES


class Site:
    """Where a call was made: the stack from `frame` out to `base`, which began the search."""

    def __init__(self, frame: FrameType | None, base: FrameType) -> None:
        stack = [each for each, _ in traceback.walk_stack(frame)]
        self.frames = list(takewhile(lambda each: each is not base, stack))
        self.user = next(filter(is_users, stack), base)  # Beyond `base`, if fn itself is torch's.
        between = list(takewhile(lambda each: not is_users(each), self.frames))
        self.library = [each.f_code.co_name for each in between]  # Functions below the user's line.
        self.trusted = any(_TRUSTED.match(module_name(each)) for each in between)
        self.in_backward = any(each.f_code.co_name == "backward" for each in self.frames)

    def only_prints(self) -> bool:
        """Whether what the user's line is evaluating goes to `print` or a logger alone."""
        if any(module_name(frame) == "logging" for frame in self.frames):
            return True
        at = inspect.getframeinfo(self.user, context=0).positions
        if self.user not in self.frames or not at or at.col_offset is None:
            return False
        text = "".join(linecache.getlines(self.user.f_code.co_filename, self.user.f_globals))
        start = at.lineno, at.col_offset
        around = [
            node
            for node in _destinations(text)
            if (node.lineno, node.col_offset) <= start < (node.end_lineno, node.end_col_offset)
        ]
        return bool(around) and isinstance(around[-1], ast.Call)


@lru_cache(maxsize=32)
def _destinations(text: str) -> list[ast.expr]:
    """Calls that print, and each `lambda` and `:=`, which pass a value on. Outermost first."""
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.expr)]
    except SyntaxError:
        return []
    return [node for node in nodes if isinstance(node, ast.Lambda | ast.NamedExpr) or _prints(node)]


def _prints(call: ast.expr) -> bool:
    if not isinstance(call, ast.Call):
        return False
    owner, _, name = ast.unparse(call.func).rpartition(".")
    files = {ast.unparse(word.value) for word in call.keywords if word.arg in ("file", "stream")}
    return owner in _SCREEN if name == "write" else name in _PRINTERS and files <= _SCREEN


def place(filename: str) -> str:
    """A notebook's name for the cell that `filename` stands for, or else `filename`."""
    with suppress(KeyError, AttributeError, TypeError):  # No IPython, an old one, or no cell.
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(filename))
    return filename

"""The user's line behind a call: whose code a frame runs, where it is, and whether it only prints.

Frames are told apart by their module's name, which unlike a path is the same on every platform.
"""

import ast
import inspect
import linecache
import re
import sys
import traceback
from functools import lru_cache
from itertools import takewhile
from types import FrameType

Stack = list[FrameType]  # Innermost first.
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


def stack_from(frame: FrameType) -> Stack:
    return [each for each, _ in traceback.walk_stack(frame)]


def library_frames(stack: Stack) -> Stack:
    """The frames between the user's line and the call."""
    return list(takewhile(lambda frame: not is_users(frame), stack))


def is_trusted(stack: Stack) -> bool:
    return any(_TRUSTED.match(module_name(frame)) for frame in library_frames(stack))


def place(filename: str) -> str:
    """A notebook's name for the cell that `filename` stands for, or else `filename`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    names_cells = shell and hasattr(shell.compile, "format_code_name")  # IPython 7 does not.
    cell = shell.compile.format_code_name(filename) if shell and names_cells else None
    return " ".join(cell) if cell else filename


def is_printing(frame: FrameType) -> bool:
    """Whether what the frame is evaluating goes to `print` or a logger, and nowhere else."""
    at = inspect.getframeinfo(frame, context=0).positions
    if at is None or at.lineno is None or at.col_offset is None:
        return False
    text = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    around = [
        node
        for node in _destinations(text)
        if (node.lineno, node.col_offset) <= (at.lineno, at.col_offset)
        and (at.lineno, at.col_offset) < (node.end_lineno, node.end_col_offset)
    ]
    return bool(around) and isinstance(around[-1], ast.Call)


@lru_cache(maxsize=32)
def _destinations(text: str) -> list[ast.expr]:
    """Calls that print, and each `lambda` and `:=`, which pass a value on. Outermost first."""
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:
        return []
    return [
        node
        for node in nodes
        if isinstance(node, ast.Lambda | ast.NamedExpr)
        or (isinstance(node, ast.Call) and _prints(node))
    ]


def _prints(call: ast.Call) -> bool:
    owner, _, name = ast.unparse(call.func).rpartition(".")
    files = {ast.unparse(word.value) for word in call.keywords if word.arg in ("file", "stream")}
    return owner in _SCREEN if name == "write" else name in _PRINTERS and files <= _SCREEN

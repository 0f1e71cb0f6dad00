"""C++ on a lesson's page."""

import re

from IPython.display import Markdown, display


def show_cpp(source: str) -> str:
    """Show `source` highlighted and return it, so that what is read is what is compiled."""
    # Markdown, unlike HTML, follows the reader's theme and survives in an untrusted notebook.
    # The fence outruns any backticks in the text, which therefore cannot close it.
    # JupyterLab knows the language as "c++", and would leave "cpp" plain.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", source))])
    display(Markdown(f"{fence}c++\n{source.strip()}\n{fence}"))
    return source

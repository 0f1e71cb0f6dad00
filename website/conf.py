"""Sphinx's settings for `make site`. The sources are the repository's own pages, where they lie.

Lessons are shown with their stored outputs, and MathJax is copied in, so nothing needs a network.
"""

import shutil
from pathlib import Path
from typing import Any

project = html_title = "extautograd"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx-mathjax-offline"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "notebooks/*.ipynb", "website/*.md"]
exclude_patterns = [".*", "build"]  # Not even to be searched for pages.
html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["outputs.css"]
html_show_copyright = html_show_sourcelink = html_copy_source = False
nb_execution_mode = "off"
nb_merge_streams = True
nb_output_stderr = "remove"  # The notices of builds.
nb_render_markdown_format = "myst"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"  # Docstrings put code between single backticks, as Markdown does.
autodoc_typehints = "none"
autodoc_inherit_docstrings = False  # Or every Function would repeat those of torch.
add_module_names = False

CONTENTS = """
```{toctree}
:hidden:
:glob:
:caption: Lessons

notebooks/*
```

```{toctree}
:hidden:
:glob:
:caption: Manual

docs/*
website/reference
CHANGELOG
```
"""


def add_contents(app: Any, page: str, source: list[str]) -> None:
    """The README has no table of contents for Sphinx, since it is read as plain Markdown too."""
    if page == root_doc:
        source[0] += CONTENTS


def add_front_page(app: Any, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", add_contents)
    app.connect("build-finished", add_front_page)

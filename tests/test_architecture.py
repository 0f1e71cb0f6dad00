"""Imports point one way, and the numerics know nothing of torch."""

import ast

import pytest
from helpers import ROOT

PACKAGE = ROOT / "extautograd"
LAYERS = [
    {"resources"},
    {"boundary", "numerics", "compiled"},
    {"functions"},
    {"cpp"},
    {"tools", "blackbox"},
    {"course"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Relative imports would pass unseen."
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_down(path):
    own = path.relative_to(PACKAGE).with_suffix("").parts[0]
    for top, *rest in imports(path):
        if top == "extautograd":
            assert rest[0] == own or LEVEL[rest[0]] < LEVEL[own]
        assert top not in ("loky", "dask", "distributed")
        assert own != "numerics" or top != "torch"
    if path.name == "__init__.py":
        assert not list(imports(path))

"""Only engines/stanli/private_api.py may depend on stanli's private names, so that an upgrade changes one file."""

import ast
from pathlib import Path

import pytest

import frmstan

PACKAGE_DIRECTORY = Path(frmstan.__file__).parent
PRIVATE_API_PATH = PACKAGE_DIRECTORY / "engines" / "stanli" / "private_api.py"


def find_private_uses(source, is_stanli_engine):
    """Return the expressions in `source` that import stanli directly, or that may reach its internals.

    The stanli engine holds stanli's objects, so with `is_stanli_engine` any private attribute outside `self` counts.
    """
    uses = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                is_private = any(alias.name.partition(".")[0] in ("stanli", "ctypes") for alias in aliases)
            case ast.ImportFrom(module=str(module), level=0):
                is_private = module.partition(".")[0] in ("stanli", "ctypes")
            case ast.Attribute(value=value, attr=name) if name.startswith("_") and not name.endswith("__"):
                owner = ast.unparse(value)
                is_private = "stanli" in owner.split(".") or (is_stanli_engine and owner != "self")
            case ast.Attribute(attr=name):
                is_private = is_stanli_engine and name in ("__globals__", "__code__", "__new__", "__dict__")
            case _:
                is_private = False
        if is_private:
            uses.append(ast.unparse(node))
    return uses


def test_package_outside_private_api_uses_no_private_stanli_name():
    sources = {path: path.read_text("utf-8") for path in PACKAGE_DIRECTORY.rglob("*.py") if path != PRIVATE_API_PATH}
    uses = {
        str(path.relative_to(PACKAGE_DIRECTORY)): find_private_uses(source, path.parent == PRIVATE_API_PATH.parent)
        for path, source in sources.items()
        if "stanli" in source
    }
    assert "engine.py" in {Path(name).name for name in uses}
    assert {name: expressions for name, expressions in uses.items() if expressions} == {}


@pytest.mark.parametrize(
    "source", ["import stanli", "from stanli import _lib", "import ctypes", "stanli._lib", "model._m", "f.__globals__"]
)
def test_find_private_uses_reports_private_access(source):
    assert find_private_uses(source, is_stanli_engine=True) == [source]

"""The structure of the package: the order of its layers, its subpackages, and what it imports eagerly."""

import ast
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "frmstan"
LAYERS = """
    spelling errors version limits file_utils markup validation settings ir engines stan_functions stats plots formula
    data readers user_code families priors terms binding notation passes codegen draws sampling prediction posterior
    estimates reporting editing comparison mle storage api datasets cli __main__
""".split()  # noqa: SIM905
PUBLIC_CLASSES = {"Model", "Posterior", "MLFit"}
MAX_MODULES_PER_PACKAGE = 20


@pytest.fixture(scope="module")
def syntax_trees():
    """Return the syntax tree of each module by its path within the package, apart from the top-level exports."""
    paths = (path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py")
    return {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def get_layer(path):
    return path.parts[0].removesuffix(".py")


def find_imports(tree, path):
    """Yield the absolute name of each import in `tree`, including those in functions and under TYPE_CHECKING."""
    package = ".".join(("frmstan", *path.parent.parts))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def find_upward_imports(tree, path):
    """Return the imports from later layers. The top-level exports count as part of the `api` layer."""
    upward_imports = []
    for name in find_imports(tree, path):
        package, _, rest = name.partition(".")
        layer = rest.partition(".")[0]
        if package == "frmstan" and LAYERS.index(layer if layer in LAYERS else "api") > LAYERS.index(get_layer(path)):
            upward_imports.append(name)
    return upward_imports


def find_defined_attributes(tree):
    """Return the names of the functions in `tree`, and of the attributes that it assigns on `self`."""
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    stores = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return functions | {node.attr for node in stores if ast.unparse(node.value) == "self"}


@pytest.mark.parametrize(
    "source",
    [
        "if TYPE_CHECKING:\n    from frmstan.api.model import Model",
        "def load():\n    import frmstan.storage.archive",
        "from frmstan import Model",
        "from ..api import model",
    ],
)
def test_find_upward_imports_with_indirect_import_reports_it(source):
    assert len(find_upward_imports(ast.parse(source), Path("draws/container.py"))) == 1


def test_imports_in_every_module_come_from_no_later_layer(syntax_trees):
    assert not [(str(path), name) for path, tree in syntax_trees.items() for name in find_upward_imports(tree, path)]


def test_public_classes_outside_api_and_cli_are_not_named(syntax_trees):
    uses = []
    for path, tree in syntax_trees.items():
        if get_layer(path) not in ("api", "cli"):
            names = {name.rpartition(".")[2] for name in find_imports(tree, path) if name.startswith("frmstan.")}
            names |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            uses += [(str(path), name) for name in names & PUBLIC_CLASSES]
    assert not uses


def test_private_attributes_of_api_and_draws_are_read_only_in_their_module(syntax_trees):
    defined = {path: find_defined_attributes(tree) for path, tree in syntax_trees.items()}
    names = {name for path in defined if get_layer(path) in ("api", "draws") for name in defined[path]}
    private_names = {name for name in names if name.startswith("_") and not name.endswith("_")}
    assert "_solution" in private_names
    assert not [
        (str(path), node.attr)
        for path, tree in syntax_trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in private_names - defined[path]
        and ast.unparse(node.value) not in ("self", "cls")
    ]


def test_module_count_of_each_package_is_within_limit(syntax_trees):
    module_counts = Counter(str(path.parent) for path in syntax_trees if path.name != "__init__.py")
    assert not {package: count for package, count in module_counts.items() if count > MAX_MODULES_PER_PACKAGE}


def test_pyproject_lists_every_package():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "frmstan").rglob("*.py")}
    assert set(pyproject["tool"]["setuptools"]["packages"]) == packages | {"frmstan.templates"}


def test_stancode_imports_no_engine_or_heavy_library():
    script = """
import sys, frmstan as fs
assert fs.Model("Reaction ~ Days + (Days | Subject)", fs.load_dataset("sleepstudy")).stancode()
print(*sorted({"stanli", "cmdstanpy", "scipy.stats", "arviz_base", "xarray", "matplotlib"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_command_line_help_imports_neither_numpy_nor_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "frmstan", "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "click" in modules and not {"numpy", "pandas"} & modules

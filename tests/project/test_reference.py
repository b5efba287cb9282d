"""The API reference, the index of differences from brms and the site navigation are complete."""

import inspect
import re
from pathlib import Path

import pytest

import frmstan as fs
from frmstan.api.ml_fit import MLFit

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md")}


def read_api_section(heading):
    return PAGES["api.md"].split(f"\n## {heading}\n")[1].split("\n## ")[0]


def find_documented_names(heading):
    """Return the names in code spans in the section `heading` of the API reference."""
    return set(re.findall(r"`(\w+)[^`]*`", read_api_section(heading)))


def test_api_page_lists_every_export():
    assert set(fs.__all__) - find_documented_names("frmstan") == set()


@pytest.mark.parametrize("public_class", [fs.Model, fs.Posterior, MLFit])
def test_api_page_lists_every_public_attribute(public_class):
    public_names = {name for name in dir(public_class) if not name.startswith("_")}
    assert public_names - find_documented_names(public_class.__name__) == set()


@pytest.mark.parametrize("heading", ["frmstan", "Model", "Posterior", "MLFit"])
def test_api_page_lists_only_existing_names(heading, post):
    owner = {"frmstan": fs, "Model": post.model, "Posterior": post, "MLFit": post.model.mle()}[heading]
    first_cells = re.findall(r"^\| (`.*?) \|", read_api_section(heading), re.M)
    listed_names = set(re.findall(r"`(\w+)[^`]*`", " ".join(first_cells)))
    assert len(listed_names) > 10
    assert listed_names - set(dir(owner)) == set()


def test_differences_page_links_every_differences_section():
    pages_with_section = {name for name, text in PAGES.items() if "\n## Differences from brms\n" in text}
    assert set(re.findall(r"\((\S+)#differences-from-brms\)", PAGES["differences.md"])) == pages_with_section


def test_navigation_lists_every_page():
    assert set(re.findall(r"\S+\.md", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"))) == set(PAGES)


def test_signature_of_every_public_function_is_inspectable():
    exports = [getattr(fs, name) for name in fs.__all__]
    members = [member for cls in filter(inspect.isclass, exports) for _, member in inspect.getmembers(cls)]
    for function in filter(inspect.isfunction, [*exports, *members]):
        assert set(inspect.signature(function).parameters) >= set(function.__annotations__) - {"return"}

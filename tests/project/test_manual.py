"""Each page's `python` blocks run, in order and in one namespace, and its links resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES_PAGE = ROOT / "docs/recipes.md"  # recipe_numbers.R has frequentist estimates to compare its tables with


def read_examples(page):
    """Return the source of each `python` block of `page`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run_examples(page):
    """Run the `python` blocks of `page` in one namespace."""
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    namespace = {"__name__": "manual"}
    for number, example in enumerate(read_examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)
    pyplot.close("all")


def read_estimate_rows(text):
    """Return the labels and the three numbers of each Markdown row of `text` that ends in an estimate and limits."""
    rows = re.findall(r"^(\|.*?)" + r" +(-?[\d.]+) \|" * 3 + "$", text, re.M)
    return [(labels.split(), list(map(float, values))) for labels, *values in rows]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_examples(page) and page != RECIPES_PAGE], ids=lambda page: page.name
)
def test_page_examples_run_without_error(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::frmstan.FrmstanWarning")
def test_recipes_converge_and_print_tables_of_page(capsys):
    run_examples(RECIPES_PAGE)
    rows, expected_rows = read_estimate_rows(capsys.readouterr().out), read_estimate_rows(read_prose(RECIPES_PAGE))
    assert len(rows) == len(expected_rows) == 34
    for (labels, values), (expected_labels, expected) in zip(rows, expected_rows, strict=True):
        assert labels == expected_labels
        width = expected[2] - expected[1]  # another platform gives other draws, so allow several Monte Carlo errors
        assert values[0] == pytest.approx(expected[0], abs=0.06 * width)
        assert values[1:] == pytest.approx(expected[1:], abs=0.2 * width)


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def list_anchors(page):
    """Return the anchors of the headings of `page` that resolve both on GitHub and in MkDocs."""
    headings = re.findall(r"^#+ +(.+?) *$", read_prose(page), re.M)
    github_anchors = (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    # MkDocs also collapses repeated hyphens, and drops letters outside ASCII.
    return {anchor for anchor in github_anchors if "--" not in anchor and anchor.isascii()}


def find_broken_links(page):
    """Return the relative links of `page` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", read_prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_page_links_resolve_to_files_and_anchors(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_file_and_anchor(tmp_path):
    (tmp_path / "other.md").write_text("## `mm()` and mmc()\n\n```python\n# comment\n```\n")
    valid_links, broken_links = ["#title", "other.md#mm-and-mmc"], ["#absent", "other.md#comment", "absent.md"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n" + " ".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links

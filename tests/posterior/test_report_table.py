"""Exports and notebook displays keep users' text as text."""

import pandas as pd
import pytest
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs
from frmstan.posterior.report_table import build_report_table


@pytest.fixture
def table():
    columns = {"a_b": pd.Categorical(["007", "1e5"]), "50%": [-0.5, 2.0], "@c": ["-1.0 [-2.0, 0.5]", "<b>|$"]}
    return build_report_table(pd.DataFrame(columns, pd.Index(["=x", "[0,b_x)"], name="t_1")), ["A <note>."])


def test_to_latex_escapes_labels_names_and_values(table):
    latex = table.to_latex(formatters={"50%": "{:.1f}".format})
    assert r"& a\_b & 50\% & @c \\" in latex
    assert r"t\_1 &" in latex
    assert r"{[}0,b\_x) & 1e5 & 2.0 & \textless{}b\textgreater{}\textbar{}\$ \\" in latex
    assert "a_b" in table.to_latex(escape=False)


def test_to_markdown_escapes_text_and_keeps_numeric_labels(table):
    lines = table.round(1).to_markdown(floatfmt=".2f").splitlines()
    cells = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines]
    assert cells[0] == [r"t\_1", r"a\_b", "50%", "@c"]
    assert cells[2:] == [["=x", "007", "-0.50", "-1.0 [-2.0, 0.5]"], [r"[0,b\_x)", "1e5", "2.00", r"\<b\>\|\$"]]


def test_to_csv_prefixes_formulas_but_not_estimates(table):
    assert table.to_csv().splitlines()[:2] == ["t_1,a_b,50%,'@c", '\'=x,007,-0.5,"-1.0 [-2.0, 0.5]"']
    assert table.to_csv(columns=["@c"], index=False).startswith("'@c")


def test_to_excel_writes_no_formula(table, tmp_path):
    table.to_excel(tmp_path / "table.xlsx")
    assert pd.read_excel(tmp_path / "table.xlsx", engine="openpyxl").iloc[0, 0] == "'=x"


def test_exports_multiindex_escape_every_level(table):
    table = table.set_index("a_b", append=True)
    assert r"t\_1 & a\_b" in table.to_latex()
    assert r"| [0,b\_x) | 1e5" in table.to_markdown()


def test_notes_follow_filtering_and_are_escaped(table):
    assert repr(table.head(1)).endswith("A <note>.")
    assert "<p>A &lt;note&gt;.</p>" in table._repr_html_()


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_notebook_displays_have_tables_and_escape_text():
    data = pd.DataFrame({"y": [0.1, 0.5, -0.3, 1.2] * 3, "g": ["<i>", "b"] * 6})
    fit = make_synthetic_posterior(fs.Model("y ~ g", data))
    for result in (fit.loo(), fit.waic()):
        assert f"<td>{result.elpd:.1f}</td>" in result._repr_html_()
    for result in (fs.compare({"<i>": fit, "b": fit}), fit.conditional_effects(), fit.emmeans("g")):
        assert "<table" in result._repr_html_()
        assert "&lt;i&gt;" in result._repr_html_()
        assert "<i>" not in result._repr_html_()

"""The tables in docs/families.md are generated from the registry. Run this file with Python to regenerate them."""

import re
from pathlib import Path

from frmstan.families.registry import get_families

PAGE_PATH = Path(__file__).parents[2] / "docs" / "families.md"


def format_row(*cells):
    return f"| {' | '.join(cells)} |"


def format_code_list(names):
    return ", ".join(f"`{name}`" for name in names if name)


def build_family_table():
    rows = [
        format_row("Family", "Response", "Parameters", "Links of `mu`", "Addition terms", "Mean"),
        format_row(*["---"] * 6),
    ]
    for name, family in sorted(get_families().items(), key=lambda item: item[0].lower()):
        support, (mu, *auxiliary_dpars) = family.support, family.dpars
        response = {
            "ordinal": "ordered categories",
            "nominal": "categories",
            "composition": "count columns" if support.is_integer else "proportion columns",
        }.get(support.kind, re.sub(r" up to 2147483647|(?<=\.14)\d+", "", str(support)))
        parameters = ", ".join(
            [f"`mu` ({mu.description})", *(f"`{dpar.name}`" for dpar in auxiliary_dpars), *family.extra_parameters]
        )
        additions = ", ".join([*(f"**{kind}**" for kind in family.required_additions), *family.optional_additions])
        links = ", ".join(mu.links)
        rows.append(
            format_row(
                format_code_list([name, *family.aliases]),
                response,
                parameters,
                links,
                additions,
                family.mean_description,
            )
        )
    return rows


def build_parameter_table():
    families_by_cells = {}
    for name, family in sorted(get_families().items(), key=lambda item: item[0].lower()):
        for dpar in family.dpars[1:]:
            scalar_prior = f"`{dpar.prior}`" if dpar.prior else "flat"
            scalar_prior = scalar_prior if dpar.fixed_value is None else f"fixed at {dpar.fixed_value}"
            cells = (
                f"`{dpar.name}`",
                dpar.description,
                scalar_prior,
                ", ".join(dpar.links),
                format_code_list([dpar.intercept_prior]) or "flat",
            )
            families_by_cells.setdefault(cells, []).append(name)
    header = format_row("Parameter", "Meaning", "Prior without a formula", "Links", "Intercept prior", "Families")
    rows = (format_row(*cells, ", ".join(names)) for cells, names in sorted(families_by_cells.items()))
    return [header, format_row(*["---"] * 6), *rows]


def regenerate_tables(page):
    for name, rows in (("families", build_family_table()), ("parameters", build_parameter_table())):
        before, start_marker, after = page.partition(f"<!-- generated: {name} -->\n")
        page = before + start_marker + "\n".join(["", *rows, "", ""]) + after[after.index("<!-- end -->") :]
    return page


def test_family_tables_in_docs_match_registry():
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert page == regenerate_tables(page), "Run `python tests/families/test_docs_tables.py`."


if __name__ == "__main__":
    PAGE_PATH.write_text(regenerate_tables(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8")

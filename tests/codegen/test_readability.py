"""A program's `model` block reads as the model, its data are described, and stanc's pedantic mode has no finding."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import composite_cases, group_cases
from support.densities import assert_generated_noise_is_normal, assert_same_density, find_undescribed_data
from support.term_data import build_term_model

import frmstan as fs

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "golden_stan"
# The warnings that docs/stan-code.md explains.
ACCEPTED_WARNINGS = re.compile(
    r"has (no|\d+) priors|more than one tilde|control flow statement"
    r"|not unit scale|gamma or inverse-gamma|hard constraints"
)
TERMS = ["s(x)", "t2(x, z)", "gp(x)", "gp(x, k = 5)", "x + offset(z)", "x * z"]


def get_block(code, name):
    """Return the body of the block `name` of `code`."""
    return re.search(rf"^{name} {{\n(.*?)^}}", code, re.S | re.M)[1]


def count_statements(code, block_name):
    return re.sub(r"//.*", "", get_block(code, block_name)).count(";")


def simulate_counts(row_count, g_count, h_count):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(dict(zip("xzw", rng.normal(size=(3, row_count)), strict=True)))
    data["g"], data["h"] = rng.integers(g_count, size=row_count), rng.integers(h_count, size=row_count)
    effects = rng.normal(0, 0.5, (3, max(g_count, h_count)))
    return data.assign(y=rng.poisson(np.exp(1 + effects[0, data.g] + effects[1, data.g] * data.x + effects[2, data.h])))


def test_model_block_for_four_correlated_effects_has_at_most_20_statements():
    formula = "count ~ zAge + zBase * Trt + (1 + visit | patient) + (1 | obs)"
    code = fs.Model(formula, fs.load_dataset("epilepsy"), "poisson").stancode()
    assert count_statements(code, "model") <= 20 and count_statements(code, "transformed parameters") <= 4
    assert len(re.findall(r"\bchol_precision44 =", code)) == 1
    for block_name in ("model", "generated quantities"):
        assert "partially_center(" in get_block(code, block_name)


@pytest.mark.parametrize("sizes", [(200, 10, 6), (200, 6, 10), (600, 60, 8), (600, 8, 60), (3000, 150, 120)])
@pytest.mark.parametrize("population_terms", ["x", "x + z + w"])
def test_model_block_for_two_poisson_group_terms_has_at_most_20_statements(sizes, population_terms):
    model = fs.Model(f"y ~ {population_terms} + (1 + x | g) + (1 | h)", simulate_counts(*sizes), "poisson")
    assert count_statements(model.stancode(), "model") <= 20


def test_sufficient_statistics_name_their_columns():
    data_block = get_block(
        fs.Model("Reaction ~ Days + (Days | Subject)", fs.load_dataset("sleepstudy")).stancode(), "data"
    )
    assert re.search(r"// Reaction: .*\n.* y_level_Subject;", data_block)
    assert re.search(r"// columns 1, Days_centered: .*\n.* X_level_Subject;", data_block)
    assert "_times_" not in data_block and "square" not in data_block


def test_cheap_constant_is_computed_in_transformed_data():
    model = build_term_model("me(x, abs(z))", rewrite=False)
    assert "square(" in get_block(model.stancode(), "transformed data")
    assert not any(name.startswith("square") for name in model.standata())


def test_equal_functions_are_defined_once():
    model = fs.Model(
        "y ~ x + (1 | g) + (1 | h)", simulate_counts(200, 10, 6), "poisson", rewrite={"softplus sds": True}
    )
    assert model.stancode().count("real softplus_sd(") == 1 and model.stancode().count("= softplus_sd(") == 2


@pytest.mark.parametrize("name", ["partially_center", "result", "N_levels", "log_density", "effects_g", "scale21"])
def test_column_with_name_of_generated_identifier_keeps_density(name):
    data = simulate_counts(200, 30, 6).rename(columns={"x": name})
    assert_same_density(fs.Model(f"y ~ {name} + ({name} | g)", data, "poisson"))


def test_generated_effects_with_shared_conditional_are_exact():
    data = simulate_counts(60, 4, 3).assign(y=lambda rows: np.log1p(rows.y), h=lambda rows: 3 * rows.g + rows.h)
    for formula, function_name in [
        ("y ~ x + (x | g); sigma ~ z", "condition_effects"),
        ("y ~ x + (1 | g) + (1 | h)", "integrate_nested"),
    ]:
        model = fs.Model(formula, data)
        assert all(
            f"{function_name}(" in get_block(model.stancode(), name) for name in ("model", "generated quantities")
        )
        assert_generated_noise_is_normal(model)


@pytest.mark.parametrize(("rewrite", "stride"), [(True, 5), (False, 1)])  # optimizing takes longer
def test_every_data_variable_has_comment(rewrite, stride):
    models = [
        *(composite_cases.build_composite_model(name, rewrite=rewrite) for name in [*composite_cases.CASES][::stride]),
        *(
            group_cases.build_group_model(formula, family, rewrite=rewrite)
            for formula, family in group_cases.MODELS[::stride]
        ),
        *(build_term_model(terms, rewrite=rewrite) for terms in TERMS),
    ]
    assert {str(model): names for model in models if (names := find_undescribed_data(model))} == {}


@pytest.mark.cmdstan
def test_golden_programs_have_only_accepted_pedantic_warnings(oldest_stanc, tmp_path):
    paths = sorted(GOLDEN_DIRECTORY.glob("*.stan"))
    assert paths
    for path in paths:
        command = [oldest_stanc, "--warn-pedantic", f"--o={tmp_path / 'model.hpp'}", path]
        messages = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split("Warning")[1:]
        assert [text for text in messages if not ACCEPTED_WARNINGS.search(" ".join(text.split()))] == [], path.name

"""A model that exceeds a size limit is rejected before it allocates much memory; one within the limits is built."""

import tracemalloc

import numpy as np
import pytest

import frmstan as fs
from frmstan import limits

ROW_COUNT = 60_000
_rng = np.random.default_rng(1)
WIDE_DATA = {"y": _rng.normal(size=50)} | {f"x{index}": _rng.normal(size=50) for index in range(400)}
LONG_DATA = {"y": _rng.normal(size=ROW_COUNT), "a": np.arange(ROW_COUNT) % 200, "b": np.arange(ROW_COUNT) // 300}
LONG_DATA |= {"id": np.arange(ROW_COUNT) % 15_000}


def join_columns(operator, count):
    return operator.join(f"x{index}" for index in range(count))


OVERSIZED_MODELS = {
    "length": ("y ~ " + "x1 + " * 50_000 + "x1", WIDE_DATA, limits.MAX_FORMULA_LENGTH),
    "parentheses": ("y ~ " + "(" * 5000 + "x1" + ")" * 5000, WIDE_DATA, limits.MAX_FORMULA_DEPTH),
    "unary minus": ("y ~ I(" + "-" * 5000 + "x1)", WIDE_DATA, limits.MAX_FORMULA_DEPTH),
    "nested powers": ("y ~ I(" + "x1^" * 5000 + "x1)", WIDE_DATA, limits.MAX_FORMULA_DEPTH),
    "product": ("y ~ " + join_columns("*", 40), WIDE_DATA, limits.MAX_FORMULA_TERMS),
    "interaction order": ("y ~ .^9", WIDE_DATA, limits.MAX_FORMULA_TERMS),
    "sequence": ("y ~ I(x1 %in% 1:1e12)", WIDE_DATA, limits.MAX_SEQUENCE_LENGTH),
    "degree": ("y ~ poly(x1, 1e9, raw = TRUE)", WIDE_DATA, limits.MAX_POLYNOMIAL_DEGREE),
    "columns": ("y ~ factor(a):factor(b)", LONG_DATA, limits.MAX_DESIGN_COLUMNS),
    "entries": ("y ~ factor(id)", LONG_DATA, limits.MAX_DESIGN_ENTRIES),
}


@pytest.mark.parametrize("case", OVERSIZED_MODELS)
def test_model_above_limit_raises_before_allocating(case):
    formula, data, limit = OVERSIZED_MODELS[case]
    tracemalloc.start()
    try:
        with pytest.raises(fs.FrmstanError, match=f"{limit:,}"):
            fs.Model(formula, data)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("rhs", "slope_count"),
    [
        (join_columns(" + ", 400), 400),
        (join_columns(" * ", 8), 255),
        (f"I({join_columns(' + ', 400)})", 1),
        ("exp(-" * 20 + "x1" + ")" * 20, 1),
    ],
    ids=["sum", "product", "long expression", "nested"],
)
def test_model_within_limits_builds(rhs, slope_count):
    model = fs.Model(f"y ~ {rhs}", WIDE_DATA, prior="prior(normal(0, 1), class = b)")
    assert model.get_prior().query("`class` == 'b' and coef != ''").shape[0] == slope_count
    assert "parameters {" in model.stancode()

"""Formula options and formula objects, against SciPy and the equivalent formula text."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.composite_cases import (
    DATA,
    get_first_draw,
    make_random_posterior,
)

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


def test_formula_without_cell_means_drops_reference_level():
    formula = fs.bf("y ~ 0 + f + (0 + f | g)", cmc=False) + fs.lf("sigma ~ 0 + f", cmc=False)
    assert (
        formula == fs.bf(formula.text) == fs.bf("bf(y ~ 0 + f + (0 + f | g), cmc = F) + lf(sigma ~ 0 + f, cmc = FALSE)")
    )
    post = make_random_posterior(formula)
    draw, reference_level = get_first_draw(post), min(DATA["f"])
    assert not any(f"f{reference_level}" in name or "Intercept" in name for name in post.variables)
    rows = list(zip(DATA["f"], DATA["g"], strict=True))
    mu = [0 if f == reference_level else draw[f"b_f{f}"] + draw[f"r_g[{g},f{f}]"] for f, g in rows]
    sigma = np.exp([0 if f == reference_level else draw[f"b_sigma_f{f}"] for f, _ in rows])
    assert_allclose(post.log_lik()[0], stats.norm.logpdf(DATA["y"], mu, sigma))


def test_formula_objects_and_brms_text_give_same_program():
    from_objects = (
        (fs.bf("y ~ a * w", nl=True) + fs.nlf("a ~ exp(b)") + fs.lf("b ~ z", center=True) + fs.acformula("~ ar(t, g)"))
        + (fs.bf("count ~ w") + fs.families.poisson())
        + fs.lf("sigma ~ x", resp="y")
        + fs.set_rescor(False)
    )
    text = (
        "bf(y ~ a * w, nl = TRUE) + nlf(a ~ exp(b)) + lf(b ~ z, center = TRUE) + acformula(~ ar(t, g)) + lf(sigma ~ x) "
        "+ bf(count ~ w, family = poisson) + set_rescor(FALSE)"
    )
    assert fs.Model(from_objects, DATA).stancode() == fs.Model(text, DATA).stancode()
    student_model = fs.Model(fs.mvbf("y ~ w", "z ~ w"), DATA, ["student", "student"])
    assert student_model.stancode() == fs.Model("mvbind(y, z) ~ w", DATA, "student").stancode()
    assert "rescor" in student_model.get_prior()["class"].tolist()

"""The text, HTML and tables of a posterior summary."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_draws import make_synthetic_draws, make_synthetic_posterior

import frmstan as fs
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Parameter, Size
from frmstan.ir.model import Variable

DATA = {"y": [1.0, 3, 2, 5], "x": [1, 2, 3, 4], "g": ["<b>a b</b>", "c,d", "c,d", "e"]}

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:The effective sample size")

EXPECTED_SLEEP_SUMMARY = """\
 Family: gaussian
  Links: mu = identity; sigma = identity
Formula: Reaction ~ Days + (Days | Subject)
   Data: 180 observations
  Draws: 2 chains, each with draws = 500
         total post-warmup draws = 1000
Sampler: none; the draws were imported

Multilevel Hyperparameters:
~Subject (Number of levels: 18)
                    Estimate Est.Error l-95% CI u-95% CI  Rhat Bulk_ESS Tail_ESS
sd(Intercept)           1.17      0.52     0.45     2.49  1.01      390      698
sd(Days)                1.87      0.94     0.65     4.07  1.00      215      371
cor(Intercept,Days)    -0.05      0.15    -0.32     0.24  1.00      426      702

Regression Coefficients:
          Estimate Est.Error l-95% CI u-95% CI  Rhat Bulk_ESS Tail_ESS
Intercept     0.88      0.42     0.05     1.67  1.00      577      905
Days         -0.85      0.41    -1.66    -0.05  1.00     1355      727

Further Distributional Parameters:
      Estimate Est.Error l-95% CI u-95% CI  Rhat Bulk_ESS Tail_ESS
sigma     2.41      1.07     0.96     5.08  1.00      494      765

Bulk_ESS and Tail_ESS are effective sample sizes. Rhat compares the halves of all chains, and is 1
once they have converged."""


def test_summary_text_matches_expected_layout(sleep):
    tables, *warnings = str(make_synthetic_posterior(sleep, 2, 500)).split("\n\nWarning: ")
    assert tables == EXPECTED_SLEEP_SUMMARY
    assert [warning[:28] for warning in warnings] == ["The chains have not converge", "The effective sample size is"]


def test_summary_of_sampled_fit_shows_engine_seed_and_priors(post):
    assert f"Sampler: NUTS on stanli {post.provenance['engine_version']}; seed = 1" in str(post)
    assert "normal(0, 10)" in str(post.summary(priors=True))


def test_summary_with_extreme_scales_and_constants_keeps_precision():
    model = fs.Model("y ~ x; sigma = 0.1", DATA)
    draws = make_synthetic_draws(model)

    def get_row_fields(scale, name):
        lines = str(model.from_draws(draws.assign(b_x=draws["b_x"] * scale))).splitlines()
        return next(line.split()[1:] for line in lines if line.startswith(f"{name} "))

    for scale in (1e-3, 1e-9, 1e12):
        assert float(get_row_fields(scale, "x")[1]) == pytest.approx(scale * draws["b_x"].std(), rel=0.05)
    assert get_row_fields(1, "sigma") == ["0.10", "0.00", "0.10", "0.10", "NA", "NA", "NA"]


def test_summary_with_unknown_variable_classes_assigns_default_sections():
    model = fs.Model("y ~ x + (1 | g)", DATA)
    extra_variables = [
        Variable("custom", Parameter("a", REAL), ("custom_g__Intercept",), "g"),
        Variable("extra", Parameter("b", REAL), ("extra_x",)),
        Variable("latent", Parameter("c", REAL, shape=(Size("n", 2),)), ("latent[1]", "latent[2]")),
    ]
    post = make_synthetic_posterior(model.with_ir(replace(model.ir, variables=(*model.ir.variables, *extra_variables))))
    summary = post.summary()
    assert list(summary.random["g"].index) == ["sd(Intercept)", "custom(Intercept)"]
    assert list(summary.sections["Further Parameters", ""].index) == ["extra_x"]
    assert "latent[1]" in set(post.variables) - set(summary.table.index)


def test_labels_with_markup_are_preserved_and_escaped_in_html():
    post = make_synthetic_posterior(fs.Model("y ~ I(x < 2) + (1 | g)", DATA))
    assert list(post.ranef()["g"].index) == ["<b>a b</b>", "c,d", "e"]
    assert "&lt;b&gt;a b" in post.ranef()._repr_html_()
    for result in (post, post.hypothesis("`Ix<2TRUE` > 0"), post.coef()):
        assert "Ix&lt;2TRUE" in result._repr_html_()
        assert "x<2" not in result._repr_html_().replace(" ", "")


def test_varcorr_of_ar1_structure_returns_full_covariance():
    model = fs.Model("y ~ ar1(0 + t | g)", {"y": np.arange(6.0), "t": list("abcabc"), "g": [1, 1, 1, 2, 2, 2]})
    labels = [label for variable in model.ir.variables for label in variable.labels]
    post = model.from_draws(dict.fromkeys(labels, 2.0) | {"rho_g__t": 0.5})
    np.testing.assert_allclose(post.varcorr(summary=False)["g"]["cov"], [[[4, 2, 1], [2, 4, 2], [1, 2, 4]]])


def test_posterior_without_group_effects_supports_summaries_but_not_ranef(sleep, tmp_path):
    full_post = make_synthetic_posterior(sleep)
    values = {variable: value for variable, value in full_post.draws.values.items() if variable.class_ != "r"}
    values[Variable("theta", Parameter("theta", REAL), ("theta_1",))] = np.log(full_post.as_matrix("sigma")[:, 0])
    provenance = {"algorithm": "random-walk Metropolis", "acceptance_rate": 0.25, "target": "the bare likelihood"}
    fs.Posterior(sleep, values, 3, provenance=provenance).save(tmp_path / "fit")
    post = fs.load(tmp_path / "fit")
    assert "Sampler: random-walk Metropolis; acceptance rate = 0.25" in str(post)
    assert "theta_1" in post.to_arviz()["posterior"]
    assert post.varcorr()["Subject"]["cov"].equals(full_post.varcorr()["Subject"]["cov"])
    for method in (post.ranef, post.nuts_params, post.stancode, post.update):
        with pytest.raises(fs.FrmstanError):
            method()

"""`sample(stan_file=...)` runs an edited program, and gives only the results that the edit leaves valid."""

import json
import pickle
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats
from support.stan_edits import append_to_block, replace_once

import frmstan as fs
from frmstan.api.edit_guard import guard_edited_fits
from frmstan.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
WIDE_PRIOR, NARROW_PRIOR = r"~ normal\(0, 10\)", "~ normal(1, 0.2)"
UNAVAILABLE = "not available for this fit"


@pytest.fixture(scope="module")
def prior_edit(linear, sample_code):
    code = replace_once(linear.stancode(), WIDE_PRIOR, "~ normal(0, tau); tau ~ exponential(1)")
    code = append_to_block(code, "parameters", "real<lower=0> tau;")
    return sample_code(linear, append_to_block(code, "generated quantities", "matrix[2, 2] m = [[1, b_x], [3, 4]];"))


@pytest.fixture(scope="module")
def likelihood_edit(linear, sample_code):
    return sample_code(linear, replace_once(linear.stancode(), r"y ~ normal\(", "y ~ student_t(4, "))


@pytest.fixture(scope="module")
def marginal_likelihood_edit(marginalized, sample_code):
    with pytest.warns(fs.FrmstanWarning, match="The draws lack 'r_g'"):
        return sample_code(
            marginalized, append_to_block(marginalized.stancode(), "model", "target += -N * log(sigma);")
        )


def assert_same_posterior(post, expected, labels):
    """Assert that the means and sds of `labels` agree within Monte Carlo error."""
    actual, reference = (fit.posterior_summary(labels) for fit in (post, expected))
    relative_mcse = np.sqrt(sum(1 / fit.ess(labels)["Bulk_ESS"] for fit in (post, expected)))
    assert (abs(actual["Estimate"] - reference["Estimate"]) < 4.5 * relative_mcse * reference["Est.Error"]).all()
    np.testing.assert_allclose(actual["Est.Error"], reference["Est.Error"], rtol=0.25)


@pytest.mark.parametrize(
    ("rewrite", "backend"),
    [(True, "stanli"), (False, "stanli"), pytest.param(True, "cmdstan", marks=pytest.mark.cmdstan)],
)
def test_sample_with_edited_prior_matches_prior_argument(marginalized, sample_code, rewrite, backend):
    model = marginalized.update(rewrite=rewrite)
    code = replace_once(model.stancode(), WIDE_PRIOR, NARROW_PRIOR)
    post = sample_code(model, code, draws=600, warmup=200, backend=backend)
    expected = marginalized.update(prior="prior(normal(1, 0.2), class = b)").sample(
        2, 600, seed=2, cores=1, progress=False
    )
    assert_same_posterior(post, expected, ["b_Intercept", "b_x", "sigma", "r_g"])
    assert post.variables == [name for name in expected.variables if name != "lprior"]
    assert post.stancode() == code and post.provenance["engine"] == backend
    draws, data = post.as_draws(), model.data
    mu = draws[["b_Intercept"]].values + draws[["b_x"]].values * data["x"].values + post.as_matrix("r_g")[:, data["g"]]
    np.testing.assert_allclose(post.log_lik(), stats.norm.logpdf(data["y"], mu, draws[["sigma"]].values))
    assert post.loo().estimates.iloc[0, 0] == pytest.approx(expected.loo().estimates.iloc[0, 0], abs=1.5)


def test_sample_with_edited_comments_equals_unedited_fit(marginalized, sample_code):
    code = "\n// a note\n" + marginalized.stancode().replace("model {", "model { /* another */")
    post = sample_code(marginalized, code)
    expected = marginalized.sample(2, 100, 100, 1, cores=1, progress=False)
    assert post.as_draws().equals(expected.as_draws()) and repr(post) == repr(expected)
    assert post.stancode() == code and post.prior_summary().equals(expected.prior_summary())


def test_sample_with_added_variables_reports_them(prior_edit):
    draws = prior_edit.as_draws()
    assert draws["m[1,2]"].equals(draws["b_x"]) and (draws["m[2,1]"] == 3).all()
    assert prior_edit.summary().table.loc["tau", "Estimate"] == pytest.approx(draws["tau"].mean())


def test_diagnose_with_added_discrete_variable_ignores_it(linear, sample_code):
    code = append_to_block(linear.stancode(), "generated quantities", "int is_large = b_x > 1.5; real e = log(0);")
    post = sample_code(linear, code)
    for messages in (post.summary().warnings, post.diagnose().problems.values()):
        assert "undefined" not in " ".join(messages)


def test_summary_after_edit_states_it_and_drops_invalid_parts(prior_edit, likelihood_edit):
    prior_summary, likelihood_summary = prior_edit.summary(priors=True), likelihood_edit.summary(priors=True)
    assert "Program: edited (edited.stan)" in str(prior_summary) and "changed the priors" in str(prior_summary)
    assert prior_summary.priors is None and prior_summary.header["Family"] == "gaussian"
    assert likelihood_summary.priors is not None and "Family" not in likelihood_summary.header


@pytest.mark.parametrize(
    "call",
    [
        lambda post: post.log_prior(),
        lambda post: post.prior_summary(),
        lambda post: post.prior_draws(),
        lambda post: post.equation(),
        lambda post: post.prior_sensitivity(),
        lambda post: post.hypothesis("x = 0"),
        lambda post: post.kfold(2),
        lambda post: post.loo(reloo=True, k_threshold=0.01),
        lambda post: post.to_arviz(prior_predictive=True),
        fs.log_marginal_likelihood,
    ],
)
def test_result_after_edited_prior_raises(prior_edit, call):
    with pytest.raises(fs.FrmstanError, match=UNAVAILABLE):
        call(prior_edit)


@pytest.mark.parametrize(
    "call",
    [
        lambda post: post.log_lik(),
        lambda post: post.loo(),
        lambda post: post.predict(),
        lambda post: post.equation(),
        lambda post: post.conditional_effects(),
        lambda post: post.to_arviz(log_likelihood=True),
        lambda post: fs.compare(post, post),
    ],
)
def test_result_after_edited_likelihood_raises(likelihood_edit, call):
    with pytest.raises(fs.FrmstanError, match=UNAVAILABLE):
        call(likelihood_edit)


def test_result_that_edit_does_not_affect_is_returned(prior_edit, likelihood_edit):
    assert prior_edit.hypothesis("x > 0").hypothesis["Post.Prob"].item() == 1
    assert likelihood_edit.prior_draws()["b"].std() == pytest.approx(10, rel=0.2)


def test_guard_with_unlisted_method_denies_it(prior_edit):
    @guard_edited_fits
    class Fit:
        draws = prior_edit.draws

        def compute_new_result(self):
            return 0

    with pytest.raises(fs.FrmstanError, match=r"compute_new_result\(\) is not available"):
        Fit().compute_new_result()


def test_sample_with_edited_marginal_likelihood_omits_random_effects(marginal_likelihood_edit):
    assert not [name for name in marginal_likelihood_edit.variables if name.startswith("r_g")]
    with pytest.raises(fs.FrmstanError, match="rewrite=False"):
        marginal_likelihood_edit.ranef()


def test_sample_with_edited_random_effects_denies_only_new_levels(marginalized, sample_code):
    code = marginalized.update(rewrite=False).stancode()  # the form that the model does not use
    post = sample_code(marginalized, replace_once(code, r"~ std_normal\(\)", "~ student_t(3, 0, 1)"))
    assert post.log_lik().shape == (200, 60)
    with pytest.raises(fs.FrmstanError, match="new or marginalized levels"):
        post.predict({"x": [1], "g": [99]}, allow_new_levels=True)
    with pytest.raises(fs.FrmstanError, match="new or marginalized levels"):
        post.avg_predictions(groups="marginal")
    with pytest.raises(fs.FrmstanError, match="new or marginalized levels"):
        post.conditional_effects(re_formula=None)


def test_sample_with_edited_generated_quantity_reports_its_values(linear, sample_code):
    post = sample_code(linear, append_to_block(linear.stancode(), "generated quantities", "b_Intercept = 7;"))
    assert (post.as_matrix("b_Intercept") == 7).all()
    with pytest.raises(fs.FrmstanError, match="definitions of the model's variables"):
        post.fitted()


def test_sample_with_equivalent_statements_keeps_every_result(linear, sample_code):
    code = replace_once(linear.stancode(), r"y ~ normal\(mu,", "for (n in 1:N) y[n] ~ normal(mu[n],")
    post = sample_code(linear, append_to_block(code, "generated quantities", "b_Intercept *= 1;"))
    assert "did not change the posterior" in repr(post).replace("\n", " ")
    assert post.prior_summary().equals(linear.prior_summary()) and post.log_lik().shape == (200, 60)


def test_sample_with_edited_bound_and_init_respects_both(linear, sample_code):
    code = replace_once(linear.stancode(), "real b_x;", "real<upper=1> b_x; real extra;")
    code = append_to_block(code, "model", "extra ~ std_normal();")
    post = sample_code(linear, code, init={"b_x": 0.5, "extra": 0})
    assert post.as_matrix("b_x").max() < 1 and post.fitted().shape == (60, 4)
    with pytest.raises(fs.FrmstanError, match="init lacks 'extra'"):
        sample_code(linear, code, init={"b_x": 0.5})


@pytest.mark.parametrize("fixture", ["prior_edit", "likelihood_edit", "marginal_likelihood_edit"])
def test_edit_after_round_trip_is_retained(fixture, request, tmp_path):
    post = request.getfixturevalue(fixture)
    post.save(tmp_path / "edited.fit")
    assert json.loads(zipfile.ZipFile(tmp_path / "edited.fit").read("frmstan.json"))["format"] > 1
    copies = [
        fs.load(tmp_path / "edited.fit"),
        pickle.loads(pickle.dumps(post)),
        post.model.from_draws(post.to_arviz()),
    ]
    for copy in copies:
        assert repr(copy) == repr(post) and copy.stancode() == post.stancode()
        assert copy.as_draws().equals(post.as_draws()) and copy.draws.edit == post.draws.edit
    assert post.model.from_draws(post.as_draws()).draws.edit == post.draws.edit


def test_sample_many_with_stan_file_pools_edited_fits(linear, grouped_data, tmp_path):
    (tmp_path / "edited.stan").write_text(append_to_block(linear.stancode(), "model", "b_x ~ normal(9, 0.001);"))
    arguments = {"chains": 1, "draws": 50, "warmup": 100, "seed": 1, "progress": False}
    datasets = [grouped_data, grouped_data.assign(x=grouped_data["x"] + 0.1 * grouped_data["z"])]
    post = fs.sample_many(linear, datasets, imputed=True, stan_file=tmp_path / "edited.stan", **arguments).pool()
    np.testing.assert_allclose(post.as_matrix("b_x"), 9, atol=0.01)
    assert post.draws.edit.changes == ("prior",) and post.log_lik().shape == (100, 60)
    with pytest.raises(fs.FrmstanError, match="run an edited program"):
        linear.calibrate(stan_file=tmp_path / "edited.stan")


def test_update_after_edit_runs_edited_program_or_raises(likelihood_edit):
    assert likelihood_edit.update(draws=20).stancode() == likelihood_edit.stancode()
    with pytest.raises(fs.FrmstanError, match="would run the generated one"):
        likelihood_edit.update(prior="flat")


def test_sample_with_file_cache_compares_program_text(linear, sample_code, tmp_path, capsys):
    code, path = replace_once(linear.stancode(), WIDE_PRIOR, NARROW_PRIOR), tmp_path / "cache.fit"
    sample_code(linear, code, file=path)
    sample_code(linear, code, file=path)
    assert "Sampling again" not in capsys.readouterr().err
    assert sample_code(linear, code + "// new", file=path).stancode().endswith("// new")
    assert linear.sample(2, 100, 100, 1, cores=1, progress=False, file=path).stancode() == linear.stancode()


@pytest.mark.parametrize(
    ("block", "statement", "message"),
    [
        ("model", "b_x ~ normall(0, 1);", "normall"),
        ("model", "b_x ~ normal(0, -sigma);", "Scale parameter"),
        ("model", "for (k in 1:2) { target += y[k + 59] * b_x; }", "out of"),
        ("model", "target += (b_x;", "Syntax error"),
        ("transformed parameters", "real<lower=0> negative = -sigma;", "must be greater"),
        ("generated quantities", "real e = normal_rng(0, -sigma);", "generated quantities failed"),
        ("model", '#include "other.stan"', "#include"),
    ],
)
def test_sample_with_stan_error_names_its_line(linear, sample_code, block, statement, message):
    code = "\n\n" + append_to_block(linear.stancode(), block, statement)
    line_number = code[: code.index(statement)].count("\n") + 1
    with pytest.raises(fs.FrmstanError, match=rf"(?s)line {line_number} of 'edited.stan'.*{message}"):
        sample_code(linear, code)


@pytest.mark.parametrize(("formula", "message"), [("y ~ z", r"standata\(\) lacks"), ("y ~ 1", "another model")])
def test_sample_with_program_of_another_model_raises(linear, grouped_data, sample_code, formula, message):
    with pytest.raises(fs.FrmstanError, match=message):
        sample_code(linear, fs.Model(formula, grouped_data, rewrite=False).stancode())


@pytest.mark.parametrize(
    ("stan_file", "message"), [("absent.stan", "Cannot read"), ("data {\n}", "path of"), (3, "path of")]
)
def test_sample_with_invalid_stan_file_raises(linear, stan_file, message):
    with pytest.raises(fs.FrmstanError, match=message):
        linear.sample(stan_file=stan_file)


def test_command_line_with_stan_file_samples_it(grouped_data, tmp_path):
    grouped_data.to_csv(tmp_path / "data.csv", index=False)
    code = append_to_block(fs.Model("y ~ x", grouped_data).stancode(), "model", "b_x ~ normal(9, 0.001);")
    (tmp_path / "edited.stan").write_text(code, encoding="utf-8")
    arguments = ["y ~ x", tmp_path / "data.csv", "--stan-file", tmp_path / "edited.stan", "-o", tmp_path / "edited.fit"]
    result = CliRunner().invoke(main, ["sample", *map(str, arguments), "--chains=1", "--draws=100", "--seed=1", "-q"])
    assert "Program: edited" in result.output
    assert fs.load(tmp_path / "edited.fit").as_matrix("b_x").mean() == pytest.approx(9, abs=0.01)


def test_write_standata_round_trips_every_value(marginalized, tmp_path):
    marginalized.write_standata(tmp_path / "data.json")
    np.testing.assert_equal(json.loads((tmp_path / "data.json").read_text()), marginalized.standata())


def test_sample_with_include_raises_before_reading_file(marginalized, sample_code, tmp_path):
    (tmp_path / "other.stan").write_text("private text", encoding="utf-8")
    code = append_to_block(marginalized.stancode(), "model", f'\n#include "{tmp_path / "other.stan"}"\n')
    with pytest.raises(fs.FrmstanError, match="#include are not allowed"):
        sample_code(marginalized, code)


def test_sample_with_form_feed_in_comment_detects_edit(marginalized, sample_code):
    code = append_to_block(marginalized.stancode(), "model", "// a \f /*\nsigma ~ normal(1, 1);\n// */\n")
    assert sample_code(marginalized, code).draws.edit.changes == ("prior",)

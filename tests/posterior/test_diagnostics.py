"""The convergence warnings and diagnostics of a posterior."""

import warnings

import numpy as np
import pytest
from support.synthetic_draws import make_synthetic_draws

import frmstan as fs


def test_converged_fit_emits_no_warning(post):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        post.warn_of_trouble()
        assert post.summary().warnings == ()
    assert set(post.diagnose().problems) <= {"rhat"}  # diagnose() uses the stricter R-hat threshold of 1.01


def test_diagnose_detects_one_unconverged_effect_among_many():
    model = fs.Model("y ~ (1 | g)", {"y": np.arange(1000.0), "g": np.arange(1000) // 2})
    draws = make_synthetic_draws(model, 2, 400)
    draws.loc[1, "r_g[321,Intercept]"] = draws.loc[1, "r_g[321,Intercept]"].to_numpy() + 3
    posterior = model.from_draws(draws)
    with pytest.warns(fs.FrmstanWarning, match=r"not converged.*above 1.01 for 'r_g\[321,Intercept\]'"):
        posterior.warn_of_trouble()
    assert {"rhat", "ess"} == set(posterior.diagnose().problems)
    assert "were not checked" in posterior.diagnose().overview


def test_sample_with_unconverged_chains_warns_by_default(sleep):
    unoptimized = sleep.update(rewrite=False)
    with pytest.warns(fs.FrmstanWarning) as records:
        posterior = unoptimized.sample(chains=2, draws=30, warmup=60, seed=1, max_treedepth=1, progress=False)
    messages = " ".join(str(warning.message) for warning in records)
    assert "maximum tree depth of 1" in messages
    assert "have not converged" in messages
    assert records[0].filename == __file__
    assert "Warning: The chains have not converged" in str(posterior)


def test_diagnose_reports_divergences_low_energy_and_stuck_chain(post):
    stats = {name: value.copy() for name, value in post.draws.stats.items()}
    stats["divergent__"][1, :7] = 1
    stats["energy__"][0] = np.arange(600)
    stats["lp__"][1] = -3
    posterior = fs.Posterior(post.model, post.draws.values, 2, stats, "", {"adapt_delta": 0.95})
    with pytest.warns(fs.FrmstanWarning):
        assert any(
            "7 of 1,200 transitions" in message and "adapt_delta=0.99" in message
            for message in posterior.summary().warnings
        )
    report = posterior.diagnose()
    assert not report.ok
    assert report.problems["energy"].startswith("In 1 of 2 chains")
    assert report.problems["stuck"].startswith("Chain 1 never moved")
    nuts_params = posterior.nuts_params()
    assert list(nuts_params.columns) == ["Chain", "Iteration", "Parameter", "Value"]
    divergent = nuts_params.query("Parameter == 'divergent__' and Value == 1")
    assert (list(divergent["Chain"]), list(divergent["Iteration"])) == ([1] * 7, list(range(7)))


def test_convergence_of_pooled_imputations_is_computed_per_imputation(sleep):
    draws = make_synthetic_draws(sleep, 4, 300)
    draws["b_Days"] += np.repeat([0, 10], 600)
    pooled = fs.Posterior(sleep, sleep.from_draws(draws).draws.values, 4, provenance={"imputations": 2})
    imputation_fits = [sleep.from_draws(draws.loc[chains]) for chains in ([0, 1], [2, 3])]
    row = pooled.summary().table.loc["b_Days"]
    assert row["Rhat"] == max(fit.rhat()["b_Days"] for fit in imputation_fits) < 1.05
    assert row["Bulk_ESS"] == pytest.approx(sum(fit.ess().loc["b_Days", "Bulk_ESS"] for fit in imputation_fits))
    assert "pooled over 2 imputed data sets" in str(pooled)


def test_convergence_diagnostics_of_approximate_draws_raise(post):
    provenance = {"approximate": True, "algorithm": "Pathfinder", "pareto_k": 0.9}
    approximate = fs.Posterior(post.model, post.draws.values, 1, provenance=provenance)
    assert "approximate (Pathfinder); confirm with NUTS" in str(approximate)
    assert "Rhat" not in str(approximate)
    for method in (
        approximate.rhat,
        approximate.neff_ratio,
        approximate.diagnose,
        lambda: approximate.summary(mc_se=True),
    ):
        with pytest.raises(fs.FrmstanError, match="not from a Markov chain"):
            method()

"""Default sampling continues until it has converged, and warns of any remaining problem."""

import numpy as np
import pytest
from scipy import special, stats

import frmstan as fs
from frmstan.draws import container
from frmstan.draws.convergence import check_convergence
from frmstan.sampling import attempts
from frmstan.stats.screening import ScreeningResult

SETTINGS = {"seed": 1, "cores": 1, "progress": False}


@pytest.fixture(scope="module")
def slow_mixing_model():
    """A slope with a spike-and-slab posterior. NUTS moves slowly between the spike at 0 and the slab."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=30)
    y = 0.6 * x + rng.normal(size=30)
    return fs.Model("y ~ 0 + x; sigma = 1", {"x": x, "y": y}, prior="prior(cauchy(0, 0.01), class = b)")


@pytest.mark.filterwarnings("error::frmstan.FrmstanWarning")
def test_sample_with_slow_mixing_thins_until_converged(slow_mixing_model):
    posterior = slow_mixing_model.sample(**SETTINGS, adapt_delta=0.95)
    assert posterior.provenance["final_thin"] > 1
    assert posterior.as_array().shape[:2] == (1000, 4)
    assert posterior.rhat("b_x").max() <= 1.01 and posterior.ess("b_x").min(axis=None) >= 400
    assert f"run again with thin={posterior.provenance['final_thin']}" in " ".join(str(posterior.summary()).split())
    grid = np.linspace(-2, 3, 50_001)
    x, y = slow_mixing_model.data[["x", "y"]].to_numpy().T
    weights = special.softmax(stats.norm.logpdf(y, grid[:, None] * x).sum(axis=1) + stats.cauchy.logpdf(grid, 0, 0.01))
    assert (posterior.as_draws()["b_x"] < 0.1).mean() == pytest.approx(weights[grid < 0.1].sum(), abs=0.06)


@pytest.mark.parametrize(("rhat", "ess", "thin"), [(1.012, 800.0, 2), (1.024, 300.0, 4)], ids=["marginal", "poor"])
def test_sample_with_high_rhat_thins_its_draws_and_continues(monkeypatch, rhat, ess, thin):
    model = fs.Model("Reaction ~ Days", fs.load_dataset("sleepstudy"))
    initial_draws = model.sample(**SETTINGS).as_array("sigma")
    results = iter([ScreeningResult(np.zeros(1, dtype=int), np.array([rhat]), np.array([ess]))])
    monkeypatch.setattr(
        attempts, "check_convergence", lambda *inputs: next(results, None) or check_convergence(*inputs)
    )
    posterior = model.sample(**SETTINGS)
    continued_draws = posterior.as_array("sigma")
    assert posterior.provenance["final_thin"] == thin and posterior.diagnose().ok
    assert continued_draws.shape == initial_draws.shape
    np.testing.assert_array_equal(continued_draws[: 1000 // thin], initial_draws[::thin])
    assert continued_draws[500:].mean() == pytest.approx(initial_draws.mean(), abs=0.3)


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.parametrize("draw_count", [100, 1000])
def test_sample_and_summary_screen_convergence_once(monkeypatch, draw_count):
    calls = []
    for module in (attempts, container):
        monkeypatch.setattr(module, "check_convergence", lambda *inputs: calls.append(1) or check_convergence(*inputs))
    posterior = fs.Model("Reaction ~ Days", fs.load_dataset("sleepstudy")).sample(**SETTINGS, draws=draw_count)
    assert posterior.summary().warnings == tuple(posterior.diagnose().problems.values())
    assert len(calls) == 1


def test_sample_with_fewer_draws_warns_instead_of_continuing(slow_mixing_model):
    with pytest.warns(fs.FrmstanWarning) as caught:
        posterior = slow_mixing_model.sample(**SETTINGS, draws=100, adapt_delta=0.95)
    assert any("effective sample size is below 400" in str(warning.message) for warning in caught)
    assert posterior.provenance["final_thin"] == 1
    assert "Warning: The effective sample size is below 400" in str(posterior)
    assert not posterior.diagnose().converged


def test_sample_with_improper_posterior_warns_of_unbounded_density():
    y = np.r_[np.zeros(28), np.random.default_rng(0).normal(size=12)]
    with pytest.warns(fs.FrmstanWarning) as caught:
        posterior = fs.Model("y ~ 1", {"y": y}, "student").sample(**SETTINGS, draws=100, max_treedepth=6)
    assert any("may be improper, and the draws" in str(warning.message) for warning in caught)
    assert not posterior.diagnose().converged


def test_sample_with_file_of_version_0_1_refits(tmp_path, capsys):
    model, path = fs.Model("Reaction ~ Days", fs.load_dataset("sleepstudy")), tmp_path / "old.fit"
    posterior = model.sample(**SETTINGS)
    posterior.provenance["frmstan_version"] = "0.1.0"
    posterior.save(path)
    assert fs.load(path).as_draws().equals(posterior.as_draws())
    assert model.sample(**SETTINGS, file=path).provenance["frmstan_version"] == fs.__version__
    assert "version of frmstan (0.1.0" in capsys.readouterr().err
    model.sample(**SETTINGS, file=path)
    assert capsys.readouterr().err == ""


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_sample_with_divergences_retries_with_higher_adapt_delta(capsys):
    data = {"y": np.tile([1.0, -1.0, 0.5, -0.5], 4), "g": np.repeat(np.arange(4), 4)}
    funnel_model = fs.Model("y ~ (1 | g)", data, reparameterize=False)
    provenance = funnel_model.sample(seed=1, draws=500).provenance
    assert provenance["divergences_before_retry"] > 0 and provenance["final_adapt_delta"] > 0.95
    assert "Sampling once more" in capsys.readouterr().err
    provenance = funnel_model.sample(seed=1, draws=500, adapt_delta=0.8, progress=False).provenance
    assert provenance["final_adapt_delta"] == 0.8

"""Threading, executors and approximate algorithms on an installed CmdStan. The tests share one compiled program."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.codegen import reduce_sum

RNG = np.random.default_rng(1)
DATA = pd.DataFrame({"x": RNG.normal(size=400)})
DATA["count"] = RNG.poisson(np.exp(1 + DATA.x / 2))
MODEL = fs.Model("count ~ x", DATA, "poisson", "flat", rewrite={"pool rows": False})


@pytest.fixture
def sample_threaded(cmdstan_engine, monkeypatch):
    """A function that samples `MODEL` on two threads, although threading is not profitable at its size."""
    monkeypatch.setattr(reduce_sum, "_THREADING_OVERHEAD", -1e9)
    engine_options = {"backend": "auto", "cmdstan": cmdstan_engine.description["engine_version"]}
    return lambda **arguments: MODEL.sample(seed=1, threads=2, progress=False, **engine_options, **arguments)


@pytest.fixture(scope="module")
def normal_approximation():
    """The posterior mode and the standard deviations from the inverse information, computed by Newton's method."""
    design, mode = np.column_stack([np.ones(len(DATA)), DATA.x]), np.array([1.0, 0.5])
    for _ in range(10):
        covariance = np.linalg.inv(design.T @ (np.exp(design @ mode)[:, None] * design))
        mode += covariance @ design.T @ (DATA["count"].to_numpy() - np.exp(design @ mode))
    return mode, np.sqrt(np.diag(covariance))


@pytest.mark.slow
def test_sample_threaded_on_executor_matches_local_draws(sample_threaded, normal_approximation):
    local_post = sample_threaded(chains=2, draws=500)
    with ThreadPoolExecutor(2) as executor:
        assert sample_threaded(chains=2, draws=500, executor=executor).as_draws().equals(local_post.as_draws())
    assert "reduce_sum_static" in local_post.stancode() and local_post.provenance["engine"] == "cmdstan"
    assert local_post.fixef()["Estimate"].to_numpy() == pytest.approx(normal_approximation[0], abs=0.006)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Pareto k")
@pytest.mark.parametrize(
    ("algorithm", "tolerance"), [("laplace", 0.07), ("pathfinder", 0.12), ("fullrank", 0.4), ("meanfield", 0.4)]
)
def test_approximation_of_nearly_normal_posterior_recovers_moments(
    sample_threaded, normal_approximation, algorithm, tolerance, tmp_path
):
    post, (mode, sds) = sample_threaded(algorithm=algorithm), normal_approximation
    draws = post.as_matrix(["b_Intercept", "b_x"])
    assert draws.shape == (4000, 2)
    assert (draws.mean(axis=0) - mode) / sds == pytest.approx(0, abs=tolerance)
    assert draws.std(axis=0) / sds == pytest.approx(1, abs=tolerance)
    post.save(tmp_path / "approximate.fit")
    summary_text = str(fs.load(tmp_path / "approximate.fit"))
    assert "approximate" in summary_text and "Pareto k" in summary_text and "Rhat" not in summary_text
    with pytest.raises(fs.FrmstanError, match="no R-hat"):
        post.rhat()


@pytest.mark.slow
def test_pathfinder_with_same_seed_gives_same_draws(sample_threaded):
    first, second = (sample_threaded(algorithm="pathfinder", draws=50).as_draws() for _ in range(2))
    assert first.equals(second)


def test_laplace_with_centered_group_effects_raises(cmdstan_engine):
    model = fs.Model("count ~ (1 | g)", DATA.assign(g=np.arange(400) % 5), "poisson", reparameterize=False)
    with pytest.raises(fs.FrmstanError, match="no mode"):
        model.sample(algorithm="laplace", backend="cmdstan", cmdstan=cmdstan_engine.description["engine_version"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "advi"}, "the last two are ADVI"),
        ({"algorithm": "laplace", "backend": "stanli"}, "embedded engine does not support"),
        ({"algorithm": "laplace", "backend": "auto", "cmdstan": "2.99"}, "2.99"),
        ({"algorithm": "pathfinder", "warmup": 10}, "does not accept warmup"),
    ],
)
def test_sample_with_invalid_algorithm_arguments_raises(arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        MODEL.sample(**arguments)

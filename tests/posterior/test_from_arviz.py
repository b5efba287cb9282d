"""`from_draws` restores a fit from its ArviZ tree, and rejects the tree of another model."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

RNG = np.random.default_rng(1)
DATA = pd.DataFrame(
    {"x": RNG.normal(size=40), "y": RNG.exponential(size=40), "g": np.resize(["a b", "c,d", "e"], 40)}
).assign(rating=np.resize([1, 2, 3, 4], 40))


def test_round_trip_of_sampled_fit_keeps_draws_and_statistics(post):
    restored = post.model.from_draws(post.to_arviz())
    pd.testing.assert_frame_equal(restored.as_draws(), post.as_draws(), rtol=1e-12)
    pd.testing.assert_frame_equal(restored.nuts_params(), post.nuts_params())
    assert (str(restored), restored.stancode()) == (str(post), post.stancode())


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::FutureWarning")
def test_round_trip_through_zarr_keeps_summary(post, tmp_path):
    post.to_arviz().to_zarr(tmp_path / "fit.zarr")
    restored = fs.Posterior.from_draws(post.model, xr.open_datatree(tmp_path / "fit.zarr", engine="zarr"))
    assert str(restored) == str(post)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ s(x, k = 5)", "gaussian"),
        ("y ~ x + (x | p | g); sigma ~ (1 | p | g)", "gaussian"),
        ("rating ~ x + (1 | g)", "cumulative"),
        ("rating ~ x + (1 | g)", "categorical"),
        ("mvbind(x, y) ~ (1 | g/rating)", "gaussian"),
    ],
)
def test_round_trip_keeps_predictions(formula, family):
    post = make_synthetic_posterior(fs.Model(formula, DATA, family))
    restored = fs.Model(formula, DATA, family).from_draws(post.to_arviz())
    assert restored.nchains == post.nchains
    np.testing.assert_array_equal(restored.posterior_epred(DATA[:5]), post.posterior_epred(DATA[:5]))


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_round_trip_of_draws_from_ml_fit_keeps_internal_coordinates():
    post = fs.Model("y ~ (1 | g)", DATA).mle().sample(chains=1, draws=20, seed=1, progress=False)
    restored = post.model.from_draws(post.to_arviz())
    pd.testing.assert_frame_equal(restored.as_draws("theta_1"), post.as_draws("theta_1"))


def test_round_trip_without_group_effects_keeps_them_absent():
    post = make_synthetic_posterior(fs.Model("y ~ x + (1 | g)", DATA))
    values = {variable: value for variable, value in post.draws.values.items() if variable.class_ != "r"}
    marginal = fs.Posterior(post.model, values, post.nchains)
    pd.testing.assert_frame_equal(post.model.from_draws(marginal.to_arviz()).as_draws(), marginal.as_draws())


def test_thinned_and_reordered_tree_is_matched_by_coordinate(post):
    tree = post.to_arviz().isel(chain=[1], draw=slice(None, None, 2), Subject=slice(None, None, -1))
    np.testing.assert_allclose(post.model.from_draws(tree).as_matrix(), post.as_matrix()[600::2], rtol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"formula": "y ~ x"}, "variables differ"),
        ({"family": "lognormal"}, "family or data differ"),
        ({"data": DATA.assign(x=DATA["x"] ** 3)}, "family or data differ"),
        ({"prior": "prior(normal(0, 1), class = b)"}, "priors differ"),
    ],
)
def test_tree_of_another_model_is_rejected(changes, message):
    model = fs.Model("y ~ s(x, k = 5)", DATA)
    with pytest.raises(fs.FrmstanError, match=f"another model.*{message}"):
        model.update(**changes).from_draws(make_synthetic_posterior(model).to_arviz())


def test_tree_without_chain_dimension_is_rejected(post):
    with pytest.raises(fs.FrmstanError, match="'chain' and 'draw'"):
        post.model.from_draws(post.to_arviz().sel(chain=0))


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_round_trip_of_pooled_fit_keeps_rhat_and_rejects_other_chain_order():
    imputations = [DATA, DATA.assign(y=DATA.y + 3 * DATA.x)]
    model = fs.Model("y ~ center(x)", DATA)
    pooled = fs.sample_many(model, imputations, imputed=True, chains=2, draws=100, cores=1, seed=1).pool()
    tree = pooled.to_arviz()
    restored = model.from_draws(tree)
    np.testing.assert_allclose(restored.rhat(), pooled.rhat())
    np.testing.assert_allclose(restored.log_lik(DATA[:3]), pooled.log_lik(DATA[:3]))
    with pytest.raises(fs.FrmstanError, match="only the first imputed data set"):
        restored.loo()
    for chains in ([0, 1], [0, 2, 1, 3], [0, 0, 1, 1]):
        with pytest.raises(fs.FrmstanError, match="all chains in their original order"):
            model.from_draws(tree.sel(chain=chains))

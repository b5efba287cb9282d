"""The main models of brms's vignettes, written as they are there, on synthetic data with the same columns."""

import numpy as np
import pandas as pd
import pytest
from support.densities import assert_same_density

import frmstan as fs

_rng, ROW_COUNT = np.random.default_rng(4), 60
_NUMERIC_COLUMNS = ("symptom_post", "x", "x0", "x1", "x2", "y", "tarsus", "back", "hatchdate", "ability", "ls", "Zr")
_INCOME_LEVELS = ["below_20", "20_to_40", "40_to_100", "greater_100"]
_SPECIES = [f"sp_{k}" for k in range(12)]
DATA = pd.DataFrame(
    {
        name: _rng.normal(size=ROW_COUNT)
        for name in (*_NUMERIC_COLUMNS, "phen", "cofactor", "spec_mean_cf", "within_spec_cf")
    }
    | {
        name: _rng.integers(0, 3, ROW_COUNT)
        for name in ("count", "persons", "child", "phen_pois", "fac", "city", "age")
    }
    | {name: _rng.integers(0, 2, ROW_COUNT) for name in ("camper", "answer")}
    | {name: _rng.choice(_SPECIES, ROW_COUNT) for name in ("phylo", "species", "fosternest", "dam")}
    | {name: np.where(_rng.random(ROW_COUNT) < 0.3, np.nan, _rng.normal(size=ROW_COUNT)) for name in ("bmi", "chl")}
).assign(
    group=_rng.choice(["treat", "placebo"], ROW_COUNT),
    sex=_rng.choice(["Fem", "Male", "UNK"], ROW_COUNT),
    income=pd.Categorical(_rng.choice(_INCOME_LEVELS, ROW_COUNT), _INCOME_LEVELS, ordered=True),
    se=_rng.exponential(0.5, ROW_COUNT),
    N=_rng.integers(8, 90, ROW_COUNT),
    obs=range(1, ROW_COUNT + 1),
)
KINSHIP = pd.DataFrame(sum(np.kron(np.eye(12 // k), np.ones((k, k))) for k in (1, 2, 6)) / 3, _SPECIES, _SPECIES)

_NEST_TERMS = "(1|p|fosternest) + (1|q|dam)"
_PHYLO_TERM = "(1|gr(phylo, cov = A))"
_PHYLO_PRIORS = """c(
    prior(normal(0, 10), "b"),
    prior(normal(0, 50), "Intercept"),
    prior(student_t(3, 0, 20), "sd"),
    prior(student_t(3, 0, 20), "sigma")
  )"""
# Each model has a formula, a family and priors.
MODELS = [
    ("bf(symptom_post ~ group, sigma ~ group)", "gaussian()", None),
    ("count ~ persons + child + camper", "zero_inflated_poisson()", None),
    ("bf(count ~ persons + child + camper, zi ~ child)", "zero_inflated_poisson()", None),
    ("bf(y ~ s(x1) + s(x2) + (1|fac), sigma ~ s(x0) + (1|fac))", "gaussian()", None),
    ("bf(bmi | mi() ~ age * mi(chl)) +\n  bf(chl | mi() ~ age) + set_rescor(FALSE)", None, None),
    ("bf(bmi | mi() ~ age * mi(chl)) +\n  bf(chl | mi(se) ~ age) + set_rescor(FALSE)", None, None),
    ("ls ~ mo(income)", None, 'prior(dirichlet(c(2, 1, 1)), class = "simo", coef = "moincome1")'),
    ("ls ~ mo(income)*age", None, None),
    ("ls ~ mo(income)*age + (mo(income) | city)", None, None),
    (f"bf(mvbind(tarsus, back) ~ sex + hatchdate + {_NEST_TERMS}) +\n  set_rescor(TRUE)", None, None),
    (f"bf(tarsus ~ sex + {_NEST_TERMS}) + bf(back ~ hatchdate + {_NEST_TERMS}) + set_rescor(TRUE)", None, None),
    (
        f"(bf(tarsus ~ sex + {_NEST_TERMS}) +\n  lf(sigma ~ 0 + sex) + skew_normal()) + "
        f"(bf(back ~ s(hatchdate) + {_NEST_TERMS}) +\n  gaussian()) + set_rescor(FALSE)",
        None,
        None,
    ),
    (
        "bf(y ~ b1 * exp(b2 * x), b1 + b2 ~ 1, nl = TRUE)",
        None,
        'prior(normal(1, 2), nlpar = "b1") +\n  prior(normal(0, 2), nlpar = "b2")',
    ),
    (
        "bf(cum ~ ult * (1 - exp(-(dev/theta)^omega)),\n ult ~ 1 + (1|AY), omega ~ 1, theta ~ 1,\n nl = TRUE)",
        "gaussian()",
        'c(prior(normal(5000, 1000), nlpar = "ult"), prior(normal(1, 2), nlpar = "omega"), '
        'prior(normal(45, 10), nlpar = "theta"))',
    ),
    (
        "bf(answer ~ 0.33 + 0.67 * inv_logit(eta),\n eta ~ ability, nl = TRUE)",
        'bernoulli("identity")',
        'prior(normal(0, 5), nlpar = "eta")',
    ),
    (
        "bf(answer ~ guess + (1 - guess) * inv_logit(eta),\n eta ~ 0 + ability, guess ~ 1, nl = TRUE)",
        'bernoulli("identity")',
        'c(prior(normal(0, 5), nlpar = "eta"), prior(beta(1, 1), nlpar = "guess", lb = 0, ub = 1))',
    ),
    (f"phen ~ cofactor + {_PHYLO_TERM}", "gaussian()", _PHYLO_PRIORS),
    (f"phen ~ spec_mean_cf + within_spec_cf + {_PHYLO_TERM} + (1|species)", "gaussian()", _PHYLO_PRIORS),
    (
        f"Zr | se(sqrt(1 / (N - 3))) ~ 1 + {_PHYLO_TERM} + (1|obs)",
        "gaussian()",
        'c(prior(normal(0, 10), "Intercept"), prior(student_t(3, 0, 10), "sd"))',
    ),
    (f"phen_pois ~ cofactor + {_PHYLO_TERM} + (1|obs)", 'poisson("log")', None),
]


def build_model(formula, family, prior):
    data = fs.load_dataset("loss") if "cum" in formula else DATA
    return fs.Model(formula, data, family, prior, data2={"A": KINSHIP} if _PHYLO_TERM in formula else None)


@pytest.mark.parametrize(("formula", "family", "prior"), MODELS, ids=range(len(MODELS)))
def test_vignette_model_optimized_density_matches_unoptimized(formula, family, prior):
    assert_same_density(build_model(formula, family, prior), tolerance=1e-6)

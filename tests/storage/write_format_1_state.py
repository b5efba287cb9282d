"""Write format_1_state/: fits that cover every kind of stored state, and the results that their writer computed.

Run it with frmstan 0.1.0 (commit 705860d) installed, from a directory outside any checkout. It skips a fit that exists:
add cases, but never regenerate one.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import frmstan as fs

DIRECTORY = Path(__file__).with_name("format_1_state")
ROW_COUNT, NEW_ROW_COUNT = 36, 6
SITES = list("abcdef")


def make_data(seed, row_count):
    """Return `row_count` rows. With another `seed`, the continuous columns have other means, ranges and quantiles."""
    rng, index = np.random.default_rng(seed), np.arange(row_count)
    x, z = rng.uniform(10, 30, row_count).round(2), rng.normal(2, 1, row_count).round(2)
    y = (0.2 * x + z + rng.normal(size=row_count)).round(2)
    return pd.DataFrame(
        {
            "y": y,
            "y2": (z + rng.normal(size=row_count)).round(2),
            "x": x,
            "z": z,
            "w": rng.uniform(0.5, 2, row_count).round(2),
            "sdx": 0.3,
            "month": rng.integers(1, 13, row_count),
            "count": rng.poisson(4, row_count),
            "duration": rng.gamma(4, 5, row_count).round(1),
            "censored": (index % 5 == 0).astype(int),
            "rating": rng.permutation(index % 4 + 1),
            "visit": index // 6 % 3 + 1 if row_count == ROW_COUNT else index % 3 + 1,
            "time": index // 6 + 1,
            "site": np.resize(SITES, row_count),
            "site2": rng.permutation(np.resize(SITES, row_count)),
            "arm": np.resize(["control", "drug"], row_count),
            "diet": rng.permutation(np.resize(["fish", "meat", "plant"], row_count)),
            "soil": rng.permutation(np.resize(["clay", "loam", "sand"], row_count)),
            "batch": rng.permutation(np.resize([7, 9, 10], row_count)),
            "dose": pd.Categorical(
                rng.permutation(np.resize(["low", "mid", "high"], row_count)), ["low", "mid", "high"], True
            ),
            "smoker": rng.permutation(index % 2 == 0),
            "id": 2**60 + index % 3,
        }
    )


def make_chain_adjacency(size):
    return np.eye(size, k=1) + np.eye(size, k=-1)


def make_covariance(size):
    return 0.5 ** abs(np.subtract.outer(np.arange(size), np.arange(size)))


def label_sites(matrix):
    return pd.DataFrame(matrix, SITES[::-1], SITES[::-1])


DATA, NEW_DATA = make_data(1, ROW_COUNT), make_data(2, NEW_ROW_COUNT).iloc[::-1].reset_index(drop=True)
NEW_DATA = NEW_DATA.assign(x=NEW_DATA["x"].clip(12, 28), duration=NEW_DATA["duration"].clip(10, 25), sdx=0.0)
STEP_CONTRASTS = pd.DataFrame({"Loam": [-2, 1, 1], "Sand": [-1, -1, 2]}, ["clay", "loam", "sand"]) / 3
CUSTOM_FAMILY = fs.custom_family(
    "log_logistic",
    dpars=["mu", "shape"],
    links="log",
    support=(0, float("inf")),
    log_density="logistic_lpdf(log(y), log(mu), 1 / shape) - log(y)",
    log_cdf="log_inv_logit(shape * log(y / mu))",
    mean="mu * (pi() / shape) / sin(pi() / shape)",
)
# The arguments of `Model`, and "newdata" where `NEW_DATA` does not apply.
CASES = {
    "transforms": {
        "formula": "y | weights(w, scale = TRUE) ~ bs(x, df = 4) + ns(z, df = 2) + poly(w, 2) + offset(log(w)); "
        "sigma ~ scale(month) + I(z - mean(z)) + I(w / max(w)) + offset(w / 10)",
        "prior": "prior(normal(0, 2), class = b) + prior(normal(0, 0.1), class = b, dpar = sigma)",
    },
    "factors": {
        "formula": "y ~ diet + soil + dose + factor(batch) + cut(x, 3) + relevel(factor(site2), 'c') + arm + smoker; "
        "sigma ~ interaction(arm, smoker) + cut(w, c(0, 1, 3))",
        "contrasts": {"diet": "sum", "soil": STEP_CONTRASTS, "batch": "helmert", "arm": "poly"},
        "prior": "prior(normal(0, 2), class = b) + prior(normal(0, 0.1), class = b, dpar = sigma)",
        "data": DATA.set_axis([f"row {index}" for index in range(ROW_COUNT)]),
    },
    "smooths": {
        "formula": "y ~ arm + s(x, k = 4, by = arm) + s(z, bs = 'cr', k = 4) + s(month, bs = 'cc', k = 5) "
        "+ s(w, k = 4, by = z) + s(duration, bs = 'cr', k = 4, by = dose)"
    },
    "smooth_surfaces": {
        "formula": "y ~ s(z, w, k = 6) + t2(x, month, k = c(3, 4), bs = c('cr', 'cc')); sigma ~ s(x, k = 4)"
    },
    "smooth_knots": {
        "formula": "y ~ s(x, bs = 'cr', k = 4) + s(month, bs = 'cc', k = 4) + s(z, k = 4)",
        "knots": {"x": [10, 14, 22, 30], "month": [0.5, 12.5], "z": [0, 1, 2, 3, 4]},
    },
    "gp_approximate": {
        "formula": "y ~ gp(x, k = 5, by = arm) + gp(z, w, k = 3, iso = FALSE, c = 2, cov = 'matern32'); "
        "sigma ~ gp(month, k = 3, scale = FALSE, gr = FALSE)"
    },
    "gp_exact": {"formula": "y ~ gp(x, cov = 'matern32') + gp(month, by = arm, cov = 'exponential')"},
    "special_terms": {"formula": "y ~ mo(dose) * z + mo(visit) + me(x, sdx) + me(w, sdx) + (mo(dose) | site)"},
    "missing_values": {
        "formula": "bf(y | mi() ~ mi(z) + x) + bf(z | mi() ~ w) + set_rescor(FALSE)",
        "data": DATA.assign(y=DATA["y"].mask(DATA.index == 3), z=DATA["z"].mask(DATA.index % 9 == 1)),
    },
    "ordinal": {"formula": "dose ~ z + cs(w)", "family": "sratio(link = 'cloglog')"},
    "ordinal_groups": {
        "formula": "rating | thres(gr = arm) ~ z + (1 | site)",
        "family": "cumulative(link = 'probit', threshold = 'equidistant')",
    },
    "categorical": {"formula": "diet ~ z + (1 | site)", "family": "categorical(refcat = 'meat')"},
    "cox": {"formula": "duration | cens(censored) + bhaz(gr = arm, df = 4) ~ z", "family": "cox"},
    "subsets": {
        "formula": "bf(y | subset(smoker) ~ poly(x, 2) + diet + (1 | p | site)) "
        "+ bf(count | subset(w > 0.8) ~ s(z, k = 4) + (1 | p | site), family = poisson()) + set_rescor(FALSE)"
    },
    "groups": {
        "formula": "y ~ (1 + mmc(z, w) | mm(site, site2, weights = cbind(w, x))) + (1 | gr(site, cov = A)) "
        "+ (1 | gr(site2, dist = 'student')) + (1 | id) + (1 | arm/batch)",
        "data2": {"A": label_sites(make_covariance(6))},
    },
    "group_structures": {
        "formula": "y ~ (z | gr(site, by = arm)) + ou(0 + numFactor(visit) | site2) + cs(0 + dose | batch)"
    },
    "car": {
        "formula": "count ~ z + car(W, gr = site, type = 'bym2')",
        "family": "poisson",
        "data2": {"W": label_sites(make_chain_adjacency(6))},
    },
    "sar": {
        "formula": "y ~ x + sar(W, type = 'error')",
        "data2": {"W": csr_array(make_chain_adjacency(ROW_COUNT) / 2)},
    },
    "fcor": {"formula": "y ~ x + fcor(V)", "data2": {"V": make_covariance(ROW_COUNT)}},
    "arma": {"formula": "y ~ x + arma(time, site)", "newdata": make_data(3, 12)},
    "unstr": {"formula": "y ~ x + unstr(visit, site)", "data": DATA.iloc[1:18]},
    "mixture": {"formula": "y ~ z; theta2 ~ w", "family": "mixture(gaussian, student)"},
    "nonlinear": {
        "formula": "bf(y ~ a * exp(b * scale(x)) + (arm == 'drug'), a ~ z + (1 | site), b ~ 1, nl = TRUE)",
        "prior": "prior(normal(3, 1), nlpar = a) + prior(normal(0, 0.3), nlpar = b, lb = 0)",
    },
    "multivariate": {"formula": "bf(mvbind(y, y2) ~ scale(x) + (1 | p | site)) + set_rescor(TRUE)"},
    "shrinkage": {
        "formula": "y ~ x + z + w; sigma ~ z + w",
        "prior": "prior(horseshoe(par_ratio = 0.3)) + prior(R2D2(), dpar = sigma)",
    },
    "custom_family": {
        "formula": "duration | cens(censored) ~ z",
        "family": CUSTOM_FAMILY,
        "prior": "prior(gamma(20, 5), class = shape, lb = 1)",
    },
    "model_arguments": {
        "formula": "bf(count ~ 0 + Intercept + z + (z | site), zi = 0.1, center = FALSE)",
        "family": "zero_inflated_negbinomial(link = 'sqrt')",
        "prior": "prior(normal(1, 1), class = b) + prior(constant(5), class = shape) + prior(lkj(2), class = cor)",
        "sample_prior": "yes",
        "reparameterize": False,
        "rewrite": False,
    },
    "optimizer_choices": {
        "formula": "y ~ s(x, k = 4); sigma ~ 1",
        "prior": "prior(normal(0, 1), class = b)",
        "sample_prior": "only",
        "rewrite": {"penalised coefficients": "non-centred"},
    },
}


def compute_results(post, newdata):
    """Return the first draw's results, as a list of calls with their values. Calls that 0.1.0 rejects are omitted."""
    results = []
    responses = ["y", "count"] if "subset(" in post.model.formula.text else [None]
    for method in ("posterior_linpred", "posterior_epred", "log_lik"):
        for rows in ("training", "new"):
            for response in responses:
                try:
                    values = getattr(post, method)(newdata if rows == "new" else None, resp=response, seed=1)
                except fs.FrmstanError as error:
                    print(f"  omitted {method} on {rows} rows: {error}")
                    continue
                rounded = [float(f"{value:.11g}") for value in values[0].ravel()]
                results.append({"method": method, "rows": rows, "resp": response, "values": rounded})
    return results


def write_case(name, data=DATA, newdata=NEW_DATA, **arguments):
    model = fs.Model(data=data, **arguments)
    post = model.sample(chains=1, warmup=60, draws=4, max_treedepth=5, seed=1, backend="stanli", progress=False)
    newdata = newdata[[column for column in newdata if column in model.data]]
    expected = {
        "newdata": newdata.to_dict("list"),
        "draw": post.as_draws().iloc[0].to_dict(),
        "priors": post.prior_summary().to_dict("list"),
        "results": compute_results(post, newdata),
    }
    (DIRECTORY / f"{name}.json").write_text(json.dumps(expected) + "\n")
    post.save(DIRECTORY / f"{name}.fit")


if __name__ == "__main__":
    if fs.__version__ != "0.1.0":
        raise SystemExit(f"These fits must be written by frmstan 0.1.0, not {fs.__version__}.")
    warnings.simplefilter("ignore", fs.FrmstanWarning)
    DIRECTORY.mkdir(exist_ok=True)
    for case_name, case_arguments in CASES.items():
        if not (DIRECTORY / f"{case_name}.fit").exists():
            print(case_name)
            write_case(case_name, **case_arguments)

"""A model with simulated data for each kind of term, for sweep.py."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from sweep_case import SweepCase

_TIME_COUNT, _SPARSE_PREDICTOR_COUNT = 5, 20


def simulate_independent_rows(row_count):
    """Return `row_count` rows with responses for smooth, non-linear, latent-variable, mixture and sparse models."""
    rng = np.random.default_rng(row_count)
    u, v = rng.uniform(-1, 1, (2, row_count))
    x, z, noise, second_noise = rng.standard_normal((4, row_count))
    sparse_design = rng.standard_normal((row_count, _SPARSE_PREDICTOR_COUNT))
    ordinal, g = rng.integers(0, 5, row_count), np.arange(row_count) % (row_count // 10)
    sine, effects, dose = np.sin(3 * u), rng.standard_normal(g.max() + 1), 2 * (u + 1)
    columns = {"u": u, "v": v, "x": x, "z": z, "g": g, "ordinal": ordinal}
    columns |= {
        "y": x + 0.5 * z + noise,
        "y2": z + 0.6 * noise + 0.8 * second_noise,
        "smooth": sine + 0.5 * noise,
        "surface": sine * np.cos(2 * v) + 0.5 * noise,
        "count": rng.poisson(np.exp(1 + 0.7 * sine)),
        "heteroscedastic": sine + np.exp(np.cos(3 * v) - 1) * noise,
        "monotonic": np.take([0, 0.2, 1, 1.2, 2], ordinal) + x + noise,
        "dose": dose,
        "decay": 5 * np.exp(-0.7 * dose) + 0.3 * noise,
        "grouped_decay": (5 + effects[g]) * np.exp(-0.7 * dose) + 0.3 * noise,
        "xnoisy": x + 0.4 * second_noise,
        "se": 0.4,
        "xmissing": np.where(rng.random(row_count) < 0.2, np.nan, x),
        "bimodal": 0.5 * x + noise + 6 * rng.binomial(1, expit(z - 0.5)),
        "sparse": sparse_design[:, :3] @ [1, -0.7, 0.4] + noise,
    }
    columns |= {f"w{k}": sparse_design[:, k] for k in range(_SPARSE_PREDICTOR_COUNT)}
    return pd.DataFrame(columns), {}


def simulate_panel(row_count, time_count=_TIME_COUNT):
    """Return groups on a lattice of width 5, each observed `time_count` times, and the lattice's matrices.

    The matrices are a covariance `A`, the adjacency matrix `W`, and the row-standardized spatial weights `S`.
    """
    rng, group_count = np.random.default_rng(1), row_count // time_count
    labels, indices = [f"g{k:04}" for k in range(group_count)], np.arange(group_count)
    distance = abs(indices[:, None] // 5 - indices // 5) + abs(indices[:, None] % 5 - indices % 5)
    matrices = {"A": np.exp(-distance / 2), "W": (distance == 1).astype(float)}
    matrices["S"] = matrices["W"] / matrices["W"].sum(axis=1, keepdims=True)
    effects = np.linalg.cholesky(matrices["A"]) @ rng.normal(size=group_count)
    ar_residuals = rng.normal(size=(group_count, time_count))
    for t in range(1, time_count):
        ar_residuals[:, t] += 0.6 * ar_residuals[:, t - 1]
    g = np.repeat(indices, time_count)
    h = rng.permutation(g)
    x, noise = rng.normal(size=(2, len(g)))
    columns = {
        "g": np.take(labels, g),
        "h": np.take(labels, h),
        "t": np.tile(range(time_count), group_count),
        "x": x,
        "arm": np.where(g % 2, "a", "b"),
        "y": x + effects[g] + noise,
        "series": x + ar_residuals.ravel(),
        "multimember": x + effects[g] + effects[h] + noise,
        "count": rng.poisson(np.exp(0.3 * x + 0.6 * effects[g])),
        "count_series": rng.poisson(np.exp(1 + 0.3 * x + 0.5 * ar_residuals.ravel())),
    }
    return pd.DataFrame(columns), {name: pd.DataFrame(values, labels, labels) for name, values in matrices.items()}


def simulate_lattice(row_count):
    """Return `row_count` lattice sites with one observation each, and the lattice's matrices."""
    data, matrices = simulate_panel(row_count, time_count=1)
    # Only `g` may hold the matrices' labels, or matching them to the rows would be ambiguous.
    return data.drop(columns="h"), matrices


_make_case = partial(SweepCase, simulate_independent_rows, (200, 2000))
_make_panel_case = partial(SweepCase, simulate_panel, (150, 1000))
# These cases are small, because their matrices have a row and a column for each observation.
_make_lattice_case = partial(SweepCase, simulate_lattice, (50, 200))
_DECAY_PRIOR = "prior(normal(5, 2), nlpar = a) + prior(normal(1, 1), nlpar = k, lb = 0)"
_MIXTURE_PRIOR = (
    "prior(normal(0, 2), class = Intercept, dpar = mu1) + prior(normal(6, 2), class = Intercept, dpar = mu2)"
)
_SPARSE_FORMULA = "sparse ~ " + " + ".join(f"w{k}" for k in range(_SPARSE_PREDICTOR_COUNT))

CASES = {
    "s": _make_case("smooth ~ x + s(u)"),
    "s_poisson": _make_case("count ~ x + s(u)", "poisson"),
    "s_sigma": _make_case("bf(heteroscedastic ~ s(u), sigma ~ s(v))"),
    "t2": _make_case("surface ~ t2(u, v, k = 4)"),
    "gp_exact": SweepCase(simulate_independent_rows, (25, 60), "smooth ~ gp(u)"),
    "gp_hilbert": _make_case("smooth ~ x + gp(u, k = 15, c = 1.5)"),
    "nl": _make_case("bf(decay ~ a * exp(-k * dose), a + k ~ 1, nl = TRUE)", prior=_DECAY_PRIOR),
    "nl_groups": _make_case(
        "bf(grouped_decay ~ a * exp(-k * dose), a ~ (1 | g), k ~ 1, nl = TRUE)", prior=_DECAY_PRIOR
    ),
    "mo": _make_case("monotonic ~ x + mo(ordinal)"),
    "me": _make_case("y ~ me(xnoisy, se) + z"),
    "mi": _make_case("bf(y ~ mi(xmissing) + z) + bf(xmissing | mi() ~ z) + set_rescor(FALSE)"),
    "gr_by": _make_panel_case("y ~ x + (1 | gr(g, by = arm))"),
    "gr_cov": _make_panel_case("y ~ x + (1 | gr(g, cov = A))"),
    "gr_student": _make_panel_case("y ~ x + (1 | gr(g, dist = 'student'))"),
    "gr_uncorrelated": _make_panel_case("y ~ x + (x | gr(g, cor = FALSE))"),
    "mm": _make_panel_case("multimember ~ x + (1 | mm(g, h))"),
    "escar": _make_panel_case("count ~ x + car(W, gr = g)", "poisson"),
    "icar": _make_panel_case("count ~ x + car(W, gr = g, type = 'icar')", "poisson"),
    "bym2": _make_panel_case("count ~ x + car(W, gr = g, type = 'bym2')", "poisson"),
    "ar": _make_panel_case("series ~ x + ar(t, g)"),
    "ma": _make_panel_case("series ~ x + ma(t, g)"),
    "arma": _make_panel_case("series ~ x + arma(t, g, cov = TRUE)"),
    "ar_latent": _make_panel_case("count_series ~ x + ar(t, g, cov = TRUE)", "poisson"),
    "cosy": _make_panel_case("y ~ x + cosy(t, g)"),
    "unstr": _make_panel_case("series ~ x + unstr(t, g)"),
    "sar": _make_lattice_case("y ~ x + sar(S)"),
    "fcor": _make_lattice_case("y ~ x + fcor(A)"),
    "rescor": _make_case("bf(mvbind(y, y2) ~ x + z) + set_rescor(TRUE)"),
    "no_rescor": _make_case("bf(y ~ x + z) + bf(count ~ x + u, family = poisson) + set_rescor(FALSE)"),
    "mixture": _make_case("bimodal ~ x", "mixture(gaussian, gaussian)", _MIXTURE_PRIOR),
    "mixture_theta": _make_case("bf(bimodal ~ x, theta2 ~ z)", "mixture(gaussian, gaussian)", _MIXTURE_PRIOR),
    "horseshoe": _make_case(_SPARSE_FORMULA, prior="prior(horseshoe(), class = b)"),
    "R2D2": _make_case(_SPARSE_FORMULA, prior="prior(R2D2(), class = b)"),
}

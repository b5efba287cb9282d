"""Seeded regression data for every family, in several units."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from families.examples import (
    COMPOSITIONAL_FAMILIES,
    ETA,
    NUMERIC_EXAMPLES,
    ORDINAL_FAMILIES,
    OTHER_FAMILIES,
    TRIAL_COUNT,
    compute_typical_values,
    format_family,
    format_lhs,
    make_constant_posterior,
)
from scipy import special

import frmstan as fs
from frmstan.families.registry import find_family

FAMILY_NAMES = (*NUMERIC_EXAMPLES, *ORDINAL_FAMILIES, *COMPOSITIONAL_FAMILIES, *OTHER_FAMILIES)
STRUCTURES = ("fixed", "grouped", "distributional")
GROUP_COUNT, GROUP_SIZE = 10, 12
SLOPE, GROUP_SD = 0.3, 0.3
YEAR = 2000
_WITHOUT_LOG_MEAN = ("discrete_weibull", "com_poisson")


@dataclass(frozen=True)
class Units:
    response_scale: float = 1
    response_offset: float = 0
    predictor_offset: float = 0


UNITS = {
    "original": Units(),
    "small": Units(response_scale=1e-3),
    "large": Units(response_scale=1e3),
    "shifted": Units(response_offset=1000),
    "year": Units(predictor_offset=YEAR),
}


def list_units(name):
    """List the keys of UNITS that keep a response inside the support of the family `name`."""
    support = find_family(name).support
    if support.kind == "number" and not support.is_integer and support.upper == np.inf:
        return list(UNITS)
    is_count = support.kind == "number" and support.is_integer and not find_family(name).required_additions
    return ["original", "large", "year"] if is_count and name not in _WITHOUT_LOG_MEAN else ["original", "year"]


def list_predicted_dpars(name):
    """List the parameters besides mu that get a formula in the distributional structure."""
    dpars = find_family(name).dpars[1:]
    return [dpar.name for dpar in dpars if dpar.fixed_value is None and not dpar.per_category]


def simulate_response(name, predictor, rng):
    """Simulate the family `name` at the linear `predictor`, and return the response columns and the left-hand side."""
    row_count = len(predictor)
    if name in NUMERIC_EXAMPLES:
        family = format_family(name)
        data = {"y": np.resize(compute_typical_values(name), row_count), "n": TRIAL_COUNT, "eta": predictor}
        model = fs.Model(f"{format_lhs(name)} ~ 0 + eta", pd.DataFrame(data), family)
        if name == "gen_extreme_value":  # its xi is defined by the training responses
            return {"y": predictor + 13 * np.expm1(0.1 * rng.gumbel(size=row_count))}, "y"
        posterior = make_constant_posterior(model, {"b_eta": 1, **NUMERIC_EXAMPLES[name].dpars})
        y = posterior.posterior_predict(seed=int(rng.integers(1e9)))[0]
        return {"y": y, "n": TRIAL_COUNT}, format_lhs(name)
    if name in ORDINAL_FAMILIES:
        y = 1 + np.digitize(predictor + rng.logistic(size=row_count), [-0.5, 0.6, 1.7])
        return {"y": y * (rng.random(row_count) > 0.3) if name == "hurdle_cumulative" else y}, "y"
    if name == "cox":
        return {"y": rng.weibull(1.5, row_count) * np.exp(-predictor / 1.5)}, "y"
    if name == "wiener":
        data = {"y": np.ones(row_count), "d": np.arange(row_count) % 2, "eta": predictor}
        model = fs.Model("y | dec(d) ~ 0 + eta", data, name)
        posterior = make_constant_posterior(model, {"b_eta": 1, "bs": 1.5, "ndt": 0.2, "bias": 0.4})
        signed_times = posterior.posterior_predict(seed=int(rng.integers(1e9)), negative_rt=True)[0]
        return {"y": np.abs(signed_times), "d": (signed_times > 0).astype(int)}, "y | dec(d)"
    probabilities = special.softmax(np.outer(predictor, [0, 1, -0.5]), axis=1)
    if name == "categorical":
        return {"y": rng.multinomial(1, probabilities).argmax(axis=1) + 1}, "y"
    values = np.array([rng.dirichlet(8 * row) for row in probabilities])
    lhs = "cbind(a, b, c)"
    if "multinomial" in name:
        values, lhs = rng.multinomial(TRIAL_COUNT, values), f"{lhs} | trials(n)"
    return dict(zip("abc", values.T, strict=True)) | {"n": TRIAL_COUNT}, lhs


def build_simulated_model(name, structure="fixed", units="original", seed=0, **options):
    """Build a model of simulated data. The same seed gives the same data in all units."""
    rng, scaling = np.random.default_rng(seed), UNITS[units]
    group = np.repeat(np.arange(GROUP_COUNT), GROUP_SIZE)
    x, effects = rng.normal(size=len(group)).round(), GROUP_SD * rng.normal(size=GROUP_COUNT)
    predictor = ETA + SLOPE * x + effects[group] * (structure != "fixed")
    if find_family(name).support.is_integer:  # counts are rescaled through their log mean
        predictor, scaling = predictor + np.log(scaling.response_scale), replace(scaling, response_scale=1)
    columns, lhs = simulate_response(name, predictor, rng)
    data = pd.DataFrame(columns | {"x": x + scaling.predictor_offset, "g": group})
    if scaling.response_scale != 1 or scaling.response_offset:
        is_point_mass = (data.y == 0) & any(word in name for word in ("zero_inflated", "hurdle", "tweedie"))
        data["y"] = np.where(is_point_mass, 0, data.y * scaling.response_scale + scaling.response_offset)
    formulas = [f"{lhs} ~ x" if structure == "fixed" else f"{lhs} ~ x + (1 | g)"]
    formulas += [f"{dpar} ~ (1 | g)" for dpar in list_predicted_dpars(name) if structure == "distributional"]
    return fs.Model(fs.bf(*formulas), data, format_family(name), **options)

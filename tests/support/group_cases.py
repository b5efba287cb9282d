"""One model for each kind of group-level term and residual structure, and random parameter values for them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import frmstan as fs
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import get_concrete_shape

_REFERENCE_DIRECTORY = Path(__file__).parents[1] / "terms" / "group"
GLMMTMB_REFERENCE = json.loads((_REFERENCE_DIRECTORY / "glmmtmb_structures.json").read_text())
PANEL_DATA = pd.read_csv(_REFERENCE_DIRECTORY / "panel.csv")
GROUP_LEVELS = [f"g{k}" for k in range(6)]


def _simulate_data():
    """Return six short series of unequal length, with the rows shuffled."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame([(g, t) for g, n in zip(GROUP_LEVELS, (5, 5, 3, 5, 1, 4), strict=True) for t in range(n)])
    data = data.set_axis(["g", "t"], axis=1).sample(frac=1, random_state=1).reset_index(drop=True)
    row_count = len(data)
    return data.assign(
        h=rng.choice(GROUP_LEVELS[1:], row_count),
        arm=np.where(data["g"] < "g3", "ctl", "new drug"),
        east=data["t"] % 2,
        count=rng.poisson(3, row_count),
        **{name: rng.normal(size=row_count) for name in ("y", "x", "x2")},
        **{name: rng.uniform(0.5, 2, row_count) for name in ("w1", "w2")},
    )


def make_path_adjacency(size):
    """Return the adjacency matrix of a path graph with `size` nodes."""
    return np.eye(size, k=1) + np.eye(size, k=-1)


def make_decaying_covariance(size):
    """Return an AR(1) correlation matrix with `size` rows, plus an increasing diagonal."""
    return 0.6 ** np.abs(np.subtract.outer(np.arange(size), np.arange(size))) + np.diag(np.linspace(0, 1, size))


DATA = _simulate_data()
_SAR_WEIGHTS = make_path_adjacency(len(DATA)) + np.eye(len(DATA), k=3)
_MATRIX_LEVELS = [*GROUP_LEVELS, "unobserved"]
DATA2 = {
    "A": pd.DataFrame(make_decaying_covariance(7), index=_MATRIX_LEVELS, columns=_MATRIX_LEVELS),
    "W": pd.DataFrame(
        make_path_adjacency(6) + np.eye(6, k=2) + np.eye(6, k=-2), index=GROUP_LEVELS, columns=GROUP_LEVELS
    ),
    "K": make_decaying_covariance(5),
    "V": make_decaying_covariance(len(DATA)),
    "S": _SAR_WEIGHTS / _SAR_WEIGHTS.sum(axis=1, keepdims=True),
}
ROW_MATRIX_NAMES = ("V", "S")

_FACTOR_STRUCTURES = ("homdiag", "cs", "homcs", "ar1", "hetar1", "toep", "homtoep", "rr")
GROUP_TERMS = [
    *(f"{name}(0 + factor(t) | g)" for name in _FACTOR_STRUCTURES),
    "ou(0 + numFactor(t) | g)",
    *(f"{name}(0 + numFactor(east, t) | g)" for name in ("exp", "gau", "mat")),
    "propto(0 + factor(t) | g, K)",
    "equalto(0 + factor(t) | g, K)",
    "toep(0 + factor(east) | g)",
    "rr(x + x2 | g, d = 1)",
    "(1 | gr(g, by = arm))",
    "(x | gr(g, by = arm, cov = A))",
    "ar1(0 + factor(t) | gr(g, cov = A))",
    "(1 | gr(g, dist = 'student'))",
    "(x | gr(g, dist = 'student')) + (0 + x2 | gr(g, dist = 'student'))",
    "(x + mmc(x, x2) | mm(g, h, weights = cbind(w1, w2)))",
    "(1 | mm(g, h, cov = A))",
    *(f"car(W, gr = g, type = '{name}')" for name in ("escar", "esicar", "icar", "bym2")),
]
_SERIES_COVARIANCE_TERMS = [
    "ar(t, g, cov = TRUE)",
    "ma(t, g, cov = TRUE)",
    "arma(t, g, cov = TRUE)",
    "cosy(t, g)",
    "unstr(t, g)",
]
JOINT_RESIDUAL_TERMS = [*_SERIES_COVARIANCE_TERMS, "fcor(V)", "sar(S)", "sar(S, type = 'error')"]
ARMA_REGRESSION_TERMS = ["ar(t, g, p = 2)", "ma(t, g, q = 2)", "arma(t, g, p = 2)"]
LATENT_RESIDUAL_TERMS = ["ar(t, g, p = 2)", *_SERIES_COVARIANCE_TERMS]
MODELS = [
    *((f"y ~ x + {term}", "gaussian") for term in GROUP_TERMS + JOINT_RESIDUAL_TERMS + ARMA_REGRESSION_TERMS),
    *((f"y ~ x; sigma ~ {term}", "gaussian") for term in GROUP_TERMS[3::7]),
    *(
        (f"y ~ x + (1 | h) + {term}", "student")
        for term in (JOINT_RESIDUAL_TERMS[2], JOINT_RESIDUAL_TERMS[7], ARMA_REGRESSION_TERMS[2])
    ),
    *((f"count ~ x + {term}", "poisson") for term in (*LATENT_RESIDUAL_TERMS, GROUP_TERMS[4])),
]


def build_group_model(formula, family="gaussian", data=DATA, data2=DATA2, **options):
    return fs.Model(formula, data, family, data2=data2, **options)


def make_random_parameters(model, count=3, seed=0):
    """Return `count` draws of each parameter of `model`, uniform on (-1, 1) on the unconstrained scale."""
    rng, parameters = np.random.default_rng(seed), {}
    for parameter in model.ir.parameters:
        shape = get_concrete_shape(parameter)
        unconstrained = rng.uniform(-1, 1, (count, parameter.constraint.get_unconstrained_size(shape)))
        parameters[parameter] = parameter.constraint.constrain(unconstrained, shape)
    return parameters


def tabulate_parameters(model, parameters):
    """Return the table of labeled draws that the values in `parameters` imply."""
    evaluate, draw_count = Evaluator(parameters), len(next(iter(parameters.values())))
    values = [
        np.broadcast_to(flatten_draws(evaluate(variable.symbol)), (draw_count, len(variable.labels)))
        for variable in model.ir.variables
    ]
    labels = [label for variable in model.ir.variables for label in variable.labels]
    return pd.DataFrame(np.hstack(values), columns=labels)


def make_random_draws(model, count=3):
    return tabulate_parameters(model, make_random_parameters(model, count))


def compute_log_density_at_draws(model, draws, *roles):
    """Return the sum of the log densities of `model` that have one of `roles`, at each row of the labeled `draws`."""
    evaluate = model.from_draws(draws).draws.create_evaluator()
    densities = (density for density in model.ir.densities if density.role in roles)
    return sum(flatten_draws(evaluate(density.expr)).sum(axis=1) for density in densities)


def draw_with_implied_log_density(model, class_):
    """Return one random draw of the non-centered `model`, and the log density of its effects of class `class_`.

    That is the latent density minus the log determinant of the linear map from the standardized effects.
    """
    parameters = make_random_parameters(model, 1)
    (z,) = [parameter for parameter in parameters if parameter.name.startswith("z")]
    (symbol,) = [variable.symbol for variable in model.ir.variables if variable.class_ == class_]
    basis = np.eye(parameters[z].size).reshape(-1, *parameters[z].shape[1:])
    linear_map = Evaluator(parameters | {z: basis})(symbol).reshape(len(basis), -1)
    log_determinant = 0.5 * np.linalg.slogdet(linear_map @ linear_map.T)[1]
    draw = tabulate_parameters(model, parameters)
    return draw, compute_log_density_at_draws(model, draw, "latent")[0] - log_determinant

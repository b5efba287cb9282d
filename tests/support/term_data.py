"""A data set for every kind of term, and helpers that build and evaluate models on it."""

import numpy as np
import pandas as pd

import frmstan as fs
from frmstan.draws.basis_conversion import OWN_BASES_ATTRS
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import get_concrete_shape


def make_term_data(row_count=48, first_row=1):
    """Return `row_count` rows computed from their numbers, so that tests/terms/brms_terms.R builds the same table."""
    i = np.arange(first_row, first_row + row_count)
    u, v, t, e = (i * np.sqrt(prime) % 1 for prime in (2, 3, 5, 7))
    data = pd.DataFrame({"x": 4 * u**2, "z": 8 * v - 3, "w": t - 0.4, "sx": 0.1 + t / 5, "month": i % 12 + 1})
    data["f"] = np.array(["a", "b c", "d"])[i % 3]
    data["o"] = pd.Categorical(np.array(["low", "mid", "high", "top"])[i // 2 % 4], ["low", "mid", "high", "top"], True)
    data["k"], data["g"] = np.array([2, 3, 5, 7])[i // 3 % 4], i % 5
    data["two"] = np.array(["no", "yes"])[i % 2]
    data["y"] = np.sin(data.x) + data.z / 4 + e
    data["count"] = np.floor(np.exp(data.y)).astype(int)
    return data


def build_term_model(rhs, data=None, family=None, prior=None, **options):
    """Build a model of `y` on `rhs`, or of `rhs` itself if it has a response. `data` defaults to the term data."""
    formula = rhs if "~" in rhs.partition(";")[0] else f"y ~ {rhs}"
    return fs.Model(formula, make_term_data() if data is None else data, family, prior, **options)


def find_terms(model, term_class):
    """Return the terms of the first predictor of `model` that are instances of `term_class`."""
    return [term for term in model.ir.predictors[0].terms if isinstance(term, term_class)]


def make_random_parameters(model, draws=3, seed=0):
    """Return `draws` values of each parameter of `model`, normal with sd 0.6 on the unconstrained scale."""
    rng, parameters = np.random.default_rng(seed), {}
    for parameter in model.ir.parameters:
        shape = get_concrete_shape(parameter)
        unconstrained = 0.6 * rng.standard_normal((draws, parameter.constraint.get_unconstrained_size(shape)))
        parameters[parameter] = parameter.constraint.constrain(unconstrained, shape)
    return parameters


def tabulate_parameters(model, parameters):
    """Return the table of labeled draws that `parameters` imply, marked as using frmstan's spline bases."""
    evaluate, draw_count = Evaluator(parameters), len(next(iter(parameters.values())))
    columns = {}
    for variable in model.ir.variables:
        values = np.broadcast_to(flatten_draws(evaluate(variable.symbol)), (draw_count, len(variable.labels)))
        columns |= dict(zip(variable.labels, values.T, strict=True))
    draws = pd.DataFrame(columns)
    draws.attrs |= OWN_BASES_ATTRS
    return draws


def make_random_draws(model, draws=3, seed=0):
    return tabulate_parameters(model, make_random_parameters(model, draws, seed))


def get_vector_draws(draws, name):
    """Return the columns `name[...]` of the table `draws`, as a matrix."""
    return draws[[label for label in draws if label.startswith(f"{name}[")]].to_numpy()


def get_scalar_draws(draws, name):
    """Return the column `name` of the table `draws`, as a matrix with one column."""
    return draws[[name]].to_numpy()


def compute_log_density(model, parameters, *roles):
    """Return the sum of the log densities of `model` that have one of `roles`, at each draw of `parameters`."""
    exprs = (density.expr for density in model.ir.densities if density.role in roles)
    return sum(flatten_draws(value).sum(axis=1) for value in Evaluator(parameters).evaluate_all(*exprs))


def format_prior_rows(model):
    """Return the sorted prior table of `model` as "class|coef|group|dpar|prior" strings.

    As in brms, the prior is empty if it is flat or inherited.
    """
    formatted_rows = []
    for row in model.get_prior().to_dict("records"):
        prior = "" if row["source"] == "(vectorized)" else row["prior"].replace("(flat)", "")
        formatted_rows.append("|".join((row["class"], row["coef"], row["group"], row["dpar"], prior)))
    return sorted(formatted_rows)

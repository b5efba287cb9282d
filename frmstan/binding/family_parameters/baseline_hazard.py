"""The baseline hazard of a Cox model: a convex combination of M-splines, each of which integrates to 1."""

from collections.abc import Callable
from functools import partial

import numpy as np

from frmstan.binding.family_parameters.threshold_counts import Strata
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.data import state_keys
from frmstan.families.catalog.cox import BaselineHazard
from frmstan.families.distributions.m_splines import MSplineBasis
from frmstan.formula.literals import read_flag, read_integer
from frmstan.ir.expr import Array, Data, Expr, Function, Symbol
from frmstan.ir.functions.arrays import broadcast_like, concatenate, matmul, take, take_constant
from frmstan.ir.model import Variable
from frmstan.ir.notation import Notation
from frmstan.terms.builder import ModelBuilder

_SECTION = "baseline hazard"
_BOUNDARY_MARGIN = 1 / 50  # the distance from the extreme times to the boundary knots, as a proportion of the range


def bind_baseline_hazard(response_spec: ResponseSpec, times: Data, builder: ModelBuilder) -> BaselineHazard:
    """Add a simplex of spline weights per `bhaz()` stratum to `builder`. The knots are quantiles of `times`."""
    arguments, frame = response_spec.additions.get("bhaz", {}), builder.frame
    degree = read_integer(arguments["degree"], 0, 5) if "degree" in arguments else 3
    dropped_count = int(not read_flag(arguments.get("intercept"), default=True))
    min_df = max(degree + 1 - dropped_count, 2)
    df = read_integer(arguments["df"], min_df, 100) if "df" in arguments else max(5, min_df)
    knots = frame.transform_state.get_or_fit(
        state_keys.format_baseline_knots_key(times.name),
        partial(_compute_knots, times.value, df + dropped_count, degree),
    )
    if (np.diff(knots[degree : len(knots) - degree]) <= 0).any():
        raise response_spec.response.build_error(
            "Too many of the times are tied for this baseline hazard. Lower df in bhaz()."
        )

    strata, simplexes = Strata.from_node(arguments.get("gr"), frame), []
    for group in strata.labels:
        index_prefix = f"{group}," if strata.node else ""
        labels = tuple(f"{builder.format_name('sbhaz')}[{index_prefix}{k + 1}]" for k in range(df))
        name, prior_key = builder.format_name("sbhaz", group), builder.make_prior_key("sbhaz", group=group)
        simplexes.append(builder.add_simplex_parameter(name, prior_key, labels, "spline coefficients", _SECTION))
        builder.add_variable(Variable("sbhaz", simplexes[-1], labels))
    weights, stratum = (
        concatenate(simplexes),
        builder.make_row_data("stratum", strata.get_stratum_indices, kind="int", comment="stratum of each row"),
    )
    splines = MSplineBasis(np.asarray(knots), degree, dropped_count)

    def make_hazard_function(name: str, integrate: bool) -> Callable[[Expr], Expr]:
        """Return the hazard as a function of time, or with `integrate` the cumulative hazard."""

        def evaluate_basis(y: Array, stratum_index: Array) -> Array:
            values = splines.evaluate_basis(y[0], integrate)[:, None]
            return (np.eye(len(simplexes))[stratum_index[0], :, None] * values).reshape(1, y.shape[1], -1)

        basis = Function(
            name, 2, evaluate_basis, shape=lambda y, _: (y.shape[0], df * len(simplexes)), row_arg_indices=(0, 1)
        )
        return lambda y: matmul(basis(broadcast_like(y, times), stratum), weights)

    hazard, symbol = make_hazard_function("splines", integrate=False), Symbol(builder.format_name("h0"))
    note = f"baseline hazard; M has {df} M-splines of degree {degree}, with knots at quantiles of the times"
    note += f", and coefficients for each level of {strata.node}" if strata.node else ""
    statement = Notation("{}(t) = M(t)' {}", symbol, weights, note=note)
    builder.annotate(hazard(times), statement, display=Notation("{}(t)", symbol))
    return BaselineHazard(
        hazard,
        make_hazard_function("integrated_splines", integrate=True),
        splines,
        tuple(take(weights, stratum * df + k) if strata.node else take_constant(weights, k) for k in range(df)),
    )


def _compute_knots(times: Array, basis_size: int, degree: int) -> Array:
    """Return the knot vector of `basis_size` splines of `degree`, with interior knots at quantiles of `times`."""
    margin = np.ptp(times) * _BOUNDARY_MARGIN
    interior_knots = np.quantile(times, np.linspace(0, 1, basis_size - degree + 1)[1:-1])
    return np.pad([max(times.min() - margin, 0), *interior_knots, times.max() + margin], degree, mode="edge")

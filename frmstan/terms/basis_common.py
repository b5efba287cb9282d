"""Helper functions shared by smooths, Gaussian processes and other special terms."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.formula.syntax import Node, find_variable_names
from frmstan.ir.constraints.bounds import POSITIVE, REAL
from frmstan.ir.expr import Data, Dim, Expr, Parameter, let
from frmstan.ir.model import Density
from frmstan.ir.notation import Notation
from frmstan.ir.penalized_terms import PenalizedBasisTerm
from frmstan.ir.prediction_hooks import EffectPlotSpec
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.term_kind import PredictorBuilder


def format_section_title(term: Node | str, predictor_builder: PredictorBuilder, by_label: str = "") -> str:
    """Return the title of the Stan section for `term`, with `by_label` and the prefix of `predictor_builder`."""
    by_suffix = f" for {by_label}" if by_label else ""
    predictor_suffix = f" on {predictor_builder.prefix}" if predictor_builder.prefix else ""
    return str(term) + by_suffix + predictor_suffix


def get_column_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    """Return the distinct variable names in `nodes`, in order of appearance."""
    return tuple(dict.fromkeys(name for node in nodes for name in find_variable_names(node)))


def list_plot_effects(columns: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """Return the effects to plot: each of `columns`, and then each pair of them."""
    return (*combinations(columns, 1), *combinations(columns, 2))


def make_default_sd_prior(builder: ModelBuilder) -> DefaultPrior:
    """Return the default sd prior for the response of `builder`. As in brms, it has mu's scale in every predictor."""
    return DefaultPrior(
        parse_prior("student_t(3, 0, scale)", builder.response_scales.get_prior_constants(builder.mean_link)), POSITIVE
    )


def add_std_normal_vector(builder: ModelBuilder, name: str, size: Dim, section: str) -> tuple[Parameter, Density]:
    """Add the standard normal vector parameter `name` of length `size` to `builder`; return it and its density."""
    parameter = Parameter(name, REAL, shape=(size,), comment="standardized", section=section)
    density = Density("latent", std_normal().log_density(parameter), section=section)
    builder.add_parameter(parameter)
    builder.add_density(density)
    return parameter, density


def add_penalized_term(
    predictor_builder: PredictorBuilder,
    builder: ModelBuilder,
    basis: Data,
    scale: Expr,
    names: tuple[str, str],
    plot_spec: EffectPlotSpec,
) -> PenalizedBasisTerm:
    """Add `basis` times non-centered normal coefficients with sd `scale` to `predictor_builder`, and return the term.

    `names` are the Stan names of the coefficients and of the standardized coefficients.
    """
    standardized, density = add_std_normal_vector(builder, names[1], basis.shape[1], basis.section)
    coefficients = let(names[0], scale * standardized, "", basis.section)
    note = f"penalized basis coefficients of {basis.section}"
    statement = Notation("{:k} ~ {}", coefficients, normal(0, scale).to_notation(coefficients), note=note)
    builder.annotate(coefficients, statement, replaces=[density])
    term = PenalizedBasisTerm(basis.section, basis, scale, standardized, coefficients, density, plot_spec)
    predictor_builder.terms.append(term)
    return term

"""The parameters that the components of a mixture share: the mixture weights and the ordered intercepts."""

from collections.abc import Mapping, Sequence
from functools import reduce

from frmstan.errors import FrmstanError, format_names
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.expr import Expr, Parameter, const, let
from frmstan.ir.functions.arrays import stack, take_constant
from frmstan.ir.functions.elementwise import exp, inv_logit, log_sum_exp
from frmstan.ir.model import Variable
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.population import has_centered_intercept, make_intercept_spec
from frmstan.terms.term_kind import PredictorBuilder

_SECTION = "mixture"


def bind_mixture_weights(
    names: Sequence[str], predictors: Mapping[str, Expr], constants: Mapping[str, float], builder: ModelBuilder
) -> dict[str, Expr]:
    """Return the mixture weights `names`, and add their parameters to `builder`.

    The weights are all free, or all fixed in `constants`, or all but one have `predictors` for their log odds against
    the remaining one.
    """
    specified_names = [name for name in names if name in predictors or name in constants]
    if not specified_names:
        labels = [builder.format_name(name) for name in names]
        simplex = builder.add_simplex_parameter(builder.format_name("theta"), builder.make_prior_key("theta"), labels)
        weights = _add_weight_variables({name: take_constant(simplex, k) for k, name in enumerate(names)}, builder)
        assert isinstance(simplex, Parameter)
        builder.add_inverse_transform(simplex, stack(*weights.values()))
        return weights
    if all(constants.get(name, 0) > 0 for name in names):
        total = sum(constants[name] for name in names)
        return _add_weight_variables({name: const(constants[name] / total) for name in names}, builder)
    if len(specified_names) != len(names) - 1 or any(name in constants for name in names):
        raise FrmstanError(
            f"Of the mixture weights {format_names(names)}, give all but one a formula, "
            "or fix them all at positive numbers."
        )
    (reference_name,) = (name for name in names if name not in specified_names)
    builder.prior_resolver.register_unused_key(
        builder.make_prior_key(reference_name), DefaultPrior(parse_prior("logistic(0, 1)"))
    )
    logits = [predictors.get(name, const(0)) for name in names]
    if len(names) == 2:
        return {names[0]: inv_logit(logits[0] - logits[1]), names[1]: inv_logit(logits[1] - logits[0])}
    log_normalizer = let(builder.format_name("log_sum_theta"), reduce(log_sum_exp, logits), "", _SECTION)
    return {name: exp(logit - log_normalizer) for name, logit in zip(names, logits, strict=True)}


def _add_weight_variables(weights: Mapping[str, Expr], builder: ModelBuilder) -> dict[str, Expr]:
    """Report each of `weights` under its name, and return their symbols."""
    symbols = {name: let(builder.format_name(name), value, "", _SECTION) for name, value in weights.items()}
    for name, symbol in symbols.items():
        builder.add_variable(Variable(name, symbol, (symbol.name,)))
    return dict(symbols)


def bind_ordered_intercepts(
    predictor_builders: Sequence[PredictorBuilder], component_count: int, builder: ModelBuilder
) -> Parameter:
    """Add an ordered vector, which identifies the components, and use it as the intercepts of `predictor_builders`."""
    if len(predictor_builders) < component_count or not all(map(has_centered_intercept, predictor_builders)):
        raise FrmstanError(
            "A mixture's components are identified by the order of their intercepts, so each mu needs a linear, "
            "centered formula with an intercept. Otherwise write mixture(..., order = 'none'), and identify them "
            "with priors."
        )
    specs = [make_intercept_spec(predictor_builder) for predictor_builder in predictor_builders]
    for spec in specs:
        prior = builder.prior_resolver.register_parameter(spec.prior_key, spec.default_prior)
        if prior.distribution.is_constant or prior.bounds.finite_endpoints:
            raise FrmstanError("Ordered intercepts cannot have bounds or be fixed. Write mixture(..., order = 'none').")
    intercepts = builder.add_vector_parameter(builder.format_name("ordered_Intercept"), specs, "", _SECTION, Ordered())
    assert isinstance(intercepts, Parameter)
    for k, (predictor_builder, spec) in enumerate(zip(predictor_builders, specs, strict=True)):
        predictor_builder.intercept = let(spec.label, take_constant(intercepts, k), "", _SECTION)
    return intercepts


def add_ordered_intercepts_inverse(
    intercepts: Parameter, predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder
) -> None:
    """Add the map from the reported coefficients to `intercepts`, once `predictor_builders` have their terms."""
    recovered = (predictor_builder.recovered_intercept for predictor_builder in predictor_builders)
    builder.add_inverse_transform(intercepts, stack(*filter(None, recovered)))

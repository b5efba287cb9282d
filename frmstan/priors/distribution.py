"""Prior distributions, and their parsing from text such as `normal(0, log(2))`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from frmstan.errors import format_suggestion
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS
from frmstan.families.distributions.primitive import BoundDistribution
from frmstan.formula.literals import read_elements, read_flag, read_number, read_positive_number
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Call, Name, Node
from frmstan.formula.to_ir import to_expr
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Expr, const
from frmstan.ir.functions.elementwise import log, log_diff_exp
from frmstan.priors.shrinkage import SHRINKAGE_PRIORS, ShrinkagePrior, parse_shrinkage_prior
from frmstan.user_code.tokens import Snippet

_LKJ_NAMES = ("lkj", "lkj_corr", "lkj_corr_cholesky")
# The priors whose arguments are read as numbers when the prior is parsed.
NUMERIC_PRIOR_NAMES = ("constant", "dirichlet", "lasso", *_LKJ_NAMES, *SHRINKAGE_PRIORS)
_PROPOSALS_PER_DRAW, _EXTRA_PROPOSALS = 4, 64


@dataclass(frozen=True)
class PriorDistribution:
    """A univariate density, a constant, a joint prior's arguments, or Stan code. It is flat if none is set."""

    text: str = ""
    univariate: BoundDistribution | None = None
    constant_value: float | None = None
    lkj_shape: float | None = None
    concentrations: tuple[float, ...] | None = None  # of a Dirichlet prior
    shrinkage: ShrinkagePrior | None = None
    code: Snippet | None = None  # a call that refers to the model's variables, or that only Stan can evaluate

    @property
    def is_constant(self) -> bool:
        """Whether the prior is `constant()`, of a number or of other variables."""
        return self.constant_value is not None or (self.code is not None and self.code.tokens[0].text == "constant")

    def build_log_mass(self, bounds: Bounds) -> Expr:
        """Build the log probability mass within `bounds`, which normalizes the truncated density."""
        distribution = self.univariate
        assert distribution is not None
        support = distribution.support.finite_endpoints
        fixed_support = Bounds(**{side: bound for side, bound in support.items() if _is_fixed_scalar(bound)})
        (support_min, support_max), (lower, upper) = fixed_support.endpoints, bounds.endpoints
        finite_bounds = bounds.finite_endpoints
        if lower <= support_min and support_max <= upper:
            return const(0)
        center_index = distribution.primitive.center_index
        if center_index is not None and list(finite_bounds.values()) == [distribution.arguments[center_index]]:
            return log(0.5)
        if support_max <= upper:
            return distribution.log_ccdf(finite_bounds["lower"])
        if lower <= support_min:
            return distribution.log_cdf(finite_bounds["upper"])
        if all(map(_is_fixed_scalar, distribution.arguments)) and self._is_above_median(lower):
            return log_diff_exp(
                distribution.log_ccdf(finite_bounds["lower"]), distribution.log_ccdf(finite_bounds["upper"])
            )
        return log_diff_exp(distribution.log_cdf(finite_bounds["upper"]), distribution.log_cdf(finite_bounds["lower"]))

    def draw(self, bounds: Bounds, rng: np.random.Generator, count: int) -> Array:
        """Return `count` draws within `bounds`: by rejection if they hold enough mass, else by inverting the CDF."""
        assert self.univariate is not None
        primitive, (lower, upper) = self.univariate.primitive, bounds.endpoints
        arguments = [evaluate_constant(argument) for argument in self.univariate.arguments]
        if primitive.sampler:  # importing scipy.stats takes longer than sampling a small model
            size = _PROPOSALS_PER_DRAW * count + _EXTRA_PROPOSALS
            with np.errstate(all="ignore"):
                proposals = primitive.sampler(rng, *(np.full(size, argument, dtype=float) for argument in arguments))
            accepted = proposals[(lower <= proposals) & (proposals <= upper)]
            if len(accepted) >= count:
                return accepted[:count]
        scipy_distribution = primitive.to_scipy(*arguments)
        # The survival function preserves precision for bounds far in the upper tail.
        if self._is_above_median(lower):
            return scipy_distribution.isf(
                rng.uniform(scipy_distribution.sf(upper), scipy_distribution.sf(lower), count)
            )
        return scipy_distribution.ppf(rng.uniform(scipy_distribution.cdf(lower), scipy_distribution.cdf(upper), count))

    def _is_above_median(self, value: float) -> bool:
        """Return whether `value` is finite and above the median."""
        assert self.univariate is not None
        return math.isfinite(value) and bool(evaluate_constant(self.univariate.log_cdf(const(value))) > math.log(0.5))


FLAT_PRIOR = PriorDistribution()


def _is_fixed_scalar(expr: Expr) -> bool:
    return not (expr.shape or expr.depends_on_parameters)


def parse_prior(text: str, constants: Mapping[str, Expr] | None = None) -> PriorDistribution:
    """Parse and validate the prior `text`. `constants` has the data-derived values that a default prior may name."""
    if text.strip() in ("", "(flat)"):
        return FLAT_PRIOR
    constants = constants or {}
    node = parse_expression(text)
    if not isinstance(node, Call):
        raise node.build_error(
            "A prior must be a distribution such as normal(0, 1), a value such as constant(1), or '' for a flat prior."
        )
    if node.function == "lasso":
        raise node.build_error("brms has withdrawn the lasso() prior. Use horseshoe() or R2D2().")
    if node.function in SHRINKAGE_PRIORS:
        return PriorDistribution(str(node), shrinkage=parse_shrinkage_prior(node))
    if node.function == "constant":
        arguments = node.bind_arguments("const", "broadcast", required=1)
        if not read_flag(arguments.get("broadcast"), True):
            raise node.build_error("constant() takes one number. Set a separate constant() prior for each coef.")
        return PriorDistribution(str(node), constant_value=read_number(arguments["const"]))
    if node.function == "dirichlet":
        if node.keywords or not node.args:
            raise node.build_error(
                "Write dirichlet(c(2, 1, 1)), with one concentration per simplex element, or one for all."
            )
        return PriorDistribution(
            str(node),
            concentrations=tuple(read_positive_number(item) for arg in node.args for item in read_elements(arg)),
        )
    if node.function in _LKJ_NAMES:
        (shape,) = _parse_arguments(node, ("+eta",), constants)
        return PriorDistribution(str(node), lkj_shape=float(evaluate_constant(shape)))
    if node.function not in CONTINUOUS_DISTRIBUTIONS:
        valid_names = (*CONTINUOUS_DISTRIBUTIONS, *NUMERIC_PRIOR_NAMES)
        raise node.build_error(f"Unknown prior '{node.function}'. {format_suggestion(node.function, valid_names)}")
    primitive = CONTINUOUS_DISTRIBUTIONS[node.function]
    distribution = primitive(*_parse_arguments(node, primitive.parameter_names, constants))
    if distribution.support.endpoints[0] >= distribution.support.endpoints[1]:
        raise node.build_error("The lower bound must be less than the upper bound.")
    formatted_constants = {
        name: f"{evaluate_constant(value):.15g}" for name, value in constants.items() if name != "min_Y"
    }
    resolved_text = re.sub(r"\w+", lambda match: formatted_constants.get(match[0], match[0]), str(node))
    return PriorDistribution(resolved_text, distribution)


def _translate_argument(node: Node, constants: Mapping[str, Expr]) -> Expr:
    """Translate the prior argument `node` to an expression. It may name only `constants`."""

    def resolve_name(name: Name) -> Expr:
        if name.text not in constants:
            raise name.build_error(f"The arguments of a prior must be numbers. Replace '{name.text}' with its value.")
        return constants[name.text]

    return to_expr(node, resolve_name)


def _parse_arguments(call: Call, parameter_names: tuple[str, ...], constants: Mapping[str, Expr]) -> list[Expr]:
    """Return the validated arguments of `call`, one for each of `parameter_names`. A "+" prefix means positive."""
    if call.keywords or len(call.args) != len(parameter_names):
        signature = ", ".join(parameter.lstrip("+") for parameter in parameter_names)
        raise call.build_error(
            f"Write {call.function}({signature}), with Stan's arguments in this order and without names."
        )
    arguments = [_translate_argument(node, constants) for node in call.args]
    for parameter, node, argument in zip(parameter_names, call.args, arguments, strict=True):
        value, must_be_positive = evaluate_constant(argument), parameter.startswith("+")
        if not np.isfinite(value) or (must_be_positive and value <= 0):
            requirement = "positive" if must_be_positive else "finite"
            raise node.build_error(f"{parameter.lstrip('+')} of {call.function}() must be a {requirement} number.")
    return arguments

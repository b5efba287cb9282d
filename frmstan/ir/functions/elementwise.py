"""Elementwise functions, named as in Stan, and their lookup table by R name."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from frmstan.ir.expr import (
    Array,
    CallExpr,
    ElementKind,
    Expr,
    Function,
    Operand,
    add,
    divide,
    get_literal_value,
    is_call_to,
    multiply,
    negate,
    subtract,
)

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


def wrap_scipy_special(name: str, *leading_args: float) -> Callable[..., Array]:
    """Return a function that calls `scipy.special.<name>`, with `leading_args` first. SciPy is imported lazily."""

    def call_special(*args: Array) -> Array:
        import scipy.special

        return getattr(scipy.special, name)(*leading_args, *args)

    return call_special


def _define_unary(
    name: str, numpy: Callable[..., Any], derivative: Callable[[Expr], Operand], **options: Any
) -> Function:
    """Define the unary function `name` from its `numpy` implementation, `derivative` and other `Function` `options`."""
    return Function(name, 1, numpy, partials=lambda x: (derivative(x),), **{"cost": 8, **options})


def _make_simplifier(
    get_rules: Callable[[], dict[Function, Callable[..., Expr | None]]],
) -> Callable[[Expr], Expr | None]:
    """Return a function that simplifies f(g(x)) by the rule `get_rules()[g]`.

    The rules keep a log density finite at extreme values of the linear predictor.
    """

    def simplify(inner: Expr) -> Expr | None:
        rule = get_rules().get(inner.function) if isinstance(inner, CallExpr) else None
        return rule(*inner.args) if rule else None

    return simplify


def _compute_log1p_exp(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))  # several times faster than np.logaddexp


def _compute_log1m_exp(x: Array) -> Array:
    return np.where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def _simplify_log1m_exp_of_negation(x: Expr) -> Expr | None:
    """Simplify `log1m_exp(-x)` if `x` is a call to `exp`, else return None."""
    return _log_inv_cloglog(*x.args) if is_call_to(x, exp) else None


def _compute_inverse_mills_ratio(x: Array) -> Array:
    return math.sqrt(2 / math.pi) / wrap_scipy_special("erfcx")(-x / math.sqrt(2))


def _compute_mills_excess(x: Array) -> Array:
    """Compute `x + phi(x) / Phi(x)`, by Laplace's continued fraction in the lower tail, where the sum cancels."""
    result, is_in_tail = x + _compute_inverse_mills_ratio(x), x < -20
    if is_in_tail.any():
        fraction = np.zeros(is_in_tail.sum())
        for k in range(12, 0, -1):
            fraction = k / (fraction - x[is_in_tail])
        result[is_in_tail] = fraction
    return result


def _get_log_rules() -> dict[Function, Callable[..., Expr | None]]:
    """Return the simplification of log(g(x)) for each function g."""
    return {
        exp: lambda x: x,
        multiply: lambda a, b: log(a) + log(b) if is_call_to(b, exp) else None,
        inv_logit: log_inv_logit,
        Phi: log_Phi,
        inv_cloglog: lambda x: log1m_exp(-exp(x)),
    }


def _get_log1m_rules() -> dict[Function, Callable[..., Expr | None]]:
    """Return the simplification of log(1 - g(x)) for each function g."""
    return {
        exp: log1m_exp,
        inv_logit: log1m_inv_logit,
        Phi: lambda x: log_Phi(-x),
        inv_cloglog: lambda x: -exp(x),
    }


exp: Function = _define_unary("exp", np.exp, lambda x: exp(x), cost=5)
expm1: Function = _define_unary("expm1", np.expm1, lambda x: exp(x), cost=9)
# Half of the gamma deviance, at the log of a response's ratio to its mean.
expm1_minus_x: Function = _define_unary(
    "expm1_minus_x", lambda x: np.expm1(x) - x, lambda x: expm1(x), stan_template="(expm1({0}) - {0})", cost=10
)
log: Function = _define_unary("log", np.log, lambda x: 1 / x, simplify=_make_simplifier(_get_log_rules), cost=6.5)
log1p: Function = _define_unary("log1p", np.log1p, lambda x: 1 / (1 + x), cost=10)
log1m: Function = _define_unary(
    "log1m", lambda x: np.log1p(-x), lambda x: 1 / (x - 1), simplify=_make_simplifier(_get_log1m_rules)
)
log2: Function = _define_unary("log2", np.log2, lambda x: 1 / (x * math.log(2)))
log10: Function = _define_unary("log10", np.log10, lambda x: 1 / (x * math.log(10)))
sqrt: Function = _define_unary("sqrt", np.sqrt, lambda x: 0.5 / sqrt(x), cost=1.5)
square: Function = _define_unary("square", np.square, lambda x: 2 * x, cost=1)
inv: Function = _define_unary(
    "inv",
    lambda x: 1 / x,
    lambda x: -inv_square(x),
    cost=1.5,
    simplify=_make_simplifier(lambda: {exp: lambda x: exp(-x), inv: lambda x: x}),
)
inv_sqrt: Function = _define_unary("inv_sqrt", lambda x: 1 / np.sqrt(x), lambda x: -0.5 * inv_sqrt(x) / x, cost=1)
inv_square: Function = _define_unary(
    "inv_square",
    lambda x: 1 / np.square(x),
    lambda x: -2 * inv_square(x) / x,
    cost=1,
    simplify=_make_simplifier(lambda: {exp: lambda x: exp(-2 * x)}),
)
absolute: Function = _define_unary("abs", np.abs, lambda x: sign(x), cost=2)
sign: Function = _define_unary(
    "sign", np.sign, lambda x: 0, stan_template="(({0} > 0) - ({0} < 0))", is_vectorized=False
)
step: Function = _define_unary("step", lambda x: np.heaviside(x, 1), lambda x: 0, is_vectorized=False)
floor: Function = _define_unary("floor", np.floor, lambda x: 0)
ceil: Function = _define_unary("ceil", np.ceil, lambda x: 0)
trunc: Function = _define_unary("trunc", np.trunc, lambda x: 0)
sin: Function = _define_unary("sin", np.sin, lambda x: cos(x))
cos: Function = _define_unary("cos", np.cos, lambda x: -sin(x))
tan: Function = _define_unary("tan", np.tan, lambda x: inv_square(cos(x)))
asin: Function = _define_unary("asin", np.arcsin, lambda x: inv_sqrt(1 - square(x)))
acos: Function = _define_unary("acos", np.arccos, lambda x: -inv_sqrt(1 - square(x)))
atan: Function = _define_unary("atan", np.arctan, lambda x: 1 / (1 + square(x)))
sinh: Function = _define_unary("sinh", np.sinh, lambda x: cosh(x))
cosh: Function = _define_unary("cosh", np.cosh, lambda x: sinh(x))
tanh: Function = _define_unary("tanh", np.tanh, lambda x: 1 - square(tanh(x)), cost=27)
asinh: Function = _define_unary("asinh", np.arcsinh, lambda x: inv_sqrt(square(x) + 1))
acosh: Function = _define_unary("acosh", np.arccosh, lambda x: inv_sqrt(square(x) - 1))
atanh: Function = _define_unary("atanh", np.arctanh, lambda x: 1 / (1 - square(x)))

logit: Function = _define_unary("logit", lambda p: np.log(p) - np.log1p(-p), lambda p: 1 / (p * (1 - p)))
inv_logit: Function = _define_unary(
    "inv_logit", lambda x: 1 / (1 + np.exp(-x)), lambda x: inv_logit(x) * inv_logit(-x), cost=12
)
log1p_exp: Function = _define_unary("log1p_exp", _compute_log1p_exp, lambda x: inv_logit(x), cost=26)
log1m_exp: Function = _define_unary(
    "log1m_exp",
    _compute_log1m_exp,
    lambda x: -1 / expm1(-x),
    cost=30,
    simplify=_make_simplifier(lambda: {negate: _simplify_log1m_exp_of_negation}),
)
_log_inv_cloglog: Function = _define_unary(
    "log_inv_cloglog",
    lambda x: np.where(x < -40, x, _compute_log1m_exp(-np.exp(x))),
    lambda x: exp(x - exp(x) - _log_inv_cloglog(x)),
    stan_template="log1m_exp(-exp({0}))",
    cost=35,
)
log_inv_logit: Function = _define_unary(
    "log_inv_logit", lambda x: -_compute_log1p_exp(-x), lambda x: inv_logit(-x), cost=40
)
log1m_inv_logit: Function = _define_unary(
    "log1m_inv_logit", lambda x: -_compute_log1p_exp(x), lambda x: -inv_logit(x), cost=40
)
inv_cloglog: Function = _define_unary(
    "inv_cloglog", lambda x: -np.expm1(-np.exp(x)), lambda x: exp(x - exp(x)), cost=15
)
Phi: Function = _define_unary(
    "Phi", wrap_scipy_special("ndtr"), lambda x: exp(-0.5 * square(x) - LOG_SQRT_TWO_PI), cost=15
)
inv_Phi: Function = _define_unary(
    "inv_Phi", wrap_scipy_special("ndtri"), lambda p: exp(0.5 * square(inv_Phi(p)) + LOG_SQRT_TWO_PI)
)
log_Phi: Function = _define_unary(
    "std_normal_lcdf", wrap_scipy_special("log_ndtr"), lambda x: _inverse_mills(x), is_summed=True, cost=60
)
_inverse_mills: Function = _define_unary(
    "inverse_mills_ratio", _compute_inverse_mills_ratio, lambda x: -_inverse_mills(x) * _mills_excess(x)
)
_mills_excess: Function = _define_unary(
    "mills_excess", _compute_mills_excess, lambda x: 1 - _inverse_mills(x) * _mills_excess(x)
)

tgamma: Function = _define_unary("tgamma", wrap_scipy_special("gamma"), lambda x: tgamma(x) * digamma(x), cost=20)
lgamma: Function = _define_unary("lgamma", wrap_scipy_special("gammaln"), lambda x: digamma(x), cost=20)
digamma: Function = _define_unary("digamma", wrap_scipy_special("digamma"), lambda x: trigamma(x), cost=20)
trigamma: Function = _define_unary("trigamma", wrap_scipy_special("zeta", 2), lambda x: -2 * _zeta3(x), cost=20)
_zeta3: Function = Function("zeta3", 1, wrap_scipy_special("zeta", 3))
lbeta = Function(
    "lbeta",
    2,
    wrap_scipy_special("betaln"),
    partials=lambda a, b: (digamma(a) - digamma(a + b), digamma(b) - digamma(a + b)),
    cost=60,
)
lchoose = Function("lchoose", 2, definition=lambda n, k: -log1p(n) - lbeta(n - k + 1, k + 1), cost=60)


def _build_power_partials(x: Expr, p: Expr) -> tuple[Expr, Expr]:
    """Return the partial derivatives of `x ** p`.

    As in Stan, an estimated exponent `p` gives 0 rather than NaN or infinity where `x` is 0, as a dose may be.
    """
    base_partial = p * power(x, p - 1)
    if get_literal_value(p) is None:
        base_partial = where(logical_and(equal(x, 0), less(p, 1)), 0, base_partial)
    return base_partial, where(equal(x, 0), 0, power(x, p) * log(x))


def _simplify_power(x: Expr, p: Expr) -> Expr | None:
    """Simplify `x ** p` if `p` is the literal 1, 2 or 0.5, else return None."""
    exponent = get_literal_value(p)
    if exponent == 1:
        return x
    if exponent == 2:
        return square(x)
    return sqrt(x) if exponent == 0.5 else None


power: Function = Function("pow", 2, np.float_power, partials=_build_power_partials, simplify=_simplify_power, cost=20)
log_sum_exp: Function = Function(
    "log_sum_exp", 2, np.logaddexp, partials=lambda a, b: (inv_logit(a - b), inv_logit(b - a)), cost=25
)
log_diff_exp: Function = Function("log_diff_exp", 2, definition=lambda a, b: a + log1m_exp(b - a), cost=30)
fmax = Function("fmax", 2, np.maximum, partials=lambda a, b: (step(a - b), 1 - step(a - b)))
fmin = Function("fmin", 2, np.minimum, partials=lambda a, b: (step(b - a), 1 - step(b - a)))


def _get_boolean_kind(*_: Expr) -> ElementKind:
    return "int"


def _define_predicate(name: str, numpy: Callable[..., Array]) -> Function:
    """Define the binary function `name`, which is 1 where the predicate `numpy` is true and 0 elsewhere."""
    return Function(
        name, 2, lambda a, b: numpy(a, b) * 1, partials=lambda a, b: (0, 0), kind=_get_boolean_kind, is_vectorized=False
    )


equal = _define_predicate("equal", np.equal)
not_equal = _define_predicate("unequal", np.not_equal)
less = _define_predicate("less", np.less)
less_equal = _define_predicate("at_most", np.less_equal)
greater = _define_predicate("greater", np.greater)
greater_equal = _define_predicate("at_least", np.greater_equal)
logical_and = _define_predicate("both", np.logical_and)
logical_or = _define_predicate("either", np.logical_or)


def _simplify_where(condition: Expr, if_true: Expr, if_false: Expr) -> Expr | None:
    """Simplify `where` if `condition` is a literal or `if_true` and `if_false` are identical, else return None."""
    if (condition_value := get_literal_value(condition)) is not None:
        return if_true if condition_value else if_false
    return if_true if if_true is if_false else None


# Only the selected branch has to be finite.
where = Function("where", 3, np.where, simplify=_simplify_where, is_vectorized=False)


_FUNCTIONS_WITH_STAN_NAMES = (
    *(exp, expm1, log, log1p, log1m, log2, log10, sqrt, square, inv, inv_sqrt, inv_square, absolute, sign, step),
    *(floor, ceil, trunc, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh),
    *(logit, inv_logit, log1p_exp, inv_cloglog, Phi, inv_Phi, tgamma, lgamma, digamma, trigamma, lbeta),
    *(power, fmax, fmin),
)
FUNCTIONS_BY_R_NAME: dict[str, Function] = {
    **{function.name: function for function in _FUNCTIONS_WITH_STAN_NAMES},
    "+": add,
    "-": subtract,
    "*": multiply,
    "/": divide,
    "^": power,
    "ceiling": ceil,
    "fabs": absolute,
    "gamma": tgamma,
    "plogis": inv_logit,
    "qlogis": logit,
    "pnorm": Phi,
    "qnorm": inv_Phi,
}

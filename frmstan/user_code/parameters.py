"""The IR parameters for the declarations in a user's parameters block."""

import math
from typing import NamedTuple

import numpy as np

from frmstan.ir.constraints.bounds import POSITIVE, REAL, UNIT_INTERVAL, Bounds, CholeskyFactorCorr
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.constraints.simplex import Simplex
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Constraint, Expr, Parameter, Symbol, const, let
from frmstan.ir.functions.arrays import matmul
from frmstan.ir.functions.elementwise import log
from frmstan.user_code.environment import Environment
from frmstan.user_code.syntax import Declaration
from frmstan.user_code.values import REAL_TYPE, USER_SECTION, StanType, StanValue

_CONSTRAINTS: dict[str, Constraint] = {
    "simplex": Simplex(),
    "ordered": Ordered(),
    "cholesky_factor_corr": CholeskyFactorCorr(),
}
_LINEAR_TYPES = ("positive_ordered", "sum_to_zero_vector")


class UserParameter(NamedTuple):
    """A declared parameter, `symbol`, which is the sampled `parameter` or else a transform of it."""

    symbol: Symbol
    parameter: Parameter
    inverse_transform: Expr | None = None  # `parameter` as a function of `symbol`
    log_jacobian: Expr = const(0)


def build_parameter(declaration: Declaration, stan_type: StanType, environment: Environment) -> UserParameter:
    """Return the parameter of `stan_type` for `declaration`, whose bounds may read the variables of `environment`."""
    name, type_name, shape = declaration.name.text, declaration.stan_type, stan_type.ir_type.shape
    is_plain = type_name == declaration.base_type
    if (
        type_name == "int"
        or declaration.value
        or not (
            is_plain or (type_name in (*_CONSTRAINTS, *_LINEAR_TYPES) and not declaration.array_rank and shape[0] > 1)
        )
    ):
        raise declaration.snippet.build_error(
            declaration.name.offset,
            "A parameter has no initial value, and must be a real, vector, row_vector or matrix, an array of those, or "
            f"one {', '.join(_CONSTRAINTS)}, {' or '.join(_LINEAR_TYPES)} with two or more elements. Build a "
            "covariance matrix from a cholesky_factor_corr and a vector of sds, in the tparameters block.",
        )
    if type_name in _LINEAR_TYPES:
        return _build_linear_parameter(name, shape[0], is_ordered=type_name == "positive_ordered")
    modifiers = _translate_modifiers(declaration, stan_type, environment)
    if not modifiers.keys() & {"offset", "multiplier"} and not any(
        bound.shape or bound.depends_on_parameters for bound in modifiers.values()
    ):
        bounds = Bounds(modifiers.get("lower", -math.inf), modifiers.get("upper", math.inf))
        if not bounds.endpoints[0] < bounds.endpoints[1]:
            raise declaration.snippet.build_error(declaration.name.offset, "lower must be less than upper.")
        parameter = Parameter(name, _CONSTRAINTS.get(type_name, bounds), shape=shape, section=USER_SECTION)
        return UserParameter(parameter, parameter)
    return _build_affine_parameter(name, shape, modifiers)


def _translate_modifiers(declaration: Declaration, stan_type: StanType, environment: Environment) -> dict[str, Expr]:
    """Return the finite bounds, or the offset and multiplier, of `declaration`, which has `stan_type`."""
    keys, snippet = declaration.modifiers.keys(), declaration.snippet
    is_valid = keys <= {"lower", "upper"} or keys <= {"offset", "multiplier"}
    if keys and not (is_valid and declaration.stan_type == declaration.base_type):
        raise snippet.build_error(declaration.name.offset, "This type cannot have this constraint.")
    modifiers = {}
    for key, tokens in declaration.modifiers.items():
        value = environment.translate_arithmetic(snippet, tokens)
        is_vector = value is not None and value.stan_type == stan_type == StanType("vector", (stan_type.size,))
        expr = environment.translate_expression(snippet, tokens, stan_type if is_vector else REAL_TYPE)
        if expr.depends_on_parameters or not np.isinf(evaluate_constant(expr)).all():
            modifiers[key] = expr
    return modifiers


def _build_affine_parameter(name: str, shape: tuple[int, ...], modifiers: dict[str, Expr]) -> UserParameter:
    """Return the parameter `name` of `shape` as a shifted and scaled one, which has `modifiers` in effect."""
    lower, upper = modifiers.get("lower"), modifiers.get("upper")
    if lower and upper:
        bounds, shift, scale = UNIT_INTERVAL, lower, upper - lower
    elif bound := lower or upper:
        bounds, shift, scale = POSITIVE if lower else Bounds(upper=0), bound, const(1)
    else:
        bounds, shift, scale = REAL, modifiers.get("offset", const(0)), modifiers.get("multiplier", const(1))
    parameter = Parameter(f"{name}_raw", bounds, shape=shape, section=USER_SECTION)
    symbol = let(name, shift + scale * parameter, section=USER_SECTION)
    return UserParameter(
        symbol, parameter, (symbol - shift) / scale, log(scale) * (1 if scale.shape else math.prod(shape))
    )


def _build_linear_parameter(name: str, size: int, is_ordered: bool) -> UserParameter:
    """Return the vector `name` of `size`: the cumulative sum of positive values, or else a vector that sums to zero."""
    from scipy.linalg import helmert

    def multiply_constant(matrix: Array, suffix: str, vector: Expr) -> Expr:
        return matmul(StanValue.from_array(f"{name}_{suffix}", matrix, StanType("matrix", matrix.shape)).expr, vector)

    basis = np.tri(size) if is_ordered else helmert(size).T
    parameter = Parameter(f"{name}_raw", POSITIVE if is_ordered else REAL, shape=basis.shape[1:], section=USER_SECTION)
    symbol = let(name, multiply_constant(basis, "basis", parameter), section=USER_SECTION)
    return UserParameter(symbol, parameter, multiply_constant(np.linalg.pinv(basis), "inverse", symbol))

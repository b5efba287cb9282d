"""The mathematical notation of a block of group-level effects."""

from collections.abc import Iterator, Mapping

from frmstan.families.distributions.continuous import normal, student_t
from frmstan.ir.expr import Expr, Let, Symbol, is_call_to, multiply
from frmstan.ir.functions.arrays import scale_rows, tcrossprod
from frmstan.ir.notation import Notation, describe_multivariate, describe_scaled_matrix, shorten_list


def describe_effects(
    effects: Symbol,
    group: str,
    labels: list[str],
    scale_by_stratum: Mapping[str, Expr],
    df: Expr | None = None,
    level_covariance_name: str = "",
) -> Iterator[Notation]:
    """Yield the statements for the distribution of `effects`: the coefficients `labels` of each level of `group`.

    `scale_by_stratum` is as in `BlockSpec`. The effects are Student-t if `df` is passed, and their levels are
    correlated if `level_covariance_name` names a matrix.
    """
    for suffix, scale in scale_by_stratum.items():
        covariance = Symbol(f"Sigma{effects.name.removeprefix('r')}{suffix}")
        note = f"for each level j of {group}" + (f" in {suffix[1:]}" if suffix else "")
        note += f"; elements: {shorten_list(labels)}" if scale.shape else ""
        if level_covariance_name and scale.shape:
            matrix = Notation("kronecker({}, {})", covariance, level_covariance_name)
            note = f"a row for each level of {group}; columns: {shorten_list(labels)}"
            yield Notation("vec({}) ~ {}", effects, describe_multivariate(0, matrix), note=note)
        elif level_covariance_name:
            matrix = describe_scaled_matrix(scale, level_covariance_name)
            yield Notation("{} ~ {}", effects, describe_multivariate(0, matrix), note=f"over the levels of {group}")
        elif scale.shape:
            yield Notation("{:j} ~ {}", effects, describe_multivariate(0, covariance, df), note=note)
        else:
            distribution = normal(0, scale) if df is None else student_t(df, 0, scale)
            yield Notation("{:j} ~ {}", effects, distribution.to_notation(effects), note=note)
        if scale.shape:
            yield Notation("{} = {}", covariance, _describe_covariance(scale))


def _describe_covariance(factor: Expr) -> Notation:
    """Return the product of the matrix `factor` and its transpose, with any standard deviations factored out."""
    definition = factor.definition if isinstance(factor, Let) else factor
    if is_call_to(definition, scale_rows) or (is_call_to(definition, multiply) and not definition.args[0].shape):
        return describe_scaled_matrix(definition.args[0], tcrossprod(definition.args[1]))
    return Notation("{}", tcrossprod(definition))

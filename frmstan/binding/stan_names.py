"""The names by which user code reads a model's variables: those of brms's Stan programs, and those of the draws."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from frmstan.binding.response_builder import ResponseBuilder
from frmstan.data import state_keys
from frmstan.errors import format_names, format_suggestion
from frmstan.ir.constraints.bounds import CholeskyFactorCorr
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Expr, Parameter, const, get_concrete_shape, get_dim_size
from frmstan.ir.functions.arrays import broadcast_like, column_stack, concatenate, stack, take_constant, tcrossprod
from frmstan.ir.model import (
    DerivedBlock,
    DerivedGroupEffectTerm,
    GroupBlock,
    GroupEffectTerm,
    ModelIR,
    PopulationTerm,
    Variable,
)
from frmstan.ir.traversal import find_nodes
from frmstan.terms.term_kind import PredictorBuilder
from frmstan.user_code.environment import UnknownNameError
from frmstan.user_code.values import StanType, StanValue

# Names, each with its expression or with a function that builds it.
type _Entries = Iterator[tuple[str, Expr | Callable[[], Expr]]]

_GROUP_NAME = re.compile(r"(sd|cor|Cor|L|r|z|N|M|J|NC|Z)_\d+(_\w+)?")


class ModelNames:
    """The variables of the model `ir` by name, each built on first use. `ir` may still lack its responses."""

    def __init__(self, ir: ModelIR, response_builders: Sequence[ResponseBuilder], is_prior_only: bool) -> None:
        self._ir = ir
        self._blocks: tuple[GroupBlock | DerivedBlock, ...] = (*ir.blocks, *ir.derived_blocks)
        self._predictor_builders = [
            builder for response in response_builders for builder in response.predictor_builders
        ]
        self._elements: dict[str, Callable[[], Expr]] = {
            label: partial(_select_element, variable.symbol, index)
            for variable in ir.variables
            if len(variable.symbol.shape) < 2 and variable.class_ != "r"
            for index, label in enumerate(variable.labels)
        }
        # Later entries take precedence, so a name of brms's programs always has brms's meaning.
        entries: list[tuple[str, Expr | Callable[[], Expr]]] = [
            *self._iterate_labels(),
            *self._iterate_group_effects(),
            *self._iterate_numbered_groups(),
            *(
                entry
                for variable in ir.variables
                if variable.class_ == "rescor"
                for entry in _iterate_correlations(variable, "rescor", "Rescor", "Lrescor")
            ),
            *(entry for builder in self._predictor_builders for entry in self._iterate_population_effects(builder)),
            *(entry for response in response_builders for entry in _iterate_response_data(response)),
            *(
                (_join_words("linpred", predictor.prefix), partial(broadcast_like, predictor.symbol, response.observed))
                for response in ir.responses
                for dpar, predictor in response.predictors.items()
                if dpar == predictor.dpar
            ),
            ("prior_only", const(int(is_prior_only))),
        ]
        self._entries = {
            name: entry if isinstance(entry, Expr) else cache(entry)
            for name, entry in entries
            if name.isidentifier() and name.isascii()
        }

    def get_value(self, name: str) -> StanValue:
        """Return the variable `name`, or raise `UnknownNameError` with the names to use instead."""
        if name not in self._entries:
            raise UnknownNameError(
                f"'{name}' is neither a stanvar nor a variable of the model. {self._suggest_names(name)}"
            )
        entry = self._entries[name]
        return StanValue.from_expr(entry if isinstance(entry, Expr) else entry())

    def _suggest_names(self, name: str) -> str:
        """Return a sentence with frmstan's equivalents of the unknown `name`."""
        predictors = {format_predictor_name(builder): builder.prefix for builder in self._predictor_builders}
        if name in predictors:
            return (
                f"Read the linear predictor as {_join_words('linpred', predictors[name])}, or add to it with "
                f'"{name} += ...;" in a stanvar with block="likelihood" and position="start".'
            )
        if any(
            name in (builder.format_name("b"), builder.format_name("X"), builder.format_name("K"))
            and not builder.formula_terms.is_intercept_first
            for builder in self._predictor_builders
        ):
            return "Write 0 + Intercept first in the formula, or use the name of a coefficient, such as b_Intercept."
        group_names = [other for other in self._entries if re.match(r"(sd|cor|r)_\w+__", other)]
        if _GROUP_NAME.fullmatch(name) and group_names:
            return f"Refer to group-level parameters by their group: {format_names(group_names, 12)}."
        return f"{format_suggestion(name, self._entries)} Declare your own with stanvar()."

    def _iterate_labels(self) -> _Entries:
        """Yield each scalar under its name in the draws, and each vector whose labels are `name[1]` and so on."""
        yield from self._elements.items()
        for name in (label.removesuffix("[1]") for label in self._elements if label.endswith("[1]")):
            labels = [label for label in self._elements if label.startswith(f"{name}[")]
            if labels == [f"{name}[{index + 1}]" for index in range(len(labels))]:
                yield name, partial(self._stack_elements, labels)

    def _stack_elements(self, labels: Sequence[str]) -> Expr:
        """Return the vector of the elements with `labels`."""
        symbols = (variable.symbol for variable in self._ir.variables if variable.labels == tuple(labels))
        return next(filter(lambda symbol: symbol.shape, symbols), None) or stack(*(self._elements[x]() for x in labels))

    def _iterate_group_effects(self) -> _Entries:
        """Yield the vector over levels of each group-level coefficient, as `r_<group>__<coefficient>`."""
        for block in self._blocks:
            for index, coefficient in enumerate(block.coefficients):
                yield f"r_{block.group}__{coefficient.full_label}", partial(block.select_effect, index)

    def _iterate_numbered_groups(self) -> _Entries:
        """Yield brms's numbered names, such as `sd_1`, if the number of each grouping factor is unambiguous.

        brms numbers the terms of a formula in the alphabetical order of their groups, which depends on R's locale.
        """
        terms = [(builder, term) for builder in self._predictor_builders for term in builder.formula_terms.group_terms]
        groups = sorted({term.group_name for _, term in terms})
        if (
            len({(term.group_name, term.id or id(term), term.id or builder) for builder, term in terms}) > len(groups)
            or (len(groups) > 1 and len({builder for builder, _ in terms}) > 1)
            or groups != sorted(groups, key=str.casefold)
            or groups != sorted(groups, key=lambda group: re.sub(r"[\W_]", "", group.casefold()))
        ):
            return
        for number, group in enumerate(groups, 1):
            blocks = [block for block in self._blocks if block.group == group]
            effects = [(c, block.select_effect(k)) for block in blocks for k, c in enumerate(block.coefficients)]
            sd_labels = [f"sd_{group}__{coefficient.full_label}" for coefficient, _ in effects]
            if not blocks or not all(label in self._elements for label in sd_labels):
                continue
            yield f"sd_{number}", partial(self._stack_elements, sd_labels)
            yield f"N_{number}", const(len(blocks[0].levels))
            yield f"M_{number}", const(len(effects))
            yield f"r_{number}", partial(column_stack, *(effect for _, effect in effects))
            for index, (coefficient, effect) in enumerate(effects, 1):
                yield _join_words(f"r_{number}", coefficient.prefix, str(index)), effect
            yield from self._iterate_group_data(number, blocks)
            for variable in self._ir.variables:
                if (variable.class_, variable.group) == ("cor", group):
                    yield f"NC_{number}", const(len(variable.labels))
                    yield from _iterate_correlations(variable, f"cor_{number}", f"Cor_{number}", f"L_{number}")

    def _iterate_group_data(self, number: int, blocks: Sequence[GroupBlock | DerivedBlock]) -> _Entries:
        """Yield the levels `J_<number>` and covariates `Z_<number>_<index>` of `blocks`, unless they have `mm()`."""
        coefficients = [coefficient for block in blocks for coefficient in block.coefficients]
        for builder in self._predictor_builders:
            for term in builder.terms:
                match term:
                    case GroupEffectTerm(GroupBlock(level_index=levels), index, covariate) | DerivedGroupEffectTerm(
                        DerivedBlock(level_indices=(levels,)), index, (covariate,)
                    ) if term.block in blocks:
                        coefficient = term.block.coefficients[index]
                        name = _join_words(f"Z_{number}", coefficient.prefix, str(coefficients.index(coefficient) + 1))
                        yield name, partial(_make_column, name, covariate, builder)
                        yield f"J_{number}", partial(_make_data, f"J_{number}", levels.value + 1)

    def _iterate_population_effects(self, builder: PredictorBuilder) -> _Entries:
        """Yield the coefficients `b` of the predictor `builder`, its design matrices and their numbers of columns."""
        coefficients = {variable.symbol for variable in self._ir.variables if variable.class_ == "b"}
        terms = [
            term for term in builder.terms if isinstance(term, PopulationTerm) and term.coefficient in coefficients
        ]
        if not terms or not builder.formula_terms.is_intercept_first:  # otherwise brms has another column order
            return
        row_count = get_dim_size(builder.model_builder.row_count)
        column_count = sum(get_concrete_shape(term.coefficient)[0] if term.coefficient.shape else 1 for term in terms)
        means = dict(builder.model_builder.frame.transform_state.items()).get(
            state_keys.format_column_means_key(builder.prefix)
        )
        intercept_count = int(means is not None and not builder.dpar.has_thresholds)

        def stack_columns() -> Array:
            return np.column_stack([_evaluate_covariate(term.covariate, builder) for term in terms])

        def build_design() -> Array:
            return np.hstack([np.ones((row_count, intercept_count)), stack_columns() + (0 if means is None else means)])

        name = builder.format_name
        yield name("b"), partial(concatenate, [term.coefficient for term in terms])
        yield name("K"), const(column_count + intercept_count)
        yield name("X"), lambda: _make_data(name("X"), build_design())
        if means is not None:
            yield name("Kc"), const(column_count)
            yield name("Xc"), lambda: _make_data(name("Xc"), stack_columns())
            yield name("means_X"), partial(_make_data, name("means_X"), means)


def format_predictor_name(builder: PredictorBuilder) -> str:
    """Return brms's Stan name for the linear predictor of `builder`, such as `mu`, `sigma_y1` or `nlp_a`."""
    resp, name = builder.model_builder.resp, builder.dpar.name
    return _join_words("nlp", resp, name) if builder.is_nlpar else _join_words(name, resp)


def _iterate_correlations(variable: Variable, vector_name: str, matrix_name: str, factor_name: str) -> _Entries:
    """Yield the correlations `variable` as `vector_name`, as `matrix_name` and as the Cholesky factor `factor_name`."""
    yield vector_name, variable.symbol
    for factor in find_nodes(Parameter, variable.symbol):
        if isinstance(factor.constraint, CholeskyFactorCorr):
            yield factor_name, factor
            yield matrix_name, partial(tcrossprod, factor)


def _iterate_response_data(response: ResponseBuilder) -> _Entries:
    """Yield the row count `N` of `response`, its addition terms, and its values `Y` unless it has `mi()`."""
    builder, observed = response.builder, response.observations.observed
    yield "N", const(len(builder.frame.table))
    yield builder.format_name("N"), const(get_dim_size(builder.row_count))
    if "mi" not in response.response_spec.additions and len(observed.shape) == 1:
        yield builder.format_name("Y"), observed
    if (thresholds := response.observations.threshold_counts) and len(thresholds.counts) == 1:
        yield builder.format_name("nthres"), const(thresholds.counts[0])
    additions = response.additions
    for kind, data in {**additions.distribution_arguments, "se": additions.standard_errors}.items():
        if data is not None:
            yield builder.format_name("denom" if kind == "rate" else kind), data
    if "weights" in response.response_spec.additions:
        yield builder.format_name("weights"), additions.weights


def _evaluate_covariate(covariate: Expr, builder: PredictorBuilder) -> Array:
    """Return the real values of `covariate`, which may be a scalar, in each row of the predictor `builder`."""
    value = evaluate_constant(covariate).astype(float)
    return value if value.ndim else np.full(get_dim_size(builder.model_builder.row_count), value)


def _make_column(name: str, covariate: Expr, builder: PredictorBuilder) -> Expr:
    """Return the data `name` for the `covariate` of the predictor `builder`."""
    return _make_data(name, _evaluate_covariate(covariate, builder))


def _join_words(*words: str) -> str:
    return "_".join(filter(None, words))


def _select_element(symbol: Expr, index: int) -> Expr:
    return take_constant(symbol, index) if symbol.shape else symbol


def _make_data(name: str, value: Array) -> Expr:
    """Return the data `name` for the vector, matrix or integer array `value`."""
    base_type = "int" if value.dtype.kind == "i" else ("vector", "matrix")[value.ndim - 1]
    return StanValue.from_array(name, value, StanType(base_type, value.shape)).expr

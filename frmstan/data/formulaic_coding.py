"""Rewriting of right-hand sides from a `formulaic.Formula`, so that R's rules give them formulaic's columns.

The two differ on ordered factors, on booleans and on interactions without their main effects. The result is an ordinary
formula, so a saved fit does not depend on formulaic's rules.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from frmstan.data.columns import Factor
from frmstan.data.design_matrix import find_reduced_factors
from frmstan.data.r_eval.interpreter import ExpressionInterpreter
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.formula.factor_coding import find_categorical_call
from frmstan.formula.from_formulaic import FormulaicTerms
from frmstan.formula.model_formula import Formula, MultivariateFormula
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Binary, Call, Constant, Node, Number, Unary, split_operands, walk_tree
from frmstan.formula.term_algebra import FormulaTerm, expand_terms

# The variables of a term, each with whether it is coded by contrasts.
type _CodedTerm = dict[Node, bool]


def resolve_formulaic_coding(formula: Formula | MultivariateFormula, table: Table) -> Formula | MultivariateFormula:
    """Return `formula` with each right-hand side from formulaic rewritten for the column types in `table`."""
    if isinstance(formula, MultivariateFormula):
        return replace(formula, formulas=tuple(_resolve_response(member, table) for member in formula.formulas))
    return _resolve_response(formula, table)


def _resolve_response(formula: Formula, table: Table) -> Formula:
    """Rewrite the right-hand sides of the single-response `formula` for the column types in `table`."""
    predictors = dict(formula.predictors)
    for name, rhs in formula.predictors.items():
        if not isinstance(rhs, FormulaicTerms):
            continue
        if name in formula.nlf_parameters or (name == "mu" and formula.is_nonlinear):
            raise rhs.build_error(
                "A formulaic.Formula is a list of linear terms. Write a non-linear formula as a string."
            )
        scope = ExpressionInterpreter(table, np.ones(len(table), dtype=bool), TransformState())
        with np.errstate(all="ignore"):
            _reject_bitwise_operators(scope, Binary("~", formula.response, rhs))
            predictors[name] = _rewrite_terms(scope, rhs.inner)
    return replace(formula, predictors=predictors)


def _rewrite_terms(scope: EvaluationScope, rhs: Node) -> Node:
    """Return the right-hand side that has, under R's rules, the columns that formulaic gives `rhs`."""
    summands = split_operands(rhs, "+")
    has_intercept = Number(0) not in summands
    terms = [tuple(split_operands(summand, ":")) for summand in summands if not isinstance(summand, Number)]
    rewritten = {node: _rewrite_variable(scope, node) for term in terms for node in term}
    factors = {node for node in rewritten.values() if isinstance(scope.evaluate_node(node), Factor)}
    expected = _code_with_formulaic([tuple(map(rewritten.__getitem__, term)) for term in terms], has_intercept, factors)

    texts = [":".join(node.deparse(exact=True) for node in term) for term in expected]
    result = parse_expression(" + ".join(texts if has_intercept else ["0", *texts]) or "1")
    r_terms = expand_terms(result).population_terms
    r_reduced = find_reduced_factors(r_terms, has_intercept, factors.__contains__)
    actual = [{node: node in reduced for node in term} for term, reduced in zip(r_terms, r_reduced, strict=True)]
    for term, text in zip(expected, texts, strict=True):
        if term not in actual:
            raise rhs.build_error(
                f"formulaic codes the factors of '{text}' in a way that an R formula cannot express. "
                "Add the lower-order terms, or pass the formula as a string for R's coding."
            )
    return result


def _rewrite_variable(scope: EvaluationScope, node: Node) -> Node:
    """Return `node` as formulaic treats it: a boolean is a number, and an ordered factor has treatment contrasts."""
    value, categorical = scope.evaluate_node(node), find_categorical_call(node)
    if not isinstance(value, Factor):
        return node
    if value.is_logical:
        return Call("as.numeric", (node,), span=node.span)
    if not value.is_ordered or (categorical and categorical.coding):
        return node
    call = categorical.call if categorical else Call("C", (node,), span=node.span)
    return replace(call, args=(*call.args, Constant("Treatment")), keyword_indices=())


def _code_with_formulaic(
    terms: Sequence[FormulaTerm], has_intercept: bool, factors: Container[Node]
) -> list[_CodedTerm]:
    """Return formulaic's full-rank expansion of `terms`, found on placeholder columns so that no text is evaluated."""
    from formulaic import SimpleFormula
    from formulaic.parser import types

    names = {node: f"v{index}" for index, node in enumerate(dict.fromkeys(node for term in terms for node in term))}
    nodes = {name: node for node, name in names.items()}
    if not nodes:
        return []
    columns = {name: pd.Categorical(["a", "b"]) if node in factors else [0.0, 1.0] for name, node in nodes.items()}
    intercept = [types.Term([types.Factor("1", eval_method="literal")])] if has_intercept else []
    lookups = [types.Term([types.Factor(names[node], eval_method="lookup") for node in term]) for term in terms]
    matrix = SimpleFormula([*intercept, *lookups], _ordering="none").get_model_matrix(pd.DataFrame(columns))
    return [
        {nodes[scoped.factor.expr]: scoped.reduced for scoped in scoped_term.factors}
        for structure in matrix.model_spec.structure[len(intercept) :]
        for scoped_term in structure.scoped_terms
    ]


def _reject_bitwise_operators(scope: EvaluationScope, root: Node) -> None:
    """Raise an error where an operator under `root` has another meaning in pandas than in R."""

    def is_boolean(node: Node) -> bool:
        value = scope.evaluate_node(node)
        return isinstance(value, Factor) and value.is_logical

    arguments = (child for call in walk_tree(root) if isinstance(call, Call) for child in call.children)
    for node in dict.fromkeys(node for argument in arguments for node in walk_tree(argument)):
        if not isinstance(node, Binary | Unary):
            continue
        if node.op in ("&", "|", "!") and not all(map(is_boolean, node.children)):
            raise node.build_error(
                "In formulaic, '&', '|' and '~' on numbers are bitwise. Compare first, as in (x != 0)."
            )
        if node.op in ("+", "-") and all(map(is_boolean, node.children)):
            raise node.build_error(
                f"In formulaic, '{node.op}' on booleans is not arithmetic. Multiply them by 1 first."
            )

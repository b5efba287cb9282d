"""Analyzes one response's formulas: which are non-linear, which terms they have, and which columns they read."""

from collections.abc import Sequence

from frmstan.binding.nonlinear import sort_formulas_by_dependency
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.data.r_eval.interpreter import BUILTIN_CONSTANTS
from frmstan.errors import FrmstanError
from frmstan.families.family import Family
from frmstan.formula.model_formula import Formula
from frmstan.formula.syntax import Binary, Call, Name, Node, Number, find_variable_names, split_operands, walk_tree
from frmstan.formula.term_algebra import ExpandedTerms, expand_terms
from frmstan.terms.registry import get_term_functions, get_term_kinds
from frmstan.terms.term_kind import find_calls


class ResponseFormulas:
    """The formulas of one response, analyzed with the names in `columns` but without the data's values.

    `resp` is the response's name in a multivariate model, and otherwise empty. `terms` has an entry for every formula;
    that of a non-linear formula holds only its autocorrelation terms.
    """

    def __init__(self, formula: Formula, family: Family, columns: Sequence[str], resp: str) -> None:
        self.formula, self.family, self.resp = formula, family, resp
        self.response_spec = spec = ResponseSpec.from_formula(formula, family)
        if spec.get_addition_argument("subset") and not resp:
            raise spec.response.build_error(
                "subset() is supported only in models with several responses. Filter the rows of the data instead."
            )
        nonlinear_names = {*formula.nlf_parameters, *(["mu"] if formula.is_nonlinear else [])}
        nonlinear_rhs = {name: rhs for name, rhs in formula.predictors.items() if name in nonlinear_names}
        if not formula.is_nonlinear and (undeclared := self._find_undeclared_nlpars(columns)):
            raise FrmstanError(
                f"'{undeclared[0]}' has a formula of its own, but is not a column. If it is a parameter, set nl=True."
            )
        used_names = {name for rhs in nonlinear_rhs.values() for name in find_variable_names(rhs)}
        if "mu" in used_names and "mu" not in columns:
            raise FrmstanError("A non-linear formula cannot use mu. Use the parameters that mu depends on instead.")
        self.nlpars = tuple(name for name in (*formula.predictors, *formula.constants) if name in used_names - {"mu"})
        sorted_names = sort_formulas_by_dependency({name: rhs for name, rhs in nonlinear_rhs.items() if name != "mu"})
        self.nonlinear_formulas = {name: nonlinear_rhs[name] for name in (*sorted_names, "mu") if name in nonlinear_rhs}
        self.nonlinear_covariates = {name: self._find_covariates(rhs, columns) for name, rhs in nonlinear_rhs.items()}

        lhs_names = {
            name
            for node in (*spec.required_expressions, *spec.nullable_expressions)
            for name in find_variable_names(node)
        }
        dot_columns = [name for name in columns if name not in lhs_names]
        self.terms = {name: self._expand_formula(name, dot_columns) for name in formula.predictors}

    @property
    def required_expressions(self) -> list[Node]:
        """The expressions in which a missing value drops the row."""
        kinds = get_term_kinds()
        term_expressions = (
            node for terms in self.terms.values() for kind in kinds for node in kind.get_data_expressions(terms)
        )
        return [
            *self.response_spec.required_expressions,
            *term_expressions,
            *(node for nodes in self.nonlinear_covariates.values() for node in nodes),
        ]

    @property
    def imputed_predictors(self) -> list[Node]:
        """The arguments of the `mi()` terms in all of the formulas."""
        return [
            node for rhs in self.formula.predictors.values() for call in find_calls(rhs, "mi") for node in call.args
        ]

    def _find_undeclared_nlpars(self, columns: Sequence[str]) -> list[str]:
        """Return the names in the main formula that have a formula and are not in `columns`."""
        predictors = self.formula.predictors
        return [name for name in find_variable_names(predictors["mu"]) if name in predictors and name not in columns]

    def _expand_formula(self, name: str, dot_columns: Sequence[str]) -> ExpandedTerms:
        """Return the terms of the formula of `name`, with '.' as `dot_columns`. `mu` also gets the `autocor` terms."""
        rhs = Number(1) if name in self.nonlinear_formulas else self.formula.predictors[name]
        autocor_functions = {function for function, kind in get_term_functions().items() if kind.is_autocorrelation}
        for term in split_operands(self.formula.autocor, "+") if self.formula.autocor and name == "mu" else ():
            if not (isinstance(term, Call) and term.function in autocor_functions):
                raise term.build_error(
                    "autocor takes only autocorrelation terms, such as ar(time) or car(W, gr = area)."
                )
            rhs = Binary("+", rhs, term)
        terms = expand_terms(rhs, dot_columns).extract_special_terms(get_term_functions())
        return terms.force_contrasts() if name in self.formula.no_cmc_parameters else terms

    def _find_covariates(self, rhs: Node, columns: Sequence[str]) -> tuple[Node, ...]:
        """Validate the non-linear formula `rhs`, and return the distinct `columns` that it reads."""
        for node in walk_tree(rhs):
            is_special_term = isinstance(node, Call) and node.function in (*get_term_functions(), "offset")
            is_group_term = isinstance(node, Binary) and node.op in ("|", "||") and not self._is_logical_or(node)
            if is_special_term or is_group_term:
                raise node.build_error(
                    "A non-linear formula can contain only arithmetic. Move this term to a parameter's formula, "
                    "or to acformula() if it is an autocorrelation term."
                )
            if isinstance(node, Name) and node.text not in (*self.nlpars, *columns, *BUILTIN_CONSTANTS):
                raise node.build_error(
                    f"'{node.text}' is not a column of the data, and has no formula. "
                    f"If it is a parameter, add '{node} ~ 1'."
                )
        names = (node for node in walk_tree(rhs) if isinstance(node, Name))
        return tuple(dict.fromkeys(node for node in names if node.text in columns and node.text not in self.nlpars))

    def _is_logical_or(self, bar: Binary) -> bool:
        """Check whether the operator `bar` joins comparisons, and is therefore not a group-level term."""
        return any(isinstance(node, Binary) and node.op[0] in "<>=!" for node in walk_tree(bar.right))

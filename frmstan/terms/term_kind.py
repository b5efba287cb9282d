"""`TermKind`, which declares a kind of formula term, and `PredictorBuilder`, to which its hooks add terms."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.families.dpars import Dpar
from frmstan.formula.syntax import Call, Node, walk_tree
from frmstan.formula.term_algebra import ExpandedTerms, FormulaTerm
from frmstan.ir.expr import Expr, Symbol
from frmstan.ir.model import Density, PredictorTerm, Response
from frmstan.ir.parameter_class import ParameterClass
from frmstan.priors.key import PriorKey
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder, ParameterSpec

# Maps a response with independent rows to the response that replaces it and the joint density of its rows.
type LikelihoodTransform = Callable[[Response], tuple[Response, Density]]


@dataclass(eq=False)
class PredictorBuilder:
    """A linear predictor under construction.

    Each kind of term selects its entries from `formula_terms`, and appends the resulting addends to `terms`.
    """

    dpar: Dpar
    formula_terms: ExpandedTerms
    is_centered: bool
    model_builder: ModelBuilder  # the builder of the predictor's response
    is_nlpar: bool = False
    # The covariates of a non-linear formula, whose `formula_terms` hold only autocorrelation terms.
    covariates: tuple[Node, ...] = ()
    intercept: Symbol | None = None  # a centered intercept that the caller has already added
    recovered_intercept: Expr | None = None  # the centered intercept as a function of the reported coefficients
    terms: list[PredictorTerm] = field(default_factory=list)
    # The labeled columns of terms such as `mo(x)`, keyed by the terms' variables, for use in group-level terms.
    special_columns: dict[frozenset[Node], list[tuple[str, Expr]]] = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        """The predictor's identifier in parameter names: "" for mu, "sigma" in `b_sigma_x`."""
        return self.make_prior_key("").prefix

    def make_prior_key(self, class_: str, coef: str = "", group: str = "") -> PriorKey:
        """Return the prior key for `class_`, `coef` and `group` in this predictor."""
        prior_key, name = self.model_builder.make_prior_key(class_, coef, group), self.dpar.name
        if self.is_nlpar:
            return prior_key._replace(nlpar=name)
        return prior_key._replace(dpar="" if name == "mu" else name)

    def format_name(self, *words: str) -> str:
        """Join `words` and the prefix as brms does: ("b", "x") gives "b_x" for mu, and "b_sigma_x" for sigma."""
        return "_".join(filter(None, (words[0], self.prefix, *words[1:])))

    def add_scalar(
        self, class_: str, default_prior: DefaultPrior, section: str, coef: str = "", comment: str = ""
    ) -> Symbol:
        """Add and report the parameter `<class_>_<coef>`, whose prior is set by `class_` and `coef`."""
        label = self.format_name(class_, coef)
        spec = ParameterSpec(label, self.make_prior_key(class_, coef), default_prior, label)
        return self.model_builder.add_reported_scalar(class_, spec, comment, section)

    def add_coefficient(self, class_: str, coef: str, section: str, comment: str = "") -> Symbol:
        """Add and report the coefficient `<class_>_<coef>`, whose prior is set by the class `b` and `coef`."""
        spec = ParameterSpec(
            self.format_name(class_, coef), self.make_prior_key("b", coef), DefaultPrior(), self.format_name(class_)
        )
        return self.model_builder.add_reported_scalar(class_, spec, comment, section)


@dataclass(frozen=True, kw_only=True)
class TermKind:
    """The declaration of a kind of term. Other layers derive their lists of functions and classes from it."""

    # Kinds are built by increasing `order`, which is also the order of their terms in a predictor.
    order: int
    # A term that calls one of these functions is in `ExpandedTerms.special_terms`.
    function_names: tuple[str, ...] = ()
    parameter_classes: tuple[ParameterClass, ...] = ()
    # Returns the expressions that the term evaluates on the data. A missing value in one drops its row.
    get_data_expressions: Callable[[ExpandedTerms], Iterable[Node]]
    # Returns additional columns that the model keeps, and in which missing values drop no row.
    find_optional_columns: Callable[[ExpandedTerms, Table, TransformState], Iterable[Node]] | None = None
    # Adds the terms to the predictors of one response. Under a shrinkage prior, a dry run calls it first.
    build: Callable[[Sequence[PredictorBuilder], ModelBuilder], None] | None = None
    # If true, `build` receives the predictors of all responses, and must use the `model_builder` of each.
    spans_responses: bool = False
    # Receives one response's predictors, family name and expression, after every `build`. It may still add to the
    # predictors, and returns None to keep the family's likelihood.
    transform_likelihood: Callable[[Sequence[PredictorBuilder], str, Node], LikelihoodTransform | None] | None = None
    # If true, `autocor` and `acformula()` accept the functions.
    is_autocorrelation: bool = False
    # If true, `build` fills `PredictorBuilder.special_columns`, and group-level terms accept the functions.
    can_vary_by_group: bool = False
    # Added to the error message for a call inside another expression.
    nesting_error_reason: str = ""


def find_terms_with_calls(terms: ExpandedTerms, *functions: str) -> list[FormulaTerm]:
    """Return the special terms in `terms` that call one of `functions` at any depth."""
    return [term for term in terms.special_terms if any(find_calls(node, *functions) for node in term)]


def find_calls(root: Node, *functions: str) -> list[Call]:
    """Return the calls of `functions` in the syntax tree `root`."""
    return [node for node in walk_tree(root) if isinstance(node, Call) and node.function in functions]


def find_term_calls(terms: ExpandedTerms, *functions: str) -> list[Call]:
    """Return the calls of `functions` in `terms`. Raise an error if one is not a separate term."""
    calls = []
    for term in find_terms_with_calls(terms, *functions):
        call = next(call for node in term for call in find_calls(node, *functions))
        if term != (call,):
            raise call.build_error(
                f"{call.function}() cannot be part of an interaction or of another expression. "
                "Add it to the formula with '+'."
            )
        calls.append(call)
    return calls

"""Model formulas: each response, its addition terms, and a right-hand side or a constant for each parameter."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from frmstan.errors import FrmstanError, format_suggestion
from frmstan.formula.deparse import deparse_name, deparse_number, quote_string
from frmstan.formula.from_formulaic import FormulaSource
from frmstan.formula.literals import read_flag, read_string
from frmstan.formula.python_syntax import QuotedName
from frmstan.formula.statements import (
    convert_args_to_statements,
    parse_left_side,
    parse_statements,
    read_parameter_constant,
    split_formula_sides,
)
from frmstan.formula.syntax import Binary, Call, Logical, Name, Node, Paren, String, Unary, split_operands

_FORMULA_FUNCTIONS = ("bf", "brmsformula", "mvbf", "mvbrmsformula")
_INVALID_STATEMENT_MESSAGE = "Expected a parameter's formula, such as 'sigma ~ x', or value, such as 'nu = 4'."
_OPTIMIZER_REMEDY = "The optimizer chooses how to compute the model, so remove it."
_UNSUPPORTED_SETTINGS = {
    "decomp": f"{_OPTIMIZER_REMEDY} Priors of class b are then on the reported coefficients, not on rotated ones.",
    "sparse": f"{_OPTIMIZER_REMEDY} In brms it also leaves the predictors uncentered: for that, write center = FALSE.",
    "unused": "A model reads only the columns in its formulas, so remove it.",
}


@dataclass(frozen=True)
class FormulaComponent:
    """The result of `lf`, `nlf` or `acformula`: a `statement` to add to the formula of the response `resp`."""

    statement: Node
    resp: str | None = None


@dataclass(frozen=True)
class RescorSetting:
    """The result of `set_rescor`."""

    rescor: bool


@dataclass(frozen=True, repr=False)
class Formula:
    """The formula of one response. `predictors` maps each parameter to its right-hand side; "mu" is the main one."""

    response: Node
    additions: tuple[Call, ...]
    predictors: Mapping[str, Node]
    constants: Mapping[str, float]
    is_nonlinear: bool = False
    family: object = None
    is_centered: bool = True
    nlf_parameters: frozenset[str] = frozenset()  # parameters other than mu that have non-linear formulas
    center_overrides: Mapping[str, bool] = field(default_factory=dict)  # set by `lf(center=)`
    equated_dpars: Mapping[str, str] = field(default_factory=dict)  # sigma2 = "sigma1"
    autocor: Node | None = None
    no_cmc_parameters: frozenset[str] = frozenset()  # cmc = FALSE: factors use contrasts even with no intercept
    unlooped_parameters: frozenset[str] = frozenset()  # loop = FALSE: Stan functions may take all rows at once

    @property
    def formulas(self) -> tuple[Formula, ...]:
        """This formula alone, to match the interface of `MultivariateFormula`."""
        return (self,)

    @property
    def response_name(self) -> str:
        """The name that brms gives the response in a multivariate model."""
        text = self.response.text if isinstance(self.response, QuotedName) else str(self.response)
        return re.sub(r"[\W_]", "", text)

    @property
    def text(self) -> str:
        """One line of source text that `bf` parses back into this formula, apart from the family."""
        return "; ".join(self.statements)

    @property
    def statements(self) -> list[str]:
        """The source text of each formula, constant and setting."""
        left = self.response.deparse(exact=True)
        if self.additions:
            left += " | " + " + ".join(addition.deparse(exact=True) for addition in self.additions)
        statements = []
        for name, rhs in self.predictors.items():
            statement = f"{left if name == 'mu' else deparse_name(name)} ~ {rhs.deparse(exact=True)}"
            settings = [f"center = {Logical(self.center_overrides[name])}"] if name in self.center_overrides else []
            if name != "mu" and name in self.no_cmc_parameters:
                settings.append("cmc = FALSE")
            statement = f"lf({', '.join([statement, *settings])})" if settings else statement
            loop_setting = ", loop = FALSE" if name in self.unlooped_parameters else ""
            statements.append(f"nlf({statement}{loop_setting})" if name in self.nlf_parameters else statement)
        statements += [
            f"{deparse_name(name)} = {deparse_number(value, exact=True)}" for name, value in self.constants.items()
        ]
        statements += [f"{deparse_name(name)} = {quote_string(other)}" for name, other in self.equated_dpars.items()]
        if self.autocor:
            statements.append(f"autocor = ~{self.autocor.deparse(exact=True)}")
        if "mu" in self.no_cmc_parameters:
            statements.append("cmc = FALSE")
        if self.is_nonlinear:
            statements.append("nl = TRUE")
        if "mu" in self.unlooped_parameters:
            statements.append("loop = FALSE")
        if not self.is_centered:
            statements.append("center = FALSE")
        return statements

    def __add__(self, other: object) -> Formula | MultivariateFormula:
        if isinstance(other, Formula | MultivariateFormula):
            return mvbf(self, other)
        if isinstance(other, RescorSetting):
            raise FrmstanError("set_rescor() needs several responses. Add it after the second bf().")
        if isinstance(other, FormulaComponent):
            return _apply_statement(_find_response_formula((self,), other.resp or self.response_name), other.statement)
        return replace(self, family=other)

    def __hash__(self) -> int:
        return hash((self.response, self.predictors["mu"]))

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"bf({self.text!r})" if self.family is None else f"bf({self.text!r}, family={self.family!r})"


@dataclass(frozen=True, repr=False)
class MultivariateFormula:
    """The formulas of several responses. `rescor` is None unless residual correlation was set explicitly."""

    formulas: tuple[Formula, ...]
    rescor: bool | None = None

    def __post_init__(self) -> None:
        names = [formula.response_name for formula in self.formulas]
        for index, formula in enumerate(self.formulas):
            if formula.response_name in names[:index]:
                raise formula.response.build_error(
                    f"Two responses would both be called '{formula.response_name}'. Copy or rename a column."
                )

    @property
    def family(self) -> object:
        """The family of the first response, or None if any response has no family of its own."""
        return None if any(formula.family is None for formula in self.formulas) else self.formulas[0].family

    @property
    def text(self) -> str:
        """Source text in brms's syntax that `bf` parses back into this formula, including each response's family."""
        calls = []
        for formula in self.formulas:
            arguments = formula.statements
            if formula.family is not None:
                arguments.append(f"family = {getattr(formula.family, 'text', None) or String(str(formula.family))}")
            calls.append(f"bf({', '.join(arguments)})")
        if self.rescor is not None:
            calls.append(f"set_rescor({Logical(self.rescor)})")
        return " + ".join(calls)

    def __add__(self, other: object) -> MultivariateFormula:
        if isinstance(other, Formula | MultivariateFormula):
            return mvbf(self, other)
        if isinstance(other, RescorSetting):
            return replace(self, rescor=other.rescor)
        if isinstance(other, FormulaComponent):
            if other.resp is None:
                raise other.statement.build_error("With several responses, specify which this is for, as in resp='y1'.")
            target = _find_response_formula(self.formulas, other.resp)
            formulas = (
                _apply_statement(formula, other.statement) if formula is target else formula
                for formula in self.formulas
            )
            return replace(self, formulas=tuple(formulas))
        if any(formula.family not in (None, other) for formula in self.formulas):
            raise FrmstanError("This would replace a response's own family. Give each one as bf(..., family=).")
        return replace(self, formulas=tuple(replace(formula, family=other) for formula in self.formulas))

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"bf({self.text!r})"


def bf(
    formula: FormulaSource | Formula | MultivariateFormula,
    *more: FormulaSource,
    nl: bool = False,
    family: object = None,
    center: bool = True,
    cmc: bool = True,
    loop: bool = True,
) -> Formula | MultivariateFormula:
    """Build a model formula, as brms's `bf` does.

    `more` holds formulas for other parameters ("sigma ~ x") and constants ("nu = 4"). `formula` can also hold them,
    separated by `;`, or be brms's own text, "bf(y ~ x, sigma ~ z)". With `nl=True` the main formula is non-linear:
    arithmetic on columns and on parameters that have their own formulas. `family` sets the response's family.
    `center=False` leaves the predictors uncentered, so the intercept's prior applies where they are zero. With
    `cmc=False` (no cell-means coding), `0 + f` omits the first level as well as the intercept. A `formulaic.Formula`
    can replace any linear formula. With `loop=False`, the Stan functions in a non-linear formula may take all rows.
    """
    _validate_flags(nl=nl, center=center, cmc=cmc, loop=loop)
    base, statements = (
        (formula, [])
        if isinstance(formula, Formula | MultivariateFormula)
        else _parse_first_statement(parse_statements(formula))
    )

    def apply_options(member: Formula) -> Formula:
        member_family = member.family if family is None else family
        no_cmc_parameters = member.no_cmc_parameters if cmc else member.no_cmc_parameters | {"mu"}
        return replace(
            member,
            is_nonlinear=member.is_nonlinear or nl,
            is_centered=member.is_centered and center,
            family=member_family,
            no_cmc_parameters=no_cmc_parameters,
            unlooped_parameters=member.unlooped_parameters.union(() if loop else ["mu"]),
        )

    return _apply_statements(
        base, [apply_options(member) for member in base.formulas], statements + _parse_all_statements(more)
    )


def mvbf(*formulas: FormulaSource | Formula | MultivariateFormula, rescor: bool | None = None) -> MultivariateFormula:
    """Combine `formulas` into a multivariate formula.

    `rescor` sets whether the residuals are correlated. By default they are if all responses are gaussian, or all are
    student.
    """
    parsed_formulas = [bf(formula) for formula in formulas]
    members = tuple(member for parsed in parsed_formulas for member in parsed.formulas)
    if len(members) < 2:
        raise FrmstanError("mvbf() needs two or more responses. For one, use bf().")
    rescor_values = {parsed.rescor for parsed in parsed_formulas if isinstance(parsed, MultivariateFormula)} - {None}
    if rescor is None and len(rescor_values) > 1:
        raise FrmstanError("These formulas disagree about rescor. Set it once, after joining them.")
    return MultivariateFormula(
        members, next(iter(rescor_values), None) if rescor is None else set_rescor(rescor).rescor
    )


def lf(
    *formulas: FormulaSource, center: bool | None = None, cmc: bool = True, resp: str | None = None
) -> FormulaComponent:
    """Return linear `formulas` for parameters of the response `resp`, to be added to a formula.

    `center` and `cmc` are as in `bf`. The predictors of a non-linear parameter are centered only if `center=True`.
    """
    _validate_flags(center=bool(center) if center is None else center, cmc=cmc)
    settings = () if center is None else (("center", Logical(center)),)
    return FormulaComponent(
        Call("lf", tuple(_parse_all_statements(formulas)), (*settings, ("cmc", Logical(cmc)))), resp
    )


def nlf(formula: str, *more: FormulaSource, resp: str | None = None, loop: bool = True) -> FormulaComponent:
    """Return a non-linear `formula` for a parameter of the response `resp`, such as "sigma ~ a * x".

    The formulas in `more` are linear. `loop` is as in `bf`.
    """
    _validate_flags(loop=loop)
    return FormulaComponent(
        Call("nlf", tuple(_parse_all_statements((formula, *more))), (("loop", Logical(loop)),)), resp
    )


def acformula(autocor: str, resp: str | None = None) -> FormulaComponent:
    """Return the autocorrelation terms `autocor`, such as "~ ar(time)", for the non-linear formula of `resp`."""
    return FormulaComponent(Call("acformula", tuple(parse_statements(autocor))), resp)


def set_rescor(rescor: bool = True) -> RescorSetting:
    """Return a setting to add to a multivariate formula: its residuals are correlated if `rescor` is True."""
    _validate_flags(rescor=rescor)
    return RescorSetting(rescor)


def _validate_flags(**flags: object) -> None:
    """Raise an error unless every value in `flags` is a bool."""
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise FrmstanError(f"{name} must be True or False, not {flag!r}.")


def _parse_all_statements(sources: Sequence[FormulaSource]) -> list[Node]:
    """Return the statements of all `sources`, in order."""
    return [statement for source in sources for statement in parse_statements(source)]


def _find_response_formula(formulas: Sequence[Formula], name: str) -> Formula:
    """Return the one of `formulas` whose response is called `name`."""
    formulas_by_name = {formula.response_name: formula for formula in formulas}
    if name not in formulas_by_name:
        raise FrmstanError(f"There is no response '{name}'. {format_suggestion(str(name), formulas_by_name)}")
    return formulas_by_name[name]


def _apply_statements(
    base: Formula | MultivariateFormula, members: Sequence[Formula], statements: list[Node]
) -> Formula | MultivariateFormula:
    """Return `base` with its formulas replaced by `members`, and with `statements` applied to each of them."""
    formulas = tuple(reduce(_apply_statement, statements, member) for member in members)
    return replace(base, formulas=formulas) if isinstance(base, MultivariateFormula) else formulas[0]


def _parse_first_statement(statements: list[Node]) -> tuple[Formula | MultivariateFormula, list[Node]]:
    """Return the formula that the first of `statements` defines, and the remaining statements."""
    first, *addends = split_operands(statements[0], "+")
    if isinstance(first, Paren) or (
        isinstance(first, Call) and first.function.removeprefix("brms::") in _FORMULA_FUNCTIONS
    ):
        return reduce(
            lambda formula, node: formula + _parse_addend(node), addends, _parse_formula_call(first)
        ), statements[1:]
    left, right = split_formula_sides(statements[0], "A formula needs a response, a '~' and predictors, as in 'y ~ x'.")
    response, additions = parse_left_side(left)
    if not (isinstance(response, Call) and response.function == "mvbind"):
        return Formula(response, additions, {"mu": right}, {}), statements[1:]
    if response.keywords or len(response.args) < 2:
        raise response.build_error("mvbind() takes two or more responses, without names.")
    return MultivariateFormula(
        tuple(Formula(column, additions, {"mu": right}, {}) for column in response.args)
    ), statements[1:]


def _parse_formula_call(node: Node) -> Formula | MultivariateFormula:
    """Return the formula that `node` defines: a call of `bf()` or `mvbf()`, or a parenthesized formula."""
    if isinstance(node, Paren):
        return _parse_first_statement([node.inner])[0]
    assert isinstance(node, Call)
    if "mv" in node.function:
        rescor = replace(node, args=(), keyword_indices=()).bind_arguments("rescor").get("rescor")
        return mvbf(
            *(_parse_first_statement([argument])[0] for argument in node.args),
            rescor=read_flag(rescor, True) if rescor else None,
        )
    if not node.args:
        raise node.build_error("bf() needs a formula, as in bf(y ~ x).")
    base, statements = _parse_first_statement(convert_args_to_statements(node))
    return _apply_statements(base, base.formulas, statements)


def _parse_addend(node: Node) -> object:
    """Return the formula, component, setting or family that `node`, the right operand of `bf(...) + node`, defines."""
    function = node.function.removeprefix("brms::") if isinstance(node, Call) else ""
    if isinstance(node, Paren) or function in _FORMULA_FUNCTIONS:
        return _parse_formula_call(node)
    if isinstance(node, Call) and function == "set_rescor":
        return RescorSetting(read_flag(node.bind_arguments("rescor").get("rescor"), default=True))
    if isinstance(node, Call) and function in ("lf", "nlf", "acformula"):
        resp, other_keywords = (
            dict(node.keywords).get("resp"),
            tuple(pair for pair in node.keywords if pair[0] != "resp"),
        )
        return FormulaComponent(
            Call(function, node.args, other_keywords, span=node.span), read_string(resp) if resp else None
        )
    if isinstance(node, Call) and function == "set_nl":
        return FormulaComponent(
            Binary("=", Name("nl"), node.bind_arguments("nl").get("nl", Logical(True)), span=node.span)
        )
    if function == "set_mecor":
        raise node.build_error("set_mecor() is not supported: the true values of me() terms are always correlated.")
    return _deparse_family(node)


def _deparse_family(node: Node) -> str:
    """Return the family `node` as a string.

    R calls a family that is given as a function name, and `Gamma()` has a different default link from "Gamma".
    """
    if isinstance(node, String):
        return node.value
    is_function_name = isinstance(node, Name) or (isinstance(node, Binary) and node.op == "::")
    text = node.deparse(exact=True)
    return f"{text}()" if is_function_name else text


def _apply_statement(formula: Formula, statement: Node) -> Formula:
    """Return `formula` with `statement` applied: a setting, a constant, or the formula of a parameter."""
    match statement:
        case Binary("=", Name("nl" | "center" as flag), value):
            is_enabled = read_flag(value, default=True)
            return (
                replace(formula, is_nonlinear=is_enabled) if flag == "nl" else replace(formula, is_centered=is_enabled)
            )
        case Binary("=", Name("cmc"), value):
            other_parameters = formula.no_cmc_parameters - {"mu"}
            return replace(
                formula, no_cmc_parameters=other_parameters if read_flag(value, True) else other_parameters | {"mu"}
            )
        case Binary("=", Name("loop"), Logical(is_looped)):
            other_parameters = formula.unlooped_parameters - {"mu"}
            return replace(formula, unlooped_parameters=other_parameters.union(() if is_looped else ["mu"]))
        case Binary("=", Name("family"), value):
            if formula.family is not None:
                raise value.build_error("The formula already has a family. Remove one.")
            return replace(formula, family=_deparse_family(value))
        case Binary("=", Name("autocor"), value) | Call("acformula", (value,), ()):
            if formula.autocor or not (isinstance(value, Unary) and value.op == "~"):
                raise value.build_error("A response takes one autocor formula, with no left side, as in ~ ar(time).")
            return replace(formula, autocor=value.operand)
        case Binary("=", Name(setting), Logical() | Name() | String() | Unary("~")) if setting in _UNSUPPORTED_SETTINGS:
            raise statement.build_error(f"The setting '{setting}' is not supported. {_UNSUPPORTED_SETTINGS[setting]}")
        case Binary("=", left, String(other)):
            return replace(
                formula, equated_dpars={**formula.equated_dpars, _read_new_parameter_name(left, formula): other}
            )
        case Binary("=", left, value):
            return replace(
                formula,
                constants={
                    **formula.constants,
                    _read_new_parameter_name(left, formula): read_parameter_constant(value),
                },
            )
        case Call("lf" | "nlf" as function, statements) if statements:
            setting_names = ("center", "cmc") if function == "lf" else ("loop",)
            settings = replace(statement, args=(), keyword_indices=()).bind_arguments(*setting_names)
            extended = reduce(_apply_statement, statements if function == "lf" else statements[:1], formula)
            names = [name for name in extended.predictors if name not in formula.predictors]
            if function == "nlf":
                unlooped = extended.unlooped_parameters.union(() if read_flag(settings.get("loop"), True) else names)
                extended = replace(
                    extended, nlf_parameters=extended.nlf_parameters.union(names), unlooped_parameters=unlooped
                )
                return reduce(_apply_statement, statements[1:], extended)
            center_overrides = {name: read_flag(settings["center"], True) for name in names if "center" in settings}
            no_cmc_parameters = extended.no_cmc_parameters.union(() if read_flag(settings.get("cmc"), True) else names)
            return replace(
                extended,
                center_overrides={**extended.center_overrides, **center_overrides},
                no_cmc_parameters=no_cmc_parameters,
            )
    left, rhs = split_formula_sides(statement, _INVALID_STATEMENT_MESSAGE)
    for parameter in split_operands(left, "+"):
        formula = replace(formula, predictors={**formula.predictors, _read_new_parameter_name(parameter, formula): rhs})
    return formula


def _read_new_parameter_name(node: Node, formula: Formula) -> str:
    """Return the parameter name `node`. Raise an error if `formula` already defines that parameter."""
    if not isinstance(node, Name):
        raise node.build_error(
            "Expected the name of a parameter, such as sigma. Only the first formula has a response; "
            "for several, write bf(y1 ~ x) + bf(y2 ~ x)."
        )
    if node.text in (*formula.predictors, *formula.constants, *formula.equated_dpars):
        reason = "is set by the first formula" if node.text == "mu" else "already has a formula or a value"
        raise node.build_error(f"'{node.text}' {reason}. Remove one of the two.")
    return node.text

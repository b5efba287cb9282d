"""R's term algebra, which expands the right-hand side of a formula into its terms."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from frmstan import limits
from frmstan.formula.group_options import GroupOptions, is_grouping_call, parse_grouping_call
from frmstan.formula.syntax import Binary, Call, Index, Name, Node, Number, Paren, Unary, walk_tree

type FormulaTerm = tuple[Node, ...]

_BAR_OPERATORS = ("|", "||")
_INTERCEPT = Name("Intercept")
# In these functions `|` is logical OR. Any other call around a `|` names the covariance structure of a group term.
_LOGICAL_ARGUMENT_FUNCTIONS = frozenset(
    {"I", "ifelse", "factor", "as.factor", "ordered", "as.numeric", "as.integer", "as.logical", "scale", "offset"}
    | {"C", "center", "standardize"}
)


@dataclass(frozen=True)
class ExpandedTerms:
    """The terms of one right-hand side. `has_reserved_intercept` marks brms's uncentered `0 + Intercept`."""

    has_intercept: bool
    population_terms: tuple[FormulaTerm, ...]
    offsets: tuple[Call, ...]
    group_terms: tuple[GroupTerm, ...]
    has_reserved_intercept: bool
    special_terms: tuple[FormulaTerm, ...] = ()
    forces_contrasts: bool = False  # brms's `cmc = FALSE`: factors are coded as if there were an intercept
    # Each `x^2` that expands to the single term `x`, with that term. Those inside group terms are included.
    single_term_powers: tuple[tuple[Binary, FormulaTerm], ...] = field(default=(), compare=False)
    is_intercept_first: bool = field(default=True, compare=False)  # false for `0 + x + Intercept`

    def force_contrasts(self) -> ExpandedTerms:
        """Return a copy with `forces_contrasts` set, in the group terms too."""
        group_terms = tuple(replace(group, effects=group.effects.force_contrasts()) for group in self.group_terms)
        return replace(self, group_terms=group_terms, forces_contrasts=True)

    def extract_special_terms(self, functions: Container[str]) -> ExpandedTerms:
        """Move the population terms that call any of `functions`, such as `s` or `mo`, to `special_terms`."""
        terms_by_is_special: dict[bool, list[FormulaTerm]] = {False: [], True: list(self.special_terms)}
        for term in self.population_terms:
            calls = (node for variable in term for node in walk_tree(variable) if isinstance(node, Call))
            terms_by_is_special[any(call.function in functions for call in calls)].append(term)
        return replace(
            self,
            population_terms=_order_interaction_variables(terms_by_is_special[False]),
            special_terms=_order_interaction_variables(terms_by_is_special[True]),
        )


@dataclass(frozen=True)
class GroupTerm:
    """A random-effects term, `(effects | id | grouping)`.

    `node` is the term as written, so the two terms that `(1 | a/b)` expands to share it. `structure_call` is the
    enclosing call that sets a covariance structure, as in `ar1(0 + time | g)`.
    """

    effects: ExpandedTerms
    grouping: tuple[Node, ...]
    is_correlated: bool
    id: str | None
    structure_call: Call | None
    node: Node
    options: GroupOptions

    @property
    def has_coding_intercept(self) -> bool:
        """Whether factors are coded as with an intercept. In `(0 + Intercept + f | g)` brms keeps all levels of `f`."""
        return self.effects.forces_contrasts or (self.effects.has_intercept and not self.effects.has_reserved_intercept)

    @property
    def group_name(self) -> str:
        """The name of the grouping factor in brms's parameter names."""
        names = map(get_variable_name, self.grouping)
        return "mm" + "".join(names) if self.options.is_multi_membership else ":".join(names)


def get_variable_name(node: Node) -> str:
    """Return the display name of `node`: a column name without backticks, or the deparsed expression."""
    return node.text if isinstance(node, Name) else str(node)


def expand_terms(rhs: Node, columns: Sequence[str] = ()) -> ExpandedTerms:
    """Expand the right-hand side `rhs` into its terms, in R's order. `.` expands to `columns`."""
    expander = _TermExpander(columns)
    population_terms: list[FormulaTerm] = []
    offsets: list[Call] = []
    group_terms: list[GroupTerm] = []
    for term in expander.expand_to_terms(rhs):
        offset_or_group = next(
            (variable for variable in term if _is_offset(variable) or _find_group_bar(variable)), None
        )
        if offset_or_group is None:
            population_terms.append(term)
        elif len(term) > 1:
            kind = "An offset" if _is_offset(offset_or_group) else "A group term"
            raise offset_or_group.build_error(
                f"{kind} cannot be part of an interaction. Add it to the formula with '+'."
            )
        elif isinstance(offset_or_group, Call) and _is_offset(offset_or_group):
            offset_or_group.bind_arguments("object", required=1)
            offsets.append(offset_or_group)
        else:
            group_terms += _parse_group_terms(offset_or_group)
    _reject_duplicate_effects(group_terms)

    has_reserved_intercept = (
        not expander.has_intercept and expander.has_intercept_variable and (_INTERCEPT,) in population_terms
    )
    is_intercept_first = not has_reserved_intercept or population_terms[0] == (_INTERCEPT,)
    if has_reserved_intercept:
        population_terms.remove((_INTERCEPT,))
        for variable in (variable for term in population_terms for variable in term if variable == _INTERCEPT):
            raise variable.build_error(
                "After '0 +', Intercept is the constant 1, so it cannot be part of an interaction."
            )
    powers = (
        *expander.single_term_powers,
        *(power for group in group_terms for power in group.effects.single_term_powers),
    )
    has_intercept = expander.has_intercept or has_reserved_intercept
    return ExpandedTerms(
        has_intercept,
        _order_interaction_variables(population_terms),
        tuple(offsets),
        tuple(group_terms),
        has_reserved_intercept,
        single_term_powers=powers,
        is_intercept_first=is_intercept_first,
    )


def _order_interaction_variables(terms: list[FormulaTerm]) -> tuple[FormulaTerm, ...]:
    """Sort the variables of each interaction by their first appearance in `terms`.

    In brms `z:x + x + z` has a coefficient `x:z`, although R's `terms()` calls it `z:x`.
    """
    variables = dict.fromkeys(variable for term in terms for variable in term)
    indices = {variable: index for index, variable in enumerate(variables)}
    return tuple(tuple(sorted(term, key=indices.__getitem__)) for term in terms)


# An ordered set of terms. Each term is a bit mask of its variables.
_TermSet = dict[int, None]


class _TermExpander:
    """The state of one expansion: the bit index of each variable, and whether there is an intercept."""

    def __init__(self, columns: Sequence[str] = ()) -> None:
        self.columns = columns
        self.bit_indices: dict[Node, int] = {}
        self.variables_by_key: dict[tuple[object, ...], Node] = {}
        self.has_intercept = True
        self.has_intercept_variable = False
        self.single_term_powers: list[tuple[Binary, FormulaTerm]] = []

    def expand_to_terms(self, node: Node) -> list[FormulaTerm]:
        """Return the terms of `node` by interaction order, with each term's variables in order of first appearance."""
        masks = sorted(self.expand_node(node, is_added=True), key=int.bit_count)
        variables = list(self.bit_indices)
        return [tuple(variables[index] for index in _iterate_set_bits(mask)) for mask in masks]

    def expand_node(self, node: Node, is_added: bool) -> _TermSet:
        """Return the terms of `node`. `is_added` is False if it is subtracted, which swaps the meanings of 0 and 1."""
        match node:
            case Paren(inner) | Unary("+", inner):
                return self.expand_node(inner, is_added)
            case Unary("-", inner):
                self.expand_node(inner, not is_added)
                return {}
            case Number(0 | 1):
                self.has_intercept = (node.value == 1) == is_added
                return {}
            case Name("."):
                if not self.columns:
                    raise node.build_error("There are no columns for '.' to expand to here. Name the predictors.")
                self.check_term_count(len(self.columns), node)
                return {self.get_bit_mask(Name(column, span=node.span)): None for column in self.columns}
            case Name() | Call() | Index() | Binary("|" | "||" | "$" | "@" | "::" | ":::"):
                if _is_offset(node) and not is_added:
                    raise node.build_error(
                        "An offset cannot be subtracted. Write '+ offset(-x)' for the opposite sign."
                    )
                self.has_intercept_variable |= node == _INTERCEPT
                return {self.get_bit_mask(node): None}
            case Binary("+" | "-" | ":" | "*" | "/" | "%in%" | "^"):
                return self.expand_chain(node, is_added)
            case Unary("~") | Binary("~"):
                raise node.build_error(
                    "A formula has only one '~'. Separate the formulas of other parameters with ';'."
                )
            case Binary() | Unary():
                raise node.build_error(f"'{node.op}' has no meaning between terms. To compute with it, wrap it in I().")
            case Number():
                raise node.build_error(
                    "The only numbers that are terms are 0 and 1. For arithmetic, use I() or offset()."
                )
        raise node.build_error("This is not a term. Name a column without quotes, or in backticks: `a b`.")

    def expand_chain(self, node: Binary, is_added: bool) -> _TermSet:
        """Return the terms of the operator chain `node`, iterating over its left spine to avoid deep recursion."""
        operations: list[Binary] = []
        leftmost: Node = node
        while isinstance(leftmost, Binary) and leftmost.op in ("+", "-", ":", "*", "/", "%in%", "^"):
            operations.append(leftmost)
            leftmost = leftmost.left
        terms = self.expand_node(leftmost, is_added)
        for operation in reversed(operations):
            if operation.op == "+":
                terms |= self.expand_node(operation.right, is_added)
            elif operation.op == "-":
                for term in self.expand_node(operation.right, not is_added):
                    terms.pop(term, None)
            elif operation.op == "^":
                terms = self.expand_power(terms, operation)
            else:
                terms = self.combine_terms(terms, self.expand_node(operation.right, is_added), operation)
            self.check_term_count(len(terms), operation)
        return terms

    def combine_terms(self, left: _TermSet, right: _TermSet, operation: Binary) -> _TermSet:
        """Apply `operation`, which is `:`, `*`, `/` or `%in%`, to the terms `left` and `right`."""
        if not left or not right:
            # R would silently drop the other side.
            raise operation.build_error(
                f"'{operation.op}' needs a variable on each side. For arithmetic, wrap it in I()."
            )
        if operation.op == "%in%":
            return self.multiply_terms(left, [reduce(or_, right)], operation)
        if operation.op == "/":
            return left | self.multiply_terms([reduce(or_, left)], list(right), operation)
        products = self.multiply_terms(left, list(right), operation)
        return left | right | products if operation.op == "*" else products

    def expand_power(self, base: _TermSet, operation: Binary) -> _TermSet:
        """Return the interactions of the terms `base` up to the order that `operation`, a `^`, specifies."""
        exponent = operation.right
        if not (isinstance(exponent, Number) and exponent.value >= 1 and float(exponent.value).is_integer()):
            raise exponent.build_error(
                "Between terms, '^' takes an interaction order, a positive integer. For a power, use I(x^p)."
            )
        if len(base) == 1 and exponent.value > 1 and Name(".") not in walk_tree(operation.left):
            variables = list(self.bit_indices)
            self.single_term_powers.append(
                (operation, tuple(variables[index] for index in _iterate_set_bits(next(iter(base)))))
            )
        terms = base
        for _ in range(min(int(exponent.value), len(base) + 1) - 1):
            terms = self.multiply_terms(base, list(terms), operation)
        return terms

    def multiply_terms(self, left: Iterable[int], right: list[int], operation: Binary) -> _TermSet:
        """Return the interaction of every term in `left` with every term in `right`. Errors underline `operation`."""
        products: _TermSet = {}
        for left_count, term in enumerate(left, 1):
            products.update((term | other, None) for other in right)
            self.check_term_count(len(products), operation)
            if left_count * len(right) > limits.MAX_TERM_PAIRS:
                raise operation.build_error(
                    f"This multiplies more than {limits.MAX_TERM_PAIRS:,} pairs of terms. Use fewer interactions."
                )
        return products

    def check_term_count(self, count: int, node: Node) -> None:
        """Raise an error at `node` if `count` exceeds the limit on terms."""
        if count > limits.MAX_FORMULA_TERMS:
            raise node.build_error(
                f"This expands to more than {limits.MAX_FORMULA_TERMS:,} terms. Use fewer interactions."
            )

    def get_bit_mask(self, node: Node) -> int:
        """Return the mask of the variable `node`, assigning it the next bit on first use."""
        variable = self.variables_by_key.setdefault(node.unquoted_key, node)
        return 1 << self.bit_indices.setdefault(variable, len(self.bit_indices))


def _iterate_set_bits(mask: int) -> Iterable[int]:
    """Yield the indices of the set bits of `mask`, in ascending order."""
    while mask:
        lowest_bit = mask & -mask
        yield lowest_bit.bit_length() - 1
        mask ^= lowest_bit


def _is_offset(node: Node) -> bool:
    return isinstance(node, Call) and node.function == "offset"


def _find_group_bar(node: Node) -> Binary | None:
    """Return the `|` or `||` operation that makes `node` a group term, or None if it is not one."""
    if isinstance(node, Call) and node.args and node.function not in _LOGICAL_ARGUMENT_FUNCTIONS:
        node = node.args[0]
    return node if isinstance(node, Binary) and node.op in _BAR_OPERATORS else None


def _parse_group_terms(node: Node) -> list[GroupTerm]:
    """Return the group terms of `node`, one per grouping: `(1 | a/b)` has two."""
    bar = _find_group_bar(node)
    assert bar is not None
    left, term_id = bar.left, None
    if isinstance(left, Binary) and left.op in _BAR_OPERATORS:
        if "||" in (left.op, bar.op) or not isinstance(left.right, Name | Number):
            raise node.build_error("A group term is written (x | g), (x || g) or (x | ID | g).")
        term_id = get_variable_name(left.right)
        left = left.left
    effects = expand_terms(left)
    for inner in (*effects.offsets, *(group.node for group in effects.group_terms)):
        raise inner.build_error("A group term cannot contain an offset or another group term. Move it outside.")
    if not effects.has_intercept and not effects.population_terms:
        raise left.build_error("This group term has no effects. Write 1 for a varying intercept.")

    groupings = _expand_groupings(bar.right)
    if not groupings or any(_find_group_bar(variable) for grouping in groupings for variable in grouping):
        raise bar.right.build_error("Expected a grouping column after the bar, as in (1 | g), (1 | a:b) or (1 | a/b).")
    structure_call = node if isinstance(node, Call) else None
    term_node = structure_call or Paren(bar, span=bar.span)
    base_terms = (
        GroupTerm(effects, grouping, bar.op == "|", term_id, structure_call, term_node, GroupOptions())
        for grouping in groupings
    )
    terms = [term for base_term in base_terms for term in _apply_grouping_call(base_term)]
    if term_id is not None and len(terms) > 1:
        raise node.build_error(f"The ID '{term_id}' can link effects of one grouping only. Write a term for each.")
    return terms


def _expand_groupings(node: Node) -> list[FormulaTerm]:
    """Return the groupings that `node` lists. A grouping column is always categorical, so `C(g)` is `g`."""

    def unwrap_categorical(variable: Node) -> Node:
        match variable:
            case Call("C", (Name() as column,), ()):
                return column
        return variable

    return [tuple(dict.fromkeys(map(unwrap_categorical, term))) for term in _TermExpander().expand_to_terms(node)]


def _apply_grouping_call(term: GroupTerm) -> list[GroupTerm]:
    """Return `term` with the columns and options of its `gr()` or `mm()` call, if any, as one term per grouping."""
    call = next(filter(is_grouping_call, term.grouping), None)
    if not isinstance(call, Call):
        return [term]
    if len(term.grouping) > 1:
        raise call.build_error(
            f"{call.function}() cannot be combined with ':' or '/'. For combined groups, write gr(a:b)."
        )
    parsed_call = parse_grouping_call(call)
    if None not in (term.id, parsed_call.id) and term.id != parsed_call.id:
        raise call.build_error(f"This term has two IDs, '{term.id}' and '{parsed_call.id}'. Remove one.")
    groupings = (
        [parsed_call.columns] if parsed_call.options.is_multi_membership else _expand_groupings(parsed_call.columns[0])
    )
    if not groupings or any(
        is_grouping_call(variable) or _find_group_bar(variable) for grouping in groupings for variable in grouping
    ):
        raise call.build_error("Expected a grouping column in gr(), as in gr(g) or gr(a:b).")
    term = replace(term, is_correlated=term.is_correlated and parsed_call.is_correlated, id=term.id or parsed_call.id)
    return [replace(term, grouping=grouping, options=parsed_call.options) for grouping in groupings]


def _reject_duplicate_effects(group_terms: list[GroupTerm]) -> None:
    """Raise an error if an effect varies by the same grouping factor in two unstructured `group_terms`."""
    varying_effects: set[tuple[str, frozenset[Node]]] = set()
    for group in group_terms:
        if group.structure_call is not None:
            continue
        if group.effects.has_intercept:
            if (group.group_name, frozenset()) in varying_effects:
                raise group.node.build_error(
                    f"The intercept varies by '{group.group_name}' twice. "
                    "Merge the two terms, or remove the intercept from this one with '0 +'."
                )
            varying_effects.add((group.group_name, frozenset()))
        for term in group.effects.population_terms:
            if (group.group_name, frozenset(term)) in varying_effects:
                effect = ":".join(map(get_variable_name, term))
                raise group.node.build_error(
                    f"The effect of '{effect}' varies by '{group.group_name}' twice. Remove one."
                )
            varying_effects.add((group.group_name, frozenset(term)))

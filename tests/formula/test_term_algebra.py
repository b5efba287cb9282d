"""Term expansion that the brms designs in tests/data do not cover: group terms, offsets and intercept syntax."""

import pytest

from frmstan.formula.labels import sanitize_coef_label, sanitize_level_label
from frmstan.formula.parser import parse_expression
from frmstan.formula.term_algebra import expand_terms


def format_population_terms(terms):
    return [":".join(map(str, term)) for term in terms.population_terms]


@pytest.mark.parametrize(
    ("rhs", "has_intercept", "has_reserved_intercept", "expected_terms"),
    [
        ("0 + f + 1", True, False, ["f"]),
        ("-1 + f", False, False, ["f"]),
        ("0 + x + Intercept", True, True, ["x"]),
        ("Intercept + x - 1", True, True, ["x"]),
        ("Intercept + x", True, False, ["Intercept", "x"]),
        (
            "s(x) + mo(z) + I(a | b) + ifelse(a | b, 1, 0)",
            True,
            False,
            ["s(x)", "mo(z)", "I(a | b)", "ifelse(a | b, 1, 0)"],
        ),
        ("scale( x ) + scale(x)", True, False, ["scale(x)"]),
    ],
)
def test_expand_terms_finds_intercept_and_population_terms(rhs, has_intercept, has_reserved_intercept, expected_terms):
    terms = expand_terms(parse_expression(rhs))
    assert (terms.has_intercept, terms.has_reserved_intercept, format_population_terms(terms)) == (
        has_intercept,
        has_reserved_intercept,
        expected_terms,
    )


def test_dot_expands_to_provided_columns():
    assert format_population_terms(expand_terms(parse_expression(".^2 - b"), ["a", "b", "c d"])) == [
        "a",
        "`c d`",
        "a:b",
        "a:`c d`",
        "`c d`:b",
    ]


def test_dot_with_column_named_intercept_adds_no_intercept():
    terms = expand_terms(parse_expression("0 + ."), ["Intercept", "x"])
    assert not terms.has_intercept
    assert format_population_terms(terms) == ["Intercept", "x"]


@pytest.mark.parametrize(
    ("rhs", "expected_names"),
    [
        ("(1 | a/b/c)", ["a", "a:b", "a:b:c"]),
        ("(1 | a + b)", ["a", "b"]),
        ("(1 | a*b)", ["a", "b", "a:b"]),
        ("(1 | `a b`:c)", ["a b:c"]),
        ("(1 | g) + (1|g)", ["g"]),
        ("(1 | g) + (0 + x | g)", ["g", "g"]),
        ("x + (1 | g) - (1 | g)", []),
        ("1 | g", ["g"]),
    ],
)
def test_grouping_expression_expands_to_group_names(rhs, expected_names):
    assert [group.group_name for group in expand_terms(parse_expression(rhs)).group_terms] == expected_names


def test_group_terms_record_effects_correlation_id_and_structure():
    terms = expand_terms(parse_expression("0 + offset(log(t)) + (x || g) + (0 + x*z | p | h) + ar1(0 + t | g)"))
    assert [
        (
            format_population_terms(group.effects),
            group.effects.has_intercept,
            group.is_correlated,
            group.id,
            str(group.structure_call),
        )
        for group in terms.group_terms
    ] == [
        (["x"], True, False, None, "None"),
        (["x", "z", "x:z"], False, True, "p", "None"),
        (["t"], False, True, None, "ar1(0 + t | g)"),
    ]
    assert (terms.has_intercept, terms.population_terms, terms.offsets) == (
        False,
        (),
        (parse_expression("offset(log(t))"),),
    )


def test_reserved_intercept_in_group_term_keeps_all_factor_levels():
    implicit, reserved = expand_terms(parse_expression("(f | g) + (0 + Intercept + f | h)")).group_terms
    assert reserved.effects.has_intercept
    assert (implicit.has_coding_intercept, reserved.has_coding_intercept) == (True, False)


def test_expand_power_of_single_term_is_recorded():
    terms = expand_terms(parse_expression("x + x^2"))
    assert format_population_terms(terms) == ["x"]
    assert [str(power) for power, _ in terms.single_term_powers] == ["x^2"]


def test_sanitized_labels_match_brms():
    assert sanitize_coef_label('I(partic == "fulltime")TRUE') == "IparticEQEQfulltimeTRUE"
    assert sanitize_coef_label("arma+b/c") == "armaPbDc"
    assert sanitize_level_label("a  b\t(c)") == "a..b.(c)"

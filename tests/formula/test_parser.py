"""Parsing and deparsing of R expressions."""

import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frmstan import limits
from frmstan.errors import FrmstanError
from frmstan.formula.model_formula import bf
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Binary, Call, Name, Number, String, Unary, find_variable_names
from frmstan.formula.term_algebra import expand_terms

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def format_with_brackets(node):
    if isinstance(node, Binary):
        return f"[{format_with_brackets(node.left)} {node.op} {format_with_brackets(node.right)}]"
    return f"[{node.op}{format_with_brackets(node.operand)}]" if isinstance(node, Unary) else str(node)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a - b - c", "[[a - b] - c]"),
        ("a^b^c", "[a ^ [b ^ c]]"),
        ("-a^2", "[-[a ^ 2]]"),
        ("2^-x*3", "[[2 ^ [-x]] * 3]"),
        ("-1:3", "[[-1] : 3]"),
        ("a*b %in% c:d", "[a * [b %in% [c : d]]]"),
        ("!a == b & c", "[[![a == b]] & c]"),
        ("a * !b == c", "[a * [![b == c]]]"),
        ("a | b & c || d", "[[a | [b & c]] || d]"),
        ("y | n ~ x + z | g", "[[y | n] ~ [[x + z] | g]]"),
        ("~ a + b", "[~[a + b]]"),
        ("-a$b^2", "[-[[a $ b] ^ 2]]"),
        ("x<-1", "[x <- 1]"),
        ("nu = 1 + 2", "[nu = [1 + 2]]"),
    ],
)
def test_operator_precedence_matches_r(text, expected):
    assert format_with_brackets(parse_expression(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("scale( x )", "scale(x)"),
        ("a%in%b+ -c**-2/d%%e:f*g", "a %in% b + -c^-2/d%%e:f * g"),
        (
            "c(1e5,123456789012,0.0001,.001,0x10,1e15,123456.7,10000)",
            "c(1e+05, 123456789012, 1e-04, 0.001, 16, 1e+15, 123456.7, 10000)",
        ),
        ("3.141592653589793", "3.14159265358979"),
        ("f(`a b`='it\\'s\\n', `x`, `if`, größe.1)", 'f(`a b` = "it\'s\\n", x, `if`, größe.1)'),
        ("x[,1][[a[2]]]$b + stats::poly(NULL, NA, TRUE, Inf)", "x[, 1][[a[2]]]$b + stats::poly(NULL, NA, TRUE, Inf)"),
        ("prior_(~normal(0,1), # why\n class = ~b)", "prior_(~normal(0, 1), class = ~b)"),
    ],
)
def test_node_str_matches_r_deparse(text, expected):
    assert str(parse_expression(text)) == expected


def test_node_equality_ignores_source_position():
    expected = Call("f", (Name("x"), Number(2.0)), (("k", String("a")),))
    assert parse_expression(" f( x,2 , k='a')") == expected
    assert hash(parse_expression("f(x, 2.0, k = 'a')")) == hash(expected)
    distinct_texts = ("x", "'x'", "(x)", "f(x)", "f(x = x)", "0.3", "0.30000000000000004")
    assert len(set(map(parse_expression, distinct_texts))) == 7


def test_find_variable_names_matches_r_all_vars():
    assert find_variable_names(parse_expression("log(y) ~ f(x, k = z) + x:`a b` + 'text'")) == ("y", "x", "z", "a b")


def test_bind_arguments_matches_keywords_before_positions():
    assert parse_expression("f(1, a = 2, 3)").bind_arguments("a", "b", "c") == {
        "a": Number(2),
        "b": Number(1),
        "c": Number(3),
    }
    for text, message in [
        ("f(1, 2, 3)", "too many"),
        ("f(bb = 1)", "mean 'b'"),
        ("f(b = 1)", "needs the argument 'a'"),
    ]:
        with pytest.raises(FrmstanError, match=message):
            parse_expression(text).bind_arguments("a", "b", required=1)


def test_long_sum_does_not_exceed_recursion_limit():
    names = [f"x{index}" for index in range(3000)]
    formula = bf("y ~ " + " + ".join(names))
    assert pickle.loads(pickle.dumps(formula)) == copy.deepcopy(formula) == bf(formula.text) == formula
    assert find_variable_names(formula.predictors["mu"]) == tuple(names)
    assert len(expand_terms(formula.predictors["mu"]).population_terms) == len(names)
    assert len(str(formula.predictors["mu"].build_error("Long."))) < 300


@pytest.mark.parametrize(("prefix", "suffix"), [("(", ")"), ("f(k = ", ")"), ("-", ""), ("x^", ""), ("", "[1]")])
def test_nesting_parses_up_to_max_depth_and_raises_beyond_it(prefix, suffix):
    node = parse_expression(prefix * limits.MAX_FORMULA_DEPTH + "x" + suffix * limits.MAX_FORMULA_DEPTH)
    assert parse_expression(str(node)) == pickle.loads(pickle.dumps(node)) == copy.deepcopy(node)
    with pytest.raises(FrmstanError, match="nested more than"):
        parse_expression(prefix * 2000 + "x" + suffix * 2000)


def test_text_beyond_max_length_raises():
    with pytest.raises(FrmstanError, match="characters"):
        parse_expression("x" * (limits.MAX_FORMULA_LENGTH + 1))


INFIX_OPERATORS = ["+", "-", "*", "/", ":", "^", "**", "%in%", "%%", "|", "||", "&", "~", "==", "<", "$", "::"]
ATOMS = ["x", "g", "0", "1", "2", ".", "1e999", ".5", "Intercept", "`a b`", "'s'", "NA", "TRUE"]
tokens = st.sampled_from([*INFIX_OPERATORS, *ATOMS, *"()[],;=! '`\\{\n", "f(", "offset(", "[["])
expressions = st.recursive(
    st.sampled_from(ATOMS)
    | st.floats(min_value=0, max_value=1e308).map(repr)
    | st.text(max_size=4).map(lambda text: str(String(text)))
    | st.text(min_size=1, max_size=4).map(lambda text: str(Name(text))),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(INFIX_OPERATORS[:-4]), inner)
        | st.builds(str.format, st.sampled_from(["({})", "-{}", "!{}", "~{}", "I({})", "x[, {}]", "({})$a"]), inner)
        | st.builds(str.format, st.sampled_from(["f({}, k = {})", "f(k = {}, {})", "({} == {})"]), inner, inner)
    ),
    max_leaves=8,
)


@deterministic_settings
@given(st.text(max_size=12) | st.lists(tokens, max_size=8).map("".join) | expressions)
@pytest.mark.slow
def test_arbitrary_text_expands_or_raises_frmstan_error(text):
    try:
        formula = bf(f"y ~ {text}")
        assert bf(formula.text) == formula
        expand_terms(formula.predictors["mu"], ["x", "z"])
    except FrmstanError as error:
        assert str(error)


@deterministic_settings
@given(expressions)
def test_deparse_round_trips(text):
    node = parse_expression(text)
    assert parse_expression(node.deparse(exact=True)) == node
    assert str(parse_expression(str(node))) == str(node)


@deterministic_settings
@given(st.text(min_size=1, max_size=8))
def test_arbitrary_name_or_string_round_trips_through_quoting(text):
    assert parse_expression(str(Name(text))) == Name(text)
    assert parse_expression(str(String(text))) == String(text)

"""The parsing of a user's prior, which may name variables and functions that only the model can resolve."""

import re
from collections.abc import Mapping
from dataclasses import replace

from frmstan.errors import FrmstanError
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.functions.elementwise import FUNCTIONS_BY_R_NAME
from frmstan.priors.distribution import NUMERIC_PRIOR_NAMES, PriorDistribution, parse_prior
from frmstan.user_code.tokens import Snippet, find_closing_index
from frmstan.user_code.values import REAL_TYPE, StanValue

_CALLED_NAME = re.compile(r"([A-Za-z]\w*)\s*\(")
_VARIABLE_NAME = re.compile(r"(?<![\w.])(?!(?:TRUE|FALSE|NULL|NA|Inf)\b)[A-Za-z]\w*+(?!\s*(?:\(|=(?!=)))")
_R_FUNCTION_NAMES = (*FUNCTIONS_BY_R_NAME, "c", "rep", "pi", "e")


def parse_user_prior(text: str, data: Mapping[str, StanValue] | None = None) -> PriorDistribution:
    """Parse the prior `text`, which may name the user's `data`. None means that the data are not known yet.

    A prior that cannot be reduced to a known distribution with constant arguments is kept as Stan code.
    """
    if re.match(r"\s*target\s*\+=|[^(]+~", text):
        raise FrmstanError(f"The prior '{text}' is a Stan statement, so it requires check=False.")
    if not (call := _CALLED_NAME.match(text := text.strip())):
        return parse_prior(text)
    function, names, known_data = call[1], {*_VARIABLE_NAME.findall(text)}, data or {}
    calls_stan = "[" in text or not {*_CALLED_NAME.findall(text, call.end())} <= {*_R_FUNCTION_NAMES}
    if function in CONTINUOUS_DISTRIBUTIONS:
        if not calls_stan and all(name in known_data and not known_data[name].expr.shape for name in names):
            constants = {
                name: StanValue.from_array(name, evaluate_constant(known_data[name].expr), REAL_TYPE).expr
                for name in names
            }
            distribution = parse_prior(text, constants)
            return replace(distribution, text=" ".join(text.split())) if names else distribution
    elif function in NUMERIC_PRIOR_NAMES:
        is_numeric = names <= {*known_data, "T", "F"}
        if (is_numeric and not calls_stan) if function == "constant" else (is_numeric or data is not None):
            distribution = parse_prior(_VARIABLE_NAME.sub(lambda name: _format_value(name[0], known_data), text))
            return replace(distribution, text=" ".join(text.split())) if names & {*known_data} else distribution
    snippet = Snippet.from_text(text, "the prior")
    if find_closing_index(snippet.tokens, 1) != len(snippet.tokens) - 1:
        raise snippet.build_error(0, "A prior must be one distribution. For Stan statements, set check=False.")
    return PriorDistribution(" ".join(snippet.text.split()) if "//" not in text else snippet.text, code=snippet)


def _format_value(name: str, data: Mapping[str, StanValue]) -> str:
    """Return the R code for the value of `name` in `data`, or `name` if it is not there."""
    if name not in data:
        return name
    value = evaluate_constant(data[name].expr)
    elements = ", ".join(map(repr, value.ravel().tolist()))
    return f"c({elements})" if value.ndim else f"({elements})"

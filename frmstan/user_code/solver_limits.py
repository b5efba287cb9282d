"""A lower limit on the steps of explicit ODE solvers, for the runs that only search for initial values.

Those runs visit extreme parameter values, at which the equations are stiff and a solver takes a million steps to fail.
"""

from frmstan.user_code.tokens import Snippet, find_closing_index, find_top_level_indices

_EXPLICIT_SOLVERS = ("ode_rk45", "ode_ckrk")
_REQUIRED_ARGUMENT_COUNT = 4
_CONTROL_ARGUMENTS = ", 1e-6, 1e-6, 2000"  # Stan's default tolerances, and the maximum steps between two output times


def limit_solver_steps(program: str, functions_source: str) -> str:
    """Return `program` with a step limit in each call to an explicit solver in its `functions_source`."""
    if not any(name in functions_source for name in _EXPLICIT_SOLVERS):
        return program
    snippet = Snippet.from_text(program, "the program")
    tokens, insertions = snippet.tokens, []
    for index, token in enumerate(tokens):
        if token.text in _EXPLICIT_SOLVERS:
            arguments = tokens[index + 2 : find_closing_index(tokens, index + 1) + 1]
            ends = [*find_top_level_indices(arguments, ",", ")")]
            if len(ends) >= _REQUIRED_ARGUMENT_COUNT:
                end = arguments[ends[_REQUIRED_ARGUMENT_COUNT - 1]].offset
                insertions += [(token.end, "_tol"), (end, _CONTROL_ARGUMENTS)]
    text = snippet.text
    for offset, insertion in sorted(insertions, reverse=True):
        text = text[:offset] + insertion + text[offset:]
    return text

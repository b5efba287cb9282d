"""Allocation and sanitization of Stan identifiers and comments, the only path from user text into a program."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

from frmstan.ir.expr import Symbol
from frmstan.ir.traversal import get_row_dim_suffix

_STAN_RESERVED_NAMES = """
    array auto break cholesky_factor_corr cholesky_factor_cov column_stochastic_matrix complex complex_matrix
    complex_row_vector complex_vector continue corr_matrix cov_matrix data else export extern false fatal_error for
    functions generated get_lp if in increment_log_prob int jacobian lower matrix model multiplier offset ordered
    parameters positive_ordered print profile quantities real reject repeat return row_stochastic_matrix row_vector
    simplex static struct sum_to_zero_matrix sum_to_zero_vector target then transformed true tuple typedef unit_vector
    until upper var vector void while T
    dot_product dot_self max min negative_infinity positive_infinity rows cols sum to_matrix to_vector zeros_vector
"""
# stanc makes each data variable a member of a C++ class, where it could collide with these names.
_CPP_RESERVED_NAMES = """
    Eigen I INFINITY NAN NDEBUG NULL assert base_rng boost constrained_param_names errno get_dims get_param_names
    log_prob log_prob_impl model_compile_info model_name num_params_i num_params_r params_i params_r pstream size_t
    stan std stderr stdin stdout transform_inits unconstrain_array unconstrained_param_names vars write_array
"""
_CPP_MACRO = re.compile(r"E[A-Z2]{3,}|SIG[A-Z]+|BUFSIZ|(?!N_|L_|X_)[A-Z]+_[A-Z0-9_]+")
_RESERVED_SUFFIX = re.compile(r"_(lp|rng|lu?pdf|lu?pmf|lc?cdf|cdf|jacobian|model|functor)$")
_MAX_IDENTIFIER_LENGTH = 48


class NameTable:
    """A unique Stan identifier for each of `symbols`, allocated in order, and distinct from the names in `reserved`.

    An identifier gets a suffix only if it collides or is reserved. The suffix is that of the symbol's row dimension
    where possible, and otherwise a number. `hints` overrides the names of some symbols.
    """

    def __init__(
        self, symbols: Iterable[Symbol], reserved: Iterable[str] = (), hints: Mapping[Symbol, str] | None = None
    ) -> None:
        self._used_names = {*_STAN_RESERVED_NAMES.split(), *_CPP_RESERVED_NAMES.split(), *reserved}
        self._names: dict[Symbol, str] = {}
        for symbol in symbols:
            if symbol not in self._names:
                hint = hints.get(symbol, symbol.name) if hints else symbol.name
                if sanitize_identifier(hint) in self._used_names and (suffix := get_row_dim_suffix(symbol)) not in hint:
                    hint = f"{hint}_{suffix}"
                self._names[symbol] = self.allocate_name(hint)

    def __getitem__(self, symbol: Symbol) -> str:
        return self._names[symbol]

    def allocate_name(self, hint: str) -> str:
        """Return an unused, valid identifier derived from `hint`, and mark it as used."""
        stem = name = sanitize_identifier(hint)
        if _CPP_MACRO.fullmatch(stem) or _RESERVED_SUFFIX.search(stem):
            name = f"{stem}_x"
        count = 1
        while name in self._used_names:
            count += 1
            name = f"{stem}_{count}" if not _CPP_MACRO.fullmatch(f"{stem}_{count}") else f"{stem}_x{count}"
        self._used_names.add(name)
        return name


def sanitize_identifier(text: str) -> str:
    """Convert `text` to a name of ASCII letters, digits and underscores that starts with a letter."""
    ascii_text = unicodedata.normalize("NFKD", text.replace("ß", "ss")).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", ascii_text)[:_MAX_IDENTIFIER_LENGTH].strip("_")
    return name if name[:1].isalpha() else f"x{name}"


def sanitize_comment(text: str, max_length: int = 2000) -> str:
    """Convert `text` to one line, truncated at `max_length`, that cannot end a comment or form a `#` directive."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    line = text.replace("#", "＃")  # noqa: RUF001
    return line if len(line) <= max_length else f"{line[:max_length]} ..."

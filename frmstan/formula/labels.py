"""The names that brms gives to coefficients and to the levels of group effects."""

_COEF_TRANSLATION = str.maketrans(
    {"+": "P", "-": "M", "*": "MU", "/": "D", "^": "E", "=": "EQ", "$": "USD"} | dict.fromkeys(" ()[],\"'?")
)
_LEVEL_TRANSLATION = str.maketrans(dict.fromkeys(" \t\r\n", "."))


def sanitize_coef_label(text: str) -> str:
    """Convert R's column name `text` to brms's coefficient name: `I((Height - 76)^2)` becomes `IHeightM76E2`."""
    return text.translate(_COEF_TRANSLATION)


def sanitize_level_label(text: str) -> str:
    """Return the level `text` as it appears in `r_group[level,coefficient]`, with whitespace replaced by dots."""
    return text.translate(_LEVEL_TRANSLATION)

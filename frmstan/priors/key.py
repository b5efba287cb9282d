"""The key that identifies the parameters to which a prior applies."""

from typing import NamedTuple

from frmstan.formula.deparse import quote_string


class PriorKey(NamedTuple):
    """The columns of brms's prior table that identify a row. An empty field is unspecified."""

    class_: str
    coef: str = ""
    group: str = ""
    resp: str = ""
    dpar: str = ""
    nlpar: str = ""

    @property
    def prefix(self) -> str:
        """The `dpar`, `resp` and `nlpar`, joined as in variable names."""
        return "_".join(filter(None, (self.dpar, self.resp, self.nlpar)))

    @property
    def class_key(self) -> PriorKey:
        """The key of the entire class, without `coef` and `group`."""
        return self._replace(coef="", group="")

    def __str__(self) -> str:
        """Format the key as the arguments of brms's `set_prior`."""
        fields = zip(PRIOR_KEY_COLUMNS, self, strict=True)
        return ", ".join(f"{name} = {quote_string(value)}" for name, value in fields if value)


# The columns of the prior table, in the order of the fields of `PriorKey`. Saved fits store these names.
PRIOR_KEY_COLUMNS = ("class", "coef", "group", "resp", "dpar", "nlpar")

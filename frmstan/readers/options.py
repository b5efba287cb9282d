"""The options for reading a data file. Each is also a command-line option and a key of a model file's [read] table."""

from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

from frmstan.errors import FrmstanError, format_names

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class FactorSpec(NamedTuple):
    """The declaration of a column as a factor. `levels` is empty unless the user has listed them."""

    levels: tuple[str, ...] = ()
    is_ordered: bool = False


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading a data file.

    Each entry of `factor` and `ordered` is a column name, or "name=first,second" to list the levels too.
    """

    # The fields that apply to formats with value labels, and to both text and workbooks.
    CODED_FIELDS: ClassVar = ("na", "factor", "ordered", "numeric")
    RAW_TABLE_FIELDS: ClassVar = (
        *("names", "decimal", "skip", "skip_footer", "keep_totals", "date_format"),
        *("na", "not_na", "factor", "ordered"),
    )

    names: tuple[str, ...] = ()
    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    skip: int | None = None
    skip_footer: int | None = None
    keep_totals: bool | None = None
    date_format: str | None = None
    catalog: str | None = None
    na: tuple[str, ...] = ()
    not_na: tuple[str, ...] = ()
    factor: tuple[str, ...] = ()
    ordered: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.separator is not None and (
            len(self.separator) != 1 or not self.separator.isascii() or self.separator in '"\r\n'
        ):
            raise FrmstanError(f"--sep must be one ASCII character, 'tab' or 'space', not {self.sep!r}.")
        if self.decimal not in (None, ".", ","):
            raise FrmstanError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        if self.skip is not None and self.skip < 0:
            raise FrmstanError(f"--skip must be a non-negative number of lines, not {self.skip}.")
        if self.skip_footer is not None and self.skip_footer < 0:
            raise FrmstanError(f"--skip-footer must be a non-negative number of rows, not {self.skip_footer}.")
        if self.names and not any(self.column_names):
            raise FrmstanError("--names needs a name for each column, as in --names y,x,arm.")
        if self.date_format is not None and "%" not in self.date_format:
            raise FrmstanError(f"--date-format must be a format such as '%d/%m/%Y', not {self.date_format!r}.")
        if conflicts := set(self.numeric).intersection(self.factor_specs):
            raise FrmstanError(
                f"{format_names(sorted(conflicts))} cannot be both --numeric and a factor. Specify only one type."
            )

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names for a file with no header. A single entry of `names` is split at its commas."""
        return tuple(name.strip() for name in (self.names[0].split(",") if len(self.names) == 1 else self.names))

    @property
    def separator(self) -> str | None:
        return _SEPARATOR_NAMES.get(self.sep or "", self.sep)

    @property
    def factor_specs(self) -> dict[str, FactorSpec]:
        """The parsed entries of `factor` and `ordered`, by column name."""
        specs = {}
        for is_ordered, entries in ((False, self.factor), (True, self.ordered)):
            for entry in entries:
                name, _, level_list = (text.strip() for text in entry.partition("="))
                levels = tuple(level.strip() for level in level_list.split(",")) if level_list else ()
                if name in specs or len(set(levels)) < len(levels):
                    raise FrmstanError(f"'{entry}' repeats a column or a level. Specify each only once.")
                specs[name] = FactorSpec(levels, is_ordered)
        return specs

    def reject_fields_except(self, data_description: str, *allowed_fields: str) -> None:
        """Call `reject_fields` with `data_description` and every field that is not in `allowed_fields`."""
        self.reject_fields(
            data_description, *(field.name for field in fields(self) if field.name not in allowed_fields)
        )

    def reject_fields(self, data_description: str, *field_names: str) -> None:
        """Raise an error if any of `field_names` is set, since it would be ignored for `data_description`."""
        provided_names = [name for name in field_names if getattr(self, name) not in (None, ())]
        if provided_names:
            flags = format_names(f"--{name.replace('_', '-')}" for name in provided_names)
            raise FrmstanError(f"The option {flags} does not apply to {data_description}. Omit it.")

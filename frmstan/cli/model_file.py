"""The configuration of a model, from a TOML model file or from command-line arguments."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from frmstan.errors import FrmstanError, format_suggestion
from frmstan.readers.options import ReadOptions

if TYPE_CHECKING:
    from frmstan.api.model import Model

# Each type is identified by its description in error messages.
_STRING, _STRING_OR_LIST, _STRING_TABLE = "a quoted string", "a string or a list of strings", "a table of strings"
_MODEL_KEY_TYPES = {
    "formula": _STRING_OR_LIST,
    "data": _STRING,
    "dataset": _STRING,
    "family": _STRING,
    "prior": _STRING_OR_LIST,
    "stanvars": "an array of tables",
    "sample_prior": _STRING,
    "reparameterize": 'true, false or "auto"',
    "rewrite": "true, false or a table of choices",
    "contrasts": _STRING_TABLE,
    "data2": _STRING_TABLE,
    "knots": "a table",
    "read": "a table",
}
_READ_KEY_TYPES = {option.name: _STRING_OR_LIST if option.default == () else _STRING for option in fields(ReadOptions)}
_READ_KEY_TYPES |= {"skip": "an integer", "skip_footer": "an integer", "keep_totals": "true or false"}
_TYPE_PREDICATES: dict[str, Callable[[Any], bool]] = {
    _STRING: lambda value: isinstance(value, str),
    _STRING_OR_LIST: lambda value: all(isinstance(item, str) for item in _to_tuple(value)),
    _STRING_TABLE: lambda value: isinstance(value, dict) and all(isinstance(item, str) for item in value.values()),
    _MODEL_KEY_TYPES["reparameterize"]: lambda value: isinstance(value, bool) or value == "auto",
    _MODEL_KEY_TYPES["rewrite"]: lambda value: isinstance(value, bool | dict),
    _MODEL_KEY_TYPES["stanvars"]: lambda value: isinstance(value, list),
    _MODEL_KEY_TYPES["read"]: lambda value: isinstance(value, dict),
    _READ_KEY_TYPES["skip"]: lambda value: type(value) is int,
    _READ_KEY_TYPES["keep_totals"]: lambda value: isinstance(value, bool),
}


@dataclass(frozen=True)
class ModelConfig:
    """The inputs of a `Model`. `model_arguments` has its keyword arguments, and any built-in `dataset` name."""

    formula: str
    data_path: Path | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    data2_paths: Mapping[str, Path] = field(default_factory=dict)
    model_arguments: Mapping[str, Any] = field(default_factory=dict)
    model_file_path: Path | None = None

    @classmethod
    def from_file(cls, path: Path) -> ModelConfig:
        """Read and validate the TOML model file at `path`."""
        try:
            return cls._from_table(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
        except OSError as error:
            raise FrmstanError(f"Cannot read the model file '{path}': {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise FrmstanError(f"The model file '{path}' is not valid TOML in UTF-8: {error}.") from None
        except FrmstanError as error:
            raise FrmstanError(f"In the model file '{path}': {error}") from None

    @classmethod
    def _from_table(cls, table: dict[str, Any], path: Path) -> ModelConfig:
        """Validate the parsed `table` of the model file at `path`, and resolve its paths relative to that file."""
        _validate_keys(table, _MODEL_KEY_TYPES)
        _validate_keys(read_section := table.pop("read", {}), _READ_KEY_TYPES)
        if "formula" not in table:
            raise FrmstanError('There is no formula. Add a line such as formula = "y ~ x", above any [table].')
        if "data" in table and "dataset" in table:
            raise FrmstanError("It has both 'data' and 'dataset'. Remove one.")
        data_path = path.parent / Path(table.pop("data")).expanduser() if "data" in table else None
        if "catalog" in read_section:
            read_section["catalog"] = str(path.parent / Path(read_section["catalog"]).expanduser())
        tuple_options = {
            key: _to_tuple(read_section[key]) for key in read_section if _READ_KEY_TYPES[key] == _STRING_OR_LIST
        }
        read_options = ReadOptions(**read_section | tuple_options)
        data2_paths = {name: path.parent / Path(file).expanduser() for name, file in table.pop("data2", {}).items()}
        return cls("; ".join(_to_tuple(table.pop("formula"))), data_path, read_options, data2_paths, table, path)

    def apply_overrides(
        self, data_path: Path | None, read_arguments: Mapping[str, Any], model_arguments: Mapping[str, Any]
    ) -> ModelConfig:
        """Return a copy in which `data_path` and each key of `read_arguments` and `model_arguments` take precedence."""
        merged_arguments = {**self.model_arguments, **model_arguments}
        if data_path is not None:
            merged_arguments.pop("dataset", None)
        data2_paths = {name: Path(file) for name, file in merged_arguments.pop("data2", {}).items()} or self.data2_paths
        return ModelConfig(
            self.formula,
            data_path or self.data_path,
            replace(self.read_options, **read_arguments),
            data2_paths,
            merged_arguments,
            self.model_file_path,
        )

    @property
    def input_paths(self) -> list[Path]:
        return [path for path in (self.model_file_path, self.data_path, *self.data2_paths.values()) if path is not None]

    def build_model(self) -> "Model":
        """Read the data and the `data2` matrices, and construct the model."""
        from frmstan.api.model import Model
        from frmstan.readers.files import read_matrix

        data2 = {name: read_matrix(path) for name, path in self.data2_paths.items()}
        arguments = {name: value for name, value in self.model_arguments.items() if name != "dataset"}
        return Model(self.formula, self._load_data(), data2=data2 or None, **arguments)

    def _load_data(self) -> object:
        """Load the built-in data set, or read the data file."""
        from frmstan.datasets import load_dataset
        from frmstan.formula.model_formula import bf
        from frmstan.formula.parser import parse_expression_list
        from frmstan.formula.syntax import find_variable_names
        from frmstan.readers.files import read_table

        bf(self.formula)  # report an invalid formula before reading a large file
        if "dataset" in self.model_arguments:
            self.read_options.reject_fields("a built-in data set", *_READ_KEY_TYPES)
            return load_dataset(self.model_arguments["dataset"])
        if self.data_path is None:
            raise FrmstanError(
                f"The model file '{self.model_file_path}' specifies no data. Add a line such as data = \"trial.csv\"."
            )
        names = (name for expression in parse_expression_list(self.formula) for name in find_variable_names(expression))
        return read_table(self.data_path, self.read_options, list(dict.fromkeys(names)))


def _to_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list) else (value,)


def _validate_keys(table: Mapping[str, Any], key_types: Mapping[str, str]) -> None:
    """Raise an error if `table` has a key that is not in `key_types`, or a value of the wrong type."""
    for key, value in table.items():
        if key not in key_types:
            location_hint = "It belongs under [read]." if key in _READ_KEY_TYPES else "Move it above the first [table]."
            remedy = (
                location_hint
                if key in _MODEL_KEY_TYPES or key in _READ_KEY_TYPES
                else format_suggestion(key, key_types)
            )
            raise FrmstanError(f"Unknown key '{key}'. {remedy}")
        if not _TYPE_PREDICATES[key_types[key]](value):
            raise FrmstanError(f"'{key}' must be {key_types[key]}, not {value!r}.")

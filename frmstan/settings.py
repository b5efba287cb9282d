"""Settings, by precedence: arguments, FRMSTAN_* environment variables, [tool.frmstan] of the nearest pyproject.toml."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from frmstan.errors import FrmstanError, format_suggestion

BACKENDS = ("auto", "cmdstan", "stanli")
_SETTING_KEYS = ("backend", "cmdstan", "cache_dir", "install_dir")
_DEFAULT_MODEL_DIRECTORY = "models"


@dataclass(frozen=True)
class VersionPin:
    """A constraint on the CmdStan version. `source` describes where it was set, for use in messages."""

    text: str
    source: str
    specifier_set: SpecifierSet

    def is_satisfied_by(self, version: str) -> bool:
        return self.specifier_set.contains(version)


@dataclass(frozen=True)
class Settings:
    """The effective settings, merged from all sources."""

    backend: str
    cmdstan_pin: VersionPin | None
    cache_dir: Path
    install_dir: Path
    model_paths: tuple[Path, ...]  # the default arguments of `frmstan check`


@dataclass(frozen=True)
class _SettingValue:
    """The value of one setting, with a description of its source."""

    value: str
    source: str
    base_directory: Path  # a relative path is resolved against it

    def to_path(self) -> Path:
        return self.base_directory / Path(self.value).expanduser()


def load_settings(backend: str | None = None, cmdstan: str | None = None) -> Settings:
    """Return the effective settings. `backend` and `cmdstan` override the other sources unless they are None."""
    working_directory = Path.cwd()
    values, model_paths = _read_pyproject(working_directory)
    for key in _SETTING_KEYS:
        if value := os.environ.get(variable := f"FRMSTAN_{key.upper()}"):
            values[key] = _SettingValue(value, f"the environment variable {variable}", working_directory)
    for key, value in (("backend", backend), ("cmdstan", cmdstan)):
        if value is not None:
            values[key] = _validate_setting(key, value, "the call", working_directory)

    backend_setting = values.get("backend")
    if backend_setting and backend_setting.value not in BACKENDS:
        suggestion = format_suggestion(backend_setting.value, BACKENDS)
        raise FrmstanError(f"Unknown backend '{backend_setting.value}' in {backend_setting.source}. {suggestion}")
    cache_dir, install_dir = values.get("cache_dir"), values.get("install_dir")
    return Settings(
        backend=backend_setting.value if backend_setting else "auto",
        cmdstan_pin=_parse_version_pin(values["cmdstan"]) if "cmdstan" in values else None,
        cache_dir=cache_dir.to_path() if cache_dir else platformdirs.user_cache_path("frmstan", appauthor=False),
        # The user data directory on macOS has a space in its path, which CmdStan's makefiles cannot handle.
        install_dir=install_dir.to_path() if install_dir else Path.home() / ".frmstan",
        model_paths=model_paths,
    )


def _read_pyproject(start_directory: Path) -> tuple[dict[str, _SettingValue], tuple[Path, ...]]:
    """Return the settings and the model paths of the nearest pyproject.toml in or above `start_directory`."""
    candidates = (directory / "pyproject.toml" for directory in (start_directory, *start_directory.parents))
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        return {}, (start_directory / _DEFAULT_MODEL_DIRECTORY,)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("frmstan", {})
    except (OSError, ValueError) as error:
        raise FrmstanError(f"Cannot read settings from '{path}': {error}. Fix that file.") from error
    source = f"[tool.frmstan] of '{path}'"
    if not isinstance(table, dict):
        raise FrmstanError(f'{source} must be a table of settings, such as cmdstan = "2.39.0".')
    models_value = table.pop("models", _DEFAULT_MODEL_DIRECTORY)
    entries = models_value if isinstance(models_value, list) and models_value else [models_value]
    model_paths = tuple(_validate_setting("models", entry, source, path.parent).to_path() for entry in entries)
    for key in table:
        if key not in _SETTING_KEYS:
            suggestion = format_suggestion(key, (*_SETTING_KEYS, "models"))
            raise FrmstanError(f"Unknown setting '{key}' in {source}. {suggestion}")
    return {key: _validate_setting(key, value, source, path.parent) for key, value in table.items()}, model_paths


def _validate_setting(key: str, value: object, source: str, base_directory: Path) -> _SettingValue:
    """Wrap `value` with its `source` and `base_directory`. Raise an error that names `key` unless it is a string."""
    if not isinstance(value, str) or not value.strip():
        raise FrmstanError(f"'{key}' in {source} must be a non-empty string in quotes, not {value!r}.")
    return _SettingValue(value, source, base_directory)


def _parse_version_pin(setting: _SettingValue) -> VersionPin:
    """Parse `setting` as a version ("2.39.0"), a release series ("2.39" or "2.39.*") or a PEP 440 specifier."""
    text = specifier = setting.value.strip()
    if re.fullmatch(r"\d+\.\d+", text):
        specifier = f"=={text}.*"
    elif re.fullmatch(r"\d+\.\d+\.(\d+|\*)", text):
        specifier = f"=={text}"
    try:
        specifier_set = SpecifierSet(specifier)
    except InvalidSpecifier:
        specifier_set = SpecifierSet()
    if not specifier_set:
        raise FrmstanError(
            f"Cannot read the CmdStan version '{text}' in {setting.source}. "
            "Write a version such as '2.39.0', or a range such as '>=2.37,<2.40'."
        )
    return VersionPin(text, setting.source, specifier_set)

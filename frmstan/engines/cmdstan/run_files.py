"""Reads the CSV files of a CmdStan run that was made outside frmstan."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from frmstan.engines.cmdstan.stan_csv import parse_floats, split_variables
from frmstan.engines.protocol import SAMPLER_STAT_NAMES
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array

_SETTING = re.compile(r"^#\s*(\w+) = (.*?)(?: \(Default\))?\s*$", re.MULTILINE)
_INTEGER_SETTINGS = {"seed": "seed", "warmup": "num_warmup", "thin": "thin", "max_treedepth": "max_depth"}


@dataclass(frozen=True, eq=False)
class StanRun:
    """The variables and sampler statistics of a run, with shapes (chains, draws, ...), and its settings if known."""

    values: dict[str, Array]
    stats: dict[str, Array]
    settings: Mapping[str, str] = field(default_factory=dict)  # from the first file's comments
    directory: Path = Path()

    @property
    def chain_count(self) -> int:
        return len(self.stats["lp__"])

    @property
    def data_path(self) -> Path | None:
        """The data file that the run read, if it still exists."""
        name = self.settings.get("file", "")
        return next((path for path in (self.directory / name, Path(name)) if path.is_file()), None)

    @property
    def provenance(self) -> dict[str, Any]:
        """The engine and the sampler's settings, under the keys of a fit's provenance."""
        settings = self.settings
        if not settings:
            return {}
        version = ".".join(settings.get(f"stan_version_{part}", "0") for part in ("major", "minor", "patch"))
        provenance = {key: int(settings[name]) for key, name in _INTEGER_SETTINGS.items() if name in settings}
        adapt_delta = float(settings.get("delta", 0.8))
        return {"engine": "cmdstan", "engine_version": version, "adapt_delta": adapt_delta, **provenance}

    def find_program_files(self) -> Iterator[Path]:
        """Yield the files with the name of the run's program: near its output or data, or in the current directory."""
        if model_name := self.settings.get("model"):
            directories = [self.directory, self.directory.parent, *([self.data_path.parent] if self.data_path else [])]
            paths = (path / f"{model_name.removesuffix('_model')}.stan" for path in (*directories, Path()))
            yield from dict.fromkeys(path.resolve() for path in paths if path.is_file())


def read_run(fit: object) -> StanRun:
    """Read `fit`: a `CmdStanMCMC`, the path of a CSV file or of a directory, a glob pattern, or a list of paths."""
    paths = _list_csv_files(fit)
    chains = [_read_chain(path) for path in paths]
    settings, names, first_table = chains[0]
    for path, (_, other_names, table) in zip(paths, chains, strict=True):
        if other_names != names or table.shape != first_table.shape:
            raise FrmstanError(
                f"'{path}' and '{paths[0]}' differ in their variables or number of draws. Pass the files of one run."
            )
    values = split_variables(names, np.array([table for _, _, table in chains]))
    stats = {name: values.pop(name) for name in SAMPLER_STAT_NAMES}
    return StanRun(values, stats, settings, paths[0].parent)


def _list_csv_files(fit: object) -> list[Path]:
    """Return the distinct paths that `fit` stands for."""
    files = getattr(fit, "csv_files", fit)
    if isinstance(files, str | os.PathLike):
        path = Path(files).expanduser().absolute()
        if path.is_dir():
            files = sorted(item for item in path.glob("*.csv") if _has_stan_header(item))
        else:
            files = [path] if path.exists() else sorted(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
        if not files:
            raise FrmstanError(f"There are no CmdStan CSV files at '{fit}'. Check the path.")
    items = list(files) if isinstance(files, Iterable) and not hasattr(files, "keys") else []
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise FrmstanError(
            f"from_cmdstan() takes a CmdStanMCMC or the paths of its CSV files, not this {type(fit).__name__}. For a "
            "table of draws, use from_draws()."
        )
    return list(dict.fromkeys(Path(item).expanduser().resolve() for item in items))


def _has_stan_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().startswith(b"# stan_version")


def _read_chain(path: Path) -> tuple[dict[str, str], list[str], Array]:
    """Return the settings, the column names and the post-warm-up draws in the CSV file `path`."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise FrmstanError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    comments = b"\n".join(line for line in lines if line.startswith(b"#")).decode(errors="replace")
    settings = dict(reversed(_SETTING.findall(comments)))  # the first `file` is the data file
    header, *rows = [line for line in lines if line and not line.startswith(b"#")] or [b""]
    names = header.decode(errors="replace").split(",")
    if not {"num_samples", "num_warmup", "thin"} <= settings.keys() or not set(SAMPLER_STAT_NAMES) < set(names):
        raise FrmstanError(f"'{path}' is not the output of CmdStan's NUTS sampler. Pass the files of method=sample.")
    if not all(re.fullmatch(r"\w+(\.\d+)*", name) for name in names):
        raise FrmstanError(f"'{path}' has tuples or complex variables. Remove them from the program's output.")
    draw_count, warmup_count = (
        math.ceil(int(settings[key]) / int(settings["thin"])) for key in ("num_samples", "num_warmup")
    )
    rows = rows[warmup_count:] if settings.get("save_warmup") in ("1", "true") else rows
    values = parse_floats(b"\n".join(rows))
    if values is None or values.size != draw_count * len(names):
        raise FrmstanError(
            f"'{path}' does not have its {draw_count:,} complete draws. Let the run finish, or repeat it."
        )
    return settings, names, values.reshape(draw_count, -1)

"""`sample_many`, which fits one model to each of many data sets and can save each fit as it completes."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from frmstan.api.batch.results import Batch
from frmstan.api.batch.runner import BatchRunner
from frmstan.api.model import Model
from frmstan.api.posterior import Posterior, wrap_draws
from frmstan.data.table import Table
from frmstan.errors import FrmstanError, capture_warnings, emit_warning, print_notice
from frmstan.file_utils import reject_read_only
from frmstan.sampling.arguments import SampleArguments
from frmstan.storage import archive
from frmstan.storage.fit_cache import load_matching_fit
from frmstan.user_code.program_source import ProgramSource
from frmstan.validation import validate_boolean


def sample_many(
    model: Model,
    datasets: object,
    *,
    imputed: bool = False,
    folder: object = None,
    stan_file: object = None,
    **sampler_arguments: Any,
) -> Batch:
    """Fit `model` to each of `datasets`, a list or a dict of tables, and return a `Batch` of posteriors.

    - `imputed`: True gives all data sets the factor levels, centering constants, spline bases and default priors of the
      first, so that `pool()` can combine the fits of multiple imputations.
    - `folder`: a directory in which each fit is saved when it finishes. Repeating the call samples only the fits that
      are missing, or whose data, model or settings have changed.
    - `stan_file`: an edited copy of the program of `model`, which runs on every data set.

    Other arguments are those of `Model.sample`. Each fit's seed is derived from `seed` and the data set's key, and with
    `executor`, each fit is one task. A fit that fails is omitted, and the result's `failures` gives the reason.
    """
    if not isinstance(model, Model):
        raise FrmstanError(f"sample_many() takes a Model first, and then the data sets, not a {type(model).__name__}.")
    tables, runner = _validate_datasets(datasets), BatchRunner.from_keywords(sampler_arguments)
    source = None if stan_file is None else ProgramSource.from_file(stan_file)
    if validate_boolean("imputed", imputed):
        model = model.update(data=next(iter(tables.values())))
    arguments = {key: replace(runner.arguments, seed=_derive_seed(runner.arguments.seed, key)) for key in tables}
    paths = {} if folder is None else _prepare_fit_paths(folder, tables)
    fits = {}
    for key in (key for key, path in paths.items() if archive.validate_destination(path)):
        if saved := _load_saved_fit(paths[key], model, tables[key], imputed, arguments[key], source):
            fits[key], messages = saved
            runner.warnings |= {key: messages} if messages else {}
    for path in (path for key, path in paths.items() if key not in fits):
        reject_read_only(path)
    if fits and runner.show_progress:
        print_notice(f"Using {len(fits):,} of {len(tables):,} fits saved in '{folder}'.")

    pending_keys = [key for key in tables if key not in fits]
    tasks = (partial(_sample_dataset, model, tables[key], imputed, arguments[key], source) for key in pending_keys)
    for key, post in runner.run_tasks(list(tables), tasks, reused=set(fits)):
        fits[key] = post
        try:
            if paths:
                post.save(paths[key])
        except FrmstanError as error:
            emit_warning(f"A fit was not saved; call save() on it. {error}")
    return Batch({key: fits[key] for key in tables if key in fits}, runner.failures, runner.warnings, imputed)


def _validate_datasets(datasets: Any) -> dict[Hashable, object]:
    """Validate `datasets`, and return its tables by key, or by index for a list."""
    is_table = isinstance(datasets, str | Path) or hasattr(datasets, "columns")
    if is_table or not isinstance(datasets, Iterable):
        raise FrmstanError(
            f"datasets must be a list or a dict of tables, not a {type(datasets).__name__}. "
            "To split one table by a column, write dict(list(data.groupby('column')))."
        )
    tables = dict(datasets if isinstance(datasets, Mapping) else enumerate(datasets))
    if not tables:
        raise FrmstanError("There are no data sets to fit. Pass at least one in datasets.")
    if len({_hash_key(key) for key in tables}) < len(tables):
        raise FrmstanError("Two data sets have keys that are equal as strings, such as 1 and '1'. Rename one.")
    for table in tables.values():
        Table.from_data(table)
    return tables


def _hash_key(key: Hashable) -> bytes:
    return hashlib.sha256(str(key).encode()).digest()


def _derive_seed(seed: int | None, key: Hashable) -> int | None:
    """Derive a fit's seed from `seed` and its `key` alone, so that adding data sets keeps saved fits valid."""
    return None if seed is None else int(np.random.default_rng([seed, *_hash_key(key)]).integers(2**31))


def _prepare_fit_paths(folder: object, keys: Iterable[Hashable]) -> dict[Hashable, Path]:
    """Create the directory `folder`, and return a path in it for each of `keys`. Non-numeric keys are hashed."""
    directory = archive.validate_path(folder)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FrmstanError(
            f"Cannot create the directory '{directory}': {error.strerror}. Pass another path as folder."
        ) from error
    return {key: directory / f"{key if str(key).isdecimal() else _hash_key(key).hex()[:16]}.fit" for key in keys}


def _bind_data(model: Model, data: object, imputed: bool) -> Model:
    """Return `model` for `data`. With `imputed`, keep its factor coding, centering, bases and default priors."""
    return model.refitted_to(data) if imputed else model.update(data=data)


def _sample_dataset(
    model: Model, data: object, imputed: bool, arguments: SampleArguments, source: ProgramSource | None
) -> Posterior:
    return _bind_data(model, data, imputed).sample(**arguments.to_keywords(), stan_file=source)


def _load_saved_fit(
    path: Path, model: Model, data: object, imputed: bool, arguments: SampleArguments, source: ProgramSource | None
) -> tuple[Posterior, tuple[str, ...]] | None:
    """Return the fit saved at `path` and its warnings, or None unless it matches `model`, `data` and `arguments`."""
    with capture_warnings() as messages:
        try:
            requested_model = _bind_data(model, data, imputed)
        except FrmstanError:
            return None  # the task for this data set raises the same error, and reports it
        draws = load_matching_fit(path, requested_model.bound_model, arguments, source.text if source else None)
        if draws is None:
            return None
        post = wrap_draws(draws)
        post.warn_of_trouble()
    return post, tuple(messages)

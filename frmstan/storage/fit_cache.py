"""The cache behind `sample(file=...)`. A saved fit is reused only if its model, data and sampler arguments match."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from frmstan.binding.bound_model import BoundModel
from frmstan.data import state_keys
from frmstan.draws.container import Draws
from frmstan.draws.edits import EDIT_KEY, STAN_FILE_KEY
from frmstan.errors import FrmstanError, emit_warning, format_names, print_notice
from frmstan.file_utils import reject_read_only
from frmstan.ir.expr import Data
from frmstan.ir.model import ModelIR
from frmstan.ir.traversal import find_nodes
from frmstan.priors.user_priors import as_priors
from frmstan.sampling.arguments import SampleArguments, SampleRequest
from frmstan.sampling.executor import resolve_executor
from frmstan.settings import load_settings
from frmstan.storage import archive
from frmstan.storage.fit_record import deserialize_fit, save_fit
from frmstan.storage.model_record import serialize_model

_MIN_REUSABLE_VERSION = Version("0.2")
# `backend` and `cmdstan` are compared with the engine that ran, and not with the saved arguments.
_IGNORED_ARGUMENTS = ("cores", "progress", "backend", "cmdstan")


def sample_with_cache(
    model: BoundModel,
    arguments: SampleArguments,
    sample: Callable[[SampleArguments], Draws],
    stan_code: str | None = None,
) -> Draws:
    """Return the fit of `model` in `arguments.file` if it matches. Otherwise call `sample`, and save its result.

    `stan_code` is the text of `stan_file`, or None for the generated program.
    """
    if arguments.file is None:
        return sample(arguments)
    # Invalid arguments are an error even if a saved fit matches.
    SampleRequest.from_arguments(arguments)
    resolve_executor(arguments.executor)
    path = archive.validate_path(arguments.file)
    if archive.validate_destination(path) and (saved := load_matching_fit(path, model, arguments, stan_code)):
        return saved
    reject_read_only(path)
    draws = sample(arguments)
    try:
        save_fit(draws, path)
    except FrmstanError as error:
        emit_warning(f"The fit was not saved; call save() on it. {error}")
    return draws


def load_matching_fit(
    path: Path, model: BoundModel, arguments: SampleArguments, stan_code: str | None = None
) -> Draws | None:
    """Return the fit at `path` if it matches `model`, `arguments` and `stan_code`, or print why not and return None."""
    try:
        record = archive.read_record(path)
    except archive.CorruptArchiveError:
        print_notice(f"Sampling again, because the fit in '{path}' is truncated or corrupt.")
        return None
    requested = serialize_model(model)
    record["model"]["index"] = requested["index"]  # results must align with the index of the current data
    changes = [
        *_describe_model_changes(record["model"], requested),
        *_describe_sampler_changes(record["fit"], arguments),
    ]
    has_stan_file = not record["fit"]["provenance"].keys().isdisjoint({STAN_FILE_KEY, EDIT_KEY})
    if (record["fit"]["program"] if has_stan_file else None) != stan_code:
        changes.append("its Stan program")
    if changes:
        print_notice(f"Sampling again, because the fit in '{path}' differs in {'; '.join(changes)}.")
        return None
    draws = deserialize_fit(record, path)
    if not _has_same_encoding(draws.model, model):
        print_notice(f"Sampling again, because the fit in '{path}' differs in how its terms encode the data.")
        return None
    if arguments.progress:
        print_notice(f"Using the fit saved in '{path}'.")
    return draws


def _has_same_encoding(saved: BoundModel, requested: BoundModel) -> bool:
    """Test whether the `saved` and `requested` models have the same variable labels and encoded data.

    These can differ for a fit to an imputed data set, or for a fit with an earlier revision of the transform state.
    """

    def collect_data(ir: ModelIR) -> list[Any]:
        roots = (*(density.expr for density in ir.densities), *(variable.symbol for variable in ir.variables))
        return [node.value for node in find_nodes(Data, *roots)]

    saved_data, requested_data = collect_data(saved.ir), collect_data(requested.ir)
    return (
        [variable.labels for variable in saved.ir.variables] == [variable.labels for variable in requested.ir.variables]
        and list(map(np.shape, saved_data)) == list(map(np.shape, requested_data))
        and all(np.allclose(*pair, equal_nan=True) for pair in zip(saved_data, requested_data, strict=True))
    )


def _describe_model_changes(saved: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each difference between the `saved` and `requested` model records."""
    saved_spec, requested_spec = ({"stanvars": [], **record["specification"]} for record in (saved, requested))
    changes = list(
        _describe_differences(saved_spec, {name: value for name, value in requested_spec.items() if name != "prior"})
    )
    shared_columns = [name for name in requested["data"] if name in saved["data"]]
    if changed_columns := [
        name for name in shared_columns if not _is_equal(saved["data"][name], requested["data"][name])
    ]:
        changes.append(f"the data's {format_names(changed_columns)}")
    elif not changes and list(saved["data"]) != list(requested["data"]):  # `y ~ .` uses every column
        changes.append("the data's columns")
    # These arguments are stored in the transform state, under keys that equal their names.
    saved_state, requested_state = saved["learnt"], requested["learnt"]
    state_arguments = (state_keys.DATA2, state_keys.USER_KNOTS)
    changes += [name for name in state_arguments if not _is_equal(saved_state.get(name), requested_state.get(name))]
    # Default priors depend on the formula and the data, so they are reported only if nothing else has changed.
    saved_priors, requested_priors = (
        [{**row, "source": ""} for row in record["priors"]] for record in (saved, requested)
    )
    if as_priors(saved_spec["prior"]).unchecked != as_priors(requested_spec["prior"]).unchecked or (
        saved_priors != requested_priors and (saved_spec["prior"] != requested_spec["prior"] or not changes)
    ):
        changes.append("the priors")
    return changes


def _describe_sampler_changes(saved: Mapping[str, Any], arguments: SampleArguments) -> Iterator[str]:
    """Yield a phrase for each way in which the `saved` fit record differs from a run with `arguments`."""
    provenance = saved["provenance"]
    if "arguments" not in provenance:
        yield "its origin (it was not created by Model.sample())"
        return
    if Version(version := provenance["frmstan_version"]) < _MIN_REUSABLE_VERSION:
        yield f"the version of frmstan ({version}, whose initial values could miss the posterior's mass)"
    requested_arguments = {
        name: value for name, value in arguments.to_record().items() if name not in _IGNORED_ARGUMENTS
    }
    yield from _describe_differences(SampleArguments().to_record() | provenance["arguments"], requested_arguments)
    settings = load_settings(arguments.backend, arguments.cmdstan)
    pin = None if settings.backend == "stanli" else settings.cmdstan_pin
    engine = "cmdstan" if pin else settings.backend
    if engine not in ("auto", provenance["engine"].lower()) or (
        pin and not pin.is_satisfied_by(provenance["engine_version"])
    ):
        requested_engine = f"{engine} {pin.text}" if pin else engine
        yield f"the engine ({provenance['engine']} {provenance['engine_version']}, not {requested_engine})"


def _describe_differences(saved: Mapping[str, Any], requested: Mapping[str, Any]) -> Iterator[str]:
    """Yield each key of `requested` whose value differs in `saved`, with both values if they are scalars."""
    for name, value in requested.items():
        if not _is_equal(saved_value := saved.get(name), value):
            are_scalars = all(item is None or np.isscalar(item) for item in (saved_value, value))
            yield f"{name} ({saved_value!r}, not {value!r})" if are_scalars else name


def _is_equal(first: Any, second: Any) -> bool:
    """Compare `first` and `second` recursively. A list can equal a tuple, and NaNs in arrays are equal."""
    if isinstance(first, Mapping) or isinstance(second, Mapping):
        are_mappings = isinstance(first, Mapping) and isinstance(second, Mapping)
        return (
            are_mappings and first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
        )
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second, strict=True))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=np.asarray(second).dtype.kind == "f")
    return bool(np.array_equal(first, second)) if hasattr(second, "__array__") else bool(first == second)

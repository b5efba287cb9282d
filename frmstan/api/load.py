"""Loads a saved fit."""

from frmstan.api.posterior import Posterior, wrap_draws
from frmstan.storage import archive, fit_record


def load(path: object) -> Posterior:
    """Load the fit that `Posterior.save` or `sample(file=...)` wrote to `path`.

    Loading needs no Stan engine, and never executes code from the file.
    """
    archive_path = archive.validate_path(path)
    return wrap_draws(fit_record.deserialize_fit(archive.read_record(archive_path), archive_path))

"""A compiler from brms-style regression formulas to fast, readable Stan."""

import importlib
from typing import TYPE_CHECKING, Any

from frmstan.api.equivalent_names import FUNCTION_EQUIVALENTS, build_attribute_error
from frmstan.errors import FrmstanError, FrmstanWarning
from frmstan.version import __version__

if TYPE_CHECKING:
    from frmstan import families as families
    from frmstan.api.batch.sample_many import sample_many as sample_many
    from frmstan.api.comparison import compare as compare
    from frmstan.api.comparison import loo_model_weights as loo_model_weights
    from frmstan.api.comparison import model_weights as model_weights
    from frmstan.api.comparison import posterior_average as posterior_average
    from frmstan.api.comparison import pp_average as pp_average
    from frmstan.api.evidence import bayes_factor as bayes_factor
    from frmstan.api.evidence import log_marginal_likelihood as log_marginal_likelihood
    from frmstan.api.load import load as load
    from frmstan.api.ml_fit import anova as anova
    from frmstan.api.model import Model as Model
    from frmstan.api.posterior import Posterior as Posterior
    from frmstan.api.posterior import posterior_summary as posterior_summary
    from frmstan.api.side_by_side import compare_parameters as compare_parameters
    from frmstan.datasets import load_dataset as load_dataset
    from frmstan.families.custom import custom_family as custom_family
    from frmstan.formula.model_formula import acformula as acformula
    from frmstan.formula.model_formula import bf as bf
    from frmstan.formula.model_formula import lf as lf
    from frmstan.formula.model_formula import mvbf as mvbf
    from frmstan.formula.model_formula import nlf as nlf
    from frmstan.formula.model_formula import set_rescor as set_rescor
    from frmstan.priors.user_priors import set_prior as set_prior
    from frmstan.readers.files import read_data as read_data
    from frmstan.user_code.stanvars import stanvar as stanvar

# The module that defines each public name. Imports are lazy, so that `frmstan --help` does not load pandas.
_EXPORT_MODULES = {
    "Model": "api.model",
    "Posterior": "api.posterior",
    "acformula": "formula.model_formula",
    "anova": "api.ml_fit",
    "bayes_factor": "api.evidence",
    "bf": "formula.model_formula",
    "compare": "api.comparison",
    "compare_parameters": "api.side_by_side",
    "custom_family": "families.custom",
    "lf": "formula.model_formula",
    "load": "api.load",
    "load_dataset": "datasets",
    "log_marginal_likelihood": "api.evidence",
    "loo_model_weights": "api.comparison",
    "mvbf": "formula.model_formula",
    "nlf": "formula.model_formula",
    "model_weights": "api.comparison",
    "posterior_average": "api.comparison",
    "posterior_summary": "api.posterior",
    "pp_average": "api.comparison",
    "read_data": "readers.files",
    "sample_many": "api.batch.sample_many",
    "set_prior": "priors.user_priors",
    "set_rescor": "formula.model_formula",
    "stanvar": "user_code.stanvars",
}
__all__ = ["FrmstanError", "FrmstanWarning", "__version__", "families", *_EXPORT_MODULES]


def __getattr__(name: str) -> Any:
    if name == "families":
        return importlib.import_module("frmstan.families")
    if name not in _EXPORT_MODULES:
        raise build_attribute_error("module 'frmstan'", name, FUNCTION_EQUIVALENTS, __all__)
    return getattr(importlib.import_module(f"frmstan.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

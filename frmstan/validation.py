"""Validation of the arguments of public functions, with remedies for unsupported ones such as brms's."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from numbers import Integral
from typing import Any, get_args

import numpy as np

from frmstan.errors import FrmstanError, format_names, format_suggestion

# frmstan's equivalents of the argument names of other libraries. The first that a function has is suggested.
_EQUIVALENT_ARGUMENTS = {
    "nsamples": ("ndraws", "draws"),
    "subset": ("draw_ids",),
    **dict.fromkeys(("re_form", "re.form"), ("re_formula",)),
    "data": ("newdata",),
    "newdata": ("data",),
    **dict.fromkeys(("pars", "var_names"), ("variable",)),
    "variable": ("pars",),
    **dict.fromkeys(("iter_sampling", "num_samples"), ("draws",)),
    "threads_per_chain": ("threads",),
    **dict.fromkeys(("parallel_chains", "n_jobs"), ("cores",)),
    **dict.fromkeys(("inits", "initvals"), ("init",)),
    **dict.fromkeys(("random_seed", "random_state"), ("seed",)),
    "target_accept": ("adapt_delta",),
    **dict.fromkeys(("refresh", "silent", "progressbar", "verbose"), ("progress",)),
    **dict.fromkeys(("axes", "axs"), ("ax",)),
    "kind": ("type",),
    "level": ("prob",),
    "log": ("log_scale",),
}
_CRITERION_REMEDIES = {
    "newdata": "To compute the log likelihood of new data, use log_lik(newdata).",
    "pointwise": "Rows are always processed in chunks, and the result always has .pointwise. Remove the argument.",
    "save_psis": "loo_predict() and pp_check() compute the PSIS weights that they need. Remove the argument.",
    "model_names": "Name the fits in compare(), as in compare(small=a, large=b).",
}
_AVERAGE_REMEDIES = {"re_formula": 'Use groups="conditional", "zero" or "marginal" instead of re_formula.'}
_MARGINAL_MEAN_REMEDIES = {
    "type": 'Use scale="response".',
    "epred": 'Use scale="epred".',
    "regrid": "Call regrid() on the result.",
    "offset": "Set the column of the offset in at, as in at={'exposure': 1}.",
    "adjust": "Pass adjust to contrast() on the result.",
}
_SAMPLER_ARGUMENTS = (
    *("chains", "draws", "iter", "warmup", "thin", "seed", "cores", "threads"),
    *("init", "control", "adapt_delta", "backend", "algorithm", "file", "refresh"),
)
# Remedies by function name and argument name. Those under "" apply to every function.
_REMEDIES = {
    "Model": {
        **dict.fromkeys(_SAMPLER_ARGUMENTS, "Pass sampler arguments to sample(), as in Model(...).sample(chains=4)."),
        **dict.fromkeys(("weights", "offset"), "Specify it in the formula, as in 'y | weights(w) ~ x + offset(o)'."),
        "subset": "Filter the rows of the data first.",
        "link": "Specify it in the family, as in family=\"binomial(link = 'probit')\".",
        "autocor": "Specify it in the formula, as in 'y ~ x + ar(time, g)'.",
        **dict.fromkeys(("ziformula", "dispformula"), "Add a formula, as in bf('y ~ x', 'zi ~ z', 'shape ~ z')."),
        "save_pars": "All parameters are always saved. Remove the argument.",
    },
    "loo": _CRITERION_REMEDIES,
    "waic": _CRITERION_REMEDIES,
    **dict.fromkeys(("avg_predictions", "avg_comparisons", "avg_slopes", "comparisons", "slopes"), _AVERAGE_REMEDIES),
    **dict.fromkeys(("emmeans", "emtrends"), _MARGINAL_MEAN_REMEDIES),
    "model_weights": {"method": 'Use weights, as in weights="pseudobma".'},
    "kfold": {"save_fits": "The refits are not saved. To get their predictions, fit each fold with sample_many()."},
    "metropolis": {
        "nsamp": "Use draws, the number of draws per chain.",
        "burnin": "Use warmup.",
        "iterations": "Use draws, thin and warmup.",
    },
    "": {
        **dict.fromkeys(
            ("iter_warmup", "num_warmup", "tune", "burnin"),
            "Remove it: the automatic warm-up is usually much shorter. The argument warmup fixes its length.",
        ),
        "ax": "Only plots take it. If the result has a plot() method, pass it there.",
        "inc_warmup": "Warm-up draws are not saved. Remove the argument.",
        **dict.fromkeys(("ask", "plot"), "Each plot method returns one matplotlib figure. Remove the argument."),
        "ntrys": "frmstan does not need it. Remove the argument.",
        "sort": "The order of the result is fixed, and predictions follow the rows of the data. Remove the argument.",
    },
}


def reject_unknown_arguments(
    function_name: str,
    provided_names: Iterable[str],
    valid_names: Collection[str],
    extra_advice: Mapping[str, str] | None = None,
) -> None:
    """Raise `FrmstanError` for the first of `provided_names` that is not among the `valid_names` of `function_name`.

    `extra_advice` maps argument names to remedies that depend on the call.
    """
    for name in (name for name in provided_names if name not in valid_names):
        remedy = {**_REMEDIES[""], **_REMEDIES.get(function_name, {}), **(extra_advice or {})}.get(name)
        renames = (f"Use '{other}'." for other in _EQUIVALENT_ARGUMENTS.get(name, ()) if other in valid_names)
        hint = remedy or next(renames, "") or format_suggestion(name, valid_names, len(valid_names))
        raise FrmstanError(f"{function_name}() has no argument '{name}'. {hint}")


def validate_method_keywords[T: type](cls: T) -> T:
    """Make the constructor and public methods of `cls` raise `FrmstanError`, not `TypeError`, for unknown keywords."""
    for name in dir(cls):
        method = inspect.getattr_static(cls, name)
        if inspect.isfunction(method) and (name == "__init__" or not name.startswith("_")):
            setattr(cls, name, _add_keyword_validation(method, cls.__name__ if name == "__init__" else name))
    return cls


def _add_keyword_validation(method: Callable[..., Any], display_name: str) -> Callable[..., Any]:
    """Wrap `method` so that it rejects unknown keywords, with an error that refers to it as `display_name`.

    `**keywords: Unpack[T]` accepts the keys of `T`. Any other `**keywords` accepts all but the keywords that
    `_REMEDIES` lists for `display_name`.
    """
    valid_names, accepts_any_keyword = [], False
    for parameter in list(inspect.signature(method).parameters.values())[1:]:
        if parameter.kind is not parameter.VAR_KEYWORD:
            valid_names.append(parameter.name)
        elif type_arguments := get_args(parameter.annotation):
            valid_names += type_arguments[0].__annotations__
        else:
            accepts_any_keyword = True

    @wraps(method)
    def call_method(*args: Any, **keywords: Any) -> Any:
        names_to_check = [key for key in keywords if not accepts_any_keyword or key in _REMEDIES.get(display_name, {})]
        reject_unknown_arguments(display_name, names_to_check, valid_names)
        return method(*args, **keywords)

    return call_method


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, the argument `name`. Raise `FrmstanError` unless it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise FrmstanError(f"{name} must be one of {format_names(choices, len(choices))}, not {value!r}.")
    return value


def validate_boolean(name: str, value: object) -> bool:
    """Return `value`, the argument `name`, as a bool. Raise `FrmstanError` unless it is a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise FrmstanError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def validate_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return `value`, the argument `name`, as an int. Raise `FrmstanError` unless it is from `minimum` to `maximum`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= (maximum or int(value)):
        return int(value)
    valid_range = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise FrmstanError(f"{name} must be an integer {valid_range}, not {value!r}.")


def convert_to_list(value: Any) -> list[Any]:
    """Return the elements of `value` if it is a list, a tuple, an array or a series, and otherwise `[value]`."""
    return list(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else [value]


def make_rng(seed: object) -> np.random.Generator:
    """Return a random generator for `seed`, which must be None, a non-negative integer or a generator."""
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    return np.random.default_rng(validate_integer("seed", seed, 0))

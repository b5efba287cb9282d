"""The arguments of a model other than its data, validated and normalized."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError, format_names
from frmstan.families.family import Family
from frmstan.families.registry import to_family
from frmstan.formula.from_formulaic import FormulaSource
from frmstan.formula.model_formula import Formula, MultivariateFormula, bf
from frmstan.formula.update import update_formula
from frmstan.priors.user_priors import Priors, as_priors
from frmstan.user_code.stanvars import StanVars, as_stanvars
from frmstan.validation import reject_unknown_arguments

_SAMPLE_PRIOR_CHOICES = ("no", "yes", "only")


@dataclass(frozen=True)
class ModelSpecification:
    """The validated arguments of a model. `from_arguments` parses the `text` of the formula, family and priors."""

    formula: Formula | MultivariateFormula
    family: Family  # in a multivariate model, the default for responses that specify no family
    priors: Priors
    contrasts: Any
    sample_prior: str
    reparameterize: bool | str
    rewrite: bool | Mapping[str, str | bool]
    stanvars: StanVars

    @classmethod
    def from_arguments(
        cls,
        formula: FormulaSource | Formula | MultivariateFormula,
        family: object = None,
        prior: object = None,
        contrasts: object = None,
        sample_prior: object = "no",
        reparameterize: object = "auto",
        rewrite: object = True,
        stanvars: object = None,
    ) -> ModelSpecification:
        """Validate and normalize the arguments, which have the same names and meanings as those of `Model`."""
        parsed_formula, default_family = _resolve_families(bf(formula), family)
        if not (_is_boolean(rewrite) or isinstance(rewrite, Mapping)):
            raise FrmstanError(f"rewrite must be True, False or a dict like model.choices, not {rewrite!r}.")
        if not (_is_boolean(reparameterize) or (isinstance(reparameterize, str) and reparameterize == "auto")):
            raise FrmstanError(f"reparameterize must be True, False or 'auto', not {reparameterize!r}.")
        return cls(
            parsed_formula,
            default_family,
            as_priors(prior),
            copy.deepcopy(contrasts),
            _normalize_sample_prior(sample_prior),
            bool(reparameterize) if _is_boolean(reparameterize) else "auto",
            dict(rewrite) if isinstance(rewrite, Mapping) else bool(rewrite),
            as_stanvars(stanvars),
        )

    def to_arguments(self) -> dict[str, Any]:
        """Return the fields by the names of `Model`'s arguments, which are also their keys in saved fits."""
        return {
            "formula": self.formula,
            "family": self.family,
            "prior": self.priors,
            "contrasts": self.contrasts,
            "sample_prior": self.sample_prior,
            "reparameterize": self.reparameterize,
            "rewrite": self.rewrite,
            "stanvars": self.stanvars,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> ModelSpecification:
        """Rebuild a specification from the `record` of a saved fit, which has the keys of `to_arguments`."""
        return cls.from_arguments(
            record["formula"],
            record["family"],
            record["prior"],
            record["contrasts"],
            record["sample_prior"],
            record["reparameterize"],
            record["rewrite"],
            record.get("stanvars"),
        )

    def merge_arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `Model` for this specification, updated with `changes`."""
        arguments = self.to_arguments()
        reject_unknown_arguments("Model", changes, (*arguments, "data", "data2", "knots"))
        formula: Any = update_formula(self.formula, changes.get("formula", self.formula))
        if bf(formula).family is not None:
            arguments["family"] = None
        return arguments | dict(changes) | {"formula": formula}


def _is_boolean(value: object) -> bool:
    return isinstance(value, bool | np.bool_)


def _resolve_families(
    formula: Formula | MultivariateFormula, family: object
) -> tuple[Formula | MultivariateFormula, Family]:
    """Merge the families in `formula` with the argument `family`. Return the new formula and the default family."""
    if isinstance(formula, Formula):
        return replace(formula, family=None), _resolve_family(formula.family, family)
    univariate_formulas = formula.formulas
    if isinstance(family, list | tuple):
        if len(family) != len(univariate_formulas):
            raise FrmstanError(
                f"There are {len(univariate_formulas)} responses, but family= lists {len(family)}. "
                "Give one family for each response."
            )
        response_families: list[Family | None] = [
            _resolve_family(univariate.family, family_argument)
            for univariate, family_argument in zip(univariate_formulas, family, strict=True)
        ]
        family = None
    else:
        # If no response needs `family` as its default, it must agree with their families.
        expected_family = None if formula.family is None else family
        response_families = [
            None if univariate.family is None else _resolve_family(univariate.family, expected_family)
            for univariate in univariate_formulas
        ]
    resolved_formulas = tuple(
        replace(univariate, family=response_family)
        for univariate, response_family in zip(univariate_formulas, response_families, strict=True)
    )
    first_family = response_families[0] if all(response_families) else None
    return replace(formula, formulas=resolved_formulas), _resolve_family(first_family, family)


def _resolve_family(formula_family: object, family_argument: object) -> Family:
    """Return whichever of `formula_family` and `family_argument` is set, or gaussian. If both are, they must agree."""
    families = [to_family(family) for family in (formula_family, family_argument) if family is not None]
    if len({family.text for family in families}) > 1:
        raise FrmstanError(
            f"The formula has the family {families[0].text}, but family= is {families[1].text}. Remove one."
        )
    return families[0] if families else to_family("gaussian")


def _normalize_sample_prior(value: object) -> str:
    """Return `value` as "no", "yes" or "only". A boolean means "yes" or "no"."""
    if _is_boolean(value):
        return "yes" if value else "no"
    if not isinstance(value, str) or value not in _SAMPLE_PRIOR_CHOICES:
        raise FrmstanError(f"sample_prior must be one of {format_names(_SAMPLE_PRIOR_CHOICES)}, not {value!r}.")
    return value

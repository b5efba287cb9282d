"""Detection of posteriors with symmetric modes. A chain visits one, so bridge sampling would omit the others' mass."""

from itertools import combinations

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.submodel import Submodel
from frmstan.errors import FrmstanError


def reject_label_switching(model: BoundModel) -> None:
    """Raise an error if `model` has an `rr()` term, or an unordered mixture with two exchangeable components."""
    if any(variable.class_ == "loading" for variable in model.ir.variables):
        raise FrmstanError(
            "The posterior of an rr() term has symmetric modes that the draws do not cover, so its marginal likelihood "
            "cannot be estimated. Use another covariance structure, or compare() the models."
        )
    for submodel in model.submodels.values():
        if submodel.family.get_option("order") != "none" or model.specification.sample_prior == "only":
            continue
        signatures = [
            _build_component_signature(index + 1, submodel, model) for index in range(len(submodel.family.components))
        ]
        if any(first == second for first, second in combinations(signatures, 2)):
            raise FrmstanError(
                "Two of the mixture's components are exchangeable, so the posterior has symmetric modes that the draws "
                "do not cover (label switching). Write mixture(..., order = 'mu'), or give them different priors."
            )


def _build_component_signature(number: int, submodel: Submodel, model: BoundModel) -> object:
    """Return the family, formulas and priors of the one-based component `number`, with `number` removed from names."""
    family, formula = submodel.family.components[number - 1], submodel.formula
    base_names = {f"{dpar.name}{number}": dpar.name for dpar in family.dpars}
    resp = submodel.predictor_builders[0].make_prior_key("").resp if submodel.predictor_builders else ""
    priors = {
        (base_names.get(key.class_, key.class_), key.coef, key.group, base_names.get(key.dpar)): prior.distribution.text
        for key, prior in model.prior_resolver.resolved_priors.items()
        if key.resp == resp and (key.class_ in base_names or key.dpar in base_names)
    }
    equated_names = {base_names[name] for pair in formula.equated_dpars.items() for name in pair if name in base_names}
    formulas = [formula.predictors.get(name, formula.constants.get(name)) for name in base_names]
    return family.text, formulas, {key: text for key, text in priors.items() if key[0] not in equated_names}

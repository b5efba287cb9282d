"""`ShrinkageGroup`: the parameters of one predictor that share a shrinkage prior."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from frmstan.errors import FrmstanError, format_names
from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Expr, Parameter, Symbol, const, get_literal_value, let
from frmstan.ir.functions.arrays import concatenate, take, take_constant
from frmstan.ir.model import Density, Variable
from frmstan.ir.notation import Notation
from frmstan.ir.parameter_class import ParameterClass
from frmstan.priors.resolver import ResolvedPrior
from frmstan.priors.shrinkage import ShrinkageContext, ShrinkagePrior
from frmstan.terms.accumulator import ModelAccumulator

_SECTION = "shrinkage prior"
_PRIOR_CLASSES = (ParameterClass("hs", 300), ParameterClass("R2D2", 310))
_FIRST_SCALE_ORDER = 320


class ShrinkageGroup:
    """The scales of a joint shrinkage prior. `shrunk_parameters` has the label and prior of each that needs a scale."""

    def __init__(
        self,
        accumulator: ModelAccumulator,
        classes: Mapping[str, ParameterClass],
        shrunk_parameters: Sequence[tuple[str, ResolvedPrior]],
        row_count: int,
        get_residual_sd: Callable[[], Expr | None],
    ) -> None:
        self._accumulator, self._classes = accumulator, classes
        labels = sorted(
            (label for label, _ in shrunk_parameters), key=lambda label: list(classes).index(get_class_name(label))
        )
        self._index_by_label = {label: index for index, label in enumerate(labels)}
        # Each reported scale, with the indices of its elements in `_scales`.
        self._reported_scales: list[tuple[Expr, list[int]]] = []
        prior_key = shrunk_parameters[0][1].source_key
        main_prior = _select_main_prior([prior for _, prior in shrunk_parameters])
        sigma = get_residual_sd() if main_prior.autoscale and not prior_key.dpar else None
        if sigma is None or (sigma.args and get_literal_value(sigma.args[0]) == 0):
            sigma = const(1)
        suffix = f"_{prior_key.prefix}" if prior_key.prefix else ""
        context = ShrinkageContext(len(labels), row_count, suffix, sigma)
        self._hierarchy = hierarchy = main_prior.build_hierarchy(context)
        self._scales = let(f"scales{suffix}", hierarchy.scales, "for " + ", ".join(labels), _SECTION)
        for parameter in hierarchy.parameters:
            accumulator.add_parameter(parameter)
        for density in hierarchy.densities:
            accumulator.add_density(Density(density.role, density.expr, section=_SECTION))
        for variable in hierarchy.variables:
            accumulator.add_variable(variable)
        for statement in hierarchy.prior_statements:
            accumulator.add_prior_statement(statement)

    def add_shrunk_parameters(
        self, name: str, labels: Sequence[str], is_vector: bool, comment: str, section: str
    ) -> Symbol:
        """Add the parameters with `labels`, and return them as the symbol `name`.

        A standard deviation equals one of the scales. A coefficient is a scale times a standard normal parameter.
        """
        accumulator, indices = self._accumulator, [self._index_by_label[label] for label in labels]
        is_sd = self._classes[get_class_name(labels[0])].shrinkage_role == "sd"
        scale_name = name if is_sd else f"sd{name}"
        scale = let(scale_name, take_constant(self._scales, indices if is_vector else indices[0]), "", section)
        self._reported_scales.append((scale, indices))
        if is_sd:
            return scale
        z = Parameter(f"z{name}", REAL, shape=scale.shape, comment="standardized", section=section)
        value = let(name, scale * z, comment, section)
        accumulator.add_parameter(z)
        density = Density("latent", std_normal().log_density(z), section=_SECTION)
        accumulator.add_density(density)
        statement = Notation("{} ~ {}", value, normal(0, scale).to_notation(value), note=_SECTION)
        accumulator.annotate(value, statement, replaces=[density])
        scale_labels = tuple(f"sd{label}" for label in labels)
        accumulator.add_variable(Variable(get_class_name(scale_labels[0]), scale, scale_labels))
        accumulator.add_inverse_transform(z, value / scale)
        return value

    def substitute_reported_scales(self, element_by_scalar: Mapping[Expr, Expr]) -> None:
        """Replace each scale that is reported only as an element of a vector by its entry in `element_by_scalar`."""
        self._reported_scales = [
            (element_by_scalar.get(scale, scale), indices) for scale, indices in self._reported_scales
        ]

    def add_inverse_transform(self) -> None:
        """Record how to compute the prior's local shrinkage parameter from the reported scales."""
        indices = [index for _, scale_indices in self._reported_scales for index in scale_indices]
        order = const(np.argsort(indices).tolist(), "index")
        scales = take(concatenate([scale for scale, _ in self._reported_scales]), order)
        self._accumulator.add_inverse_transform(
            self._hierarchy.local_parameter, self._hierarchy.recover_local_parameter(scales)
        )


def get_class_name(label: str) -> str:
    """Return the class that `label` starts with: "bs" for "bs_sx_1"."""
    return label.partition("_")[0]


def select_shrinkable_classes(classes: Iterable[ParameterClass]) -> dict[str, ParameterClass]:
    """Return those of `classes` that can be shrunk, by name, in the order of brms's scales: coefficients first."""
    shrinkable = (parameter_class for parameter_class in classes if parameter_class.shrinkage_role)
    ordered = sorted(shrinkable, key=lambda parameter_class: parameter_class.shrinkage_role == "sd")
    return {parameter_class.name: parameter_class for parameter_class in ordered}


def derive_shrinkage_classes(classes: Iterable[ParameterClass]) -> list[ParameterClass]:
    """Return the classes of the shrinkage priors' hyperparameters, and of the scales of coefficients in `classes`."""
    names = [parameter_class.name for parameter_class in classes if parameter_class.shrinkage_role == "coefficient"]
    scale_classes = (ParameterClass(f"sd{name}", order) for order, name in enumerate(names, _FIRST_SCALE_ORDER))
    return [*_PRIOR_CLASSES, *scale_classes]


def _select_main_prior(priors: Sequence[ResolvedPrior]) -> ShrinkagePrior:
    """Return the shrinkage prior in `priors` whose arguments apply to all classes: the only one, or the `main` one."""
    prior_by_class = {
        prior.source_key.class_: prior.distribution.shrinkage for prior in priors if prior.distribution.shrinkage
    }
    if len(set(map(type, prior_by_class.values()))) > 1:
        raise FrmstanError("One formula cannot have both horseshoe() and R2D2(). Use the same prior for every class.")
    main_priors = [prior for prior in prior_by_class.values() if prior.main or len(prior_by_class) == 1]
    if len(main_priors) != 1:
        raise FrmstanError(
            f"The classes {format_names(prior_by_class)} share one shrinkage prior. "
            "Set main = TRUE in exactly one of their priors. Its arguments then apply to all of these classes."
        )
    return main_priors[0]

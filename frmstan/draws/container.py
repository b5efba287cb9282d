"""The container for draws of a model's variables and the metadata that post-processing needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from frmstan.binding.bound_model import BoundModel
from frmstan.data.table import Table
from frmstan.draws.auxiliary import AUXILIARY_CLASSES, PRIOR_CLASS, compute_log_prior, draw_priors
from frmstan.draws.columns import DrawColumns, make_extra_variable
from frmstan.draws.convergence import check_convergence
from frmstan.draws.edits import MODEL_FORMULAS, PRIOR_DENSITY, ProgramEdit
from frmstan.draws.pooled_convergence import ConvergenceMetrics
from frmstan.errors import FrmstanError
from frmstan.ir.evaluator import Evaluator, get_training_value
from frmstan.ir.expr import Array, Data, Expr
from frmstan.ir.model import Variable
from frmstan.stats.screening import ScreeningResult


class _RequiredInverseTransforms(dict[Any, Expr]):
    """A map of inverse transforms that raises `FrmstanError` for a missing key, and is truthy even if it is empty.

    The evaluator looks up each symbol that has no value here, so a missing key means that the draws lack that symbol.
    """

    def __bool__(self) -> bool:
        return True

    def __missing__(self, symbol: Expr) -> NoReturn:
        raise FrmstanError(
            f"These draws lack {symbol}, which happens when group effects are integrated out with laplace=True. "
            'Sample without laplace=True, or exclude the group effects with re_formula="~0".'
        )


@dataclass(frozen=True, eq=False, repr=False)
class Draws:
    """Values of the variables of `model`, each with a leading axis of draws that is ordered by chain.

    `values` may lack variables that are integrated out, and may hold others, such as an ML fit's internal coordinates.
    """

    model: BoundModel
    values: Mapping[Variable, Array]
    nchains: int
    stats: Mapping[str, Array] = field(default_factory=dict)  # sampler statistics, chains by draws
    program: str = ""  # the Stan code that ran
    provenance: dict[str, Any] = field(default_factory=dict)
    auxiliary_values: Mapping[Variable, Array] = field(default_factory=dict)  # loaded or imported, so not recomputed
    saved_priors: Mapping[str, list[str]] | None = None  # the columns of a saved fit's prior table
    imputed_tables: Sequence[Table] = ()  # for pooled draws, the data set of each equally long run
    sampler_convergence: ScreeningResult | None = None  # the sampler's screening of exactly these `values`

    @property
    def ndraws(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def imputation_count(self) -> int:
        """The number of imputed data sets that the draws are pooled over, or 1."""
        return int(self.provenance.get("imputations", 1))

    @property
    def edit(self) -> ProgramEdit:
        """How the program that ran differs from the model's."""
        return ProgramEdit.from_provenance(self.provenance)

    @property
    def index(self) -> pd.MultiIndex:
        """The (chain, draw) label of each draw."""
        counts = (self.nchains, self.ndraws // self.nchains)
        levels: Any = [pd.RangeIndex(count) for count in counts]
        codes: Any = np.indices(counts).reshape(2, -1)
        return pd.MultiIndex(levels, codes, names=["chain", "draw"], verify_integrity=False)

    @cached_property
    def variable_columns(self) -> DrawColumns:
        """The columns of `values`. Unlike `columns`, they need no prior density, and so no import of SciPy."""
        return DrawColumns(self.values, self.nchains)

    @cached_property
    def columns(self) -> DrawColumns:
        """The columns of `values`, followed by the prior draws, `lprior` and `lp__`."""
        ir = self.model.ir
        auxiliary_by_class = {variable.class_: {variable: value} for variable, value in self.auxiliary_values.items()}
        has_model_priors = self.edit.allows_result(PRIOR_DENSITY)
        if (
            has_model_priors
            and PRIOR_CLASS not in auxiliary_by_class
            and self.model.specification.sample_prior == "yes"
        ):
            auxiliary_by_class[PRIOR_CLASS] = draw_priors(ir, self.ndraws, self.provenance.get("seed"))
        if has_model_priors and "lprior" not in auxiliary_by_class:
            log_prior = compute_log_prior(ir, self.create_evaluator(result=PRIOR_DENSITY), self.ndraws)
            auxiliary_by_class["lprior"] = {make_extra_variable("lprior", ["lprior"]): log_prior[:, None]}
        if "lp__" not in auxiliary_by_class and "lp__" in self.stats:
            auxiliary_by_class["lp__"] = {make_extra_variable("lp__", ["lp__"]): self.stats["lp__"].reshape(-1, 1)}
        values = dict(self.values)
        for class_ in AUXILIARY_CLASSES:
            values |= auxiliary_by_class.get(class_, {})
        return DrawColumns(values, self.nchains)

    @cached_property
    def convergence(self) -> ScreeningResult:
        """R-hat and ESS of those of `variable_columns` that may fail the convergence criteria."""
        if self.sampler_convergence is not None:
            return self.sampler_convergence
        metrics = ConvergenceMetrics(self.provenance)
        statistics = (metrics.rhat, metrics.ess_bulk, metrics.ess_tail)
        return check_convergence(self.model.ir, self.values, self.nchains, metrics.score_variables, statistics)

    def create_evaluator(
        self,
        draw_indices: slice | Array = slice(None),
        get_data: Callable[[Data], Array] = get_training_value,
        replacements: Mapping[Expr, Array] | None = None,
        result: str = MODEL_FORMULAS,
    ) -> Evaluator:
        """Return an evaluator of expressions at `draw_indices`, in which `replacements` override their nodes.

        Raise `FrmstanError` if an edit of the program invalidates `result`, which the expressions compute.
        """
        self.edit.validate_result(result)
        inverse_transforms = _RequiredInverseTransforms(self.model.ir.inverse_transforms)
        inputs: dict[Expr, Array] = {
            variable.symbol: value[draw_indices]
            for variable, value in self.values.items()
            if variable.symbol.depends_on_parameters and variable.symbol not in inverse_transforms
        }
        return Evaluator(inputs | dict(replacements or {}), inverse_transforms, get_data)

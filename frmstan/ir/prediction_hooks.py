"""Optional protocols through which predictor terms customize prediction. For most terms, `Data.encode` suffices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from frmstan.ir.expr import Array, Expr


@dataclass(frozen=True)
class NewDataContext:
    """The inputs of a prediction hook. Evaluated expressions have a leading axis of length `ndraws` or 1."""

    frame: Any  # the `ModelFrame` of the new data
    evaluate_on_training: Callable[[Expr], Array]
    ndraws: int
    rng: np.random.Generator
    evaluate_on_new_data: Callable[[Expr], Array]
    uses_fitted_rows: bool  # whether a residual structure conditions on the fitted rows of the same series


@runtime_checkable
class HasNewLevelSampler(Protocol):
    """A block that samples its new levels itself, because its effects are not i.i.d. normal across levels."""

    def draw_new_effects(self, new_data: NewDataContext) -> Array:
        """Draw effects for `get_grouping(new_data.frame).new_levels`, laid out as `effects` after the axis of draws."""

    def get_candidate_level_mask(self, new_data: NewDataContext) -> Array | None:
        """Return a mask of the training levels (columns) whose effects each new level of `new_data` (rows) may reuse.

        None allows all training levels.
        """


@runtime_checkable
class HasRowLatents(Protocol):
    """A term with latent variables that are specific to the training rows, such as an exact Gaussian process."""

    def predict_latents(self, new_data: NewDataContext) -> Mapping[Expr, Array]:
        """Return values on `new_data`, with a leading axis of draws, that replace `expr` or subtrees of it."""

    @property
    def expr(self) -> Expr: ...


@dataclass(frozen=True)
class EffectPlotSpec:
    """The description of a term for effect plots. By default, all columns of a term form one effect."""

    formula_term: tuple[Any, ...]  # the entry among the formula's population-level terms
    effect_columns: tuple[tuple[str, ...], ...]  # the one or two columns of each effect
    integer_columns: tuple[str, ...] = ()  # columns that take only integer values
    smooth_label: str = ""  # terms with the same label are summed into one smooth of `conditional_smooths`
    smooth_columns: tuple[str, ...] = ()  # the columns of that smooth, with any `by` column last


@runtime_checkable
class HasPlotSpec(Protocol):
    """A predictor term that has an `EffectPlotSpec`."""

    @property
    def plot_spec(self) -> EffectPlotSpec: ...

    @property
    def expr(self) -> Expr: ...

"""The state of one prediction call: its rows, its draws, and the values simulated for new data."""

import copy
from collections.abc import Callable, Container, Mapping
from functools import cache, partial
from typing import Unpack

import numpy as np
import pandas as pd

from frmstan.binding.submodel import Submodel
from frmstan.draws.container import Draws
from frmstan.draws.edits import NEW_LEVELS
from frmstan.errors import FrmstanError, format_names
from frmstan.formula.syntax import find_variable_names
from frmstan.ir.correlated_response import AutocorrelationTerm, CorrelatedDistribution, CorrelatedResponse
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Data, Expr, Parameter, StdNormalDraw
from frmstan.ir.model import GroupBlock, PredictorTerm, Response
from frmstan.ir.prediction_hooks import HasPlotSpec, HasRowLatents, NewDataContext
from frmstan.ir.traversal import expand_definitions, walk_nodes
from frmstan.prediction.arguments import PredictionOptions, select_draws, select_responses
from frmstan.prediction.chunked_evaluator import ChunkedEvaluator
from frmstan.prediction.new_levels import (
    NEW_LEVEL_METHODS,
    append_new_level_effects,
    find_excluded_group_terms,
    get_group_effect_terms,
    get_predictor_terms,
    raise_new_levels_error,
)
from frmstan.validation import make_rng, validate_boolean, validate_choice


class PredictionContext:
    """The inputs of a prediction from `draws`, on `newdata` or the training rows, with the terms of `re_formula`.

    Evaluation is lazy: a column is read, and new group levels are validated and simulated, only when an expression
    depends on them.
    """

    def __init__(
        self, draws: Draws, newdata: object = None, re_formula: object = None, **options: Unpack[PredictionOptions]
    ):
        self.uses_fitted_rows = draws.model.specification.sample_prior != "only"  # see `NewDataContext`
        self.model, self.draws, self._newdata = draws.model, draws, newdata
        self.submodels = [
            self.model.submodels[name] for name in select_responses(self.model.submodels, options.get("resp"))
        ]
        if len({submodel.response.row_count for submodel in self.submodels}) > 1:
            raise FrmstanError("The responses have different rows because of subset(). Select one of them with resp=.")
        # Single-response copies evaluate through the root context, so they share its simulated values.
        self.nlpar, self._root_context = options.get("nlpar"), self
        training_frame = self.submodels[0].frame
        self.frame = training_frame if newdata is None else training_frame.build_prediction_frame(newdata)
        self._row_dimensions = {response.row_count for response in self.model.ir.responses}
        self._draw_selection = select_draws(draws.ndraws, options.get("ndraws"), options.get("draw_ids"))
        self.draw_ids = np.arange(draws.ndraws)[self._draw_selection]
        self.row_count, self.ndraws = self.frame.row_count, len(self.draw_ids)
        self._allows_new_levels = validate_boolean("allow_new_levels", options.get("allow_new_levels", False))
        self._new_level_method = validate_choice(
            "sample_new_levels", options.get("sample_new_levels", "gaussian"), NEW_LEVEL_METHODS
        )
        self.rng = make_rng(options.get("seed"))
        self._entropy = int(self.rng.integers(2**63))
        self._get_cached_data = cache(self._encode_data)

        excluded_terms: list[PredictorTerm] = [*find_excluded_group_terms(self.model.ir, training_frame, re_formula)]
        self._includes_autocor = validate_boolean("incl_autocor", options.get("incl_autocor", True))
        if not self._includes_autocor:
            excluded_terms += [
                term for term in get_predictor_terms(self.model.ir) if isinstance(term, AutocorrelationTerm)
            ]
        self._replacements = {
            expand_definitions(term.expr): np.broadcast_to(0.0, (1, self.row_count)) for term in excluded_terms
        }
        generators = {} if newdata is None else self._make_new_data_generators()
        self._pending_generators = {
            node: generate for node, generate in generators.items() if node not in self._replacements
        }
        self._full_evaluator: Evaluator | None = None  # reset whenever `_replacements` changes
        self.simulated_term_columns: set[str] = set()  # columns of the terms that were simulated for the new rows
        self.has_simulated_latents = False  # whether a prepared expression drew values for a `HasRowLatents` term

    @property
    def response_names(self) -> list[str]:
        return [submodel.response.name for submodel in self.submodels]

    @property
    def submodel(self) -> Submodel:
        """The submodel of the selected response. It is an error if several responses are selected."""
        if len(self.submodels) > 1:
            raise FrmstanError(
                f"This method supports one response at a time. Set resp= to one of {format_names(self.response_names)}."
            )
        return self.submodels[0]

    @property
    def response(self) -> Response:
        """The selected response, without its residual correlation if `incl_autocor` is false."""
        response = self.submodel.response
        if isinstance(response, CorrelatedResponse) and not self._includes_autocor:
            return response.independent_response
        return response

    def split_by_response(self) -> list[PredictionContext]:
        """Return one context per selected response. They share the effects simulated for new levels."""
        return [self._copy_for_submodel(submodel) for submodel in self.submodels]

    def _copy_for_submodel(self, submodel: Submodel) -> PredictionContext:
        context = copy.copy(self)
        context.submodels = [submodel]
        return context

    @property
    def evaluator(self) -> ChunkedEvaluator:
        return ChunkedEvaluator(self._root_context, self.submodels[0].response.row_count, self.row_count, self.ndraws)

    @property
    def table(self) -> pd.DataFrame:
        """A copy of the rows being predicted. New data keeps the columns that the model does not use."""
        if self._newdata is None:
            return self.frame.data.copy()
        newdata = self._newdata if isinstance(self._newdata, pd.DataFrame) else self.frame.table.to_pandas()
        return newdata.reset_index(drop=True)

    def prepare_expr(self, expr: Expr) -> None:
        """Generate the replacement values that `expr` depends on, and reject parameters tied to the training rows."""
        for node in reversed(self._find_required_nodes(expr)):
            # An earlier replacement may have removed `node` from the expression.
            if node in self._pending_generators and node in self._find_required_nodes(expr):
                self._replacements |= {
                    expand_definitions(key): value for key, value in self._pending_generators.pop(node)().items()
                }
                self._full_evaluator = None
        for node in (node for node in self._find_required_nodes(expr) if node not in self._replacements):
            if isinstance(node, StdNormalDraw):
                self._replacements[node] = self.rng.standard_normal((self.ndraws, self.row_count))
                self._full_evaluator = None
            elif isinstance(node, Parameter) and self._newdata is not None and self._row_dimensions & set(node.shape):
                raise FrmstanError(f"{node} is defined only for the training rows, so it has no value for new data.")

    def keep_imputed_values(self, changed_columns: Container[str]) -> None:
        """Reuse the posterior draws of each `mi()` response that does not read one of `changed_columns`.

        The new data must be the training rows with only `changed_columns` modified.
        """
        for submodel in self.model.submodels.values():
            if submodel.imputed_response and not any(
                name in changed_columns for name in find_variable_names(submodel.formula.response)
            ):
                node = expand_definitions(submodel.imputed_response.complete_values)
                if self._pending_generators.pop(node, None):
                    self._replacements[node] = self.draws.create_evaluator(self._draw_selection)(node)

    def has_replacement(self, node: Expr) -> bool:
        return node in self._replacements

    def evaluate_full(self, node: Expr) -> Array:
        """Return the value of `node` for all selected draws and rows."""
        if self._full_evaluator is None:
            self._full_evaluator = self.draws.create_evaluator(
                self._draw_selection, self._get_cached_data, self._replacements
            )
        return self._full_evaluator(node)

    def get_data_values(self, data: Data) -> Array:
        """Return the values of the node `data`, such as the response, in the rows being predicted."""
        return self._get_cached_data(data)

    def _find_required_nodes(self, expr: Expr) -> list[Expr]:
        """Return the nodes of `expr`, without descending into those that have a replacement."""
        return walk_nodes([expr], lambda node: node not in self._replacements)

    def _encode_data(self, data: Data) -> Array:
        """Compute the values of the node `data` from the rows being predicted."""
        if self._newdata is None:
            return data.value
        if data in self._row_dimensions:
            return np.asarray(self.row_count)
        if data.encode is None and self._row_dimensions & set(data.shape):
            raise FrmstanError(f"{data} is defined only for the training rows, so it has no value for new data.")
        return data.value if data.encode is None else data.encode(self.frame)

    def _make_new_data_generators(self) -> dict[Expr, Callable[[], Mapping[Expr, Array]]]:
        """Map each node that new data may change to a function that generates its replacement values.

        The functions use separate random streams, so one seed gives every method the same effects for new levels.
        """
        ir = self.model.ir
        blocks = list(dict.fromkeys(term.block for term in get_group_effect_terms(ir)))
        generators: dict[Expr, Callable[[], Mapping[Expr, Array]]] = {}
        for stream, group in enumerate(dict.fromkeys(block.group for block in blocks)):
            group_blocks = [block for block in blocks if block.group == group]
            extend_effects = cache(partial(self._extend_group_effects, group_blocks, stream))
            generators |= {expand_definitions(block.effects): extend_effects for block in group_blocks}
        latent_terms = [term for term in get_predictor_terms(ir) if isinstance(term, HasRowLatents)]
        for stream, term in enumerate(latent_terms, len(blocks)):
            generators[expand_definitions(term.expr)] = partial(self._predict_latents, term, stream)
        for stream, submodel in enumerate(self.model.submodels.values(), len(blocks) + len(latent_terms)):
            if submodel.imputed_response is not None:
                generators[expand_definitions(submodel.imputed_response.complete_values)] = partial(
                    self._impute_missing_values, submodel, stream
                )
            if isinstance(distribution := submodel.response.distribution, CorrelatedDistribution):
                for node, forecast in distribution.forecast_functions.items():
                    generators[expand_definitions(node)] = partial(self._compute_forecast, node, forecast, stream)
        return generators

    def _make_new_data_context(self, stream: int) -> NewDataContext:
        """Return the argument of the prediction hooks, with a generator at the start of random stream `stream`."""
        rng = np.random.default_rng([self._entropy, stream])
        training_evaluator = self.draws.create_evaluator(self._draw_selection)
        return NewDataContext(
            self.frame, training_evaluator, self.ndraws, rng, self._evaluate_expression, self.uses_fitted_rows
        )

    def _evaluate_expression(self, expr: Expr) -> Array:
        """Prepare `expr`, and return its value for all selected draws and rows."""
        self.prepare_expr(expand_definitions(expr))
        return self.evaluate_full(expand_definitions(expr))

    def _compute_forecast(
        self, node: Expr, forecast: Callable[[NewDataContext], Array | None], stream: int
    ) -> Mapping[Expr, Array]:
        """Return the replacement for `node` that `forecast` gives, if any."""
        values = forecast(self._make_new_data_context(stream))
        return {} if values is None else {node: values}

    def _predict_latents(self, term: HasRowLatents, stream: int) -> Mapping[Expr, Array]:
        """Return the latent values of `term` in the new rows, and record whether they were simulated."""
        new_data_context = self._make_new_data_context(stream)
        initial_state = new_data_context.rng.bit_generator.state
        replacements = term.predict_latents(new_data_context)
        self.has_simulated_latents |= new_data_context.rng.bit_generator.state != initial_state
        if replacements and isinstance(term, HasPlotSpec):
            self.simulated_term_columns |= {name for effect in term.plot_spec.effect_columns for name in effect}
        return replacements

    def _impute_missing_values(self, submodel: Submodel, stream: int) -> Mapping[Expr, Array]:
        """Return the `mi()` response of `submodel` in the new rows, with missing values simulated from `submodel`."""
        new_data_context, response_context = self._make_new_data_context(stream), self._copy_for_submodel(submodel)

        def simulate_response() -> Array:
            return response_context.evaluator.compute_array(
                lambda chunk: response_context.response.distribution.draw(chunk.evaluate, new_data_context.rng)
            )

        imputed_response = submodel.imputed_response
        assert imputed_response is not None
        values = imputed_response.draw_at_new_rows(new_data_context, simulate_response)
        return {imputed_response.complete_values: values}

    def _extend_group_effects(self, blocks: list[GroupBlock], stream: int) -> Mapping[Expr, Array]:
        """Return the effects of `blocks`, which share a grouping factor, extended to the new levels.

        With "gaussian", the blocks draw consecutively from `stream`, so they are independent. With the resampling
        methods, each block restarts `stream`, so all of them copy their effects from the same training level.
        """
        blocks = [block for block in blocks if block.get_grouping(self.frame).new_levels]
        if blocks:
            if not self._allows_new_levels:
                raise_new_levels_error(blocks[0], self.frame)
            self.draws.edit.validate_result(NEW_LEVELS)
        shared_context = self._make_new_data_context(stream) if self._new_level_method == "gaussian" else None
        return {
            block.effects: append_new_level_effects(
                block, shared_context or self._make_new_data_context(stream), self._new_level_method
            )
            for block in blocks
        }

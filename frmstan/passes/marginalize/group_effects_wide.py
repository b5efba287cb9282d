"""Integrates a block with many coefficients out of a normal likelihood. Levels with equal `Z' Z` share a factorization.

With about one row per effect, as in `ar1(0 + times | g)`, the residual sd and the effects form a funnel that no
centering removes. The marginal density is the joint density at the conditional mode times the conditional's Jacobian
determinant. The notation is that of `conditional_normal`, and a "design" is a distinct value of a level's `Z' Z`.
"""

from functools import cached_property
from typing import Any

import numpy as np

from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.expr import Array, Data, Expr, Function, Size, StdNormalDraw, get_dim_size, let, sum_exprs
from frmstan.ir.functions.arrays import column, matmul, sum_elements
from frmstan.ir.functions.correlations import to_matrix
from frmstan.ir.functions.elementwise import square
from frmstan.ir.model import Density
from frmstan.ir.traversal import substitute
from frmstan.passes.analysis.gaussian_likelihood import SUFFICIENT_STATISTICS_SECTION, GaussianLikelihood
from frmstan.passes.analysis.linear_structure import GroupBlockSet, stack_columns
from frmstan.passes.analysis.standardization import apply_scale, build_scale_log_jacobian
from frmstan.passes.plan import Plan
from frmstan.passes.scopes import MODE_METHOD, make_draw_scope, make_marginal_scope

_MAX_DESIGNS = 32
# The funnel justifies more factorizations if there are at most `_FUNNEL_ROWS_PER_EFFECT` rows per effect.
_MAX_DESIGNS_WITH_FUNNEL = 400
_FUNNEL_ROWS_PER_EFFECT = 1.5


def _evaluate_conditional(
    scores: Array, z: Array, relative_scale: Array, gram_factors: Array, levels: Array, counts: Array
) -> Array:
    """Return each level's `u = C'^-1 (C^-1 scores + z)`, with `log det C` in an extra column.

    This mirrors the Stan function `conditional_group_effects`. Every argument has a leading axis of draws.
    `relative_scale` is `S / sigma`. The last three arguments are described in `_make_design_data`.
    """
    size = scores.shape[2]
    result = np.empty((max(len(scores), len(z), len(relative_scale)), scores.shape[1], size + 1))
    levels_by_design = np.split(levels[0], np.cumsum(counts[0] + 1))
    for indices, gram_factor in zip(levels_by_design, gram_factors.reshape(-1, size, size), strict=False):
        loadings = gram_factor @ relative_scale
        inverse = np.linalg.inv(np.linalg.cholesky(np.eye(size) + loadings.swapaxes(1, 2) @ loadings))
        result[:, indices, :-1] = (scores[:, indices] @ inverse.swapaxes(1, 2) + z[:, indices]) @ inverse
        result[:, indices, -1] = -np.log(np.diagonal(inverse, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    return result


def _evaluate_csr_product(
    row_count: Array, _column_count: Array, values: Array, column_indices: Array, row_starts: Array, vector: Array
) -> Array:
    """Multiply each draw of `vector` by a matrix in compressed sparse row form, as `csr_matrix_times_vector` does."""
    from scipy.sparse import csr_array

    matrix = csr_array((values[0], column_indices[0], row_starts[0]), (row_count[0], vector.shape[1]))
    return np.asarray(flatten_draws(vector) @ matrix.T)


_transform_conditional = Function(
    "conditional_group_effects",
    6,
    _evaluate_conditional,
    shape=lambda scores, *_: (scores.shape[0], get_dim_size(scores.shape[1]) + 1),
)
_csr_matrix_times_vector = Function(
    "csr_matrix_times_vector", 6, _evaluate_csr_product, shape=lambda row_count, *_: (row_count,)
)
_take_first_columns = Function(
    "first_columns",
    2,
    lambda matrix, count: matrix[:, :, : count[0]],
    shape=lambda matrix, count: (matrix.shape[0], count.value),
    stan_template="{0}[:, :{1}]",
)


class WideBlockMarginalizer:
    """The marginalization of a `block_set` that has too many coefficients to unroll, under `likelihood`."""

    def __init__(self, likelihood: GaussianLikelihood, block_set: GroupBlockSet) -> None:
        self._likelihood, self._block_set = likelihood, block_set
        self._row_count, self._coefficient_count = get_dim_size(likelihood.row_dim), len(block_set.coefficients)

    @property
    def is_profitable(self) -> bool:
        """Whether there is one block, a scalar `sigma`, and few enough designs to factorize in every gradient."""
        if self._likelihood.sigma.shape or len(self._block_set.blocks) > 1:
            return False
        has_funnel = self._row_count <= _FUNNEL_ROWS_PER_EFFECT * self._block_set.level_count * self._coefficient_count
        return len(self._designs[0]) <= (_MAX_DESIGNS_WITH_FUNNEL if has_funnel else _MAX_DESIGNS)

    def marginalize_block(self, plan: Plan) -> Plan:
        """Return `plan` with the block's effects integrated out."""
        likelihood, block_set, sigma = self._likelihood, self._block_set, self._likelihood.sigma
        (block,), name, size = block_set.blocks, block_set.name, self._coefficient_count
        shape, scale, section = block.effects.shape, block.scale, likelihood.density.section
        residual = let("residual", likelihood.build_residual(block_set), f"excluding the effects of {block_set.label}")
        scores = let(f"scores_{name}", matmul(self._multiply_transposed_design(residual), scale / square(sigma)))
        precision_args = (scale / sigma, *self._make_design_data())

        zero_values = np.zeros((block_set.level_count, size))
        zeros = Data(
            f"zeros_{name}",
            zero_values,
            shape=shape,
            comment="0 for each effect",
            section=SUFFICIENT_STATISTICS_SECTION,
        )
        result_at_mode = let(f"u_mode_{name}", _transform_conditional(scores, zeros, *precision_args))
        u_mode = _take_first_columns(result_at_mode, size)
        conditional_log_jacobian = -sum_elements(column(result_at_mode, size))
        mode = let(f"mode_{name}", apply_scale(block, u_mode))
        terms = (substitute(term.expr, {block.effects: mode}) for term in block_set.get_terms(likelihood.predictor))
        fitted = let(f"fitted_{name}", sum_exprs(terms))

        z = StdNormalDraw(f"noise_{name}", shape=shape)
        u = _take_first_columns(_transform_conditional(scores, z, *precision_args), size)
        log_jacobian = conditional_log_jacobian + build_scale_log_jacobian(block)
        plan = plan.reparameterize(
            {block.effects: apply_scale(block, u)}, {}, log_jacobian, make_draw_scope("effects", name)
        )
        return plan.replace_density(block.density).replace_density(
            likelihood.density,
            Density(
                "likelihood", normal(fitted, sigma).log_density(residual), "at the effects' conditional mode", section
            ),
            Density("likelihood", std_normal().log_density(u_mode), section=section),
            Density("likelihood", conditional_log_jacobian, "log determinant of the conditional scale", section),
            scope=make_marginal_scope(likelihood.response, block_set.label, MODE_METHOD, name),
        )

    @cached_property
    def _covariates(self) -> Array:
        """The covariates of the block, as a matrix of rows by coefficients."""
        return stack_columns(self._block_set.get_covariates(self._likelihood.predictor), self._row_count)

    @cached_property
    def _transposed_design(self) -> Any:
        """The sparse matrix `Z'`. It has one row for each effect, and the level index varies fastest."""
        from scipy.sparse import csr_array

        rows, columns = self._covariates.nonzero()
        effect_indices = columns * self._block_set.level_count + self._block_set.index.value[rows]
        shape = (self._coefficient_count * self._block_set.level_count, self._row_count)
        return csr_array((self._covariates[rows, columns], (effect_indices, rows)), shape)

    @cached_property
    def _designs(self) -> tuple[Array, Array]:
        """The distinct Gram matrices `Z' Z` of the levels, and the index of each level's matrix among them."""
        size = self._coefficient_count
        grams = (self._transposed_design @ self._covariates).reshape(size, -1, size).swapaxes(0, 1)
        index_by_bytes: dict[bytes, int] = {}
        design_index = np.array([index_by_bytes.setdefault(gram.tobytes(), len(index_by_bytes)) for gram in grams])
        return grams[np.unique(design_index, return_index=True)[1]], design_index

    def _multiply_transposed_design(self, residual: Expr) -> Expr:
        """Return `Z' residual` as a matrix of levels by coefficients."""
        matrix, name, section = self._transposed_design, self._block_set.name, SUFFICIENT_STATISTICS_SECTION
        effect_dim = Size(f"N_effects_{name}", matrix.shape[0], "levels times coefficients")
        nonzero_dim = Size(f"N_entries_{name}", matrix.nnz, "nonzero entries of the effects' design matrix")
        start_dim = Size(f"N_starts_{name}", len(matrix.indptr), "effects, plus 1")
        comment = "transposed design matrix of the effects, in CSR format"
        csr_data = (
            Data(f"entries_{name}", matrix.data, shape=(nonzero_dim,), comment=comment, section=section),
            Data(
                f"rows_{name}",
                matrix.indices,
                shape=(nonzero_dim,),
                kind="index",
                comment="row of each entry",
                section=section,
            ),
            Data(
                f"starts_{name}",
                matrix.indptr,
                shape=(start_dim,),
                kind="index",
                comment="first entry of each effect",
                section=section,
            ),
        )
        product = _csr_matrix_times_vector(effect_dim, self._likelihood.row_dim, *csr_data, residual)
        return to_matrix(product, self._block_set.level_dim, self._coefficient_count)

    def _make_design_data(self) -> tuple[Data, Data, Data]:
        """Declare each design's `R` with `R' R = Z' Z` (stacked), the levels sorted by design, and their counts."""
        (grams, design_index), name, size = self._designs, self._block_set.name, self._coefficient_count
        eigenvalues, eigenvectors = np.linalg.eigh(grams)
        factors = (np.sqrt(np.maximum(eigenvalues, 0))[:, :, None] * eigenvectors.swapaxes(1, 2)).reshape(-1, size)
        design_dim = Size(f"N_designs_{name}", len(grams), "distinct designs of the levels")
        stacked_dim = Size(f"N_qr_rows_{name}", len(factors), "designs times coefficients")
        levels = np.argsort(design_index, kind="stable")
        counts = np.bincount(design_index) - 1  # data of kind "index" are incremented by 1 when passed to Stan
        comment, section = "stacked factors R with R'R = Z'Z, one per distinct design", SUFFICIENT_STATISTICS_SECTION
        return (
            Data(f"qr_factors_{name}", factors, shape=(stacked_dim, size), comment=comment, section=section),
            Data(
                f"levels_by_design_{name}",
                levels,
                shape=(self._block_set.level_dim,),
                kind="index",
                comment="levels, sorted by design",
                section=section,
            ),
            Data(
                f"design_count_{name}",
                counts,
                shape=(design_dim,),
                kind="index",
                comment="levels of each design",
                section=section,
            ),
        )

"""The sds, correlations and covariances of each grouping factor's effects, and of the residuals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array, Expr
from frmstan.posterior.coefficients import SummaryOptions
from frmstan.posterior.formatting import NamedTables


@dataclass(frozen=True)
class _CovarianceBlockDraws:
    """The draws of one diagonal block of a covariance matrix. `cor` is None if its effects are uncorrelated."""

    names: Sequence[str]
    sd: Array
    cor: Array | None = None


def varcorr(draws: Draws, options: SummaryOptions) -> NamedTables:
    """Return the `VarCorr()` tables of `draws` for each grouping factor and the residuals, according to `options`."""
    ir = draws.model.ir
    groups = sorted({block.group for block in ir.all_blocks})
    blocks_by_group = {group: list(_iterate_group_blocks(draws, group)) for group in groups}
    sigma_labels = [label for variable in ir.variables if variable.class_ == "sigma" for label in variable.labels]
    if sigma_labels:
        blocks_by_group["residual__"] = [_build_residual_block(draws, sigma_labels)]
    if not blocks_by_group:
        raise FrmstanError(
            "The model has no covariances, because it has no group-level effects and no residual sd. Use summary() for "
            "its parameters."
        )
    return NamedTables({group: _tabulate_blocks(blocks, options) for group, blocks in blocks_by_group.items()})


def _iterate_group_blocks(draws: Draws, group: str) -> Iterator[_CovarianceBlockDraws]:
    """Yield the blocks of `group` in `draws`, from their covariance expressions so that any structure works."""
    ir = draws.model.ir
    for block in (block for block in ir.all_blocks if block.group == group):
        for suffix, covariance in block.covariances.items():
            names = [coefficient.full_label + suffix for coefficient in block.coefficients]
            yield _decompose_covariance(draws, names, covariance)


def _decompose_covariance(draws: Draws, names: Sequence[str], expr: Expr) -> _CovarianceBlockDraws:
    """Evaluate `expr`, the covariance matrix of the effects `names`, on `draws`, as sds and correlations."""
    size = len(names)
    covariance = np.broadcast_to(draws.create_evaluator()(expr).reshape(-1, size, size), (draws.ndraws, size, size))
    sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    if not np.triu(covariance, 1).any():
        return _CovarianceBlockDraws(names, sd)
    cor = covariance / (sd[:, :, None] * sd[:, None, :])
    cor[:, *np.diag_indices(size)] = 1
    return _CovarianceBlockDraws(names, sd, cor)


def _build_residual_block(draws: Draws, sigma_labels: Sequence[str]) -> _CovarianceBlockDraws:
    """Return the residual sds `sigma_labels` in `draws`, with any residual correlations between the responses."""
    columns, names = draws.variable_columns, [label.removeprefix("sigma_") for label in sigma_labels]
    cor, is_correlated = np.tile(np.eye(len(names)), (draws.ndraws, 1, 1)), False
    for i, j in combinations(range(len(names)), 2):
        if (label := f"rescor__{names[i]}__{names[j]}") in columns.index_by_label:
            cor[:, i, j] = cor[:, j, i] = columns.take(columns.find_indices(label))[:, 0]
            is_correlated = True
    sd = columns.take(columns.find_indices(sigma_labels))
    return _CovarianceBlockDraws(names, sd, cor if is_correlated else None)


def _tabulate_blocks(blocks: Sequence[_CovarianceBlockDraws], options: SummaryOptions) -> NamedTables:
    """Return the "sd" table of `blocks` according to `options`, and "cor" and "cov" if any block has correlations."""
    names, sd = [name for block in blocks for name in block.names], np.hstack([block.sd for block in blocks])
    tables = NamedTables(sd=options.summarize_draws(sd, names) if options.summary else sd)
    if any(block.cor is not None for block in blocks):
        cor, offset = np.tile(np.eye(len(names)), (len(sd), 1, 1)), 0
        for block in blocks:
            block_slice = slice(offset, offset := offset + len(block.names))
            if block.cor is not None:
                cor[:, block_slice, block_slice] = block.cor
        for key, matrices in (("cor", cor), ("cov", cor * sd[:, :, None] * sd[:, None, :])):
            tables[key] = options.summarize_grid(
                dict(zip(names, np.moveaxis(matrices, 2, 0), strict=True)), pd.Index(names)
            )
    return tables

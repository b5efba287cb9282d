"""Initial values from partitions of the rows among a mixture's components."""

import numpy as np
import pandas as pd

import frmstan as fs
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import get_concrete_shape
from frmstan.sampling.modes.risks import InitialPointSource
from frmstan.sampling.modes.sources import InitialValueGenerator


def test_splits_with_different_families_fit_each_mean_on_its_own_scale():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(200, 10, 50), rng.lognormal(7, 0.2, 50)]
    ir = fs.Model("y ~ 1", pd.DataFrame({"y": y}), "mixture(gaussian, lognormal)").ir
    estimate = {
        parameter: parameter.constraint.constrain(
            np.zeros((1, parameter.constraint.get_unconstrained_size(shape))), shape
        )
        for parameter, shape in zip(ir.parameters, map(get_concrete_shape, ir.parameters), strict=True)
    }
    evaluate = Evaluator(InitialValueGenerator(ir, estimate, rng).generate(InitialPointSource.RANDOM_SPLIT, 8, 2))
    mean, log_mean = (evaluate(ir.responses[0].predictors[name].symbol) for name in ("mu1", "mu2"))
    for values in (mean, np.exp(log_mean)):
        assert ((y.min() <= values) & (values <= y.max())).all()

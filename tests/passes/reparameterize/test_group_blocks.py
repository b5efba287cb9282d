"""The choice of parameterization for group effects."""

import numpy as np
import pandas as pd

import frmstan as fs


def simulate_count_pairs(sd, group_count=2000):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(group_count), 2)
    return pd.DataFrame({"g": g, "y": rng.poisson(np.exp(sd * rng.normal(size=group_count)[g]))})


def test_group_block_is_partly_centered_only_if_groups_are_informative():
    assert fs.Model("y ~ (1 | g)", simulate_count_pairs(0), "poisson").choices["(1 | g)"] == "non-centred"
    assert fs.Model("y ~ (1 | g)", simulate_count_pairs(1), "poisson").choices["(1 | g)"] == "partly centred"

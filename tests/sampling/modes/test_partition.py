"""The partition of the parameter space into one region per mode."""

import numpy as np

from frmstan.sampling.modes.partition import ModePartition


def test_partition_with_nested_and_distant_modes_assigns_draws_to_their_mode():
    rng = np.random.default_rng(0)
    samples = [rng.normal(mean, sd, (500, 2)) for mean, sd in [([0, 0], [5, 0.1]), ([0, 2], [0.01, 0.1]), ([60, 0], 1)]]
    partition = ModePartition(samples)
    for region, sample in enumerate(samples):
        assert partition.is_in_region(region, sample).all()
    assert partition.assign_regions(np.array([[np.nan, 0]])) == -1

"""Posteriors with synthetic draws, seeded by the variables' labels, so that tests need not store or sample them."""

import re
import zlib

import numpy as np
import pandas as pd

CHAIN_COUNT, DRAWS_PER_CHAIN = 3, 101
_POSITIVE_CLASSES = ("sd", "sds", "sigma", "shape", "phi", "nu")


def _simulate_column(label, chains=CHAIN_COUNT, length=DRAWS_PER_CHAIN):
    """Return `chains` AR(1) series of `length` draws, concatenated, within the bounds of the variable `label`."""
    rng = np.random.RandomState(zlib.crc32(label.encode()))  # its stream is stable across NumPy versions
    noise = rng.standard_normal((chains, length))
    autocorrelation, center = rng.uniform(-0.3, 0.7), rng.uniform(-1, 1)
    for step in range(1, length):
        noise[:, step] += autocorrelation * noise[:, step - 1]
    unconstrained = center + 0.4 * noise.ravel()
    if label.startswith("prior_"):
        unconstrained = 1.5 * (unconstrained - center)
    if threshold := re.fullmatch(r"b_Intercept\[(\d)\]", label):
        unconstrained = np.tanh(unconstrained) + 2 * int(threshold[1]) - 4
    class_ = label.removeprefix("prior_").partition("_")[0]
    if class_ in _POSITIVE_CLASSES:
        return np.exp(unconstrained) + (class_ == "nu")
    if class_ in ("cor", "rescor"):
        return 0.4 * np.tanh(unconstrained)
    return 1 / (1 + np.exp(-unconstrained)) if class_ in ("zi", "hu") else unconstrained


def make_synthetic_draws(model, chains=CHAIN_COUNT, length=DRAWS_PER_CHAIN):
    """Return a table of draws of the variables of `model`, and of its priors if it samples them."""
    labels = [label for variable in model.ir.variables if variable.class_ != "Intercept" for label in variable.labels]
    if model.specification.sample_prior == "yes":
        labels += [f"prior_{statement.name}" for statement in model.ir.priors]
    index = pd.MultiIndex.from_product([range(chains), range(length)], names=["chain", "draw"])
    return pd.DataFrame({label: _simulate_column(label, chains, length) for label in labels}, index)


def make_synthetic_posterior(model, chains=CHAIN_COUNT, length=DRAWS_PER_CHAIN):
    return model.from_draws(make_synthetic_draws(model, chains, length), "own")


def make_pathological_chains(chains, length):
    """Return an array of shape (8, `chains`, `length`), with one convergence scenario per variable."""
    rng = np.random.RandomState(length)
    noise = rng.standard_normal((7, chains, length))
    return np.stack(
        [
            noise[0],  # independent draws
            noise[1].cumsum(axis=1),  # random walk
            noise[2] + np.arange(chains)[:, None],  # unequal means
            noise[3] * (1 + 3 * np.arange(chains)[:, None]),  # unequal variances
            rng.standard_cauchy((chains, length)),  # heavy tails
            np.round(2 * noise[4]) + 0.25 * (noise[5] > 2),  # ties
            np.repeat(noise[6], 3, axis=1)[:, :length],  # repeated draws, as after Metropolis rejections
            np.diff(noise[0], prepend=0),  # negative autocorrelation
        ]
    )

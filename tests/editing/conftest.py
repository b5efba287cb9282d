"""Small models whose programs the tests edit."""

import numpy as np
import pandas as pd
import pytest

import frmstan as fs


@pytest.fixture(scope="session")
def grouped_data():
    rng = np.random.default_rng(1)
    x, g = rng.normal(3, 1, 60), np.repeat(np.arange(10), 6)
    y = 5 + 2 * x + rng.normal(0, 2, 10)[g] + rng.normal(0, 1.5, 60)
    return pd.DataFrame({"y": y, "x": x, "g": g, "z": rng.normal(size=60), "count": rng.poisson(np.exp(y / 6))})


@pytest.fixture(scope="session")
def linear(grouped_data):
    return fs.Model("y ~ x", grouped_data, prior="prior(normal(0, 10), class = b)", sample_prior="yes", rewrite=False)


@pytest.fixture(scope="session")
def marginalized(grouped_data):
    """A model whose program integrates out its random effects."""
    return fs.Model("y ~ x + (1 | g)", grouped_data, prior="prior(normal(0, 10), class = b)")


@pytest.fixture(scope="session")
def sample_code(tmp_path_factory):
    """A function that samples an edited program briefly."""

    def sample(model, code, **arguments):
        path = tmp_path_factory.mktemp("program") / "edited.stan"
        path.write_text(code, encoding="utf-8")
        defaults = {"chains": 2, "draws": 100, "warmup": 100, "seed": 1, "cores": 1, "progress": False}
        return model.sample(stan_file=path, **defaults | arguments)

    return sample

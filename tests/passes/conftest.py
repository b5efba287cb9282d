import numpy as np
import pandas as pd
import pytest


def _simulate_data(seed, row_count=90, group_count=7):
    """Return unbalanced groups (one is a singleton), a nested and a crossed factor, and a response per family."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(group_count - 1, 3))
    g = np.append(rng.choice(group_count - 1, row_count - 1, p=probabilities), group_count - 1)
    data = pd.DataFrame(
        {"g": g, "h": rng.integers(4, size=row_count), "nested": 3 * g + rng.integers(3, size=row_count)}
    )
    data["x"], data["z"] = rng.normal(size=(2, row_count))
    data["f"], data["k"] = rng.choice(list("abc"), row_count), rng.integers(2, size=row_count)
    data["w"] = rng.normal(size=group_count)[g]  # constant within a group
    data["collinear"] = 2 * data.x - data.z
    data["many_levels"] = [f"w{level:02}" for level in rng.permutation(row_count) % 15]
    eta = 0.5 + 0.4 * data.x + rng.normal(size=group_count)[g] + 0.5 * rng.normal(size=4)[data.h]
    data["y"] = eta + rng.normal(size=row_count) * 0.7
    data["shifted"] = data.y + 1e7
    data["positive"] = np.exp(data.y / 2)
    data["proportion"] = 1 / (1 + np.exp(-data.y / 2))
    data["count"] = rng.poisson(np.exp(eta)) * (rng.random(row_count) < 0.8)
    data["positive_count"] = data["count"] + 1
    data["n"] = rng.integers(1, 9, row_count)
    data["successes"] = rng.binomial(data.n, 1 / (1 + np.exp(-eta)))
    data["binary"] = (data.y > 0.5).astype(int)
    data["rating"] = np.digitize(data.y, np.quantile(data.y, [0.2, 0.5, 0.8])) + 1
    data["censoring"] = np.select([data.z > 1, data.z < -1], ["right", "left"], "none")
    # No underscores, which would be removed from the names of these responses.
    data["ymissing"], data["xmissing"] = data.y.mask(data.index % 6 == 0), data.x.mask(data.index % 4 == 0)
    return data


@pytest.fixture(scope="session")
def simulate_data():
    return _simulate_data

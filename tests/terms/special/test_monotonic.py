"""`mo()` and its simplex parameters, against their definitions in NumPy and Stan."""

import numpy as np
import pytest
from support.term_data import build_term_model, get_scalar_draws, get_vector_draws, make_random_draws, make_term_data

from frmstan.engines.stanli.engine import load_stanli_model
from frmstan.ir.constraints.simplex import Simplex


def compute_monotonic_transform(draws, name, categories):
    """Return the cumulative sum of the simplex `name` at the zero-based `categories`, times the simplex's size."""
    simplex = get_vector_draws(draws, name)
    return simplex.shape[1] * np.pad(simplex.cumsum(axis=1), ((0, 0), (1, 0)))[:, np.asarray(categories)]


def test_mo_with_interactions_id_and_varying_coefficient_matches_definition():
    data = make_term_data().assign(many=np.arange(48) % 30, two=np.arange(48) % 2)
    model = build_term_model("mo(o, id = 'a') * x + mo(k):mo(o) + mo(many) + mo(two) + (0 + mo(o, id = 'a') | g)", data)
    draws, o, x = make_random_draws(model), data.o.cat.codes, data.x.to_numpy()
    o_slope = (
        get_scalar_draws(draws, "bsp_mooidEQa")
        + get_vector_draws(draws, "r_g")[:, data.g]
        + get_scalar_draws(draws, "bsp_mooidEQa:x") * x
    )
    expected = (
        get_scalar_draws(draws, "b_Intercept")
        + get_scalar_draws(draws, "b_x") * x
        + o_slope * compute_monotonic_transform(draws, "simo_mooidEQa1", o)
        + get_scalar_draws(draws, "bsp_mok:moo")
        * compute_monotonic_transform(draws, "simo_mok:moo1", data.k - 2)
        * compute_monotonic_transform(draws, "simo_mok:moo2", o)
        + get_scalar_draws(draws, "bsp_momany") * compute_monotonic_transform(draws, "simo_momany1", data.many)
        + get_scalar_draws(draws, "bsp_motwo") * data.two.to_numpy()
    )
    np.testing.assert_allclose(model.from_draws(draws).posterior_epred(), expected)
    shared_simplex = get_vector_draws(draws, "simo_mooidEQa1")
    np.testing.assert_array_equal(get_vector_draws(draws, "simo_mooidEQa:x1"), shared_simplex)


@pytest.mark.parametrize("size", [2, 5])
def test_simplex_transform_and_log_jacobian_match_stan(size):
    code = f"parameters {{ simplex[{size}] p; }} model {{ target += dot_product(linspaced_vector({size}, 1, 3), p); }}"
    points = np.random.default_rng(size).normal(size=(4, size - 1))
    simplex = Simplex().constrain(points, (size,))
    expected = simplex @ np.linspace(1, 3, size) + Simplex().compute_log_jacobian(simplex)
    np.testing.assert_allclose([load_stanli_model(code, {}).log_prob_grad(point)[0] for point in points], expected)
    np.testing.assert_allclose(Simplex().unconstrain(simplex), points)

"""`me()`, against its definition in NumPy and SciPy."""

import numpy as np
import pandas as pd
from scipy import stats
from support.term_data import (
    build_term_model,
    compute_log_density,
    get_scalar_draws,
    get_vector_draws,
    make_random_draws,
    make_random_parameters,
    make_term_data,
    tabulate_parameters,
)


def test_me_latent_density_is_multivariate_normal_with_measurement_errors():
    data = make_term_data(7)
    model = build_term_model("me(x, sx) + me(z, 0.5) + me(w, sx)", data)
    parameters, names = make_random_parameters(model, 1), ["mex", "mez", "mew"]
    draw = tabulate_parameters(model, parameters)
    latent_values = np.column_stack([get_vector_draws(draw, f"Xme_{name}")[0] for name in names])
    sds, correlations = draw[[f"sdme_{name}" for name in names]].to_numpy()[0], np.eye(3)
    for i, j in ((0, 1), (0, 2), (1, 2)):
        correlations[i, j] = correlations[j, i] = draw[f"corme__{names[i]}__{names[j]}"].item()
    means = draw[[f"meanme_{name}" for name in names]].to_numpy()[0]
    error_sds = np.column_stack([data.sx, np.full(7, 0.5), data.sx])
    expected = stats.multivariate_normal(means, correlations * np.outer(sds, sds)).logpdf(latent_values).sum()
    expected += stats.norm(latent_values, error_sds).logpdf(data[["x", "z", "w"]]).sum()
    # The map from the standardized values is linear and triangular, so a unit step gives its diagonal.
    for index, z in enumerate(parameter for parameter in parameters if parameter.name.startswith("zme")):
        shifted_draw = tabulate_parameters(model, parameters | {z: parameters[z] + 1})
        expected += np.log(get_vector_draws(shifted_draw, f"Xme_{names[index]}")[0] - latent_values[:, index]).sum()
    np.testing.assert_allclose(compute_log_density(model, parameters, "latent"), expected)


def test_me_inside_function_or_with_groups_matches_definition():
    data = make_term_data()
    model = build_term_model("I(me(x, sx)^2):z + me(k, 0.3, gr = k)", data)
    draws = make_random_draws(model)
    expected = (
        get_scalar_draws(draws, "b_Intercept")
        + get_scalar_draws(draws, "bsp_ImexsxE2:z") * get_vector_draws(draws, "Xme_mex") ** 2 * data.z.to_numpy()
        + get_scalar_draws(draws, "bsp_mek0.3grEQk") * draws[[f"Xme_mek[{k}]" for k in data.k]].to_numpy()
    )
    np.testing.assert_allclose(model.from_draws(draws).posterior_epred(), expected)


def test_me_newdata_latent_values_are_drawn_once_around_measurements():
    model = build_term_model("0 + me(x, sx) + me(x, sx):z")
    draws = make_random_draws(model, 4000).assign(**{"bsp_mexsx": 1.0, "bsp_mexsx:z": -1.0})
    newdata = pd.DataFrame({"x": [3.0, 3.0, 2.0], "sx": [0.5, 0.5, 0], "z": [0, 1, 0]})
    predictions = model.from_draws(draws).posterior_epred(newdata, seed=1)
    assert stats.kstest(predictions[:, 0], stats.norm(3, 0.5).cdf).pvalue > 0.001
    np.testing.assert_allclose(predictions[:, 1:], [[0, 2]] * 4000, atol=1e-12)

"""The horseshoe and R2D2 priors, against their definitions."""

import numpy as np
import pytest
from scipy import stats
from support.term_data import build_term_model, compute_log_density, make_random_parameters, tabulate_parameters


def evaluate_at_random_point(rhs, prior, family=None):
    """Return the reported variables, the sampled parameters, and the prior and latent log densities at one point."""
    model = build_term_model(rhs, family=family, prior=f"flat + {prior}")
    parameters = make_random_parameters(model, 1)
    values_by_name = {parameter.name: value[0] for parameter, value in parameters.items()}
    densities = (compute_log_density(model, parameters, role)[0] for role in ("prior", "latent"))
    return tabulate_parameters(model, parameters).iloc[0], values_by_name, *densities


@pytest.mark.parametrize(
    ("rhs", "options", "get_global_scale"),
    [
        ("x + z", "scale_global = 3", lambda draw: 3 * draw.sigma),
        ("x + z", "par_ratio = 0.5, autoscale = FALSE", lambda draw: 0.5 / np.sqrt(48)),
        ("x + z; sigma ~ 1", "scale_global = 3", lambda draw: 3),
    ],
)
def test_horseshoe_matches_piironen_and_vehtari_definition(rhs, options, get_global_scale):
    prior = f"prior(horseshoe(3, df_global = 2, scale_slab = 1.5, df_slab = 5, {options}))"
    draw, parameters, lprior, latent_log_density = evaluate_at_random_point(rhs, prior)
    local_scales, slab_variance, z = (
        parameters["hs_local"],
        1.5**2 * draw.hs_slab,
        np.array([parameters["zb_x"], parameters["zb_z"]]),
    )
    scales = draw.hs_global * np.sqrt(
        slab_variance * local_scales**2 / (slab_variance + draw.hs_global**2 * local_scales**2)
    )
    np.testing.assert_allclose(draw[["sdb_x", "sdb_z", "b_x", "b_z"]], [*scales, *(scales * z)])
    global_log_density = np.log(2 * stats.t(2, 0, get_global_scale(draw)).pdf(draw.hs_global))
    assert lprior == pytest.approx(global_log_density + stats.invgamma(2.5, scale=2.5).logpdf(draw.hs_slab))
    assert latent_log_density == pytest.approx(
        np.log(2 * stats.t(3).pdf(local_scales)).sum() + stats.norm.logpdf(z).sum()
    )


def test_r2d2_across_classes_splits_one_variance_in_brms_order():
    prior = "prior(R2D2(0.2, 10, c(1, 2, 3, 4), main = TRUE), sds) + prior(R2D2(0.9))"
    draw, parameters, lprior, latent_log_density = evaluate_at_random_point("s(w, k = 4) + mo(o) + x", prior)
    variance = draw.sigma**2 * draw.R2D2_R2 / (1 - draw.R2D2_R2)
    np.testing.assert_allclose(
        draw[["sdb_x", "sdbsp_moo", "sdbs_sw_1", "sds_sw_1"]] ** 2, variance * parameters["R2D2_phi"]
    )
    assert lprior == pytest.approx(stats.beta(2, 8).logpdf(draw.R2D2_R2))
    normal_log_density = sum(
        stats.norm.logpdf(value).sum() for name, value in parameters.items() if name.startswith("z")
    )
    assert latent_log_density == pytest.approx(
        stats.dirichlet([1, 2, 3, 4]).logpdf(parameters["R2D2_phi"]) + normal_log_density
    )

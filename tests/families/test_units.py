"""Every family in any units: the working model finds the estimate, and sampling converges to it."""

from functools import partial

import numpy as np
import pytest
from families.simulated import FAMILY_NAMES, UNITS, build_simulated_model, list_predicted_dpars, list_units
from scipy import optimize

from frmstan.engines.stanli.engine import load_stanli_model
from frmstan.families.registry import find_family
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.sampling.unconstrained import constrain_points, unconstrain_parameters

CHAIN_COUNT, DRAW_COUNT = 2, 300
SLOW_FAMILIES = ("tweedie", "com_poisson", "compois", "truncated_compois", "xbeta")  # they sum a series for each row
# brms's default priors for these families have a fixed scale, or the density is not a function of y / scale.
NOT_SCALE_EQUIVARIANT = ("exgaussian", "inverse.gaussian", "tweedie", "wiener")
pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


def select_case(index, name):
    if name in SLOW_FAMILIES:
        return name, "fixed", "year"
    rng = np.random.default_rng([2027, index])
    return name, str(rng.choice(["fixed", "grouped"])), str(rng.choice(list_units(name)[1:]))


def get_slope_factor(name, units):
    """Return the factor by which `units` multiplies the slope of x, or None if there is no closed form."""
    family, scaling = find_family(name), UNITS[units]
    is_location_family = family.support.lower == -np.inf
    if scaling.response_offset:
        return 1 if is_location_family else None
    if scaling.response_scale != 1 and (family.support.is_integer or name in NOT_SCALE_EQUIVARIANT):
        return None
    return scaling.response_scale if is_location_family else 1


def compute_negative_log_density(stan_model, point):
    try:
        value, gradient = stan_model.log_prob_grad(point)
    except RuntimeError:  # Stan rejects the point
        return np.inf, np.zeros(len(point))
    return -value, -gradient


def estimate_slopes(name, structure, units="original"):
    """Estimate the slopes of x by the posterior mode, or by the working model if group effects make it degenerate."""
    model = build_simulated_model(name, structure, units, rewrite=False)
    estimates = fit_working_model(model.ir).collect_estimates()
    if structure == "fixed":
        plan, stan_model = model._program.plan, load_stanli_model(model.stancode(), model.standata())
        initial = np.nan_to_num(unconstrain_parameters(plan, estimates)[0])
        mode = optimize.minimize(partial(compute_negative_log_density, stan_model), initial, jac=True).x
        estimates = constrain_points(plan, mode[None])
    return {parameter.name: value.item() for parameter, value in estimates.items() if parameter.name.endswith("_x")}


@pytest.mark.parametrize(
    ("name", "structure", "units"), [select_case(index, name) for index, name in enumerate(FAMILY_NAMES)]
)
@pytest.mark.slow
def test_sample_in_other_units_converges_to_rescaled_slope(name, structure, units):
    model = build_simulated_model(name, structure, units)
    posterior = model.sample(chains=CHAIN_COUNT, draws=DRAW_COUNT, seed=1, cores=1, progress=False)
    if not posterior.rhat().max() < 1.1:  # short chains are enough for most families, and the defaults for all
        posterior = model.sample(seed=1, cores=1, progress=False)
        assert posterior.diagnose().converged
    draws = posterior.as_draws()
    if (factor := get_slope_factor(name, units)) is not None:
        slopes = estimate_slopes(name, structure)
        assert slopes
        for label, slope in slopes.items():
            assert draws[label].mean() == pytest.approx(factor * slope, abs=draws[label].std())


@pytest.mark.parametrize(
    "name", ["student", "exgaussian", "gen_extreme_value", "shifted_lognormal", "wiener", "zero_inflated_asym_laplace"]
)
@pytest.mark.parametrize("units", ["small", "large", "shifted"])
def test_working_model_with_distributional_group_effects_is_finite_and_moderate(name, units):
    model = build_simulated_model(name, "distributional", units, rewrite=False, reparameterize=False)
    estimates = fit_working_model(model.ir).collect_estimates()
    point = unconstrain_parameters(model._program.plan, estimates)[0]
    assert np.isfinite(np.append(*load_stanli_model(model.stancode(), model.standata()).log_prob_grad(point))).all()
    values = {parameter.name: value for parameter, value in estimates.items()}
    assert all(values[f"sd_g_{dpar}_Intercept"] < 3 for dpar in list_predicted_dpars(name))


@pytest.mark.parametrize("units", ["small", "large", "shifted"])
@pytest.mark.parametrize("name", ["gaussian", "student", "skew_normal", "gen_extreme_value"])
def test_working_model_of_location_family_is_scale_equivariant(name, units):
    original, rescaled = (estimate_slopes(name, "grouped", unit_name)["b_x"] for unit_name in ("original", units))
    assert rescaled / UNITS[units].response_scale == pytest.approx(original, abs=0.03)

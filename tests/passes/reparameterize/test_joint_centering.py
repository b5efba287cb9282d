"""Joint centering preserves the posterior, and removes the dependence between an intercept and mean effects."""

import numpy as np
import pytest
from support.densities import (
    assert_log_jacobian_matches,
    assert_same_density,
    assert_transform_round_trip,
    get_plan,
)

import frmstan as fs
from frmstan.engines import SamplerOptions
from frmstan.engines.stanli.engine import InProcessModel, load_stanli_model
from frmstan.sampling.adaptation.initial_values import estimate_initial_point
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.modes.initial_points import InitialPointGenerator
from frmstan.sampling.recovery import recover_parameters
from frmstan.sampling.unconstrained import get_parameter_slices

JOINT, G_TERM, H_TERM = "jointly centred", "(1 | g)", "(1 | h)"
# Each case has a formula, a family and choices.
CASES = {
    "whitened coefficients": ("count ~ x + w + (1 | g) + (1 | h)", "poisson", {G_TERM: JOINT, H_TERM: JOINT}),
    "slopes before nested effects": (
        "binary ~ x + (x | g) + (1 | nested)",
        "bernoulli",
        {"(1 + x | g)": JOINT, "(1 | nested)": "partly centred"},
    ),
    "before marginalized effects": ("y ~ x + z + (1 | g) + (1 | h)", "gaussian", {H_TERM: JOINT}),
    "thresholds and discrimination": (
        "rating ~ x + (1 | p | h) + (1 | g); disc ~ (1 | p | h)",
        "cumulative",
        {"(1 + disc_Intercept | h)": JOINT, G_TERM: "partly centred"},
    ),
    "ndt": ("positive ~ x + (1 | h) + (1 | g)", "shifted_lognormal", {H_TERM: JOINT, G_TERM: "partly centred"}),
    "unordered thresholds": ("rating ~ x + z + w + (1 | h) + (1 | nested)", "acat", {H_TERM: JOINT}),
    "smooth": ("count ~ z + s(x, k = 5) + (1 | h)", "poisson", {H_TERM: JOINT}),
    "missing values": (
        "bf(y ~ z + w + mi(xmissing) + (1 | h)) + bf(xmissing | mi() ~ z + (1 | h)) + set_rescor(FALSE)",
        "gaussian",
        {},
    ),
    "no coefficients": ("count ~ 0 + (1 | h)", "poisson", {H_TERM: JOINT}),
}


@pytest.mark.parametrize("case_name", CASES)
def test_joint_centering_preserves_density_and_inverts(case_name, simulate_data):
    formula, family, choices = CASES[case_name]
    model = fs.Model(formula, simulate_data(1), family, rewrite=choices or True)
    assert JOINT in model.choices.values()
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


@pytest.mark.parametrize("log_sd", [-5, 0, 2])
def test_joint_centering_of_crossed_factors_gives_unit_curvature_at_any_sd(log_sd):
    rng = np.random.default_rng(1)
    g, h = rng.integers(6, size=2000), rng.integers(5, size=2000)
    data = {"g": g, "h": h, "count": rng.poisson(np.exp(2 + 0.02 * g - 0.02 * h))}
    prior = "prior(normal(0, 100), class = Intercept)"
    model = fs.Model("count ~ (1 | g) + (1 | h)", data, "poisson", prior, rewrite={"softplus sds": False})
    assert model.choices[G_TERM] == model.choices[H_TERM] == JOINT
    plan, loaded = get_plan(model), load_stanli_model(model.stancode(), model.standata())
    slices = {parameter.name[:2]: [] for parameter in plan.parameters}
    for parameter, segment in get_parameter_slices(plan).items():
        slices[parameter.name[:2]] += range(segment.start, segment.stop)
    point = estimate_initial_point(plan)[0]
    point[slices["sd"]], point[slices["z_"]] = log_sd, 0
    gradients = np.array([loaded.log_prob_grad(point + step)[1] for step in 1e-4 * np.eye(len(point))])
    precision = (loaded.log_prob_grad(point)[1] - gradients) / 1e-4
    np.testing.assert_allclose(np.linalg.eigvalsh(precision[np.ix_(slices["z_"], slices["z_"])]), 1, atol=0.2)


def test_mode_search_with_joint_centering_keeps_initial_coefficients(simulate_data):
    model = fs.Model("count ~ x + z + (1 | h)", simulate_data(1), "poisson", rewrite={H_TERM: JOINT})
    plan, in_process_model = get_plan(model), InProcessModel(model.stancode(), model.standata(), 1)
    generator = InitialPointGenerator(PilotRunner(model._program, in_process_model, SamplerOptions(seed=1)))
    values = {parameter: np.array([0.3]) for parameter in plan.model.parameters if not parameter.shape}
    recovered = recover_parameters(plan, generator._convert_values(values, 1))
    np.testing.assert_allclose([recovered[parameter] for parameter in values], 0.3)


def test_joint_centering_after_other_form_raises(simulate_data):
    with pytest.raises(fs.FrmstanError, match="allows only"):
        fs.Model("count ~ (1 | g) + (1 | h)", simulate_data(1), "poisson", rewrite={G_TERM: JOINT, H_TERM: "centred"})

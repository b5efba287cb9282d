"""The screening of candidate points by the optimizer."""

import numpy as np
import pytest

import frmstan as fs
from frmstan.engines import SamplerOptions
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.modes import optima, search
from frmstan.sampling.modes.initial_points import InitialPointGenerator
from frmstan.sampling.recovery import recover_parameters


def make_runner(model):
    in_process_model = InProcessModel(model.stancode(), model.standata(), 1)
    return PilotRunner(model._program, in_process_model, SamplerOptions(seed=1, cores=1, progress=False))


def run_search(model, monkeypatch):
    """Return the mode search of `model`, and the number of its optimizer runs."""
    runner = make_runner(model)
    find_mode, calls = runner.in_process_model.find_mode, []
    monkeypatch.setattr(runner.in_process_model, "find_mode", lambda *inputs: calls.append(1) or find_mode(*inputs))
    return search.ModeSearch(runner), len(calls)


def test_search_with_unconverged_optimizer_and_merged_chains_screens_no_candidates(monkeypatch):
    rng = np.random.default_rng(1)
    person, item = np.divmod(np.arange(150 * 15), 15)
    ability = rng.normal(size=150)[person] + rng.normal(size=15)[item]
    data = {"y": (ability > rng.logistic(size=len(person))).astype(int), "person": person, "item": item}
    formula = fs.bf("y ~ exp(logalpha) * eta", "eta ~ (1 | item) + (1 | person)", "logalpha ~ (1 | item)", nl=True)
    prior = (
        "prior(normal(0, 5), nlpar = eta) + prior(normal(0, 1), nlpar = logalpha)"
        " + prior(constant(1), class = sd, group = person, nlpar = eta)"
    )

    mode_search, run_count = run_search(fs.Model(formula, data, "bernoulli", prior), monkeypatch)

    assert run_count == mode_search.chain_count  # a full screening has over 200
    assert len(mode_search.weighted_modes.modes) == 1 and not mode_search.problems


def test_search_with_unconverged_optimizer_and_separate_chains_finds_narrow_mode(monkeypatch):
    rng = np.random.default_rng(0)
    time = rng.uniform(0, 60, 50)
    data = {"time": time, "y": 2 * np.sin(3.1 * time) + 0.7 * rng.normal(size=50)}
    prior = "prior(normal(0, 2), nlpar = a) + prior(uniform(0.2, 4), nlpar = w, lb = 0.2, ub = 4)"
    model = fs.Model("bf(y ~ a * sin(w * time), a ~ 1, w ~ 1, sigma = 0.7, nl = TRUE)", data, prior=prior)
    monkeypatch.setattr(search, "_MAX_CHEAP_SCREENING_SIZE", 0)
    monkeypatch.setattr(optima.OptimumScreen, "has_converged", lambda screen: False)

    mode_search, run_count = run_search(model, monkeypatch)

    (mode,) = mode_search.weighted_modes.modes
    values = recover_parameters(model._program.plan, mode.points)
    assert run_count > 100
    assert sorted(np.mean(value) for value in values.values()) == pytest.approx([2, 3.1], abs=0.3)


def test_screen_with_effects_fitted_to_false_frequency_finds_true_frequency():
    rng = np.random.default_rng(2)
    time, person = np.tile(rng.uniform(0, 35, 7), 50), np.repeat(np.arange(50), 7)
    y = 1.5 * rng.normal(size=50)[person] * np.sin(3.05 * time) + rng.normal(size=350)
    formula = "bf(y ~ a * sin(w * time), a ~ 1 + (1 | person), w ~ 1, sigma = 1, nl = TRUE)"
    prior = "prior(normal(0, 1), nlpar = a) + prior(uniform(0.2, 4), nlpar = w, lb = 0.2, ub = 4)"
    runner = make_runner(fs.Model(formula, {"time": time, "person": person, "y": y}, prior=prior))
    generator = InitialPointGenerator(runner)
    screen = optima.OptimumScreen(runner, generator.generate(), generator.generate_candidates)

    screen.screen_candidates()

    values = recover_parameters(runner.program.plan, screen.select_optima()[:1])
    (frequency,) = (value for parameter, value in values.items() if parameter.name == "b_w_Intercept")
    assert frequency == pytest.approx(3.05, abs=0.03)

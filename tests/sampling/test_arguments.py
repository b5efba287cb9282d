"""The arguments of `Model.sample` and their validation."""

import inspect

import pytest

import frmstan as fs
from frmstan.sampling.arguments import SampleArguments


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def test_sample_arguments_fields_match_signature_of_sample():
    _, *parameters, stan_file, _ = describe_parameters(fs.Model.sample)
    assert describe_parameters(SampleArguments) == parameters
    assert stan_file[0] == "stan_file"  # not a sampler argument, so that refits and calibration reject it


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"iter": 3000, "warmup": 500}, "sample(draws=2500, warmup=500)"),
        ({"control": {"max_treedepth": 12}}, "sample(max_treedepth=12)"),
        ({"target_accept": 0.9}, "Use 'adapt_delta'."),
        ({"prior": "flat"}, "model.update(prior=...).sample()"),
        ({"chain": 2}, "Did you mean 'chains'?"),
    ],
)
def test_from_call_with_unknown_keyword_suggests_replacement(keywords, expected):
    with pytest.raises(fs.FrmstanError, match="has no argument") as caught:
        SampleArguments.from_call(**keywords)
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init": {"b_days": 1}}, "Did you mean 'b_Days'"),
        ({"init": {"sigma": -1}}, "outside its parameter's bounds"),
        ({"init": {"cor_Subject__Intercept__Days": 2}}, "outside its parameter's bounds"),
        ({"init_jitter": -1}, "init_jitter must be"),
        ({"init_jitter": 0.1}, "initial values in init"),
        ({"iter": 3000}, r"sample\(draws=1500\)"),
        ({"control": {"adapt_delta": 0.99}}, r"sample\(adapt_delta=0.99\)"),
        ({"chains": 0}, "chains must be"),
    ],
)
def test_sample_with_invalid_argument_raises(sleepstudy_model, settings, message):
    with pytest.raises(fs.FrmstanError, match=message):
        sleepstudy_model.sample(progress=False, **settings)

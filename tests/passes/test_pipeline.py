"""The optimizer's choices: how they are reported, fixed and validated."""

import pytest

import frmstan as fs


def test_explain_lists_each_choice_with_its_reason():
    text = " ".join(fs.Model("count ~ Trt + (1 | patient)", fs.load_dataset("epilepsy"), "poisson").explain().split())
    assert "(1 | patient): partly centred; a level's observations have about" in text
    assert "pool rows: applied; 236 rows form 59 groups" in text
    assert "whiten: skipped; whitening has little benefit with only two coefficients" in text


@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x + z + (x | g)", "gaussian"), ("count ~ f + (1 | g)", "poisson")]
)
def test_stancode_with_fixed_choices_is_independent_of_data(formula, family, simulate_data):
    small_model = fs.Model(formula, simulate_data(1), family)
    large_data = simulate_data(2, row_count=400, group_count=30)
    large_model = fs.Model(formula, large_data, family, rewrite=small_model.choices)
    assert large_model.stancode() == small_model.stancode()


def test_optimize_model_with_invalid_choice_raises(simulate_data):
    with pytest.raises(fs.FrmstanError, match="allows only"):
        fs.Model("count ~ (1 | g)", simulate_data(1), "poisson", rewrite={"(1 | g)": "integrated out"})
    with pytest.raises(fs.FrmstanError, match="Did you mean 'pool rows'"):
        fs.Model("count ~ (1 | g)", simulate_data(1), "poisson", rewrite={"pool row": True})
    with pytest.raises(fs.FrmstanError, match="contradicts"):
        fs.Model("y ~ (1 | g)", simulate_data(1), reparameterize=True, rewrite={"(1 | g)": "centred"})

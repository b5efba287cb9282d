"""`from_cmdstan` and `from_draws` import runs under Stan's names, and verify their program and data."""

import numpy as np
import pandas as pd
import pytest
from support.stan_edits import append_to_block, replace_once, write_run

import frmstan as fs
from frmstan.engines.cmdstan.compiler import compute_build_key

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.fixture(scope="module")
def edited_code(marginalized):
    return replace_once(marginalized.stancode(), r"~ normal\(0, 10\)", "~ normal(1, 0.2)")


def read_table(paths):
    return pd.concat(pd.read_csv(path, comment="#").assign(chain=number) for number, path in enumerate(paths))


@pytest.mark.parametrize(("rewrite", "digit_count"), [(True, 6), (False, 8), (True, 17)])
def test_from_cmdstan_with_generated_program_gives_unedited_fit(grouped_data, tmp_path, rewrite, digit_count):
    model = fs.Model("y ~ x + (z | g)", grouped_data)
    form = model.update(rewrite=rewrite)
    paths = write_run(tmp_path, form.stancode(), form.standata(), digit_count, draw_count=50)
    post, table = model.from_cmdstan(tmp_path), read_table(paths)
    np.testing.assert_allclose(post.as_matrix(["r_g[2,z]", "sd_g__z"]), table[["r_g.3.2", "sd_g.2"]])
    assert "edit" not in repr(post) and post.stancode() == form.stancode() and post.nchains == 2
    assert post.prior_summary().equals(model.prior_summary()) and post.nuts_params().size


@pytest.mark.parametrize(
    ("formula", "family", "change_data"),
    [
        ("y ~ x + (1 | g)", "gaussian", lambda data: data.assign(y=data["y"] + 0.3 * (data.index == 7))),
        ("y ~ x + (1 | g)", "gaussian", lambda data: data.assign(g=9 - data["g"])),
        ("y ~ x", "gaussian", lambda data: data.assign(x=data["x"] + 1)),
        ("count ~ x", "poisson", lambda data: data.assign(count=data["count"] + (data.index == 7))),
    ],
)
def test_from_cmdstan_with_other_data_raises(grouped_data, tmp_path, formula, family, change_data):
    model, other = (fs.Model(formula, data, family) for data in (grouped_data, change_data(grouped_data)))
    paths = write_run(tmp_path, other.stancode(), other.standata(), data_file="data.json")
    with pytest.raises(fs.FrmstanError, match="other data"):
        model.from_cmdstan(paths)
    other.write_standata(tmp_path / "data.json")
    with pytest.raises(fs.FrmstanError, match=r"other data: '.*data\.json'"):
        model.from_cmdstan(paths)
    (tmp_path / "run.stan").write_text(other.stancode(), encoding="utf-8")
    with pytest.raises(fs.FrmstanError, match="other data"):
        model.from_cmdstan(paths, tmp_path / "run.stan")


def test_from_cmdstan_with_edited_prior_needs_program_for_log_lik(marginalized, edited_code, tmp_path):
    write_run(tmp_path, edited_code, marginalized.standata())
    post = marginalized.from_cmdstan(tmp_path / "run-*.csv")
    assert "Program: edited" in repr(post)
    for call in (post.log_lik, post.prior_summary, post.ranef):
        with pytest.raises(fs.FrmstanError, match="as stan_file"):
            call()
    (tmp_path / "run.stan").write_text(edited_code, encoding="utf-8")  # the name in the CSV files
    post = marginalized.from_cmdstan(tmp_path)
    assert post.draws.edit.changes == ("prior",) and post.stancode() == edited_code


def test_from_cmdstan_with_edited_likelihood_needs_data_file(linear, tmp_path):
    code = replace_once(linear.stancode(), r"y ~ normal\(", "y ~ student_t(4, ")
    paths = write_run(tmp_path, code, linear.standata(), data_file="data.json")
    with pytest.raises(fs.FrmstanError, match="stan_file=path"):
        linear.from_cmdstan(paths)
    linear.write_standata(tmp_path / "data.json")
    with pytest.raises(fs.FrmstanError, match="program was edited"):
        linear.from_cmdstan(paths).loo()


def test_from_cmdstan_with_added_quantity_keeps_every_result(linear, tmp_path):
    code = append_to_block(linear.stancode(), "generated quantities", "real doubled = 2 * b_x;")
    post = linear.from_cmdstan(write_run(tmp_path, code, linear.standata()))
    np.testing.assert_allclose(post.as_matrix("doubled"), 2 * post.as_matrix("b_x"), rtol=1e-6)
    assert post.log_lik().shape == (300, 60) and post.log_prior().shape == (300,)


def test_from_cmdstan_with_invalid_files_raises(linear, tmp_path):
    path, _ = write_run(tmp_path, linear.stancode(), linear.standata(), 3)
    with pytest.raises(fs.FrmstanError, match="sig_figs"):
        linear.from_cmdstan(path)
    path.write_bytes(path.read_bytes()[:-200])
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for fit, message in [
        (path, "complete draws"),
        (tmp_path / "table.csv", "NUTS"),
        ("absent", "no CmdStan"),
        ({}, "takes"),
    ]:
        with pytest.raises(fs.FrmstanError, match=message):
            linear.from_cmdstan(fit)


def test_from_draws_with_stan_names_gives_brms_names(marginalized, tmp_path):
    paths = write_run(tmp_path, marginalized.stancode(), marginalized.standata())
    table, expected = read_table(paths), marginalized.from_cmdstan(paths)
    bracketed = table.rename(columns=lambda name: f"{name.replace('.', '[')}]" if "." in name else name)
    for frame in (table, bracketed, bracketed.drop(columns=["lp__", "accept_stat__"])):
        post = marginalized.from_draws(frame)
        np.testing.assert_allclose(post.log_lik(), expected.log_lik(), atol=1e-5)
        assert post.nchains == 2


def test_from_draws_with_stan_output_of_edited_program_is_marked(linear, tmp_path):
    code = replace_once(linear.stancode(), r"~ normal\(0, 10\)", "~ normal(1, 0.2)")
    assert "Program: edited" in repr(linear.from_draws(read_table(write_run(tmp_path, code, linear.standata()))))


def test_from_cmdstan_with_cmdstanpy_fit_skips_warmup(marginalized, edited_code, cmdstan_engine, sample_code, tmp_path):
    import cmdstanpy

    # The executable is shared with the test that samples this edit with CmdStan.
    sample_code(marginalized, edited_code, backend="cmdstan")
    key = compute_build_key(edited_code, cmdstan_engine.toolchain)
    executable_path = cmdstan_engine.cache.get_or_create_build(key, None).executable_path
    with cmdstanpy.disable_logging():
        fit = cmdstanpy.CmdStanModel(exe_file=executable_path).sample(
            marginalized.standata(),
            chains=2,
            parallel_chains=1,
            seed=1,
            iter_warmup=101,
            iter_sampling=400,
            thin=2,
            save_warmup=True,
            show_progress=False,
        )
    (tmp_path / "edited.stan").write_text(edited_code, encoding="utf-8")
    post = marginalized.from_cmdstan(fit, tmp_path / "edited.stan")
    np.testing.assert_array_equal(post.as_matrix("r_g"), fit.stan_variable("r_g"))
    assert post.draws.edit.changes == ("prior",)
    assert marginalized.from_draws(fit.draws_pd()).draws.edit.is_inferred


def test_from_cmdstan_with_random_stanvar_gives_unedited_fit(grouped_data, tmp_path):
    code = "".join(f"int event{index} = bernoulli_rng(0.01);" for index in range(20))
    model = fs.Model("y ~ x", grouped_data, stanvars=fs.stanvar(scode=code, block="genquant"))
    write_run(tmp_path, model.stancode(), model.standata(), draw_count=50)
    assert not model.from_cmdstan(tmp_path).draws.edit.changes

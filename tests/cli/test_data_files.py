"""File formats and read options on the command line, in model files and for new data."""

import io
import json

import numpy as np
import pandas as pd
import pyreadstat
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs


def test_standata_names_option_and_key_read_file_without_header(run_cli, project_directory):
    (project_directory / "data.txt").write_text("1.5 01/02/2024\n2.5 03/02/2024\n4.5 02/02/2024\nthe end of data\n")
    options = 'names = ["y", "day"]\nskip_footer = 1\ndate_format = "%d/%m/%Y"\nkeep_totals = true'
    (project_directory / "model.toml").write_text(
        f'formula = "y ~ as.numeric(day)"\ndata = "data.txt"\n[read]\n{options}'
    )
    expected = fs.Model("y ~ as.numeric(day)", {"y": [1.5, 2.5, 4.5], "day": [19754, 19756, 19755]}).standata()
    arguments = "y ~ as.numeric(day)", "data.txt", "--names", "y,day", "--skip-footer", "1", "--date-format", "%d/%m/%Y"
    for result in (run_cli("standata", *arguments), run_cli("standata", "model.toml")):
        actual = json.loads(result.stdout)
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values)


def test_predict_new_data_file_matches_value_labels_and_dates(run_cli, project_directory):
    days = pd.to_datetime(["2024-01-01", "2024-01-05"] * 3)
    data = pd.DataFrame({"y": [1.0, 3, 2, 5, 4, 7], "arm": [2.0, 1, 1, 2, 2, 1], "day": days.date})
    for name, rows in (("all.sav", data), ("new.sav", data[3:5])):
        pyreadstat.write_sav(rows, name, variable_value_labels={"arm": {1: "placebo", 2: "drug"}})
    (project_directory / "new.csv").write_text("arm,day\ndrug,2024-01-05\ndrug,2024-01-01\n")
    post = make_synthetic_posterior(fs.Model("y ~ arm + (1 | day)", fs.read_data("all.sav")))
    assert list(post.fixef().index) == ["Intercept", "armdrug"]
    post.save("trial.fit")
    for name in ("new.sav", "new.csv"):
        predictions = pd.read_csv(io.StringIO(run_cli("predict", "trial.fit", name, "--expected").stdout))
        np.testing.assert_allclose(predictions["Estimate"], post.fitted()["Estimate"][3:5])


def test_predict_new_data_keeps_row_labeled_mean(run_cli, project_directory):
    make_synthetic_posterior(fs.Model("y ~ x", {"y": [1.0, 3, 2], "x": [1, 2, 4]})).save("line.fit")
    (project_directory / "new.csv").write_text("scenario,x\nlow,1\nhigh,3\nmean,2\n")
    assert pd.read_csv(io.StringIO(run_cli("predict", "line.fit", "new.csv").stdout))["x"].tolist() == [1, 3, 2]

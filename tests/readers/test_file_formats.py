"""Files of R, Stata, SPSS, SAS, spreadsheets, pandas and polars give the values and types that were written."""

import datetime
import gzip
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest
from support.data_frames import build_design

import frmstan as fs
from frmstan.readers.files import read_matrix

FILES_DIRECTORY = Path(__file__).parent / "files"
DATES = [datetime.date(2021, 3, 1), datetime.date(1969, 12, 31)]


def get_values(table, name):
    series = table.select_columns([name]).to_pandas()[name].astype(object)
    return series.where(series.notna(), None).tolist()


def describe_factor(table, name):
    column = table.get_column(name)
    return column.levels, column.codes.tolist(), column.is_ordered


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("columns", [(), ("y", "arm")])
@pytest.mark.parametrize(
    "name",
    ["write_csv.csv", "write_csv2.csv", "write_table.txt", "write_table.tsv", "data_frame.rds", "workspace.RData"],
)
def test_read_data_r_writers_give_values_without_row_names(name, columns):
    table = fs.read_data(FILES_DIRECTORY / name, columns=columns)
    assert table.column_names == (columns or ("y", "n", "arm", "dose", "note", "ok", "day", "at"))
    assert get_values(table, "y") == [1.5, -0.25, 1234.5, None]
    assert get_values(table, "arm") == ["b c", "a", None, "a"]
    if not columns:
        assert get_values(table, "n") == [2, 10, None, 4]
        assert get_values(table, "note") == ['say "hi", twice', "größe", None, "back\\slash\nand line"]
        assert get_values(table, "ok") == [True, None, False, True]
        np.testing.assert_array_equal(table.get_column("day").values, [18628, 18687, np.nan, -1])
        assert table.get_column("at").factor.levels == ("2021-01-01", "2021-01-02 08:00:00", "2021-07-01 12:30:00")


def test_read_data_rds_keeps_factors_and_time_zone():
    table = fs.read_data(FILES_DIRECTORY / "data_frame.rds")
    assert describe_factor(table, "arm") == (("b c", "a", "unused"), [0, 1, -1, 1], False)
    assert describe_factor(table, "dose") == (("lo", "mid", "hi"), [0, 2, 1, -1], True)
    np.testing.assert_array_equal(table.get_column("at").values, [1609455600, 1625135400, np.nan, 1609570800])


def test_read_data_rds_applies_na_and_rejects_numeric_factor():
    table = fs.read_data(FILES_DIRECTORY / "data_frame.rds", na=["10", "mid"], numeric="arm")
    assert get_values(table, "n") == [2, None, None, 4]
    assert describe_factor(table, "dose") == (("lo", "hi"), [0, 1, -1, -1], True)
    with pytest.raises(fs.FrmstanError, match="no numeric codes"):
        table.get_column("arm")


def test_read_data_tibble_converts_each_class():
    table = fs.read_data(FILES_DIRECTORY / "tibble.rds")
    expected = {"scaled": [-1, 0, 1], "named": [1, None, 3], "duration": [1, 2, 36], "with_na": ["a", "NA", "a"]}
    assert {name: get_values(table, name) for name in expected} == expected
    assert describe_factor(table, "labeled") == (("no", "yes"), [1, 0, -1], False)
    for name in ("list", "matrix"):
        with pytest.raises(fs.FrmstanError, match=f"Column '{name}'"):
            table.get_column(name)
    with pytest.raises(fs.FrmstanError, match="not a data frame"):
        fs.read_data(FILES_DIRECTORY / "matrix.rds")


@pytest.mark.parametrize("name", ["workbook.xls", "workbook.ods"])
def test_read_data_workbooks_give_values(name):
    table = fs.read_data(FILES_DIRECTORY / name)
    expected = {"y": [1.5, -2], "arm": ["größe", "a"], "ok": [True, False], "day": list(pd.to_datetime(DATES))}
    assert {name: get_values(table, name) for name in table.column_names} == expected


@pytest.mark.parametrize(
    "write_file",
    [
        *(pyreadstat.write_dta, pyreadstat.write_sav, pyreadstat.write_xport, pd.DataFrame.to_parquet),
        lambda data, path: data.assign(day=pd.to_datetime(data.day)).to_stata(path, convert_dates={"day": "td"}),
        lambda data, path: data.to_excel(path, engine="openpyxl"),
    ],
)
def test_read_data_typed_formats_give_numbers_text_and_dates(write_file, path):
    write_file(pd.DataFrame({"y": [0.0, 2.5, np.nan], "arm": ["b", None, "a"], "day": [*DATES, DATES[0]]}), path)
    table = fs.read_data(path)
    assert (get_values(table, "y"), get_values(table, "arm")) == ([0, 2.5, None], ["b", None, "a"])
    assert build_design("as.numeric(day)", table).matrix[:, 0].tolist() == [18687, -1, 18687]


@pytest.mark.parametrize("write_file", [pyreadstat.write_dta, pyreadstat.write_sav])
class TestValueLabels:
    def read_codes(self, write_file, path, codes, labels, **options):
        write_file(pd.DataFrame({"v": codes}, dtype=float), path, variable_value_labels={"v": labels})
        return fs.read_data(path, **options)

    def test_read_data_all_labeled_gives_factor_in_code_order(self, write_file, path):
        arguments = write_file, path, [10, 2, np.nan, 0], {10: "high", 0: "none", 2: "low", 5: "mid"}
        expected = ("none", "low", "mid", "high"), [3, 1, -1, 0]
        assert describe_factor(self.read_codes(*arguments), "v") == (*expected, False)
        assert describe_factor(self.read_codes(*arguments, ordered="v"), "v") == (*expected, True)
        assert get_values(self.read_codes(*arguments, numeric="v"), "v") == [10, 2, None, 0]
        assert describe_factor(self.read_codes(*arguments, na="low"), "v")[0] == ("none", "mid", "high")

    def test_read_data_unused_codes_outside_scale_are_not_levels(self, write_file, path):
        labels = {-9: "refused", 1: "never", 2: "rarely", 3: "often", 4: "always", 8: "unsure", 9: "absent"}
        table = self.read_codes(write_file, path, [3, 2, 3], labels)
        assert describe_factor(table, "v") == (("never", "rarely", "often", "always"), [2, 1, 2], False)

    def test_read_data_partly_labeled_requires_type_option(self, write_file, path):
        arguments = write_file, path, [34, 99, 51], {99: "refused"}
        with pytest.raises(fs.FrmstanError, match=r"'99 = refused'.*--numeric v.*--factor v.*--na 99"):
            self.read_codes(*arguments).get_column("v")
        assert get_values(self.read_codes(*arguments, na="99"), "v") == [34, None, 51]
        assert get_values(self.read_codes(*arguments, numeric="v"), "v") == [34, 99, 51]
        assert self.read_codes(*arguments, factor="v").get_column("v").levels == ("34", "51", "refused")

    def test_read_data_unused_or_end_labels_give_numbers(self, write_file, path):
        assert get_values(self.read_codes(write_file, path, [34, 51], {99: "refused"}), "v") == [34, 51]
        assert get_values(self.read_codes(write_file, path, [1, 2, 3, 4], {1: "never", 4: "always"}), "v") == [
            1,
            2,
            3,
            4,
        ]

    def test_read_data_repeated_label_gives_distinct_levels(self, write_file, path):
        table = self.read_codes(write_file, path, [1, 2], {1: "other", 2: "other"})
        assert table.get_column("v").levels == ("other [1]", "other [2]")


def test_read_data_spss_user_missing_and_ordinal_measure_apply(path):
    pyreadstat.write_sav(
        pd.DataFrame({"rating": [2.0, 9, 1], "age": [34.0, -8, 51], "sex": ["m", "x", "f"]}),
        path,
        variable_value_labels={"rating": {1: "poor", 2: "good", 9: "refused"}, "sex": {"m": "male", "f": "female"}},
        missing_ranges={"rating": [9], "age": [{"lo": -9, "hi": -1}], "sex": ["x"]},
        variable_measure={"rating": "ordinal"},
    )
    table = fs.read_data(path)
    assert describe_factor(table, "rating") == (("poor", "good"), [1, -1, 0], True)
    assert describe_factor(table, "sex") == (("female", "male"), [1, -1, 0], False)
    assert get_values(table, "age") == [34, None, 51]


def test_read_data_stata_extended_missing_is_not_a_level(path):
    labels = {"v": {1: "yes", 2: "no", "a": "refused"}}
    data = pd.DataFrame({"v": [2, "a", 1]})
    pyreadstat.write_dta(data, path, variable_value_labels=labels, missing_user_values={"v": ["a"]})
    assert describe_factor(fs.read_data(path), "v") == (("yes", "no"), [1, -1, 0], False)


def test_read_data_sas_catalog_gives_value_labels(path, monkeypatch):
    # The reader is mocked, because no open-source library writes a SAS catalog.
    catalog = SimpleNamespace(value_labels={"SEXFMT": {1.0: "male", 2.0: "female"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: (None, catalog))
    pyreadstat.write_xport(pd.DataFrame({"sex": [2.0, 1.0]}), path, variable_format={"sex": "SEXFMT8."})
    assert describe_factor(fs.read_data(path, catalog="formats"), "sex") == (("male", "female"), [1, 0], False)


@pytest.mark.parametrize("name", ["data_frame.rds", "tibble.rds", "workbook.xls", "workbook.ods", "dta", "sav"])
def test_read_data_truncated_file_raises(name, path):
    if "." in name:
        content = (FILES_DIRECTORY / name).read_bytes()
        content = gzip.decompress(content) if name == "data_frame.rds" else content
    else:
        getattr(pyreadstat, f"write_{name}")(pd.DataFrame({"y": np.arange(500.0)}), path)
        content = path.read_bytes()
    path.write_bytes(content[: len(content) // 3])
    with pytest.raises(fs.FrmstanError, match="Cannot read"):
        fs.read_data(path)


LABELS = ["treat", "placebo", "control"] * 2
TYPED_TABLES = [
    (pl.DataFrame({"g": LABELS}).cast(pl.Categorical), ("gplacebo", "gtreat")),
    (pl.DataFrame({"g": LABELS}).cast(pl.Enum(["placebo", "none", "treat", "control"])), ("gtreat", "gcontrol")),
    (pd.DataFrame({"g": pd.Categorical([10, 2, 5] * 2)}), ("g5", "g10")),
    (pd.DataFrame({"g": pd.Categorical([0.5, 2, 1] * 2, ordered=True)}), ("g.L", "g.Q")),
    (pd.DataFrame({"g": pd.Categorical(LABELS, LABELS[:3])}, index=[5, 3, 8, 1, 9, 2]), ("gplacebo", "gcontrol")),
]


@pytest.mark.parametrize("file_format", ["parquet", "feather"])
@pytest.mark.parametrize(("data", "expected"), TYPED_TABLES)
def test_read_data_arrow_formats_give_design_of_table_in_memory(data, expected, file_format, path):
    if isinstance(data, pl.DataFrame):
        data.write_parquet(path, row_group_size=2) if file_format == "parquet" else data.write_ipc(path)
    else:
        getattr(data, f"to_{file_format}")(path)
    assert fs.read_data(path).column_names == ("g",)
    for table in (data, fs.read_data(path), pa.table(data)):
        assert build_design("g", table).labels == expected
        np.testing.assert_array_equal(build_design("g", table).matrix, build_design("g", data).matrix)


def test_read_data_periods_without_registered_arrow_type_are_dates(path):
    table = pa.table(pd.DataFrame({"month": pd.period_range("1970-02", periods=2, freq="M")}))
    pyarrow.parquet.write_table(table.set_column(0, "month", table["month"].chunk(0).storage), path)
    assert fs.read_data(path).get_column("month").values.tolist() == [31, 59]


def test_read_data_parquet_with_lost_ordered_categories_raises(path):
    pd.DataFrame({"y": pd.Categorical([1, 3], [1, 2, 3], ordered=True)}).to_parquet(path)
    with pytest.raises(fs.FrmstanError, match=r"3 ordered categories.*--ordered"):
        fs.read_data(path).get_column("y")
    assert describe_factor(fs.read_data(path, ordered="y=1,2,3"), "y") == (("1", "2", "3"), [0, 2], True)


@pytest.mark.parametrize("source", ["matrix.rds", "matrix.txt", "matrix.csv", "to_csv", "to_parquet", "to_excel"])
def test_read_matrix_any_format_keeps_labels_and_orientation(source, tmp_path):
    expected, path = pd.DataFrame([[1, 0.25], [0.5, 2]], ["b", "a"], ["b", "a"]), FILES_DIRECTORY / source
    if source.startswith("to_"):
        getattr(expected, source)(path := tmp_path / "matrix.xlsx")
    assert read_matrix(path).to_dict() == expected.to_dict()

"""Tables from dicts, NumPy, pandas, Polars and Arrow."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.data_frames import build_design, build_grouping_from_data, build_training_frame

from frmstan.data.table import Table
from frmstan.errors import FrmstanError, FrmstanWarning

TEXT, NUMBERS, BOOLEANS = ["b", "a", None, "b"], [10, 20, None, 30], [True, False, None, True]


def make_pandas_tables(values, *dtypes):
    return [pd.DataFrame({"v": pd.Series(values, dtype=dtype)}) for dtype in dtypes]


def make_non_pandas_tables(values, *polars_dtypes):
    tables = [{"v": values}, {"v": np.array(values, dtype=object)}, pa.table({"v": values}), {"v": pa.array(values)}]
    return [*tables, {"v": pl.Series(values)}, *(pl.DataFrame({"v": values}).cast(dtype) for dtype in polars_dtypes)]


TABLES_BY_DESIGN = {
    ("vb", (1, 0, 1)): [
        *make_pandas_tables(TEXT, object, "string", "string[python]", "category", pd.ArrowDtype(pa.string())),
        *make_non_pandas_tables(TEXT, pl.String, pl.Categorical, pl.Enum(["a", "b"])),
        pa.table({"v": pa.DictionaryArray.from_arrays([1, 0, None, 1], ["a", "b"])}),
    ],
    ("v", (10, 20, 30)): [
        *make_pandas_tables(
            NUMBERS, object, float, "float32", "Int8", "UInt64", "Float64", "int16[pyarrow]", "Sparse[float]"
        ),
        *make_non_pandas_tables(NUMBERS, pl.Int8, pl.Float32, pl.Decimal(10, 2), pl.Int128),
        {"v": [Decimal(10), 20.0, Decimal("NaN"), np.int8(30)]},
        {"v": [10, 20, pd.NA, 30]},
        {"v": np.ma.masked_equal([10, 20, -9, 30], -9)},
        {"v": np.array(NUMBERS, dtype=">f8")},
    ],
    ("vTRUE", (1, 0, 1)): [
        *make_pandas_tables(BOOLEANS, object, "boolean", "bool[pyarrow]"),
        *make_non_pandas_tables(BOOLEANS, pl.Boolean),
    ],
}


@pytest.mark.parametrize(
    ("expected", "data"), [(key, data) for key, tables in TABLES_BY_DESIGN.items() for data in tables]
)
def test_design_is_independent_of_table_library_and_dtype(expected, data):
    copied = pickle.loads(pickle.dumps(Table.from_data(data).select_columns(["v"])))
    for table in (data, copied, copied.to_pandas()):
        with pytest.warns(FrmstanWarning, match="1 of 4 rows"):
            design = build_design("v", table)
        assert (*design.labels, tuple(design.matrix[:, 0])) == expected


def test_int8_product_does_not_overflow():
    data = pd.DataFrame({"x": [10, 20], "z": [20, 20]}, dtype="int8")
    assert build_design("x:z + I(x * z)", data).matrix.tolist() == [[200, 200], [400, 400]]


LARGE_IDS = [2**53 + 1, 2**53, None, 2**53 + 1]


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize(
    "data",
    [
        *make_pandas_tables(LARGE_IDS, object, "Int64", "int64[pyarrow]"),
        *make_non_pandas_tables(LARGE_IDS, pl.UInt64, pl.Decimal(30, 0)),
        {"v": [value and str(value) for value in LARGE_IDS]},
    ],
)
def test_ids_beyond_float_precision_stay_distinct(data):
    for table in (data, Table.from_data(data).to_pandas()):
        grouping = build_grouping_from_data("v", table)
        assert (grouping.levels, grouping.level_indices.tolist()) == (
            ("9007199254740992", "9007199254740993"),
            [1, 0, 1],
        )
        assert build_design("factor(v)", table).labels == ("factorv9007199254740993",)


def test_declared_level_order_is_preserved():
    data = pd.DataFrame({"o": pd.Categorical(["hi", "lo"], ["lo", "hi"], ordered=True)}, index=[7, 7])
    pd.testing.assert_frame_equal(Table.from_data(data).to_pandas(), data.reset_index(drop=True))
    assert build_design("f", pl.DataFrame({"f": ["lo", "hi"]}).cast(pl.Enum(["lo", "hi"]))).labels == ("fhi",)


def test_select_columns_and_to_pandas_return_copies():
    x, f = np.array([1.0, 2.0]), np.array(["a", "b"], dtype=object)
    table = Table.from_data({"x": x, "f": f}).select_columns(["x", "f"])
    x[0], f[0] = 9, "z"
    exported = table.to_pandas()
    exported.loc[1, "x"] = 9
    assert table.to_pandas().to_dict("list") == {"x": [1, 2], "f": ["a", "b"]}


def test_unused_columns_are_not_validated():
    data = pd.DataFrame([[1, object(), None, 0, 0], [2, [1], None, 0, 0]], columns=["x", "odd", "empty", 3, 3])
    frame = build_training_frame("x", data)
    assert frame.data.to_dict("list") == frame.build_prediction_frame(data).data.to_dict("list") == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"v": [1, "two"]}, "'v' mixes value types: 1 in row 1 and 'two' in row 2"),
        ({"v": [True, 2]}, "mixes value types"),
        ({"v": [[1], [2]]}, "cannot use"),
        ({"v": [1j, 2j]}, "cannot use"),
        ({"v": [datetime.time(12, 30)]}, "'v' holds durations or times of day"),
        (pl.DataFrame({"v": [datetime.timedelta(1)]}), "'v' holds durations"),
        ({"v": [datetime.date(2020, 1, 1), "2020-01-02"]}, "mixes value types"),
        ({"v": np.eye(2)}, "2 dimensions"),
        ({"v": {1, 2}}, "is a set"),
        ({"v": [1, 2], "w": [1]}, "must have the same length"),
        ({"v": []}, "no rows"),
        ({"v": [None, None]}, "missing in every row"),
        (pd.DataFrame([[1, 2]], columns=["v", "v"]), "2 columns named 'v'"),
        (pl.LazyFrame({"v": [1]}), "collect"),
        ("data.csv", "not a table"),
        (None, "not a table"),
    ],
)
def test_invalid_table_raises(data, message):
    with pytest.raises(FrmstanError, match=message):
        build_training_frame("v", data)

"""Variants of a file give the same table. An ambiguous file raises an error that names the option to pass."""

import gzip
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.file_contents import BASE_CSV, BASE_ROWS, EXPECTED_COLUMNS, get_columns, make_workbook, serialize_frame

import frmstan as fs

DECIMAL_COMMA_CSV = BASE_CSV.replace(",", ";").replace(".", ",")


EQUIVALENT_FILES = {
    "clean": BASE_CSV,
    "BOM and CRLF": "\ufeff" + BASE_CSV.replace("\n", "\r\n"),
    "CR line endings": BASE_CSV.replace("\n", "\r"),
    "tabs": BASE_CSV.replace(",", "\t"),
    "spaces": 'y      x  arm\n1.5    2  a\n-0.25  10 "b c"\n1234.5 3  a\n',
    "decimal comma": DECIMAL_COMMA_CSV,
    "decimal comma with thousands": DECIMAL_COMMA_CSV.replace("1234", "1.234"),
    "quoted thousands": BASE_CSV.replace("1234.5", '"1,234.5"'),
    "minus sign": BASE_CSV.replace("-", "\u2212"),
    "padded": BASE_CSV.replace(",", " ,  "),
    "empty rows": BASE_CSV.replace("a\n", "a\n\n,,\n  \n"),
    "rows of separators": BASE_CSV + ",,\n,,\n",
    "title": 'Trial of "x, 2024\nExported:,today,\n\n' + BASE_CSV,
    "separator line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "trailing separators": BASE_CSV.replace("a\n", "a,\n"),
    "row numbers": serialize_frame("to_csv", pd.DataFrame(EXPECTED_COLUMNS)),
    "multiline field in unused column": 'y,x,note,arm\n1.5,2,7,a\n-0.25,10,"two\nlines",b c\n1234.5,3,8,a\n',
    "quotation mark in unquoted field": 'y,x,note,arm\n1.5,2,5" tall,a\n-0.25,10,,b c\n1234.5,3,8,a\n',
    "multiline column name": 'y,x,"long\nnote",arm\n1.5,2,7,a\n-0.25,10,7,b c\n1234.5,3,8,a\n',
    "separators after every row": BASE_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "gzip": gzip.compress(BASE_CSV.encode()),
    "xlsx": make_workbook(notes=[["y is the yield"]], data=[["Trial"], [], *BASE_ROWS]),
    "parquet": serialize_frame("to_parquet", pd.DataFrame(EXPECTED_COLUMNS)),
    "feather": serialize_frame("to_feather", pd.DataFrame(EXPECTED_COLUMNS)),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_read_table_equivalent_file_gives_same_columns(read_content, variant):
    assert get_columns(read_content(EQUIVALENT_FILES[variant])) == EXPECTED_COLUMNS


NUMBERS_WITH_TEXT = [*map(str, range(20)), "n.d."]
AMBIGUOUS_FILES = [
    ("x;y\n1;1.234\n2;5.678\n", "--decimal", {"decimal": ","}, [1234, 5678]),
    ("x;y\n1;1,234\n2;5,678\n", "--decimal", {"decimal": ","}, [1.234, 5.678]),
    ("x\ty\n0,5\t1.234\n2\t5\n", "--decimal", {"decimal": "."}, [1.234, 5]),
    ('x,y\n1,"1,234"\n2,5\n', "--decimal", {"decimal": "."}, [1234, 5]),
    ('x,y\n1,"1,2"\n2,"1,3"\n', "--factor y", {"factor": ("y",)}, ["1,2", "1,3"]),
    ("y\n1\n?\n3\n", r"'\?' in row 2.*--na '\?'", {"na": ("?",)}, [1, None, 3]),
    ("y\n<2\n<2\n<2\n3\n4\n", "--factor y", {"na": ("<2",)}, [None, None, None, 3, 4]),
    ("y\n" + "".join(f"{n}%\n" for n in range(11)), "--factor y", {"factor": ("y",)}, [f"{n}%" for n in range(11)]),
    ("y\né\nb\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, ["é", "b"]),
    ("y\né\nb\n".encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, ["é", "b"]),
    (
        serialize_frame("to_parquet", pd.DataFrame({"y": NUMBERS_WITH_TEXT})),
        "'n.d.' in row 21",
        {"factor": ("y",)},
        NUMBERS_WITH_TEXT,
    ),
    ("y\na\n?\n", r"'\?' in row 2.*--na", {"na": ("?",)}, ["a", None]),
    ("y\na\n-\n", "--not-na '-'", {"not_na": ("-",)}, ["a", "-"]),
    ("y\nMg\nmg\n", "'Mg', 'mg'.*--factor y", {"factor": ("y",)}, ["Mg", "mg"]),
    ("y\n12.5%\n8%\n", "--factor y", {"factor": ("y",)}, ["12.5%", "8%"]),
    (make_workbook(one=[["y"], ["a"], ["#REF!"]]), "--na '#REF!'", {"na": ("#REF!",)}, ["a", None]),
    ("1,5;2,5\n3,5;4\n", "--names", {"names": ("x,y",)}, [2.5, 4]),
    ("7 1 2\n8 3 4\n", "--names", {"names": ("", "x", "y")}, [2, 4]),
    (make_workbook(one=[[1, 2], [3, 4]]), "--names", {"names": ("x", "y")}, [2, 4]),
    ("x,y\n1,2\n\nSource: own data\n", "--skip-footer", {"skip_footer": 1}, [2]),
    ("x,y\n1,01/02/2024\n", "--date-format", {"date_format": "%d/%m/%Y"}, [pd.Timestamp(2024, 2, 1)]),
    ("x,y\n1,5-Mar-24\n", "--date-format", {"date_format": "%d-%b-%y"}, [pd.Timestamp(2024, 3, 5)]),
    ("y\n(1.5)\n(2.5)\n3\n", "minus sign", {"factor": ("y",)}, ["(1.5)", "(2.5)", "3"]),
    ("y\n1.5-\n2.5-\n3\n", "minus sign", {"factor": ("y",)}, ["1.5-", "2.5-", "3"]),
    ("y\n2024-02-01\n2024-02-30\n", "'2024-02-30' in row 2", {"na": ("2024-02-30",)}, [pd.Timestamp(2024, 2, 1), None]),
    ("x:y\n1:2\n", "--sep", {"sep": ":"}, [2]),
    ("\n" * 200 + "Title\ny\n2\n", "empty|--skip", {"skip": 201}, [2]),
    (make_workbook(one=[["y"], [1]], two=[["y"], [2]]), "--sheet", {"sheet": "two"}, [2]),
]


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"), AMBIGUOUS_FILES, ids=range(len(AMBIGUOUS_FILES))
)
def test_read_table_ambiguous_file_requires_option(read_content, content, message, options, expected):
    with pytest.raises(fs.FrmstanError, match=message):
        read_content(content, ["y"]).get_column("y")
    assert get_columns(read_content(content, ["y"], **options), ["y"]) == {"y": expected}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (BASE_CSV + "4,5\n", "line 5 has 2"),
        ("y,x,arm\n1,5,2,a\n", "line 2 has 4"),
        (BASE_CSV.replace("b c", '"b c'), "line 3"),
        (BASE_CSV.replace(",a\n", ',"a\n'), "line 2"),
        (BASE_CSV.replace("b c", '  "b c"'), "Line 3 has a space between the separator and a quotation mark"),
        (BASE_CSV + "4,5,a,b,c,d,e\n", "line 5 has 7"),
        ('y,x,arm\n1,2,"two\nlines"\n3,4\n', "line 4 has 2"),
        ("y,x,arm\n1,5,2,a\n2,5,3,b\n", "line 2 has 4"),
        (BASE_CSV + BASE_CSV, "'y' in row 4"),
        (DECIMAL_COMMA_CSV.replace("1,5", "1.5"), "'1.5' in row 1"),
        ("y,y\n1,2\n", "2 columns named 'y'"),
        (EQUIVALENT_FILES["xlsx"][:300], "damaged"),
        (EQUIVALENT_FILES["parquet"][:-20], "damaged"),
        (EQUIVALENT_FILES["feather"][:-20], "damaged"),
        (EQUIVALENT_FILES["gzip"][:-9], "damaged"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_read_table_malformed_file_raises(read_content, content, message):
    with pytest.raises(fs.FrmstanError, match=message):
        get_columns(read_content(content))


def test_read_table_merged_cells_fill_their_rows(read_content):
    workbook = openpyxl.Workbook()
    for row in [["arm", "y"], ["a", 1], [None, 2], ["b", 7]]:
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(content := io.BytesIO())
    assert get_columns(read_content(content.getvalue()), ["arm"]) == {"arm": ["a", "a", "b"]}


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        (BASE_CSV, "y,x,arm", "is a header"),
        ("1,2,3\n", "y,x", "2 names, but line 1 has 3"),
        ("1,2\n", "y,x,arm", "3 names, but line 1 has 2"),
        (make_workbook(one=[[1, 2, 3]]), "y,x", "2 names, but the sheet has 3"),
    ],
    ids=range(4),
)
def test_read_table_mismatched_names_option_raises(read_content, content, names, message):
    with pytest.raises(fs.FrmstanError, match=message):
        read_content(content, names=(names,))


def test_read_table_option_inapplicable_to_format_raises(read_content):
    for variant, options in [("parquet", {"na": ("?",)}), ("xlsx", {"sep": ";"}), ("clean", {"sheet": "a"})]:
        with pytest.raises(fs.FrmstanError, match="does not apply"):
            read_content(EQUIVALENT_FILES[variant], **options)


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*'yx,,;\t"\n\n\r .-e1270é', "NA", "T", "y,x\n", "1,2\n"]), max_size=14).map("".join))
def test_read_table_arbitrary_text_returns_table_or_raises_frmstan_error(read_content, text):
    try:
        table = read_content("y" + text)
        frame = table.to_pandas()
    except fs.FrmstanError as error:
        assert "damaged" not in str(error)
    else:
        assert frame.shape == (len(table), len(table.column_names))

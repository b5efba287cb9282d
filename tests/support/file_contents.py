"""A small table, and helpers that serialize tables, for the tests of the file readers."""

import io

import openpyxl

BASE_CSV = "y,x,arm\n1.5,2,a\n-0.25,10,b c\n1234.5,3,a\n"
EXPECTED_COLUMNS = {"y": [1.5, -0.25, 1234.5], "x": [2, 10, 3], "arm": ["a", "b c", "a"]}
BASE_ROWS = [["y", "x", "arm"], *map(list, zip(*EXPECTED_COLUMNS.values(), strict=True))]


def get_columns(table, names=EXPECTED_COLUMNS):
    """Return the columns `names` of `table` as lists, with None for missing values."""
    frame = table.select_columns(names).to_pandas().astype(object)
    return frame.where(frame.notna(), None).to_dict("list")


def make_workbook(**sheets):
    """Return the bytes of an .xlsx file. `sheets` maps each title to a list of rows."""
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def serialize_frame(method, frame):
    """Return the bytes that the method of `frame` named `method` writes."""
    getattr(frame, method)(content := io.BytesIO())
    return content.getvalue()

"""Write the .xls and .ods files of this directory. Run it here, with xlwt and odfpy installed."""

import datetime

import pandas as pd
import xlwt

ROWS = [
    ["y", "arm", "ok", "day"],
    [1.5, "größe", True, datetime.date(2021, 3, 1)],
    [-2, "a", False, datetime.date(1969, 12, 31)],
]

if __name__ == "__main__":
    pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_excel("workbook.ods", startrow=2, startcol=1, index=False)
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("data")
    for row_index, row in enumerate(ROWS):
        for column_index, value in enumerate(row):
            number_format = "DD/MM/YYYY" if isinstance(value, datetime.date) else "General"
            sheet.write(row_index, column_index, value, xlwt.easyxf(num_format_str=number_format))
    workbook.save("workbook.xls")

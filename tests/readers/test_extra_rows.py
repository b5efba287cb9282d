"""Rows that are not observations: Qualtrics headers and totals."""

import io

import pandas as pd
import pytest
from support.file_contents import BASE_CSV, BASE_ROWS, EXPECTED_COLUMNS, get_columns, make_workbook

import frmstan as fs

QUALTRICS_QUESTIONS = '"How sure, from 1\nto 7?",Which option?,arm\n'
QUALTRICS_IMPORT_IDS = '"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}","{""ImportId"":""arm""}"\n'
SITES_CSV = "site,y,x\na,12,1.5\nb,30,2.5\nc,21,4.1\nd,7,3.3\n"
SITE_TOTALS = [("a", 12), ("b", 30), ("Total", 42)]


@pytest.mark.parametrize(
    "content",
    [
        BASE_CSV.replace("\n", "\n" + QUALTRICS_QUESTIONS + QUALTRICS_IMPORT_IDS, 1),
        BASE_CSV.replace("\n", "\n" + QUALTRICS_IMPORT_IDS, 1),
        make_workbook(
            one=[
                ["StartDate", *BASE_ROWS[0]],
                ["Start Date", "How?", "Why?", "arm"],
                *([1, *row] for row in BASE_ROWS[1:]),
            ]
        ),
    ],
    ids=["csv", "csv without questions", "xlsx"],
)
def test_read_table_qualtrics_headers_are_skipped(read_content, content):
    assert get_columns(read_content(content)) == EXPECTED_COLUMNS


def test_model_qualtrics_headers_in_data_frame_raise():
    data = pd.read_csv(io.StringIO(BASE_CSV.replace("\n", "\n" + QUALTRICS_QUESTIONS + QUALTRICS_IMPORT_IDS, 1)))
    with pytest.raises(fs.FrmstanError, match=r"Qualtrics.*read_data"):
        fs.Model("arm ~ 1", data, "categorical")


@pytest.mark.parametrize(
    "content",
    [
        SITES_CSV + "Total,70,11.4\n",
        SITES_CSV + "Grand Total:,70,\n",
        SITES_CSV.replace("site", "") + "All,70,2.85\n",
        SITES_CSV.replace(",", ";").replace(".", ",") + "Gesamt;70;11,4\n",
        "y,site\n12,a\n30,b\n21,c\n7,d\n70,TOTAL\n",
        "id,y\n1,12\n2,30\n3,21\n4,7\nSum,70\n",
    ],
)
def test_read_table_labeled_sum_is_dropped(read_content, content):
    assert get_columns(read_content(content), ["y"]) == {"y": [12, 30, 21, 7]}


@pytest.mark.parametrize(
    ("content", "row_number"),
    [
        (SITES_CSV + ",70,\n", 5),
        (SITES_CSV + "e,70,11.4\n", 5),
        (SITES_CSV + "Total,95,14\n", 5),
        (SITES_CSV + "Mean,17.5,2.85\nSD,10.1,1.1\n", 5),
        (SITES_CSV + "Total,70,11.4\nMean,17.5,2.85\n", 5),
        (SITES_CSV.replace("a,", "Total,70,11.4\na,"), 1),
        ("site,y\na,1\na,5\na Total,6\nb,2\nb,9\nb Total,11\n", 3),
        (
            "site,year,y\n" + "".join(f"{site},{year},{y}\n" for site, y in SITE_TOTALS for year in range(2001, 2006)),
            11,
        ),
    ],
)
def test_read_table_other_summary_rows_require_keep_totals(read_content, content, row_number):
    with pytest.raises(fs.FrmstanError, match=f"Row {row_number} .*--keep-totals"):
        read_content(content)
    assert len(read_content(content, keep_totals=True)) == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    [
        "brand,y\nShell,1.62\nBP,1.71\nEsso,1.58\nTotal,1.66\n",
        "brand,y\n" + "Shell,1.62\nBP,1.61\nTotal,1.66\n" * 3,
        "rating,y\n" + "poor,1\ngood,3\naverage,2\n" * 3,
        "rating,y\npoor,1\naverage,2\ngood,3\naverage,2\n",
        "y,x\n1,5\n2,1\n3,4\n6,2\n",
        "surgery,y\npartial,4\nnone,6\npartial,3\ntotal hip,9\n",
        "nutrient,y\nnone,4.1\nnone,4.4\nN,5.2\nN,5.6\nP,4.8\nP,5.1\nall,7.3\nall,6.9\n",
        "id,brand,y\n1,Shell,1.62\n2,BP,1.71\n3,Esso,1.58\n4,Total,1.66\n",
    ],
)
def test_read_table_observations_that_resemble_totals_are_kept(read_content, content):
    assert len(read_content(content)) == content.count("\n") - 1

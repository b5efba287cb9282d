"""Error messages. Each block of error_messages.txt is an invalid formula, followed by the expected message."""

from pathlib import Path

import pytest
from support.data_frames import build_design_from_frame, build_training_frame

from frmstan.data.grouping import build_grouping_factor
from frmstan.errors import FrmstanError
from frmstan.formula.model_formula import bf
from frmstan.formula.term_algebra import expand_terms

BLOCKS = Path(__file__).with_name("error_messages.txt").read_text(encoding="utf-8").strip("\n").split("\n\n")
DATA = {
    "x": [1, 0, -1, 2],
    "weight": [1.5, 2, 3, float("inf")],
    "f": ["a", "b c", "bc", "a"],
    "q": ["1", "2", "1", "2"],
    "q2": [1, 2, 3, 4],
    "one": ["a"] * 4,
    "Intercept": [5, 6, 7, 8],
    "体重": [1, 2, 3, 4],
}


def get_error_message(formula):
    with pytest.raises(FrmstanError) as error_info:
        rhs = bf(formula).predictors["mu"]
        terms = expand_terms(rhs)
        frame = build_training_frame(rhs, DATA)
        build_design_from_frame(frame, rhs)
        for group in terms.group_terms:
            build_grouping_factor(frame, group.grouping)
    return str(error_info.value)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.partition("\n")[0])
def test_invalid_formula_raises_exact_message(block):
    formula, _, expected = block.partition("\n")
    assert get_error_message(formula) == expected

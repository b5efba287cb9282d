"""Reading of CmdStan's CSV output."""

import numpy as np
import pytest

from frmstan.engines.cmdstan.stan_csv import read_stan_csv, split_variables
from frmstan.errors import FrmstanError


def test_read_stan_csv_any_double_round_trips_exactly(tmp_path):
    numbers = np.random.default_rng(1).integers(0, 2**64, (200, 50), dtype=np.uint64).view(float)
    numbers[0, :5] = np.inf, -np.inf, np.nan, 5e-324, 0
    rows = "\n".join(",".join(f"{number:.17g}" for number in row) for row in numbers).replace("nan", "-nan", 1)
    (tmp_path / "draws.csv").write_text(f"# a\n{','.join('x' * 50)}\n# b, c\n{rows}\n# \n# timing\n")
    np.testing.assert_array_equal(read_stan_csv(tmp_path / "draws.csv", 200)[1], numbers)


@pytest.mark.parametrize("text", ["", "a,b\n", "a,b\n1,2\n3,4.12", "a,b\n1,2\n# timing\n", "a,b\n1,2\n3,e\n#\n"])
def test_read_stan_csv_truncated_file_raises(tmp_path, text):
    (tmp_path / "draws.csv").write_text(text)
    with pytest.raises(FrmstanError, match="incomplete"):
        read_stan_csv(tmp_path / "draws.csv", 2)


def test_split_variables_indexed_columns_fill_matching_elements():
    indices = [(i, j, k) for k in range(4) for j in range(3) for i in range(2)]
    names = ["a", *(f"t.{i + 1}.{j + 1}.{k + 1}" for i, j, k in indices), "v.1"]
    table = np.random.default_rng(1).normal(size=(2, 5, len(names)))
    variables = split_variables(names, table)
    assert [value.shape for value in variables.values()] == [(2, 5), (2, 5, 2, 3, 4), (2, 5, 1)]
    for column, index in enumerate(indices, 1):
        np.testing.assert_array_equal(variables["t"][:, :, *index], table[:, :, column])

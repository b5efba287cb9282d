"""The data and the assertion that the tests of saved fits share."""

import numpy as np
import pandas as pd

DATA = pd.DataFrame({"y": [1.0, 3, 2, 5, 4, 7], "x": [1, 2, 3, 4, 5, 7], "f": list("ababab")})


def assert_fits_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.as_draws(), expected.as_draws(), check_exact=True)
    pd.testing.assert_frame_equal(actual.prior_summary(), expected.prior_summary())
    np.testing.assert_array_equal(actual.log_lik(), expected.log_lik())
    assert (str(actual), actual.provenance) == (str(expected), expected.provenance)

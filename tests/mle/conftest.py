import json
from pathlib import Path

import pytest

import frmstan as fs


@pytest.fixture(scope="session")
def glmmtmb_reference():
    return json.loads((Path(__file__).parent / "glmmtmb_fits.json").read_text())


@pytest.fixture(scope="session")
def random_slopes_fit():
    return fs.Model("Reaction ~ Days + (Days | Subject)", fs.load_dataset("sleepstudy")).mle()


@pytest.fixture(scope="session")
def zero_inflated_fit():
    data = fs.load_dataset("Salamanders")
    return fs.Model("count ~ mined + (1 | site); zi ~ mined", data, "zero_inflated_poisson").mle()

import pytest

import frmstan as fs


@pytest.fixture(scope="session")
def sleepstudy_model():
    """The sleepstudy model with default priors."""
    return fs.Model("Reaction ~ Days + (Days | Subject)", fs.load_dataset("sleepstudy"))

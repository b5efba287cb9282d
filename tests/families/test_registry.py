"""The family registry, and the text representation of families."""

import pickle

import pytest
from families.examples import (
    COMPOSITIONAL_FAMILIES,
    NUMERIC_EXAMPLES,
    ORDINAL_FAMILIES,
    OTHER_FAMILIES,
    make_response_table,
)

import frmstan as fs
from frmstan.families.registry import get_families, to_family


def test_registry_has_no_family_without_example():
    assert set(get_families()) <= {*NUMERIC_EXAMPLES, *ORDINAL_FAMILIES, *COMPOSITIONAL_FAMILIES, *OTHER_FAMILIES}


def test_family_round_trips_through_text_and_pickle():
    for family in get_families().values():
        assert to_family(family.text).text == pickle.loads(pickle.dumps(family)).text == family.text


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.parametrize(("package", "family"), [("brms", "student()"), ("stats", "Gamma()")])
def test_family_with_r_package_prefix_gives_same_program(package, family):
    qualified, unqualified = (
        fs.Model("y ~ 1", make_response_table([1, 2]), text) for text in (f"{package}::{family}", family)
    )
    assert qualified.stancode() == unqualified.stancode()

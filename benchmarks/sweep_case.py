"""The definition of one model in sweep.py."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class SweepCase:
    """A data simulator, and a model in syntax that both brms and frmstan accept."""

    simulate_data: Callable  # takes a row count, and returns a data frame and the `data2` matrices by name
    row_counts: tuple[int, int]  # small and large
    formula: str
    family: str = "gaussian"
    prior: str = ""

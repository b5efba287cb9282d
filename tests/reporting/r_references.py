"""Writes r_references.json: bayestestR's results on synthetic draws, and performance's ICCs of glmmTMB's fits.

Run from the project root: PYTHONPATH=tests python tests/reporting/r_references.py
"""

import json
import subprocess
import tempfile
from pathlib import Path

from support.synthetic_draws import CHAIN_COUNT, make_synthetic_draws

import frmstan as fs

DIRECTORY = Path(__file__).parent


def main():
    cases = json.loads((DIRECTORY / "r_cases.json").read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as input_directory:
        for name, (dataset, formula, family) in cases["rope"].items():
            draws = make_synthetic_draws(fs.Model(formula, fs.load_dataset(dataset), family))
            draws.to_csv(Path(input_directory, f"{name}.csv"), index=False)
        subprocess.run(["Rscript", DIRECTORY / "r_references.R", input_directory, str(CHAIN_COUNT)], check=True)


if __name__ == "__main__":
    main()

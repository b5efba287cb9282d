"""Regenerates brms_summaries.json.

Run from the project root: PYTHONPATH=tests python tests/posterior/brms_summaries.py
"""

import json
import subprocess
import tempfile
from pathlib import Path

from support.synthetic_draws import CHAIN_COUNT, make_pathological_chains, make_synthetic_posterior

import frmstan as fs

SCRIPT_DIRECTORY = Path(__file__).parent

with tempfile.TemporaryDirectory() as directory:
    for name, case in json.loads((SCRIPT_DIRECTORY / "brms_cases.json").read_text()).items():
        data = fs.load_dataset(case["data"])
        model = fs.Model(fs.bf(*case["formula"]), data, case["family"], case.get("prior"), sample_prior="yes")
        make_synthetic_posterior(model).as_draws().to_csv(f"{directory}/{name}.csv", index=False)
        levels = {column: list(data[column].cat.categories) for column in data.select_dtypes("category")}
        Path(directory, f"{name}.json").write_text(json.dumps({"columns": data.to_dict("list"), "levels": levels}))
    shapes = ((4, 1000), (2, 203), (3, 50), (1, 100), (2, 13), (4, 8))
    pathological = {
        f"{chains}x{length}": make_pathological_chains(chains, length).tolist() for chains, length in shapes
    }
    Path(directory, "pathological.json").write_text(json.dumps(pathological))
    subprocess.run(["Rscript", SCRIPT_DIRECTORY / "brms_summaries.R", directory, str(CHAIN_COUNT)], check=True)

"""Checks that the compiler STANC accepts the program of every parity case in each GROUP.

Usage: stanc_accepts.py PARITY_DIRECTORY STANC GROUP...
"""

import importlib
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

parity_directory, stanc_path, groups = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
sys.path.insert(0, str(parity_directory))
parity_check = importlib.import_module("check")
warnings.simplefilter("ignore")
cases = {name: case for name, _, case in parity_check.cases(parity_directory) if name.split("/")[0] in groups}
rejected_count = 0
with tempfile.TemporaryDirectory() as directory:
    for name, case in cases.items():
        program = parity_check.build(parity_directory, case).stancode()
        (Path(directory) / "model.stan").write_text(program, encoding="utf-8")
        process = subprocess.run([stanc_path, "--O1", "model.stan"], cwd=directory, capture_output=True, text=True)
        if process.returncode:
            rejected_count += 1
            print(f"{name}:\n{process.stderr}")
print(f"stanc accepted {len(cases) - rejected_count} of {len(cases)} programs")
sys.exit(bool(rejected_count or not cases))

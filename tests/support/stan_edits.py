"""Edits of generated Stan programs that depend on as little of their text as possible, and CmdStan CSV files."""

import re

import numpy as np

from frmstan.engines import SamplerOptions
from frmstan.engines.stanli.engine import StanliEngine


def append_to_block(code, block, statements):
    """Return `code` with `statements` at the end of `block`. Absent transformed parameters are added."""
    if block == "transformed parameters" and f"\n{block} {{" not in code:
        code = code.replace("\nmodel {", f"\n{block} {{\n}}\nmodel {{")
    end = code.index("\n}", code.index(f"\n{block} {{"))
    return f"{code[:end]}\n  {statements}{code[end:]}"


def replace_once(code, pattern, replacement):
    """Return `code` with the first match of the regular expression `pattern` outside comment lines replaced."""
    edited, count = re.subn(rf"(?m)^(?! *//)(.*?){pattern}", rf"\g<1>{replacement}", code, count=1)
    assert count == 1, pattern
    return edited


def write_run(directory, code, data, digit_count=8, data_file="absent.json", draw_count=150):
    """Sample `code` on `data`, write two chains to `directory` in CmdStan's format, and return their paths."""
    options = SamplerOptions(chains=2, draws=draw_count, warmup=100, seed=1, cores=1, progress=False)
    raw_draws = StanliEngine().sample(code, data, options)
    columns = {
        ".".join([name, *(str(i + 1) for i in index[::-1])]): value[:, :, *index[::-1]]
        for name, value in (raw_draws.stats | raw_draws.values).items()
        for index in np.ndindex(value.shape[:1:-1])
    }
    settings = {"stan_version_major": 2, "stan_version_minor": 38, "model": "run_model", "num_samples": draw_count}
    settings |= {"num_warmup": 100, "save_warmup": "false (Default)", "thin": 1, "file": data_file, "seed": 1}
    header = "\n".join([*(f"# {name} = {value}" for name, value in settings.items()), ",".join(columns)])
    paths = [directory / f"run-{number}.csv" for number in (1, 2)]
    for path, table in zip(paths, np.stack(list(columns.values()), axis=-1), strict=True):
        np.savetxt(path, table, f"%.{digit_count}g", ",", header=header, footer="# Elapsed Time", comments="")
    return paths

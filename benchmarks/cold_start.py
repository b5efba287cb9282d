"""Measures the wall-clock time from a new process with empty caches to the printed summary of sleepstudy."""

import tempfile
from pathlib import Path

from models import CASES
from timing import measure_wall_seconds
from tools import build_argument_parser, run_tool


def main():
    options = build_argument_parser(__doc__).parse_args()
    case, seconds_by_tool = CASES["sleepstudy"], {}
    case.load_data()  # keeps this process's lazy imports out of the first measurement
    for tool in options.tools:
        with tempfile.TemporaryDirectory() as directory:
            seconds_by_tool[tool] = measure_wall_seconds(
                run_tool, tool, "sleepstudy", case, Path(directory), options, is_cold_start=True
            )
    for tool, seconds in seconds_by_tool.items():
        print(f"{tool:8} {seconds:6.1f} s  {seconds / min(seconds_by_tool.values()):5.1f} times the fastest")


if __name__ == "__main__":
    main()

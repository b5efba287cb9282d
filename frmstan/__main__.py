"""The entry point of `python -m frmstan`."""

from frmstan.cli import main

main(prog_name="frmstan")

"""The interpreter for R expressions on columns."""

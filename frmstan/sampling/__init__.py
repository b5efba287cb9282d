"""Sampling: the mode search, warm-up, runs on an engine, the log density check and recovery of the variables."""

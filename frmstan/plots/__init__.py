"""Plotting functions that take arrays and tables."""

"""Summaries, diagnostics, hypothesis tests and ArviZ conversion of posterior draws."""

"""Passes that make the likelihood cheaper to evaluate."""

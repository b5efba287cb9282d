"""Conditional and average marginal effects."""

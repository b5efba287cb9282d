"""Maximization of the objective."""

"""Constraining transforms and their log-Jacobians."""

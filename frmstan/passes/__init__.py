"""Optimizer passes: rewrites that speed up sampling and leave the posterior unchanged."""

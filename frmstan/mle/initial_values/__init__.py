"""Initial values for the optimizer."""

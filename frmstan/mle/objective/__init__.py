"""The marginal log likelihood as a function of the unconstrained parameter vector."""

"""Binds a formula to its data, family and priors, and produces the intermediate representation (IR)."""

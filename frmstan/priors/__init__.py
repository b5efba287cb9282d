"""Priors: the defaults of brms, user specifications, and their resolution for each parameter."""

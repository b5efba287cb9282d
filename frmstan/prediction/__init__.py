"""Predictions, log likelihoods and marginal effects, computed from draws."""

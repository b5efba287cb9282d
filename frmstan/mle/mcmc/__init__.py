"""Samplers that start from a maximum likelihood fit."""

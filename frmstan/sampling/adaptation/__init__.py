"""Sampler adaptation: initial values, the metric and the step size."""

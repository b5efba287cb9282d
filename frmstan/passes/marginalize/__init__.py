"""Passes that integrate parameters out analytically."""

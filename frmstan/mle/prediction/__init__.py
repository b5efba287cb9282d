"""Predictions with delta-method uncertainty."""

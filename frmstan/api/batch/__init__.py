"""Batch fitting: one model, fitted to many data sets."""

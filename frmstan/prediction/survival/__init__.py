"""Survival, hazard and restricted mean curves of time-to-event models."""

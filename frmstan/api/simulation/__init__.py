"""Data simulation and simulation-based calibration."""

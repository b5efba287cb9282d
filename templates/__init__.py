"""The layout of generated programs."""

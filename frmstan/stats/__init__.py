"""Model-independent statistics of arrays of draws."""

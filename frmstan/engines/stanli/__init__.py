"""The embedded engine, stanli."""

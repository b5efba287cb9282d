"""Calls to Stan functions as IR functions, which the embedded engine evaluates over draws and rows."""

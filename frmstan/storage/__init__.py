"""Serialization and caching of fits."""

"""The public classes and functions, and the features that are built on them."""

"""Combinators that apply zero inflation, hurdles, truncation, censoring and mixing to any univariate distribution."""

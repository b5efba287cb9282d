"""The response variable and its additions, such as `trials()` and `cens()`."""

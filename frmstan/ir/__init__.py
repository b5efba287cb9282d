"""The intermediate representation (IR): typed expression trees, and the statistical model built from them."""

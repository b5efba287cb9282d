"""The operator library of the expression tree."""

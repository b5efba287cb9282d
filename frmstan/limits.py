"""Limits on the size of inputs. Each is checked before the corresponding memory is allocated."""

# Characters in a formula.
MAX_FORMULA_LENGTH = 200_000
# Nesting depth of brackets, calls and prefix operators. A chain of sums or products adds no depth.
MAX_FORMULA_DEPTH = 50
# Terms in one right-hand side, after `*`, `/`, `^` and `.` are expanded.
MAX_FORMULA_TERMS = 10_000
# Pairs of terms that one operator may multiply, counted before duplicates are removed.
MAX_TERM_PAIRS = 1_000_000
# Values in a range or sequence, such as `1:10`.
MAX_SEQUENCE_LENGTH = 100_000
# Degree of `poly()` and of an ordered factor's contrasts. R has the same limit.
MAX_POLYNOMIAL_DEGREE = 94
# Interior knots of `bs()` or `ns()`. The cost is quadratic in their number.
MAX_SPLINE_KNOTS = 1_000
# Levels of a factor with sum or Helmert contrasts. The size of the contrast matrix is quadratic in their number.
MAX_CONTRAST_LEVELS = 2_000
# Columns of one design matrix.
MAX_DESIGN_COLUMNS = 20_000
# Coefficients of one unstructured group-level term, which has an sd for each and, without `||`, pairwise correlations.
MAX_GROUP_COEFFICIENTS = 1_000
# Rows times columns of one design matrix: 4 GB of doubles.
MAX_DESIGN_ENTRIES = 500_000_000
# Lines above the header of a data file, unless --skip gives their number.
MAX_PREAMBLE_LINES = 100

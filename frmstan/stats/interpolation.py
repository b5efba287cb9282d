"""Evaluation of an expensive smooth function at many points, by a polynomial that is validated on held-out points."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from frmstan.ir.expr import Array

_MAX_DIMENSIONS, _MAX_DEGREE, _MAX_TERMS = 5, 16, 130
_TRAINING_SIZE, _VALIDATION_SIZE = 300, 150
_MIN_POINTS = 4 * (_TRAINING_SIZE + _VALIDATION_SIZE)
_TOLERANCE = 1e-6  # relative to the values if they are all positive, and otherwise to their standard deviation


def find_extreme_indices(inputs: Sequence[Array]) -> list[int]:
    """Return the index of the minimum and of the maximum of each of the vectors `inputs`."""
    return [int(select(values)) for values in inputs for select in (np.argmin, np.argmax)]


def evaluate_by_interpolation(compute_values: Callable[[Array], Array], inputs: Sequence[Array]) -> Array:
    """Return `compute_values(indices)` for all indices of the vectors `inputs`, which determine the values.

    If a polynomial that is fitted to a sample predicts a second sample to within `_TOLERANCE`, it gives the value of
    each point whose leverage does not exceed that sample's. All other values are computed.
    """
    indices = np.arange(len(inputs[0]))
    varying = [values for values in inputs if (values != values[0]).any()]
    if (
        len(indices) < _MIN_POINTS
        or not 0 < len(varying) <= _MAX_DIMENSIONS
        or not np.isfinite(np.stack(varying)).all()
    ):
        return compute_values(indices)
    shuffled = np.random.default_rng(0).permutation(indices)
    training = np.union1d(shuffled[:_TRAINING_SIZE], find_extreme_indices(varying))
    validation = np.setdiff1d(shuffled[-_VALIDATION_SIZE:], training)
    training_values, validation_values = compute_values(training), compute_values(validation)
    is_positive = min(training_values.min(), validation_values.min()) > 0
    targets = np.log(training_values) if is_positive else training_values
    tolerance = _TOLERANCE * (validation_values if is_positive else training_values.std())
    for basis in _iterate_bases(varying):
        left, singular_values, right = np.linalg.svd(basis[training], full_matrices=False)
        whitened = basis @ (right.T / np.maximum(singular_values, 1e-10 * singular_values[0]))
        with np.errstate(over="ignore"):
            values = np.exp(whitened @ (left.T @ targets)) if is_positive else whitened @ (left.T @ targets)
        if (np.abs(values[validation] - validation_values) <= tolerance).all():
            break
    else:
        return compute_values(indices)
    leverages = np.square(whitened).sum(axis=1)
    if len(outliers := indices[leverages > leverages[validation].max()]):
        values[outliers] = compute_values(outliers)
    return values


def _iterate_bases(inputs: Sequence[Array]) -> Iterator[Array]:
    """Yield the polynomials of `inputs`, and then those with log(1 - x), which the mean of a hurdle family needs."""
    yield (basis := _build_basis(inputs))
    if complements := [np.log1p(-values) for values in inputs if values.max() < 1]:
        yield np.column_stack([basis, *complements])


def _build_basis(inputs: Sequence[Array]) -> Array:
    """Return the Chebyshev polynomials of `inputs` up to a total degree, by column. Positive inputs are logged."""
    degrees = range(_MAX_DEGREE + 1)
    max_degree = max(degree for degree in degrees if math.comb(degree + len(inputs), degree) <= _MAX_TERMS)
    transformed = (np.log(values) if values.min() > 0 else values for values in inputs)
    factors = [chebvander(2 * (x - x.min()) / (np.ptp(x) or 1) - 1, max_degree).T for x in transformed]
    exponents = (powers for powers in product(range(max_degree + 1), repeat=len(inputs)) if sum(powers) <= max_degree)
    return np.array([math.prod(factor[k] for factor, k in zip(factors, powers, strict=True)) for powers in exponents]).T

"""Evaluates one Stan expression for many argument values, with generated programs that stanli compiles to graphs.

`stanli.Function` interprets its code, and is about 40 times slower. A generated program has a fixed number of lanes,
each of which evaluates the expression once per call. Real arguments are its parameters, so they change between calls.
A graph needs integers at compile time, so they are data, and each lane serves one combination of their values.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from frmstan.engines.errors import format_output_tail
from frmstan.engines.expression import BatchResult, StanExpression
from frmstan.engines.stan_json import to_stan_json
from frmstan.engines.stanli.engine import translate_program, validate_stanli_version
from frmstan.engines.stanli.private_api import BridgeStanGenerator, BridgeStanModel
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array

_TARGET_LANE_COUNT = 64  # enough to amortize a call from Python
_MAX_LANE_COUNT = 128  # per program, whose compile time grows faster than its lanes
_MAX_CACHED_MODELS = 256
# Marks the lanes to evaluate. stanli first runs a program at arbitrary points, where no lane may fail.
_ACTIVE_FLAG = 12345
_evaluation_lock = threading.Lock()


class _Layout(NamedTuple):
    """The shapes in one lane, and the index of the argument whose derivative replaces the result, if any."""

    argument_shapes: tuple[tuple[int, ...], ...]
    result_shape: tuple[int, ...]
    gradient_index: int | None


def evaluate_batch(
    expression: StanExpression,
    values: Sequence[Array],
    result_shape: tuple[int, ...] = (),
    gradient_index: int | None = None,
    seed: int = 0,
) -> BatchResult:
    """Evaluate `expression` at `values`, which have a leading batch axis of a common length or of length 1.

    Each result has `result_shape`. With `gradient_index`, return the derivative for that argument, where it and the
    result are scalars. `seed` determines the results of `_rng` functions.
    """
    batch_size = np.broadcast_shapes((1,), *(value.shape[:1] for value in values))[0]
    layout = _Layout(tuple(value.shape[1:] for value in values), result_shape, gradient_index)
    matrices = [  # in column-major order, as Stan reads a matrix
        value.T.reshape(math.prod(value.shape[1:]), len(value)).T for value in values
    ]
    target_lane_count = max(
        1, _TARGET_LANE_COUNT // max([math.prod(result_shape), *(matrix.shape[1] for matrix in matrices), 1])
    )
    pairs = list(zip(expression.arguments, matrices, strict=True))
    static = [matrix for argument, matrix in pairs if argument.is_static]
    dynamic = [np.broadcast_to(matrix, (batch_size, matrix.shape[1])) for arg, matrix in pairs if not arg.is_static]
    results = np.full((batch_size, math.prod(result_shape)), np.nan)
    is_rejected, message, generator = np.zeros(batch_size, dtype=bool), "", BridgeStanGenerator(seed)
    with _evaluation_lock:
        for keys, indices in _assign_lanes(static, batch_size, target_lane_count):
            program = _load_program(expression, keys.tobytes(), len(keys), layout)
            is_active = indices >= 0
            outputs, failures, error = program.run(is_active, [matrix[indices] for matrix in dynamic], generator)
            results[indices[is_active]], is_rejected[indices[is_active]] = outputs[is_active], failures[is_active]
            message = message or error
    return BatchResult(results.reshape(batch_size, *result_shape), is_rejected, message)


def _assign_lanes(static: Sequence[Array], batch_size: int, target_lane_count: int) -> Iterator[tuple[Array, Array]]:
    """Yield each program's `static` values by lane, and its batch indices by call and lane, with -1 for an idle lane.

    The assignment depends only on the arguments, so that random draws do not depend on the state of the cache.
    """
    if not batch_size:
        return
    key_count = max(map(len, static), default=1)
    keys = np.hstack([np.empty((key_count, 0)), *(np.broadcast_to(x, (key_count, x.shape[1])) for x in static)])
    order = np.lexsort(keys.T) if key_count > 1 else np.arange(batch_size)
    is_new_key = (np.diff(keys[order], axis=0) != 0).any(axis=1) if key_count > 1 else np.zeros(0, dtype=bool)
    starts = np.flatnonzero(np.append(True, is_new_key))
    counts = np.diff(starts, append=batch_size)
    lane_counts = -(-counts * target_lane_count // batch_size)
    by_count = np.argsort(-counts, kind="stable")  # lanes with similar loads share a program
    groups = np.repeat(by_count, lane_counts[by_count])
    offsets = np.concatenate([np.arange(count) for count in lane_counts[by_count]])
    step = _MAX_LANE_COUNT * target_lane_count // _TARGET_LANE_COUNT
    for first in range(0, len(groups), step):
        lane_groups = groups[first : first + step]
        call_count = (-(-counts[lane_groups] // lane_counts[lane_groups])).max()
        ranks = offsets[first : first + step] + np.arange(call_count)[:, None] * lane_counts[lane_groups]
        is_active = ranks < counts[lane_groups]
        yield keys[order[starts[lane_groups]]], np.where(is_active, order[starts[lane_groups] + ranks * is_active], -1)


class _LaneProgram:
    """A compiled program of `expression`, whose lanes have the static values `keys` and the shapes in `layout`."""

    def __init__(self, expression: StanExpression, keys: Array, layout: _Layout) -> None:
        validate_stanli_version()
        data = {"lane_count_": np.asarray(len(keys))}
        column, dynamic_sizes = 0, {}
        for index, (argument, shape) in enumerate(zip(expression.arguments, layout.argument_shapes, strict=True)):
            if argument.is_static:
                value = keys[:, column : column + math.prod(shape)].reshape(len(keys), *shape, order="F")
                data[f"argument_{index}_"] = value.astype(int if argument.is_integer else float)
                column += math.prod(shape)
            else:
                dynamic_sizes[index] = math.prod(shape)
        gradient_index, self._result_width = layout.gradient_index, math.prod(layout.result_shape)
        self._gradient_block = None if gradient_index is None else 1 + list(dynamic_sizes).index(gradient_index)
        result_width = self._result_width if gradient_index is None else 0
        expected_size = len(keys) * (1 + sum(dynamic_sizes.values()) + result_width)
        # Under a condition, the time of a loop over a vector is quadratic in its length. A single lane needs no flag,
        # unless it fails at stanli's arbitrary points.
        for uses_flags in (False, True) if len(keys) == 1 and gradient_index is None else (True,):
            mir = translate_program(_format_program(expression, layout, uses_flags))
            try:
                self._model = BridgeStanModel(mir, to_stan_json(data))
            except RuntimeError as error:
                raise _make_unsupported_error(expression, str(error)) from error
            if self._model.output_size == expected_size:
                return
        raise _make_unsupported_error(expression, "It uses a feature that the engine lacks.")

    def run(
        self, is_active: Array, arguments: Sequence[Array], generator: BridgeStanGenerator
    ) -> tuple[Array, Array, str]:
        """Return the results and the mask of failures, by call and lane, and the first error.

        `is_active` and each of the dynamic `arguments` are indexed by call and lane.
        """
        call_count, lane_count = is_active.shape
        blocks = [is_active * float(_ACTIVE_FLAG), *(argument.reshape(call_count, -1) for argument in arguments)]
        results, errors = self._call_model(np.hstack(blocks), lane_count, generator)
        failures, message = np.zeros(is_active.shape, dtype=bool), ""
        for call in (call for call, error in enumerate(errors) if error):
            # An error aborts a call, so repeat it for one lane at a time.
            lanes = np.flatnonzero(is_active[call])
            points = np.tile(np.hstack([block[call] for block in blocks]), (len(lanes), 1))
            points[:, :lane_count] = (lanes[:, None] == np.arange(lane_count)) * _ACTIVE_FLAG
            lane_results, lane_errors = self._call_model(points, lane_count, generator)
            results[call, lanes] = lane_results[np.arange(len(lanes)), lanes]
            failures[call, lanes] = list(map(bool, lane_errors))
            message = message or errors[call]
        results[failures] = np.nan
        return results, failures, message

    def _call_model(self, points: Array, lane_count: int, generator: BridgeStanGenerator) -> tuple[Array, list[str]]:
        """Return the results at each row of `points`, by lane, and each row's error message or ""."""
        points = np.ascontiguousarray(points, dtype=float)
        outputs = np.empty((len(points), self._model.output_size))
        addresses = zip(_get_row_addresses(points), _get_row_addresses(outputs), strict=True)
        if self._gradient_block is not None:
            errors = [self._model.write_gradient(point, output) for point, output in addresses]
            return outputs.reshape(len(points), -1, lane_count, 1)[:, self._gradient_block], errors
        errors = [self._model.write_outputs(point, output, generator) for point, output in addresses]
        # Stan writes an array with its first index varying fastest.
        return outputs[:, points.shape[1] :].reshape(len(points), self._result_width, lane_count).mT, errors


def _get_row_addresses(matrix: Array) -> range:
    """Return the memory address of each row of the C-contiguous `matrix`."""
    return range(matrix.ctypes.data, matrix.ctypes.data + matrix.nbytes, matrix[0].nbytes)


@lru_cache(maxsize=_MAX_CACHED_MODELS)
def _load_program(expression: StanExpression, keys: bytes, lane_count: int, layout: _Layout) -> _LaneProgram:
    """Return the cached `_LaneProgram` of these arguments. `keys` is the buffer of its matrix of static values."""
    return _LaneProgram(expression, np.frombuffer(keys).reshape(lane_count, len(keys) // (8 * lane_count)), layout)


def _format_program(expression: StanExpression, layout: _Layout, uses_flags: bool) -> str:
    """Return the program whose lanes compute `expression` as generated quantities, or for a gradient as its target.

    With `uses_flags`, it evaluates only the active lanes.
    """
    data = ["int lane_count_;"]
    parameters = ["vector[lane_count_] flags_;"]
    for index, (argument, shape) in enumerate(zip(expression.arguments, layout.argument_shapes, strict=True)):
        declaration = f"{_format_lane_type(shape, argument.is_integer)} argument_{index}_;"
        (data if argument.is_static else parameters).append(declaration)
    value = expression.template.format(*(f"argument_{index}_[lane_]" for index in range(len(expression.arguments))))
    loop = "for (lane_ in 1:lane_count_)" + (f" if (flags_[lane_] == {_ACTIVE_FLAG})" if uses_flags else "")
    body = (
        f"generated quantities {{ {_format_lane_type(layout.result_shape)} result_; {loop} result_[lane_] = {value}; }}"
        if layout.gradient_index is None
        else f"model {{ {loop} target += {value}; }}"
    )
    blocks = {"functions": [expression.source], "data": data, "parameters": parameters}
    return "".join(f"{name} {{{'\n'.join(lines)}\n}}\n" for name, lines in blocks.items()) + body


def _format_lane_type(shape: tuple[int, ...], is_integer: bool = False) -> str:
    """Return the Stan type that holds a value of `shape` for each lane, with integer elements if `is_integer`."""
    if is_integer:
        return f"array[{', '.join(map(str, ('lane_count_', *shape)))}] int"
    if not shape:
        return "vector[lane_count_]"
    return f"array[lane_count_] {('vector', 'matrix')[len(shape) - 1]}{list(shape)}"


def _make_unsupported_error(expression: StanExpression, reason: str) -> FrmstanError:
    """Return the error for an `expression` that stanli cannot compile, for `reason`."""
    return FrmstanError(
        f"The embedded engine cannot evaluate {expression.abbreviation}:\n{format_output_tail(reason)}\n"
        "Rewrite the Stan function without tuples and complex numbers."
    )

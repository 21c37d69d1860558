"""The operations that are known to keep an axis.

An operation keeps axis `a` of an operand as axis `b` of its result if the operand's entries at
index `i` along `a` affect only the result's entries at index `i` along `b`. An operation that is
not listed here keeps none.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxcurv._tracing.constants import known_entries
from jaxcurv._tracing.graph import Node, Op

BROADCASTING = {"add", "add_any", "sub", "mul", "div", "max", "min", "pow"}
# Result number `i` is operand number `i`.
PAIRWISE = ("device_put", "optimization_barrier")
# The linear maps of either of two operands.
PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
SUMS = ("reduce_sum", "psum", "psum_invariant")

ENTRYWISE = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bessel_i0e",
    "bessel_i1e",
    "cbrt",
    "ceil",
    "clamp",
    "complex",
    "conj",
    "convert_element_type",
    "copy",
    "cos",
    "cosh",
    "digamma",
    "erf",
    "erf_inv",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "igamma",
    "igamma_grad_a",
    "igammac",
    "imag",
    "integer_pow",
    "layout_constraint",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "logistic",
    "mark",
    "name",
    "neg",
    "one_minus_square",
    "polygamma",
    "pvary",
    "real",
    "reduce_precision",
    "regularized_incomplete_beta",
    "rem",
    "reshard",
    "round",
    "rsqrt",
    "select_n",
    "sharding_constraint",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "stop_gradient",
    "tan",
    "tanh",
    "zeta",
]
# These move entries only along an axis whose length they change.
_RESIZING = "concatenate dynamic_slice dynamic_update_slice slice split tile"
_CUMULATIVE = "cumlogsumexp cummax cummin cumprod cumsum"
_DECOMPOSITIONS = "cholesky eig eigh lu qr svd triangular_solve"
_REDUCTIONS = "reduce_max reduce_min reduce_prod"
_SCATTERS = "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub"
_WINDOWS = """
reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add select_and_scatter_add
"""

# From an operation, an operand's number and an axis of the result to that operand's axis.
Rule = Callable[[Op, int, int], int | None]


def _rank(op: Op, index: int) -> int:
    return len(op.inputs[index].shape)


def _without(rank: int, dropped: Sequence[int]) -> list[int]:
    return [i for i in range(rank) if i not in dropped]


def _except(name: str) -> Rule:
    """For an operation that mixes along the axis or axes in its parameter `name`."""
    return lambda op, _, axis: None if axis in np.ravel(op.params.get(name, axis)) else axis


def _reduced(op: Op, index: int, axis: int) -> int | None:
    axes = op.params["axes"]
    # A named axis may run over the replicas of the batch.
    local = all(isinstance(i, int | np.integer) for i in axes)
    return _without(_rank(op, index), axes)[axis] if local else None


def _broadcast(op: Op, index: int, axis: int) -> int | None:
    kept = op.params["broadcast_dimensions"]
    return kept.index(axis) if axis in kept else None


def free_axes(op: Op, index: int) -> list[int]:
    """Those of an operand of `dot_general` that are neither contracted nor of its batch."""
    contracted, batch = op.params["dimension_numbers"]
    return _without(_rank(op, index), (*contracted[index], *batch[index]))


def _product(op: Op, index: int, axis: int) -> int | None:
    batch = op.params["dimension_numbers"][1]
    free: list = free_axes(op, index)
    others = [None] * (len(op.outputs[0].shape) - len(batch[index]) - len(free))
    return [*batch[index], *(others + free if index else free + others)][axis]


def _ragged_product(op: Op, index: int, axis: int) -> int | None:
    plain = [_rank(op, 0), _rank(op, 1), len(op.outputs[0].shape)] == [2, 3, 2]
    contracted = op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]
    return 0 if plain and tuple(contracted) == (1,) and index == axis == 0 else None


def _convolution(op: Op, index: int, axis: int) -> int | None:
    image, _, result = op.params["dimension_numbers"]
    return image[0] if index == 0 and axis == result[0] else None


def _window(op: Op, index: int, axis: int) -> int | None:
    single = op.params["window_dimensions"][axis] == op.params["window_strides"][axis] == 1
    return axis if single and not any(op.params["padding"][axis]) else None


def _counts_along(indices: Node, column: int, axis: int) -> bool:
    """Whether one column of a gather's or a scatter's indices is `arange` along `axis`."""
    values = np.moveaxis(known_entries(indices)[..., column], axis, -1)
    return bool(np.all(values == np.arange(values.shape[-1])))


def _gather(op: Op, index: int, axis: int) -> int | None:
    if index:
        return None
    numbers = op.params["dimension_numbers"]
    if axis in numbers.offset_dims:
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return _without(_rank(op, 0), dropped)[numbers.offset_dims.index(axis)]
    along = sum(i not in numbers.offset_dims for i in range(axis))
    if along in numbers.start_indices_batching_dims:
        return numbers.operand_batching_dims[numbers.start_indices_batching_dims.index(along)]
    # `h[jnp.arange(n), last]` picks one position of each example.
    for column, source in enumerate(numbers.start_index_map):
        if op.params["slice_sizes"][source] == 1 and _counts_along(op.inputs[1], column, along):
            return source
    return None


def _scatter(op: Op, index: int, axis: int) -> int | None:
    if index < 2:
        return None if index else axis
    numbers = op.params["dimension_numbers"]
    scattered = _without(_rank(op, 2), numbers.update_window_dims)
    if axis in numbers.operand_batching_dims:
        which = numbers.operand_batching_dims.index(axis)
        return scattered[numbers.scatter_indices_batching_dims[which]]
    if axis not in numbers.inserted_window_dims:
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        return numbers.update_window_dims[_without(_rank(op, 0), dropped).index(axis)]
    if axis not in numbers.scatter_dims_to_operand_dims:
        return None
    column = numbers.scatter_dims_to_operand_dims.index(axis)
    return next(
        (x for i, x in enumerate(scattered) if _counts_along(op.inputs[1], column, i)), None
    )


def _stack(op: Op, index: int, axis: int) -> int | None:
    return None if axis == op.params["axis"] else axis - (axis > op.params["axis"])


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        [*BROADCASTING, *PAIRWISE, *ENTRYWISE, *_RESIZING.split()],
        lambda op, index, axis: axis,
    ),
    **dict.fromkeys([*_CUMULATIVE.split(), "top_k"], _except("axis")),
    **dict.fromkeys(
        _DECOMPOSITIONS.split(), lambda op, i, axis: axis if axis < _rank(op, i) - 2 else None
    ),
    **dict.fromkeys([*SUMS, *_REDUCTIONS.split()], _reduced),
    **dict.fromkeys([*_SCATTERS.split(), *_SCATTERS.replace("-", "_").split()], _scatter),
    **dict.fromkeys(_WINDOWS.split(), _window),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "fft": lambda op, i, axis: (
        axis if axis < _rank(op, i) - len(op.params["fft_lengths"]) else None
    ),
    "gather": _gather,
    "pad": lambda op, _, axis: None if any(op.params["padding_config"][axis]) else axis,
    "ragged_dot_general": _ragged_product,
    "rev": _except("dimensions"),
    "sort": _except("dimension"),
    "squeeze": lambda op, i, axis: _without(_rank(op, i), op.params["dimensions"])[axis],
    "stack": _stack,
    "transpose": lambda op, _, axis: op.params["permutation"][axis],
    "unstack": lambda op, i, axis: _without(_rank(op, i), [op.params["axis"]])[axis],
}


def kept_axis(result: Node, index: int, axis: int) -> int | None:
    """The axis of source number `index` that `result` keeps as `axis`, if there is one.

    A node's sources are what control flow passes on to it, or else its operation's operands.
    """
    op, found = result.op, None
    if result.links:
        source = result.links[index]
        # A scan adds or takes away one leading axis.
        found = axis + len(source.shape) - len(result.shape)
    else:
        assert op is not None
        source = op.inputs[index]
        if op.name in RULES and source.shape:
            found = RULES[op.name](op, index, axis)
    kept = found is not None and found >= 0 and source.shape[found] == result.shape[axis]
    return found if kept else None


def spans(op: Op) -> tuple[list[tuple[int, int, int]], list[tuple[int, int, int]]]:
    """For a reshape's operand and result: each axis, its stride, and that times its length."""

    def of(shape: Sequence[int], order: Sequence[int]) -> list[tuple[int, int, int]]:
        sizes = [shape[axis] for axis in order]
        return [(x, math.prod(sizes[i + 1 :]), math.prod(sizes[i:])) for i, x in enumerate(order)]

    before, after = op.inputs[0].shape, op.outputs[0].shape
    return of(before, op.params["dimensions"] or range(len(before))), of(after, range(len(after)))


def origins(node: Node, axis: int) -> Iterator[tuple[Node, int]]:
    """The inputs and constants, each with its axis, that `axis` of `node` is proved to be."""
    pending, seen = [(node, axis)], set()
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        (node, axis), op = place, place[0].op
        if op is None and not node.links:
            yield place
        elif op and op.name == "reshape":
            before, after = spans(op)
            pending += [(op.inputs[0], x[0]) for x in before if x[1:] == after[axis][1:]]
        else:
            for i, source in enumerate(node.links or (op.inputs if op else ())):
                if (own := kept_axis(node, i, axis)) is not None:
                    pending.append((source, own))

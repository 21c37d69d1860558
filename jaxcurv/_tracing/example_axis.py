"""Follows the axis of examples back from the marks, and finds where shared values meet it."""

import math
from collections import defaultdict
from typing import NamedTuple

from jaxcurv._tracing import compat
from jaxcurv._tracing.graph import Node, Op, walk
from jaxcurv._tracing.model import Model


class Examples(NamedTuple):
    """Index `i` along `axis` belongs to example `i // inner % number`."""

    axis: int
    inner: int
    number: int


# All of a value that serves a loss of one example belongs to that example.
SINGLE = Examples(0, 1, 1)
BROADCASTING = {"add", "add_any", "sub", "mul", "div", "max", "min", "pow"}


def locate(model: Model) -> dict[Node, Examples]:
    """Where the examples are, in each value that has them on one axis."""
    found: dict[Node, Examples | None] = {}
    pending: list[tuple[Node, Examples | None]] = [
        (mark.emit.inputs[0], Examples(0, 1, mark.examples)) for mark in model.marks
    ]
    while pending:
        node, place = pending.pop()
        if node in found and _rank(found[node]) >= _rank(place):
            continue
        found[node] = place
        # Each source that is not passed on by control flow is an operand.
        sources = node.links or (node.op.inputs if node.op else [])
        for index, source in enumerate(sources):
            known = place is not None and place != SINGLE
            pending.append((source, _before(node, place, source, index) if known else place))  # type: ignore[arg-type]
    return {node: place for node, place in found.items() if place is not None}


def _rank(place: Examples | None) -> int:
    # A value that several examples share is not a single example's, whoever else uses it.
    return 0 if place == SINGLE else 1 if place is None else 2


def _before(node: Node, place: Examples, source: Node, index: int) -> Examples | None:
    if node.links or node.op is None:
        axis: int | None = place.axis + len(source.shape) - len(node.shape)
    elif node.op.name == "reshape":
        return _before_reshape(node.op, place)
    else:
        axis = _operand_axis(node.op, index, node, place.axis)
    if axis is None or axis < 0 or source.shape[axis] != node.shape[place.axis]:
        return None
    return place._replace(axis=axis)


def _before_reshape(op: Op, place: Examples) -> Examples | None:
    order = op.params["dimensions"] or range(len(op.inputs[0].shape))
    shape = [op.inputs[0].shape[axis] for axis in order]
    stride = place.inner * math.prod(op.outputs[0].shape[place.axis + 1 :])
    for i, size in enumerate(shape):
        below = math.prod(shape[i + 1 :])
        if below and stride % below == 0 and size * below % (stride * place.number) == 0:
            return Examples(order[i], stride // below, place.number)
    return None


def _operand_axis(op: Op, index: int, result: Node, axis: int) -> int | None:
    """The axis of an operand from which `axis` of the result comes."""
    params, rank = op.params, len(op.inputs[index].shape)

    def without(dropped: tuple) -> list[int | None]:
        return [i for i in range(rank) if i not in dropped]

    if op.name == "transpose":
        return params["permutation"][axis]
    if op.name == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        return kept.index(axis) if axis in kept else None
    if op.name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        free = without((*contracted[index], *batch[index]))
        others = [None] * (len(result.shape) - len(batch[index]) - len(free))
        return [*batch[index], *(others + free if index else free + others)][axis]
    if op.name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        return numbers.lhs_spec[0] if index == 0 and axis == numbers.out_spec[0] else None
    if op.name == "gather":
        return None if index else _gathered_axis(op, axis)
    if op.name == "stack":
        return None if axis == params["axis"] else axis - (axis > params["axis"])
    if op.name == "unstack":
        return without((params["axis"],))[axis]
    if rank > len(result.shape):
        dropped = params.get("axes", params.get("dimensions"))
        fits = isinstance(dropped, tuple) and rank - len(dropped) == len(result.shape)
        return without(dropped)[axis] if fits else None  # type: ignore[arg-type]
    return axis if rank == len(result.shape) else None


def _gathered_axis(op: Op, axis: int) -> int | None:
    numbers = op.params["dimension_numbers"]
    if axis in numbers.offset_dims:
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [i for i in range(len(op.inputs[0].shape)) if i not in dropped]
        return kept[numbers.offset_dims.index(axis)]
    index_axis = sum(i not in numbers.offset_dims for i in range(axis))
    if index_axis in numbers.start_indices_batching_dims:
        return numbers.operand_batching_dims[numbers.start_indices_batching_dims.index(index_axis)]
    # `h[jnp.arange(n), last]` picks one position of each example.
    if len(numbers.start_index_map) > 1:
        count = op.outputs[0].shape[axis]
        fitting = [i for i in numbers.collapsed_slice_dims if op.inputs[0].shape[i] == count]
        return fitting[0] if fitting else None
    return None


class Flow:
    """Who uses each value, and whether a shared one can be made each example's own.

    A scale, or a table of positions, is computed once and then broadcast over the examples, so its
    cotangent arrives summed over them. To keep their parts apart, the few operations up to that
    broadcast are run once for each example.
    """

    def __init__(self, model: Model, reached: set) -> None:
        self.places = locate(model)
        self.reached = reached
        self.users: dict[Node, list[tuple[Op, int]]] = defaultdict(list)
        self.returned: set[Node] = set()
        self._separable: dict[Node, bool] = {}
        ops = list(walk(model.program.ops))
        for op in ops:
            for index, node in enumerate(op.inputs):
                if self.is_user(op, index):
                    self.users[node].append((op, index))
            if op.name != "remat":
                for body in op.bodies:
                    self.returned.update(self._results(op, body.outputs))
        for op in reversed(ops):
            for node in op.outputs:
                self._separable[node] = node not in self.returned and all(
                    self.separates(*user) for user in self.users[node]
                )

    def _results(self, op: Op, results: list[Node]) -> list[Node]:
        takers = op.outputs
        if op.name == "scan":
            takers = op.bodies[0].inputs[: op.num_carry] + op.outputs[op.num_carry :]
        return [node for node, taker in zip(results, takers, strict=True) if taker in self.reached]

    def is_user(self, op: Op, index: int) -> bool:
        """Whether a cotangent comes back from `op` to its operand number `index`."""
        if op.name == "emit":
            return index == 0 and op.outputs[0] in self.reached
        return (
            op.bodies[0].inputs[index] in self.reached if op.name == "scan" else op in self.reached
        )

    def place(self, op: Op) -> Examples | None:
        """Where the examples are in the first result of `op` that has them."""
        return next((self.places[node] for node in op.outputs if node in self.places), None)

    def separable(self, node: Node) -> bool:
        """Whether every path from this shared value is cheap and ends in a broadcast."""
        return self._separable[node]

    def separates(self, op: Op, index: int) -> bool:
        """Whether `op` can take one copy of an operand for each example."""
        place, shape = self.place(op), op.inputs[index].shape
        if place is not None:
            spreads = op.name in BROADCASTING and (not shape or shape[place.axis] == 1)
            return spreads or op.name == "broadcast_in_dim"
        inner = set(compat.primitives_within(op.eqn))
        costly = inner & {"dot_general", "conv_general_dilated", "scan", "while", "cond"}
        shrinks = op.name.startswith("reduce_") and op.outputs[0].size < op.inputs[0].size
        cheap = not costly and not shrinks and op.name != "emit"
        return cheap and all(self._separable.get(node, False) for node in op.outputs)

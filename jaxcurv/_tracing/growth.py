"""Finds what grows with the batch, by tracing a function again with twice the examples."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxcurv._core import trees
from jaxcurv._tracing import axes
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node, Op, Program, before, downstream, walk


class Length(NamedTuple):
    """A number in a program that is `slope + offset`, where the first is in proportion to the
    batch's length; or that to the `power` of −1. With a `power` of 0 it changes in another way."""

    slope: float
    offset: float = 0.0
    power: int = 1


@dataclasses.dataclass
class Growth:
    """Attributes:
    rows: The values that have an entry for each example, or that are one example's in a scan.
    lengths: The constants that change with the batch's length.
    """

    rows: set[Node]
    lengths: dict[Node, Length]


def of_batch(
    program: Program, args: Sequence, trace: Callable[[Sequence], Program]
) -> tuple[list[Node], Growth]:
    """The inputs of a loss's `program` that are arrays of `args`, and what grows with them."""
    arrays, with_arrays = trees.select(tuple(args), trees.is_array)
    batch = program.inputs[len(program.inputs) - len(arrays) :]
    return batch, measure(program, batch, lambda x: trace(with_arrays(x)))


def measure(program: Program, batch: Sequence[Node], trace: Callable[[list], Program]) -> Growth:
    """That of `program`, which `trace` gives again for other outlines of its inputs `batch`."""
    found = Growth(set(), {})
    for attempts in _ways_to_grow(program, batch):
        for places in attempts:
            if other := _retrace(trace, batch, places, 2):
                found.rows.update(places)
                _compare(program, other, lambda x=places: _retrace(trace, batch, x, 3), found)  # type: ignore[misc]
        if found.rows:
            return found
    return assume(program, batch)


def assume(program: Program, sources: Sequence[Node]) -> Growth:
    """That of a program which takes one length only. A length is then what a mean divides by."""
    ops = list(walk(program.ops))
    rows = {x for x in downstream(ops, sources) if x.size > 1}
    divisions = [op for op in ops if op.name == "div" and op.inputs[1].constant is not None]
    sizes = set()
    for numerator, divisor in (op.inputs for op in divisions):
        numerator = before(numerator, "convert_element_type", "copy")
        summed = numerator.op if numerator.op and numerator.op.name == "reduce_sum" else None
        if summed and summed.inputs[0] in rows and 0 in summed.params["axes"]:
            own = summed.inputs[0].shape[0], summed.inputs[0].size // max(numerator.size, 1)
            sizes |= {literal(divisor)} & set(own)
    divisors = (op.inputs[1] for op in divisions if op.outputs[0].size == 1)
    return Growth(rows, {x: Length(y) for x in divisors if (y := literal(x)) and y in sizes})


def _ways_to_grow(program: Program, batch: Sequence[Node]) -> Iterator[list[dict[Node, int]]]:
    """Sets of attempts, of which the first set that works counts. Each gives arrays an axis."""
    arrays = [x for x in batch if x.shape and x.size and not _is_one_key(x)]
    # A loop's state and a loss inside a loop have their examples first, and its steps are time.
    scans = [op for op in walk(program.ops) if op.name == "scan"]
    leading = [x for op in scans for x in op.bodies[0].inputs[: op.num_carry]]
    leading += [op.outputs[0] for op in walk(scans) if op.name == "mark"]
    found = {y for x in leading if x.shape for y in axes.origins(x, 0) if y[0] in arrays}
    if found and all(axis == 1 for _, axis in found):
        steps, length = next(iter(found))[0].shape[:2]
        places = {x: int(x.shape[:2] == (steps, length)) for x in arrays}
        yield [{x: axis for x, axis in places.items() if x.shape[axis] == length}]
    yield [dict.fromkeys(arrays, 0)] * bool(arrays)
    # State and class weights have lengths that the parameters fix.
    if len(lengths := {x.shape[0] for x in arrays}) > 1:
        yield [{x: 0 for x in arrays if x.shape[0] == length} for length in sorted(lengths)]
    if arrays:  # One of those may be the batch's by chance.
        most = max(arrays, key=lambda x: (len(x.shape), x.size))
        fits = [x for x in arrays if x.shape[0] == most.shape[0]]
        for end in range(len(fits) - 1, max(len(fits) - 5, 0), -1):
            yield [dict.fromkeys(fits[:end], 0)]
            yield [dict.fromkeys(fits[-end:], 0)]


def _is_one_key(node: Node) -> bool:
    return node.shape == (2,) and trees.is_key(jax.ShapeDtypeStruct(node.shape, node.aval.dtype))


def _retrace(trace: Callable, batch: Sequence[Node], places: dict[Node, int], times: int) -> Any:
    def outline(x: Node) -> Any:
        shape = [n * times if axis == places.get(x) else n for axis, n in enumerate(x.shape)]
        return jax.eval_shape(lambda x: x, x.aval).update(shape=tuple(shape))

    try:
        return trace(list(map(outline, batch)))
    except Exception:  # A length that the function fixes fails in any kind of error.
        return None


def _pairs(first: Program, second: Program) -> Iterator[tuple[Op, Op]]:
    """The operations that do the same in both. JAX leaves some out for a length of 1."""
    ops = [list(walk(x.ops)) for x in (first, second)]
    names = [[(op.name, len(op.inputs), len(op.outputs)) for op in own] for own in ops]
    if names[0] == names[1]:
        return zip(*ops, strict=True)
    blocks = difflib.SequenceMatcher(None, names[0], names[1], False).get_matching_blocks()
    return ((ops[0][i + k], ops[1][j + k]) for i, j, size in blocks for k in range(size))


def _constants(pairs: dict[Op, Op]) -> Iterator[tuple[Node, float, float]]:
    for op, other in pairs.items():
        for x, y in zip(op.inputs, other.inputs, strict=True):
            if x.constant is not None and None not in (values := (literal(x), literal(y))):
                yield x, *values  # type: ignore[misc]


def _compare(program: Program, doubled: Program, tripled: Callable, found: Growth) -> None:
    pairs = dict(_pairs(program, doubled))
    for op in walk(program.ops):
        nodes = [*op.inputs, *op.outputs, *(x for body in op.bodies for x in body.inputs)]
        if other := pairs.get(op):
            others = [*other.inputs, *other.outputs, *(x for y in other.bodies for x in y.inputs)]
            found.rows.update(x for x, y in zip(nodes, others, strict=False) if x.size != y.size)
            if op.name == "scan" and op.params["length"] != other.params["length"]:
                inner = [x for own in walk(op.bodies[0].ops) for x in own.outputs]
                found.rows.update(inner, op.bodies[0].inputs)
        elif op.name != "reduce_sum" and not found.rows.isdisjoint(op.inputs):
            found.rows.update(x for x in op.outputs if x.shape)
    third = None
    for node, once, twice in _constants(pairs):
        if once == twice or not math.isfinite(once + twice):
            continue
        power = -1 if 0 < abs(twice) < abs(once) else 1
        x, y = once**power, twice**power
        if math.isclose(y, 2 * x, rel_tol=1e-6):
            found.lengths[node] = Length(x, 0.0, power)
            continue
        if third is None:
            other = tripled()
            third = {k: z for k, _, z in _constants(dict(_pairs(program, other)))} if other else {}
        affine = third.get(node) and math.isclose(third[node] ** power, 2 * y - x, rel_tol=1e-5)
        found.lengths[node] = Length(y - x, 2 * x - y, power) if affine else Length(x, 0.0, 0)

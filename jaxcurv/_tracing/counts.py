"""Reads off a traced function the count by which its mean over a batch divides."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle
from jaxcurv._tracing.evaluate import Evaluator, Scope, private_copies, read
from jaxcurv._tracing.graph import Node, Op, build, downstream, needed, walk


class _Inline(Evaluator):
    """Leaves in the scope what `remat` computes."""

    def _remat(self, op: Op, args: list, scope: Scope) -> Iterable:
        self.run(op.bodies[0], scope)
        return ()


def _divisor(op: Op) -> Node | None:
    """The scalar by which `op` divides, unless that takes a mean within each example."""
    if op.name != "div" or op.inputs[1].shape:
        return None
    summed, divisor = op.inputs[0].op, op.inputs[1]
    if summed and summed.name == "reduce_sum" and 0 not in summed.params["axes"]:
        return None
    # `maximum(count, 1)` only guards a batch that is all padding, which must count as nothing.
    while divisor.op and divisor.op.name in ("convert_element_type", "max"):
        traced = [x for x in divisor.op.inputs if x.constant is None]
        if len(traced) > 1:
            break
        divisor = (traced or divisor.op.inputs)[0]
    in_loop = divisor.constant is None and any(x.name != "remat" for x in op.ancestors)
    return None if in_loop else divisor


def _divisors(ops: list[Op], losses: Node) -> list[Node]:
    """Those on one way from `losses` to a total."""
    found, later = [], downstream(ops, [losses])
    for op in ops:
        divisor = _divisor(op)
        if divisor and op.inputs[0] in later and divisor not in later:
            found.append(divisor)
            later = downstream(ops, op.outputs)
    return found


def batch_count(call: Bundle, batch: Bundle) -> ArrayLike:
    """How much `batch` counts in the mean that `f(*args, *batch, **options)` takes.

    `call` holds those three. With marked losses, it is what their sum is divided by: a number of
    examples or of tokens, or a mask's sum. Otherwise it is the length that the batch's arrays
    share or, if they share none, what the last mean over them divides by.
    """

    def run(batch: Bundle, call: Bundle) -> Any:
        f, args, options = call.open()
        return trees.select(f(*args, *batch.open(), **options), trees.is_array)[0]

    program = build(jax.make_jaxpr(run)(batch, call))
    ops, live = list(walk(program.ops)), needed(program.outputs[:1])
    varying = downstream(ops, program.inputs[: len(batch.arrays)])
    marks = [op for op in ops if op.name == "mark" and op.outputs[0] in varying]
    if any(mark in live for mark in marks):
        # The first result is the loss, beside which `aux` may take other means.
        marks, ops = ([op for op in x if op in live] for x in (marks, ops))
    chains = [x for mark in marks if (x := _divisors(ops, mark.outputs[0]))]
    if marks and not chains:
        return max((*mark.outputs[0].shape, 1)[0] for mark in marks)
    if not marks and len({len(x) for x in trees.batch_arrays(batch.arrays)}) > 1:
        sums = {x for op in ops if op.name == "reduce_sum" for x in op.outputs} & varying
        chains = [[n] for op in ops if (n := _divisor(op)) and op.inputs[0] in sums][-1:]
    if not chains:
        return trees.batch_length(batch.arrays)
    scope: dict = private_copies(program)
    scope.update(zip(program.inputs, jax.tree.leaves((batch, call)), strict=True))
    _Inline(needed([x for chain in chains for x in chain])).run(program, scope)
    counts = [jnp.array([read(scope, x) for x in chain], float).prod() for chain in chains]
    return jax.lax.stop_gradient(jnp.stack(counts).max())

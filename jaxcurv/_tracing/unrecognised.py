"""Marks the per-example losses that are of no known kind, where `kfac` needs their curvature.

They are the last arrays on the way to the total, but for summaries of the batch. Their gradients'
outer products are no Hessian, but they are a metric to step by.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from jax import Array

from jaxcurv._tracing import axes, growth
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.families import UNRECOGNISED
from jaxcurv._tracing.graph import Node, Op, downstream, has_derivative, needed, walk
from jaxcurv._tracing.marks import mark
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import penalties, read_terms
from jaxcurv._tracing.terms.editing import Editor, operands, operation

# With one operand that moves, these only weigh or mask it.
_WEIGHING = {"mul", "div", "neg", "select_n", "convert_element_type"}


def missed(model: Model, names: Collection[str]) -> list[str]:
    """Those of the parameters `names` on which a plain loss depends, but by no recognised term."""
    if not names or any(x.emit for x in model.terms):
        return []
    known = needed(x.z for x in model.terms if x.loss and not x.penalty)
    others = needed((x.z for x in model.terms if not x.is_decay), has_derivative) - known
    return [name for name in names if model.params[name] in others]


def marked(unread: Callable[[Sequence], Model], args: Sequence, names: Collection[str]) -> Model:
    """The model on `args`, with marks on the losses that depend on the parameters `names`.

    `unread` traces it on a batch, and leaves its terms to be read.
    """
    model = unread(args)
    program = model.program
    ops, editor = list(walk(program.ops)), Editor(program, model.params.values())
    rows = growth.of_batch(program, args, lambda x: unread(x).program)[1].rows
    wanted = downstream(ops, (model.params[name] for name in names), has_derivative)
    readers = _readers(editor, wanted, model.batched, _summaries(ops, rows, editor.moving))
    made: dict[tuple, Node] = {}
    for op in (op for op in ops if op in readers):
        body = editor.body_of(op)
        for node in (x for x in readers[op] if (x, id(body)) not in made):
            new, place = editor.traced(_marked, [node], op.parent), body.ops.index(op)
            body.ops[place:place], made[node, id(body)] = new.ops, new.outputs[0]
        op.inputs = [made[x, id(body)] if x in readers[op] else x for x in op.inputs]
    return dataclasses.replace(model, terms=read_terms(program, model.params), any_loss=True)


def _marked(losses: Array) -> Array:
    return mark(UNRECOGNISED, losses, losses[..., None])


def _summaries(ops: list[Op], rows: set[Node], moving: set[Node]) -> set[Node]:
    """What is made of sums over the `rows` that grow with the batch, such as each task's mean loss.

    What goes on to a layer or meets a target is none: the rows were then a set's or a sequence's.
    """
    sums = [x for op in ops if not rows.isdisjoint(op.inputs) for x in op.outputs if x not in rows]
    pooled = downstream(ops, sums, lambda x: x not in rows)

    def starts_anew(op: Op) -> bool:
        others = [x for x in op.inputs if x not in pooled and x not in rows and x.size > 1]
        data = [x for x in others if x not in moving and literal(x) is None]
        return bool(others if op.name in axes.PRODUCTS else data and op.name not in _WEIGHING)

    anew = [x for op in ops if starts_anew(op) for x in op.outputs if x in pooled]
    return pooled - downstream(ops, anew, lambda x: bool(x.shape) and x not in rows)


def _readers(
    editor: Editor, wanted: set[Node], batched: set[Node], summaries: set[Node]
) -> dict[Op, list[Node]]:
    """The operations that read per-example losses among the `wanted` values, each with those."""

    def only_weighs(node: Node) -> bool:
        name, moved = operation(node), editor.moved(node)
        alone = name in _WEIGHING and [x.shape for x in moved] == [node.shape]
        return alone and (name != "div" or moved[0] is operands(node)[0])

    @functools.cache
    def reads_data(node: Node) -> bool:
        return node in batched or not penalties.is_direct(node, editor.moving)

    @functools.cache
    def adds_another(node: Node) -> bool:
        """Whether it is a sum with a loss that needs no stand-in, which a mark would hide."""
        if operation(node) not in ("add", "sub") and not only_weighs(node):
            return False
        moved = editor.moved(node)
        # A wanted bias is no loss of its own.
        apart = any(x in wanted and reads_data(x) for x in moved)
        return apart and any(x not in wanted or adds_another(x) for x in moved)

    def are_losses(node: Node) -> bool:
        passed = node in summaries or only_weighs(node) or adds_another(node)
        return bool(node.shape) and not passed and reads_data(node)

    found: dict[Op, list[Node]] = {}
    pending, seen = [editor.program.outputs[0]], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        sources = [x for x in (operands(node) or node.links) if x in wanted and x.size]
        own = list(filter(are_losses, sources)) if operation(node) else []
        if node.op and own:
            found[node.op] = own
        pending += [x for x in sources if x not in own]
    return found

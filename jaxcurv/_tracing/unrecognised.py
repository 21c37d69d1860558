"""Marks the per-example losses of a function that has none of a known kind, for `kfac`.

They are the last arrays with an entry for each example on the way to the total. Their gradients'
outer products are no Hessian, but they are a metric to step by.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from jax import Array

from jaxcurv._core import trees
from jaxcurv._tracing import growth
from jaxcurv._tracing.families import UNRECOGNISED
from jaxcurv._tracing.graph import Node, Op, has_derivative, needed, walk
from jaxcurv._tracing.marks import mark
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import read_terms
from jaxcurv._tracing.terms.editing import Editor, operands, operation

# With one operand that moves, these only weigh or mask it.
_WEIGHING = {"mul", "div", "neg", "select_n", "convert_element_type"}


def missed(model: Model, names: Collection[str]) -> list[str]:
    """Those of the parameters `names` on which a plain loss depends, but by no recognised term."""
    if any(x.emit for x in model.terms):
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
    arrays, with_arrays = trees.select(tuple(args), trees.is_array)
    batch = program.inputs[len(program.inputs) - len(arrays) :]
    rows = growth.measure(program, batch, lambda x: unread(with_arrays(x)).program).rows
    editor = Editor(program, (model.params[name] for name in names))
    readers = _readers(editor, rows)
    if not readers:  # Then the function closes over its data.
        closed = (x for op in walk(program.ops) for x in op.inputs if x.constant is not None)
        readers = _readers(editor, growth.assume(program, [x for x in closed if x.size > 1]).rows)
    made: dict[tuple, Node] = {}
    for op in [op for op in walk(program.ops) if op in readers]:
        body = editor.body_of(op)
        for node in (x for x in readers[op] if (x, id(body)) not in made):
            new, place = editor.traced(_marked, [node], op.parent), body.ops.index(op)
            body.ops[place:place], made[node, id(body)] = new.ops, new.outputs[0]
        op.inputs = [made[x, id(body)] if x in readers[op] else x for x in op.inputs]
    return dataclasses.replace(model, terms=read_terms(program, model.params))


def _marked(losses: Array) -> Array:
    return mark(UNRECOGNISED, losses, losses[..., None])


def _readers(editor: Editor, rows: set[Node]) -> dict[Op, list[Node]]:
    """The operations that read per-example losses, each with those. `rows` grow with the batch."""

    def are_losses(node: Node) -> bool:
        moved = editor.moved(node)
        weighs = operation(node) in _WEIGHING and [x.shape for x in moved] == [node.shape]
        weighs = weighs and (operation(node) != "div" or moved[0] is operands(node)[0])
        return node in rows and bool(node.shape) and not weighs

    found: dict[Op, list[Node]] = {}
    pending, seen = [editor.program.outputs[0]], set()
    while pending:
        if (node := pending.pop()) in seen or node not in editor.moving:
            continue
        seen.add(node)
        if node.op and (own := list(filter(are_losses, editor.moved(node)))):
            found[node.op] = own
        pending += (
            [x for x in operands(node) if not are_losses(x)] if operation(node) else node.links
        )
    return found

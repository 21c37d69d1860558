"""The nonlinear functions at which a recognised term ends.

Each loss is `A(z) − y·z` of an array `z`, and only `A` is looked for. Its weight and the labels `y`
are left to autodiff, so masks, class weights and the ways to pick a label need no pattern.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._tracing import families
from jaxcurv._tracing.constants import exponent, literal
from jaxcurv._tracing.graph import Node
from jaxcurv._tracing.marks import Loss
from jaxcurv._tracing.terms import profiles
from jaxcurv._tracing.terms.editing import Editor, operands, operation, same

_SHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_PICKS = (*_SHAPES, "gather", "dynamic_slice", "slice")
# The largest number that only keeps a probability's logarithm finite.
_GUARD = 1.1e-6


class Piece(NamedTuple):
    """A value that is `a A(z) + b z` and a constant; with `logarithm`, one whose logarithm is.

    With a `kink` it has a multiple of `|z|` too, which another piece takes off.
    """

    node: Node
    a: float = 0.0
    b: float = 0.0
    logarithm: bool = False
    kink: bool = False


class Match(NamedTuple):
    """A part of a loss of `z`.

    Attributes:
        pieces: The values that belong to the loss, wherever the total is linear in them.
        classes: The axes of `z` that one loss takes as a whole.
        operands: What else `outputs` takes.
        outputs: From `z` and those, the loss's outputs on a last axis, and its later targets.
        labelled: Whether its first target is `y`.
        partial: Whether it is a loss only if the total has a piece with `A` and one with `z`.
        path: The values from the one that matched down to its piece.
    """

    loss: Loss
    z: Node
    pieces: tuple[Piece, ...]
    classes: tuple[int, ...] = ()
    operands: tuple[Node, ...] = ()
    outputs: Callable[..., tuple[Array, ...]] = lambda z: (families.real_parts(z),)
    labelled: bool = False
    partial: bool = False
    path: tuple[Node, ...] = ()


def aliases(editor: Editor, z: Node) -> Iterator[Piece]:
    """`z`, and the values that differ from it by a known factor, a constant or a mask."""
    b = 1.0
    while True:
        yield Piece(z, b=b)
        name, moved = operation(z), editor.moved(z)
        if editor.bare(z) is not z:
            moved = operands(z)[:1]
        elif len(moved) != 1:
            return
        elif name == "neg" or (name == "sub" and moved[0] is operands(z)[1]):
            b = -b
        elif name in ("mul", "div"):
            first = moved[0] is operands(z)[0]
            if not (factor := literal(operands(z)[first])) or (name == "div" and not first):
                return
            b = b / factor if name == "mul" else b * factor
        elif name not in ("add", "sub", "select_n"):
            return
        if moved[0].shape != z.shape:
            return
        z = moved[0]


def _scalings(editor: Editor, node: Node) -> list[Node]:
    """`node`, and the values that it is a multiple of, entry by entry."""
    found = [node]
    while len(moved := editor.moved(node)) == 1 and moved[0].shape == node.shape:
        name = operation(node)
        scales = name in ("mul", "neg") or (name == "div" and moved[0] is operands(node)[0])
        if not scales and name != "conj" and editor.bare(node) is node:
            break
        found.append(node := moved[0])
    return found


def _respell_product(editor: Editor, node: Node) -> Node | None:
    """The `r` if `node` is `r · r`. One that is a multiple or a sum of that is spelled as such."""
    op, sides = node.op, operands(node)
    assert op is not None
    if op.name == "dot_general":
        (left, right), (batch, other) = op.params["dimension_numbers"]
        aligned = (left, batch) == (right, other) and sorted(batch) == list(batch)
        if not aligned or {len(x.shape) for x in sides} != {len(left) + len(batch)}:
            return None
    chains = [_scalings(editor, x) for x in sides]
    if {operation(x) for x in sides} == {"reshape"}:  # `vdot` conjugates before it flattens.
        first, second = (operands(x)[0] for x in sides)
        if operation(first) == "conj" and same(operands(first)[0], second):
            chains[0] = [first, sides[1]]
    pairs = ((i, j) for i, x in enumerate(chains[0]) for j, y in enumerate(chains[1]) if same(x, y))
    if (pair := next(pairs, None)) is None:
        return None
    r, steps = chains[0][pair[0]], [*chains[0][: pair[0]], *chains[1][: pair[1]]]
    names = [operation(x) for x in steps]
    if names.count("conj") != jnp.issubdtype(r.aval.dtype, jnp.complexfloating):
        return None
    if op.name == "mul" and not steps:
        return r
    scaled = [x for x in steps if operation(x) in ("mul", "div")]
    factors = [y for x in scaled for y in operands(x) if y not in editor.moving]

    def spelled(r: Array, *factors: Array) -> Array:
        squares = (-1) ** names.count("neg") * (abs(r) if "conj" in names else r) ** 2
        for step, factor in zip(scaled, factors, strict=True):
            squares = squares * factor if operation(step) == "mul" else squares / factor
        total = squares.sum(left) if op.name == "dot_general" else squares
        return total.astype(node.aval.dtype)

    editor.respell(node, spelled, [r, *factors])
    return None


def _squared(editor: Editor, node: Node) -> Node | None:
    """The `r` if `node` is `r²`."""
    op, name = node.op, operation(node)
    if name in ("mul", "dot_general"):
        return _respell_product(editor, node) if len(editor.moved(node)) == 2 else None
    return operands(node)[0] if op and name and exponent(op) == 2 else None


def _square(editor: Editor, node: Node) -> Match | None:
    r = _squared(editor, node)
    if r is None or jnp.issubdtype(r.aval.dtype, jnp.complexfloating):
        return None
    inner = editor.bare(r)
    if operation(inner) == "sqrt":  # A squared norm.
        editor.respell(node, lambda x: x.astype(node.aval.dtype), operands(inner))
        return None
    r = operands(inner)[0] if operation(inner) == "abs" else r
    if len(r.shape) == 1 and operation(r) == "reshape" and len(operands(r)[0].shape) > 1:
        r = operands(r)[0]  # Flattened, its examples could not be told apart.
    return Match(families.SQUARED_ERROR, r, (Piece(node, 1.0),))


def _normal(editor: Editor, node: Node) -> Match | None:
    """`log(2πv) + r² / v`, as `norm.logpdf` has it. The variance `v` belongs to the loss."""
    logarithm, quotient = operands(node)
    if (operation(logarithm), operation(quotient)) != ("log", "div"):
        return None
    (scaled,), (square, v) = operands(logarithm), operands(quotient)
    if operation(scaled) != "mul" or (r := _squared(editor, square)) is None:
        return None
    factor, own = operands(scaled)
    if own is not v or not math.isclose(literal(factor) or 0, 2 * math.pi, rel_tol=1e-2):
        return None
    if r.shape != node.shape:
        return None
    pieces = (Piece(node, 2.0),)
    if v not in editor.moving:
        return Match(
            families.L2, r, pieces, operands=(v,), outputs=lambda r, v: ((r / v**0.5)[..., None],)
        )

    def outputs(r: Array, v: Array) -> tuple[Array]:
        return (jnp.stack([r, jnp.zeros_like(r) + jnp.log(v)], -1),)

    return Match(families.GAUSSIAN, r, pieces, operands=(v,), outputs=outputs)


def _huber(editor: Editor, node: Node) -> Match | None:
    if (found := profiles.huber(node, editor.moving)) is None:
        return None
    return Match(families.huber(*found[1:]), found[0], (Piece(node, 1.0),))


def _sigmoid(editor: Editor, node: Node) -> Match | None:
    """A piece with no `A`, such as `max(z, 0)`, serves only beside one like `log(1 + e^-|z|)`."""
    if (found := profiles.softplus(node, editor.moving)) is None:
        return None
    z, a, b, c = found
    return Match(families.BERNOULLI, z, (Piece(node, a, b, kink=bool(c)),), labelled=True)


def _sum_of_exponentials(editor: Editor, node: Node, piece: Piece) -> Match | None:
    """The softmax whose denominator `node` is."""
    total = editor.bare(node, (*_SHAPES, "abs"))
    if total.op is None or operation(total) != "reduce_sum":
        return None
    classes, entries, masks = tuple(map(int, total.op.params["axes"])), operands(total)[0], []
    entries = editor.bare(entries)
    if operation(entries) == "select_n" and literal(operands(entries)[1]) == 0:
        *masks, _, entries = operands(entries)
    if operation(entries) != "exp" or not classes:
        return None
    (z,), pieces = operands(entries), [piece]
    if operation(z) == "sub" and (shift := _maximum(editor, operands(z)[1], classes)):
        # No value depends on the shift, so it has no part in the loss wherever it is added back.
        pieces += [Piece(z, b=1.0), *map(Piece, shift)]
        z = operands(z)[0]

    def outputs(z: Array, *masks: Array) -> tuple[Array, Array]:
        logits = families.classes_last(z, z.shape, classes)
        for mask in masks:
            logits = families.masked(logits, families.classes_last(mask, z.shape, classes))
        return logits, jnp.ones_like(logits.sum(-1, keepdims=True))

    loss = families.SOFT_LABELS
    return Match(
        loss, z, tuple(pieces), classes, tuple(masks), outputs, labelled=True, partial=True
    )


def _maximum(editor: Editor, node: Node, classes: tuple[int, ...]) -> list[Node]:
    """The values down to the maximum over `classes` that `node` is, if it is one."""
    found = [node]
    while operation(node) in (*_SHAPES, "stop_gradient", "max", "select_n"):
        sources = [x for x in operands(node) if x.inexact and literal(x) is None]
        if len(sources) != 1:
            return []
        found.append(node := sources[0])
    own = node.op.params["axes"] if node.op and operation(node) == "reduce_max" else ()
    return found if set(own) >= set(classes) else []


def _unguarded(editor: Editor, node: Node, also: tuple[str, ...] = ()) -> list[Node]:
    """`node`, and the values down to the one that it keeps from being zero."""
    found = [node]
    while True:
        bare, name, moved = editor.bare(node), operation(node), editor.moved(node)
        bounds = [literal(x) for x in operands(node) if x not in moved]
        guards = name in ("add", "max", "min", "clamp") and all(
            x is not None and (0 <= x <= _GUARD or (name != "add" and x >= 1 - _GUARD))
            for x in bounds
        )
        if len(moved) != 1 or not (guards or name in also or bare is not node):
            return found
        found.append(node := moved[0])


def _softmax(editor: Editor, node: Node) -> Match | None:
    """`logsumexp(z)`, or the logarithm of `softmax(z)` or of some of its entries."""
    if found := _sum_of_exponentials(editor, operands(node)[0], Piece(node, 1.0)):
        return found
    *path, p = _unguarded(editor, operands(node)[0], _PICKS)
    if operation(p) != "div" or operation(operands(p)[0]) != "exp":
        return None
    found = _sum_of_exponentials(editor, operands(p)[1], Piece(p, -1.0, 1.0, logarithm=True))
    shifted = found and (found.pieces[1].node if found.pieces[1:] else found.z)
    if not found or not shifted or not same(operands(operands(p)[0])[0], shifted):
        return None
    return found._replace(path=(node, *path, p))


def _poisson(editor: Editor, node: Node) -> Match | None:
    """`exp(z)`, that times an exposure, or the logarithm of any rate."""
    name, exposure, pieces = operation(node), [], [Piece(node, 1.0)]
    rate = node
    if name == "log":
        rate = _unguarded(editor, operands(node)[0])[-1]
        pieces = [Piece(node, b=1.0), Piece(rate, 1.0)]
    elif name == "mul":
        exposure = [x for x in operands(node) if x not in editor.moving and literal(x) is None]
        rate = editor.moved(node)[0]
    if operation(rate) == "exp" and (name != "mul" or exposure) and rate.shape == node.shape:
        z = operands(rate)[0]
    elif name == "log":
        z = node
    else:
        return None

    def outputs(z: Array, exposure: Array | float = 1.0) -> tuple[Array, Array]:
        return z[..., None], (jnp.zeros_like(z) + exposure)[..., None]

    return Match(
        families.POISSON,
        z,
        tuple(pieces),
        operands=tuple(exposure),
        outputs=outputs,
        labelled=True,
        partial=True,
    )


# What to try on the result of each operation, in this order.
PATTERNS: dict[str, tuple[Callable[[Editor, Node], Match | None], ...]] = {
    **dict.fromkeys(("square", "integer_pow", "pow", "dot_general"), (_square,)),
    "select_n": (_huber, _sigmoid),
    "sub": (_huber,),
    **dict.fromkeys(("log1p", "custom_jvp_call", "abs", "max", "min"), (_sigmoid,)),
    "add": (_normal, _huber),
    "exp": (_poisson,),
    "log": (_sigmoid, _softmax, _poisson),
    "mul": (_square, _huber, _poisson),
}


def match(editor: Editor, node: Node) -> Match | None:
    """The loss of which `node` is a part, if it may be one."""
    editor.open(node)
    for pattern in PATTERNS.get(operation(node), ()):
        name = operation(node)
        if found := pattern(editor, node):
            return found
        if operation(node) != name:  # It has been spelled anew.
            break
    return None

"""One term of a loss. A recognised one gets a mark of its own, and then serves as a marked one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._tracing import families, marks
from jaxcurv._tracing.graph import Node, Op, lengths
from jaxcurv._tracing.marks import Loss
from jaxcurv._tracing.terms.editing import Editor
from jaxcurv._tracing.terms.patterns import Match


class Site(NamedTuple):
    """Where the total reads a piece of a term: an identity `op`, with the numbers of `Piece`."""

    op: Op
    a: float = 0.0
    b: float = 0.0
    logarithm: bool = False


@dataclasses.dataclass(frozen=True)
class Mark:
    """The losses ℓ of a `term`, and their outputs. Its examples run along `axis` of ℓ."""

    op: Op
    emit: Op
    term: Term
    axis: int = 0

    @property
    def loss(self) -> Loss:
        return self.op.params["loss"]

    @property
    def examples(self) -> int:
        """The length of that axis; a scalar is one example."""
        return (*self.op.outputs[0].shape, 1)[self.axis]

    @property
    def outputs_per_example(self) -> int:
        return math.prod(lengths(self.op.scans)) * self.emit.inputs[0].size // max(self.examples, 1)

    @property
    def example_axis(self) -> int | None:
        """Where the examples are once ℓ is stacked over the scans around it."""
        return len(self.op.scans) + self.axis if self.op.outputs[0].shape else None


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    """A marked or recognised term has a `loss`. Any other has the `name` of its last operation.

    Attributes:
        z: What the losses are a function of.
        match: How it was recognised.
        emit: The operation that takes a marked one's outputs.
        first: The axis of a recognised one's losses that has the examples.
        scale: Its weight, as in `Head.scales`.
        factors: Whether arrays other than masks weigh it, which may hold negative numbers.
        repeats: How many observations share each of its losses.
        reads_batch: Whether `z` does.
        penalty: Whether it reads the parameters directly, with no data and through no layer.
        whole: If it is a multiple of the squared norm of whole parameters, their names.
        shifted: Whether constants are first taken off those.
    """

    name: str
    sites: list[Site]
    z: Node
    editor: Editor
    loss: Loss | None = None
    match: Match | None = None
    emit: Op | None = None
    first: int = 0
    scale: float | None = None
    factors: bool = False
    repeats: int = 1
    reads_batch: bool = True
    penalty: bool = False
    whole: Sequence[str] = ()
    shifted: bool = False

    @property
    def kind(self) -> str:
        return "marked" if self.emit else "recognised" if self.match else "other"

    @property
    def is_decay(self) -> bool:
        """Whether it is plain weight decay."""
        return self.penalty and bool(self.whole) and not self.shifted

    @functools.cached_property
    def mark(self) -> Mark:
        """That of a marked or a recognised term. The latter's has zeros for labels."""
        site, match, loss = self.sites[0].op, self.match, self.loss
        if self.emit:
            return Mark(site, self.emit, self)
        assert match is not None and loss is not None

        def marked(*operands: Array) -> Array:
            outputs, *targets = (self._examples_first(x, 0) for x in match.outputs(*operands))
            labels = [jnp.zeros_like(outputs)] * match.labelled
            return marks.mark(loss, outputs.sum(-1), outputs, *labels, *targets)

        ops = self.editor.traced(marked, [match.z, *match.operands], site.parent).ops
        self.editor.body_of(site).ops += ops
        return Mark(ops[-2], ops[-1], self)

    def _examples_first(self, x: Array, stack: int) -> Array:
        return jnp.moveaxis(x, stack + self.first, stack)

    def arranged(self, site: Site, x: Array) -> Array:
        """The values at a site, stacked over its scans, in the order of the mark's outputs."""
        if self.match is None:
            return x[..., None]
        stack, classes, shape = lengths(site.op.scans), self.match.classes, self.z.shape
        if site.op.outputs[0].shape != shape and classes:
            shape = tuple(1 if axis in classes else n for axis, n in enumerate(shape))
        x = x.real.reshape(stack + shape)
        axes = tuple(len(stack) + axis for axis in classes)
        x = families.classes_last(x, x.shape, axes) if classes else x[..., None]
        return self._examples_first(x, len(stack))

"""Finds each term's count, which tells a mean from a sum."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxcurv._tracing import growth
from jaxcurv._tracing.counts import Counts
from jaxcurv._tracing.graph import Node, walk
from jaxcurv._tracing.growth import Growth
from jaxcurv._tracing.reading import read_loss
from jaxcurv._tracing.terms import Term


def counted_terms(
    loss_fn: Callable, params: Any, args: tuple, has_aux: bool, unbound: Sequence = ()
) -> dict[Term, str]:
    """The terms of a loss on one batch, each with its count in words; empty if it has none."""
    read = functools.partial(read_loss, loss_fn, params, has_aux=has_aux, unbound=unbound)
    model = read(args)
    program = model.program
    inputs, with_batch = growth.of_batch(program, args, lambda x: read(x).program)
    sites = {x.op.outputs[0]: term for term in model.terms for x in term.sites}
    found = dict.fromkeys(model.terms, "")

    def look(grown: Growth, terms: Iterable[Term], length: str) -> None:
        counts = Counts(program, grown, inputs, model.params.values(), sites)
        for part in counts.parts(program.outputs[0]):
            factors = counts.simplified(part.factors)
            if part.term in terms and counts.degree(factors) < 0:
                sums = any(isinstance(key, Node) for key, _ in factors)
                found[part.term] = "the sum of its weights" if sums else length

    look(with_batch, found, "the batch's length")
    # A term that closes over its data has one length, and is a mean if it divides by that.
    if closed := [x for x in model.terms if not (x.reads_batch or x.penalty or found[x])]:
        arrays = [x for op in walk(program.ops) for x in op.inputs if x.constant is not None]
        sources = [x for x in arrays if x.size > 1] + [x for x in sites if sites[x] in closed]
        inputs = [x for x in sources if x.constant is not None]
        look(growth.assume(program, sources), closed, "its own length")
    return found

"""A function as a pytree: the arrays that it closes over are leaves, and its program is the rest.

A transformation then sees those arrays. And `jit` knows a function by its program, so one that a
notebook defines again is not compiled again, and one whose globals have changed is never stale.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxcurv._core import compat, trees
from jaxcurv._core.trees import Bundle, PyTree, Static


def _outline(x: Any, others: list[Static]) -> Iterator[Hashable]:
    """What a jaxpr or a parameter says in plain values. Anything else is added to `others`."""
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        jaxpr, constants = compat.open_jaxpr(x)
        yield from _outline(tuple(constants), others)
        yield from _equations(jaxpr, others)
    elif isinstance(x, tuple):
        yield tuple(tuple(_outline(y, others)) for y in x)
    elif x is None or isinstance(x, int | float | complex | str | np.dtype):
        yield repr(x)
    elif trees.is_array(x) and not trees.is_traced(x) and not trees.is_typed_key(x):
        yield x.shape, x.dtype, np.asarray(x).tobytes()
    else:
        others.append(Static.of(x))


def _callback(callback: Any) -> Hashable:
    """A user's callback may compute anything. Equinox's, new in each trace, only raise errors."""
    own = getattr(callback, "callback_func", callback)
    return None if str(getattr(own, "__module__", "")).startswith("equinox") else Static.of(own)


def _equations(jaxpr: Any, others: list[Static]) -> Iterator[Hashable]:
    numbers: dict[Any, int] = {}

    def atoms(own: Sequence) -> Iterator[Hashable]:
        for x in own:
            literal = isinstance(x, core.Literal)
            yield (
                x.aval,
                np.asarray(x.val).tobytes() if literal else numbers.setdefault(x, len(numbers)),
            )

    yield tuple(atoms([*jaxpr.constvars, *jaxpr.invars]))
    for eqn in jaxpr.eqns:
        rule = compat.library_rule(eqn)
        params = (rule, compat.body_of(eqn)) if rule else tuple(eqn.params.items())
        yield _callback(eqn.params.get("callback"))
        yield eqn.primitive, *_outline(params, others), *atoms([*eqn.invars, *eqn.outvars])
    yield tuple(atoms(jaxpr.outvars))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Program:
    """Two are equal if they have one `outline`, and either the same `others` or the same `source`.

    Each trace makes new objects for a custom derivative rule, so only its source can vouch for it.
    """

    run: Callable
    outline: tuple
    others: list[Static]
    source: Any

    def __hash__(self) -> int:
        return hash(self.outline)

    def __eq__(self, other: Any) -> bool:
        return (
            isinstance(other, _Program)
            and self.outline == other.outline
            and (self.source == other.source or self.others == other.others)
        )


@trees.record
class Closed:
    """A function of one pytree of arrays."""

    arrays: list
    program: _Program = jax.tree.static()

    @classmethod
    def of(cls, call: Callable, x: PyTree, f: Callable, data: PyTree) -> "Closed":
        """`call(x, f, data)` as a function of `x`, where `f` is the user's."""
        given = Bundle.of((f, data))
        traced, result = jax.make_jaxpr(lambda x, y: call(x, *y.open()), return_shape=True)(
            x, given
        )
        jaxpr, constants = compat.open_jaxpr(traced)
        arrays, with_arrays = trees.select(list(constants), trees.is_array)
        # What is left are mutable arrays, which the program must keep as its own.
        kept, structure = with_arrays([0] * len(arrays)), jax.tree.structure(result)
        places, count = [i for i, y in enumerate(constants) if trees.is_array(y)], len(arrays)

        def run(x: PyTree, arrays: list) -> PyTree:
            own = dict(enumerate(kept)) | dict(zip(places, arrays, strict=False))
            inputs = *jax.tree.leaves(x), *arrays[count:]
            return jax.tree.unflatten(
                structure, jax.core.eval_jaxpr(jaxpr, list(own.values()), *inputs)
            )

        others: list[Static] = []
        outline = structure, tuple(map(id, kept)), *_equations(jaxpr, others)
        program = _Program(run, outline, others, jax.tree.structure(Bundle.of(f)))
        return cls(trees.copied([*arrays, *given.arrays]), program)

    def __call__(self, x: PyTree) -> PyTree:
        return self.program.run(x, self.arrays)

"""Lets `optax.tree_map_params` walk a state whose structure depends on the model.

That function learns where a state holds copies of the parameters by calling `init` on an empty
placeholder. No model can be traced on one, so the structure is read from the call's own arguments.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxcurv._core.trees import PyTree

_BY_NAME = """\
optax.tree_map_params was given a tree shaped like params, but kfac keeps its momentum in a flat \
dict by name, so the momentum is treated as a non-parameter. To shard the state, call tx.init on \
sharded parameters. To map over the momentum, pass a flat dict with the keys {}."""


def mappable(init: Callable[[PyTree], Any], state_type: Any) -> Callable[[PyTree], Any]:
    """`init`, which gives a `state_type`, made to answer that placeholder too."""

    def wrapped(params: PyTree) -> Any:
        call = None if jax.tree.leaves(params) else _mapping_call()
        return _outline(state_type, params, *call) if call else init(params)

    return wrapped


def _mapping_call() -> tuple[PyTree, tuple] | None:
    """The state and the further trees of the `optax.tree_map_params` that is calling, if any."""
    frame, code = inspect.currentframe(), inspect.unwrap(optax.tree_map_params).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        return None
    call = inspect.getargvalues(frame)
    return call.locals[call.args[2]], call.locals[str(call.varargs)]


def _outline(state_type: Any, placeholder: Any, whole: PyTree, rest: tuple) -> Any:
    """A prefix of the state, with `placeholder` where it holds one array for each parameter."""
    leaves = jax.tree.leaves(whole, is_leaf=lambda x: isinstance(x, state_type))
    states = [x for x in leaves if isinstance(x, state_type)]
    if len({jax.tree.structure(x) for x in states}) == 1:
        outline = states[0]
    else:  # There is no telling which is this optimizer's, so each field stands as one leaf.
        outline = state_type(*[0] * len(state_type._fields))
    if "momentum" not in state_type._fields:
        return outline
    for state in states:
        if not all(_fits(state.momentum, tree) for tree in rest):
            warnings.warn(_BY_NAME.format(list(state.momentum)), stacklevel=5)
            return outline
    return outline._replace(momentum=placeholder)


def _fits(momentum: PyTree, tree: PyTree) -> bool:
    try:
        jax.tree.map(lambda *_: 0, momentum, tree)
    except (TypeError, ValueError):
        return False
    return True

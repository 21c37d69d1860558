"""Lets `optax.tree_map_params` walk a state whose structure depends on the model.

That function learns where a state holds copies of the parameters by calling `init` on an empty
placeholder. No model can be traced on one, so `init` answers with the structure that it last gave.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxcurv._core.shards import new_state
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing.reading import real_params


def mappable(init: Callable[[PyTree], Any], state_type: Any) -> Callable[[PyTree], Any]:
    """`init`, with a `state_type` that is sharded as the parameters are, or with its outline."""
    structures: set[Any] = set()

    def wrapped(params: PyTree) -> Any:
        if jax.tree.leaves(params) or not type(params).__module__.startswith("optax"):
            state = new_state(init, params, real_params(params))
            structures.add(jax.tree.structure(state))
            return state
        # Unless there is one structure that it must be, each field stands as one leaf.
        outline = state_type(*[0] * len(state_type._fields))
        for structure in structures if len(structures) == 1 else ():
            outline = structure.unflatten([0] * structure.num_leaves)
        return outline._replace(momentum=params) if "momentum" in state_type._fields else outline

    return wrapped

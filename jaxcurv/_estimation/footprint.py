"""How large `kfac`'s state would be, before any of it is allocated."""

import dataclasses

import jax

from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import outline
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices import blocks
from jaxcurv._matrices.display import memory, nbytes

# A state of more than this many times the parameters gets a hint.
_LARGE = 10
_BLOCK_SIZES = 512, 256, 128, 64, 32, 16


def _state(options: Options, plan: Plan) -> list:
    """The outlines of the running factors, their inverses and the momentum."""
    statistics = outline(options, plan)
    inverses = jax.eval_shape(lambda x: list(map(blocks.load, x.values())), statistics)
    momentum = [jax.ShapeDtypeStruct(plan.model.params[k].shape, plan.dtype(k)) for k in plan.names]
    return jax.tree.leaves((statistics, inverses, momentum))


def state_size(options: Options, plan: Plan) -> str:
    """A sentence on the state for the selected parameters, and one on how to shrink a large one."""
    state, size = _state(options, plan), nbytes([plan.model.params[k].aval for k in plan.names])
    times = nbytes(state) / max(size, 1)
    text = f"kfac's state would take {memory(state)}, {times:.1f}× the parameters."
    if times <= _LARGE:
        return text
    for block_size in _BLOCK_SIZES:
        smaller = _state(dataclasses.replace(options, block_size=block_size), plan)
        if nbytes(smaller) <= _LARGE * size:
            break
    if nbytes(smaller) > 0.8 * nbytes(state):
        return text
    return f"{text} Pass block_size={block_size} to make it {memory(smaller)}."

"""Says where a NaN or an infinity comes from. Under `jit` there are no values, so it is silent."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import kernels, trees
from jaxcurv._core.trees import PyTree
from jaxcurv._matrices import sums
from jaxcurv._matrices.sums import Statistics

_MOST_NAMES = 8


@kernels.jit
def finite(tree: PyTree) -> PyTree:
    """Whether each array is finite."""
    return jax.tree.map(lambda x: jnp.isfinite(x).all(), tree)


def _spoiled(flags: Mapping[str, Any]) -> list[str]:
    """The names under which a flag is known to be false."""
    known = {} if trees.is_traced(flags) else jax.device_get(flags)
    return [name for name, own in known.items() if not all(jax.tree.leaves(own))]


def _report(cause: str, lines: list[str], remedy: str) -> str:
    more = [f"and {len(lines) - _MOST_NAMES} more"] if len(lines) > _MOST_NAMES else []
    return f"{cause}:{trees.listing(lines[:_MOST_NAMES] + more)}{remedy}" if lines else ""


def warn(message: str) -> None:
    """Warns with `message`, if there is one. The user's call is three frames above this one."""
    if message:
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def about_blocks(blocks: Statistics, flags: Statistics | None = None) -> str:
    """Which of the blocks are not finite, if any. `flags` is `finite(blocks)`, if at hand."""
    flags = {} if trees.is_traced(blocks) else flags or finite(blocks)
    inputs, others = _spoiled(sums.of_inputs(flags)), _spoiled(flags)
    lines = [f"{name}: its layer's inputs" for name in inputs]
    return _report(
        "The blocks of these parameters are not finite",
        lines + [f"{name}: the cotangents that reach it" for name in others if name not in inputs],
        "Check params and the batch for NaN, and rescale values whose squares overflow (1e19 in "
        "float32). If only cotangents are at fault, look after that layer for a root, a logarithm "
        "or a division at zero, also in masked rows. jax.debug_nans finds the operation.",
    )


def check_blocks(blocks: Statistics, flags: Statistics | None = None) -> None:
    """Warns with `about_blocks`."""
    warn(about_blocks(blocks, flags))


def about_product(y: Mapping[str, Array]) -> str:
    """Where a matrix is not finite, if its product `y` with a finite vector is not."""
    return _report(
        "The matrix is not finite at these parameters",
        _spoiled(finite(y)),
        "Check params and the batch for NaN, and the model for a root, a logarithm or a division "
        "at zero.",
    )


def about_solution(x: Mapping[str, Array], v: Mapping[str, Array], blocks: Statistics) -> str:
    """Why the solution `x` for `v` is not finite, if it is not. The matrix has these `blocks`."""
    if trees.is_traced(x) or not (names := _spoiled(finite(x))):
        return ""
    given = "v is not finite at these parameters", _spoiled(finite(v)), "Check how it was computed."
    remedy = (
        "The damped matrix is singular there, or too small for the dtype. Pass a larger damping."
    )
    result = _report("The result is not finite at these parameters", names, remedy)
    return _report(*given) or about_blocks(blocks) or result

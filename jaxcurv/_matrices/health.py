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
    # A sum compiles several times as fast as `all`.
    return jax.tree.map(lambda x: jnp.isfinite(jnp.sum(0 * x)), tree)


def _known(tree: PyTree) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _spoiled(flags: Mapping[str, Any]) -> list[str]:
    return [name for name, own in flags.items() if not all(jax.tree.leaves(own))]


def _listing(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_NAMES} more"] if len(lines) > _MOST_NAMES else []
    return trees.listing(lines[:_MOST_NAMES] + more)


def _about_blocks(flags: Statistics) -> str:
    inputs = _spoiled(sums.of_inputs(flags))
    lines = [f"{name}: its layer's inputs" for name in inputs]
    lines += [
        f"{name}: the cotangents that reach it" for name in _spoiled(flags) if name not in inputs
    ]
    if not lines:
        return ""
    return (
        f"The blocks of these parameters are not finite:{_listing(lines)}Check params and the "
        "batch for NaN, and rescale values whose squares overflow (1e19 in float32). If only "
        "cotangents are at fault, look after that layer for a root, a logarithm or a division at "
        "zero, also in masked rows. jax.debug_nans finds the operation."
    )


def _warn(message: str) -> None:
    if message:
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def check_blocks(blocks: Statistics, flags: Statistics | None = None) -> None:
    """Warns of the blocks that are not finite. `flags` is `finite(blocks)`, if that is at hand."""
    if _known(blocks) and _known(flags := flags or finite(blocks)):
        _warn(_about_blocks(jax.device_get(flags)))


def about_blocks(blocks: Statistics) -> str:
    """Which of the blocks are not finite, if any."""
    return _about_blocks(jax.device_get(finite(blocks)))


def about_product(y: Mapping[str, Array]) -> str:
    """Where a matrix is not finite, if its product `y` with a finite vector is not."""
    if not (names := _spoiled(jax.device_get(finite(y)))):
        return ""
    return (
        f"The matrix is not finite at these parameters:{_listing(names)}Check params and the batch "
        "for NaN, and the model for a root, a logarithm or a division at zero."
    )


def about_solution(x: Mapping[str, Array], v: Mapping[str, Array], blocks: Statistics) -> str:
    """Why the solution `x` for `v` is not finite, if it is not. The matrix has these `blocks`."""
    if not _known(x) or not _known(flags := finite(x)):
        return ""
    if not (names := _spoiled(jax.device_get(flags))):
        return ""
    if given := _spoiled(jax.device_get(finite(v))):
        return f"v is not finite at these parameters:{_listing(given)}Check how it was computed."
    return about_blocks(blocks) or (
        f"The result is not finite at these parameters:{_listing(names)}The damped matrix is "
        "singular there, or too small for the dtype. Pass a larger damping."
    )


def check_solution(x: Mapping[str, Array], v: Mapping[str, Array], blocks: Statistics) -> None:
    """Warns with `about_solution`."""
    _warn(about_solution(x, v, blocks))

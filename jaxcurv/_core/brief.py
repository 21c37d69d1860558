"""Short texts of results and states, whose arrays may be large."""

from typing import Any

import jax
import numpy as np

from jaxcurv._core import trees

# An array of up to this many entries shows them, and so does a pytree of up to this many arrays.
_ENTRIES, _ARRAYS = 12, 8


def brief(x: Any) -> str:
    """The values of a small array or pytree, and the size of a large one."""
    known = isinstance(x, jax.Array | np.ndarray | np.generic) and not trees.is_traced(x)
    if known and x.size <= _ENTRIES and getattr(x, "is_fully_addressable", True):
        return " ".join(np.array2string(np.asarray(x), precision=6, separator=", ").split())
    if trees.is_array(x):
        return f"{x.dtype}{list(x.shape)}"
    leaves = jax.tree.leaves_with_path(x)
    if not leaves or not leaves[0][0]:
        return repr(x)
    if len(leaves) > _ARRAYS:
        return f"{len(leaves):,} arrays of {sum(np.size(y) for _, y in leaves):,} numbers"
    names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
    return (
        "{" + ", ".join(f"{k}: {brief(y)}" for k, (_, y) in zip(names, leaves, strict=True)) + "}"
    )

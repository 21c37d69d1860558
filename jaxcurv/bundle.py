"""Any pytree as one whose leaves are all arrays, so that it can cross `jax.jit`."""

import dataclasses
from typing import Any

import jax

from jaxcurv import trees
from jaxcurv.trees import PyTree


@dataclasses.dataclass(frozen=True)
class _Static:
    key: Any
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_Static":
        try:
            hash(value)
        except TypeError:
            # It may have changed since it was last seen, so it must match no compiled program.
            return cls(object(), value)
        return cls((type(value), value), value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """A pytree's arrays, with its other leaves (functions, flags) made part of the structure."""

    arrays: list
    structure: Any = dataclasses.field(metadata={"static": True})
    others: tuple[_Static | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Bundle":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if trees.is_array(x) else _Static.of(x) for x in leaves)
        return cls([x for x in leaves if trees.is_array(x)], structure, others)

    def open(self) -> PyTree:
        """The pytree again."""
        arrays = iter(self.arrays)
        return self.structure.unflatten([x.value if x else next(arrays) for x in self.others])

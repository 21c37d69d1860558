"""Tells whether two passes over a loader gave the same data, without keeping either."""

import collections
import zlib

import jax
import numpy as np

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle

# A second axis longer than this is taken to hold features, and not time-major examples.
_LONGEST = 4096


class Digest:
    """Checksums of one pass: of its bytes in order, and of each array's rows in any order."""

    def __init__(self) -> None:
        self.ordered = 0
        self._rows: dict[tuple[int, int], int] = collections.defaultdict(int)
        self._shapes: dict[int, set[tuple]] = collections.defaultdict(set)

    def add(self, batch: Bundle) -> None:
        """Takes in the next batch."""
        for index, leaf in enumerate(batch.arrays):
            if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
                continue
            x = np.asarray(jax.random.key_data(leaf) if trees.is_typed_key(leaf) else leaf)
            self.ordered = zlib.crc32(x.tobytes(), self.ordered)
            if x.ndim and not trees.is_key(leaf):
                self._shapes[index].add(x.shape[1:])
                for axis in range(2 if x.ndim > 1 and x.shape[1] <= _LONGEST else 1):
                    rows = np.moveaxis(x, axis, 0)
                    self._rows[index, axis] += sum(zlib.crc32(row.tobytes()) for row in rows)

    def same_examples(self, other: "Digest") -> bool:
        """False if the two passes are sure to hold different examples.

        An array that is padded to each batch's own length is left out, as its padding may change.
        """
        return all(
            len(shapes | other._shapes[index]) > 1
            or any(self._rows.get((index, i), -1) == other._rows.get((index, i)) for i in (0, 1))
            for index, shapes in self._shapes.items()
        )

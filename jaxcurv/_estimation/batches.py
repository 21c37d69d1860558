"""Passes over a `Dataset`, which are held to the first by checksums, without keeping it."""

import collections
import zlib
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle
from jaxcurv._estimation.dataset import REPEATABLE, Dataset

# A second axis longer than this is taken to hold features, and not time-major examples.
_LONGEST = 4096
_NUMBERED = "results go by position"
_OTHER_ORDER = (
    "batches changed its order since its first pass, and {}. Turn off shuffling, or pass "
    "list(batches)."
)


class _Digest:
    """Checksums of one pass: of each array's bytes in order, and of its rows in any order."""

    def __init__(self) -> None:
        self.ordered: dict[int, int] = collections.defaultdict(int)
        self._distinct: dict[int, set[int]] = collections.defaultdict(set)
        self._rows: dict[tuple[int, int], int] = collections.defaultdict(int)
        self._shapes: dict[int, set[tuple]] = collections.defaultdict(set)

    def add(self, batch: Bundle) -> None:
        """Takes in the next batch."""
        for index, leaf in enumerate(batch.arrays):
            if trees.is_traced(leaf) or not getattr(leaf, "is_fully_addressable", True):
                continue
            x = np.asarray(jax.random.key_data(leaf) if trees.is_typed_key(leaf) else leaf)
            self.ordered[index] = zlib.crc32(x.tobytes(), self.ordered[index])
            if x.ndim and not trees.is_key(leaf):
                self._shapes[index].add(x.shape[1:])
                for axis in range(2 if x.ndim > 1 and x.shape[1] <= _LONGEST else 1):
                    rows = [zlib.crc32(row.tobytes()) for row in np.moveaxis(x, axis, 0)]
                    self._rows[index, axis] += sum(rows)
                    if axis == 0 and len(self._distinct[index]) < 2:
                        self._distinct[index].update(rows)

    def same_order(self, other: "_Digest") -> bool:
        """Whether nothing has changed, or an array that tells examples apart, as labels do."""
        same = [i for i in self._shapes if self.ordered[i] == other.ordered[i]]
        return len(same) == len(self._shapes) or any(len(self._distinct[i]) > 1 for i in same)

    def same_examples(self, other: "_Digest") -> bool:
        """False if the two passes are sure to hold different examples.

        An array that is padded to each batch's own length is left out, as its padding may change.
        """
        return all(
            len(shapes | other._shapes[index]) > 1
            or any(self._rows.get((index, i), -1) == other._rows.get((index, i)) for i in (0, 1))
            for index, shapes in self._shapes.items()
        )


class Batches:
    """One matrix's or one call's view of a data set. It remembers the first pass that it checked.

    `progress` says whether passes draw a bar; `None` leaves that to the data set and the clock.
    """

    def __init__(self, data: Dataset, progress: bool | None) -> None:
        if isinstance(data._batches, Iterator):
            raise ValueError(
                f"batches is an iterator, which one pass leaves exhausted. {REPEATABLE}"
            )
        self._fixed = isinstance(data._batches, list | tuple)
        if self._fixed and not data._batches:
            raise ValueError("batches is empty. Pass at least one batch.")
        self.data, self._progress = data, progress
        self._first: _Digest | None = None

    def __eq__(self, other: object) -> bool:
        # A list needs no memory, so its views can share a compiled program.
        return self is other or (self._fixed and self.data is getattr(other, "data", None))

    def __hash__(self) -> int:
        return id(self.data)

    def read(
        self, bar: bool = True, order: Callable[[Bundle], str] | None = None
    ) -> Iterator[Bundle]:
        """A pass. Given `order`, it must have the first one's examples.

        `order(batch)` gives the reason why they must be in the first one's order too, or "".
        """
        digest = _Digest()
        for batch in self.data._pass(bar and self._progress):
            if order and not self._fixed:
                digest.add(batch)
            yield batch
        self._first = first = self._first or digest if order else self._first
        if not order or not first or digest.ordered == first.ordered:
            return
        if not digest.same_examples(first):
            raise ValueError(
                "batches gave other examples than in its first pass, so two products would not be "
                "with one matrix. Turn off drop_last and random augmentation, or pass "
                "list(batches)."
            )
        if cause := order(batch):
            raise ValueError(_OTHER_ORDER.format(cause))

    def in_order(self, bar: bool = True) -> Iterator[Bundle]:
        """A pass whose examples are numbered. The first is read twice, to see that it can be."""
        is_first = self._first is None and not self._fixed
        yield from self.read(bar, lambda _: _NUMBERED)
        if is_first and self._first:
            again = _Digest()
            for batch in self.read(False):
                again.add(batch)
            if not again.same_order(self._first):
                raise ValueError(_OTHER_ORDER.format(_NUMBERED))

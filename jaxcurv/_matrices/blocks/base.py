"""What every block of a block-diagonal matrix can do."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import linalg

Stored = dict[str, Array]


class Block(abc.ABC):
    """A positive semi-definite matrix that acts on arrays of one shape; a dataclass and a pytree.

    A kind gives its product, its diagonal, its trace and its eigenbasis. The rest of the algebra
    follows.
    """

    # The entry that only this kind's stored form has.
    KEY: ClassVar[str]

    @classmethod
    def load(cls, stored: Stored) -> Self:
        """The block, from its stored form."""
        return cls(**stored)

    @abc.abstractmethod
    def multiply(self, x: Array) -> Array:
        """The matrix times `x`."""

    @abc.abstractmethod
    def entries(self) -> Array:
        """The diagonal, in that shape."""

    @abc.abstractmethod
    def trace(self) -> Array:
        """The sum of the eigenvalues."""

    @abc.abstractmethod
    def eigenbasis(self, factored_damping: ArrayLike = 0.0) -> "Spectral":
        """The block in its eigenbasis; for `A ⊗ G`, that of `(A + π√λ I) ⊗ (G + √λ/π I) − λI`."""

    @abc.abstractmethod
    def summary(self) -> str:
        """The shapes of its factors, as in `3 × (65×65 ⊗ diag 9000)`."""


class Spectral(Block):
    """A block that knows its eigenvalues, and so any function of itself."""

    @property
    @abc.abstractmethod
    def eigenvalues(self) -> Array:
        """An array of the shape on which the block acts."""

    @abc.abstractmethod
    def apply(self, f: Callable[[Array], Array], x: Array) -> Array:
        """`f(matrix) x`, where `f` acts on the eigenvalues."""

    def multiply(self, x: Array) -> Array:
        return self.apply(lambda values: values, x)

    def trace(self) -> Array:
        return self.eigenvalues.sum()

    def eigenbasis(self, factored_damping: ArrayLike = 0.0) -> Self:
        return self

    def store(self: Any) -> Stored:
        """The stored form."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def product_summary(left: Array, right: Array) -> str:
    """The `summary` of a stack of Kronecker products."""

    def side(x: Array) -> str:
        if linalg.is_blocked(x):
            return f"{x.shape[1]} in blocks of {x.shape[2]}"
        return f"{x.shape[1]}×{x.shape[1]}" if x.ndim == 3 else f"diag {x.shape[1]}"

    text = f"{side(left)} ⊗ {side(right)}"
    return text if len(left) == 1 else f"{len(left)} × ({text})"

"""The examples' gradients of one weight, as sums of outer products: `Σ a gᵀ` over their rows.

Two such gradients have the inner product `Σ (a·a')(g·g')`, which is cheaper than forming them while
they have few rows (Goodfellow, 2015; Novak and others, 2022). Each method takes the cheaper way.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import trees
from jaxcurv._core.linalg import einsum
from jaxcurv._core.pieces import map_alone, map_in_pieces, sum_in_pieces, total
from jaxcurv._core.trees import promoting


def products(x: Array, y: Array) -> Array:
    """`x yᵀ` for two matrices. If they are one object, little more than half is computed."""
    if x is not y or min(x.shape) < 256:
        return einsum("ip,jp->ij", x, y)
    top, bottom = x[: len(x) // 2], x[len(x) // 2 :]
    corner = products(top, bottom)
    return jnp.block([[products(top, top), corner], [corner.T, products(bottom, bottom)]])


def _is_lookup(side: Array) -> bool:
    return jnp.issubdtype(side.dtype, jnp.integer)


def _overlaps(x: Array, y: Array) -> Array:
    """From sides `(k, r, stack, f)` and `(m, l, q, stack, f)` to `(stack, k, r, m, l, q)`."""
    if not _is_lookup(x) and not _is_lookup(y):
        return einsum("krsf,mlqsf->skrmlq", x, y)
    x, y = jnp.moveaxis(x, -2, 0), jnp.moveaxis(y, -2, 0)
    if _is_lookup(x) and _is_lookup(y):
        return x[..., None, None] == y[:, None, None, ..., 0]
    if _is_lookup(y):
        return jax.vmap(lambda x, y: x[..., y[..., 0]])(x, y)
    return jax.vmap(lambda x, y: jnp.moveaxis(y, -1, 0)[x[..., 0]])(x, y)


def _matrices(left: Array, right: Array, inputs: int, outputs: int) -> Array:
    """`Σ left rightᵀ` over the rows: from `(n, k, r, stack, f)` to `(n, k, stack, i, o)`."""
    if _is_lookup(right):
        return _matrices(right, left, outputs, inputs).swapaxes(-1, -2)
    if _is_lookup(left):

        def table(ids: Array, g: Array) -> Array:
            blank = jnp.zeros_like(g, shape=(len(g), inputs, outputs))
            return blank.at[:, ids[0, :, 0]].add(g, mode="drop", wrap_negative_indices=False)

        return jax.vmap(jax.vmap(table, 2, 1))(left, right)
    if left.shape[2] == 1:
        return left[:, :, 0, :, :, None] * right[:, :, 0, :, None]
    if inputs > outputs:
        # A CPU copies the first operand to transpose it, so that should be the narrower one.
        return _matrices(right, left, outputs, inputs).swapaxes(-1, -2)
    return einsum("nkrsi,nkrso->nksio", left, right)


@trees.record
class Outer:
    """For each of `n` examples and `k` passes, a stack of matrices `Σ left rightᵀ`.

    Attributes:
        terms: Pairs `(left, right)`, each side `(n, k or 1, rows, stack, features)`. A side of
            integers has one feature, the index of a one-hot row.
        shape: `(stack, inputs, outputs)`.
    """

    terms: tuple[tuple[Array, Array], ...]
    shape: tuple[int, ...] = jax.tree.static()

    @classmethod
    def of(cls, terms: Iterable[tuple[Array, Array]], shape: tuple[int, ...]) -> "Outer":
        """Joins the terms whose sides differ only in their number of rows."""
        kinds: dict[tuple, list] = {}
        for term in terms:
            kinds.setdefault(tuple((x.shape[1], x.dtype) for x in term), []).append(term)
        joined = (jax.tree.map(lambda *x: jnp.concatenate(x, 2), *kind) for kind in kinds.values())
        return cls(tuple(joined), shape)

    @property
    def examples(self) -> int:
        return len(self.terms[0][0])

    @property
    def passes(self) -> int:
        return max(x.shape[1] for x in self.terms[0])

    @property
    def rows(self) -> int:
        """How many outer products make up one matrix."""
        return sum(left.shape[2] for left, _ in self.terms)

    @property
    def dtype(self) -> jnp.dtype:
        return promoting(jnp.result_type)(*self.terms[0])

    def factors(self) -> tuple[Array, Array]:
        """All terms as one, with one-hot rows spelled out: `(n, k or 1, rows, stack, features)`."""

        def side(parts: tuple[Array, ...], size: int) -> Array:
            passes = max(x.shape[1] for x in parts)
            dense = (
                jax.nn.one_hot(x[..., 0], size, dtype=self.dtype) if _is_lookup(x) else x
                for x in parts
            )
            return jnp.concatenate([jnp.repeat(x, passes // x.shape[1], 1) for x in dense], 2)

        lefts, rights = zip(*self.terms, strict=True)
        return side(lefts, self.shape[1]), side(rights, self.shape[2])

    def matrices(self) -> Array:
        """The gradients themselves: `(n, k, stack, inputs, outputs)`."""
        return total(_matrices(left, right, *self.shape[1:]) for left, right in self.terms)

    def columns(self, start: Any, size: int) -> "Outer":
        """The part of the matrices at `size` inputs from `start` on, which must all exist."""

        def cut(left: Array, right: Array) -> tuple[Array, Array]:
            if not _is_lookup(left):
                return lax.dynamic_slice_in_dim(left, start, size, -1), right
            inside = (left >= start) & (left < start + size)
            return jnp.where(inside, left - start, 0), jnp.where(inside, right, 0)

        terms = tuple(cut(*term) for term in self.terms)
        return Outer(terms, (self.shape[0], size, self.shape[2]))

    def _pairwise(self, other: "Outer") -> Array:
        """The kernel `(k, m, l)` of one example, with no leading axis, by the rows' overlaps."""
        pairs = itertools.product(self.terms, other.terms)
        return total(
            jnp.sum(_overlaps(a, b) * _overlaps(g, h), (0, 2, 5)) for (a, g), (b, h) in pairs
        )

    def squared_norms(self) -> Array:
        """Each gradient's squared length: `(n, k)`."""
        stack, inputs, outputs = self.shape
        if self.rows == 1:
            lengths = (1 if _is_lookup(x) else jnp.sum(x**2, (2, 4)) for x in self.terms[0])
            return jnp.sum(math.prod(lengths), 2)
        width = sum(x.shape[-1] for x in self.terms[0])
        if self.rows * width >= inputs * outputs:
            numbers = self.passes * math.prod(self.shape)
            return map_alone(lambda x: jnp.sum(x.matrices()[0] ** 2, (1, 2, 3)), self, numbers)

        def one_pass(example: Outer, index: Array) -> Array:
            own = jax.tree.map(lambda x: x[index][None] if len(x) > 1 else x, example)
            return own._pairwise(jax.tree.map(lambda x: x[None], own))[0, 0, 0]

        def one_example(example: Outer) -> Array:
            return jax.vmap(one_pass, (None, 0))(example, jnp.arange(self.passes))

        return map_in_pieces(one_example, self, self.passes * stack * self.rows**2)

    def kernel_costs(self, other: "Outer") -> tuple[float, float]:
        """About how many multiplications a pair of examples takes, by rows and by matrices."""
        passes = self.passes * other.passes
        # Besides the products, each pair of rows costs an entrywise product and a sum.
        width = sum(x.shape[-1] * x.shape[1] * other.passes / self.passes for x in self.terms[0])
        by_rows = self.shape[0] * self.rows * other.rows * (width + 128 * passes)
        return by_rows, passes * math.prod(self.shape) * (0.6 if other is self else 1)

    def kernel(self, other: "Outer") -> Array:
        """The inner products with `other`'s gradients: `(n, k, m, l)`."""
        (stack, inputs, outputs), passes = self.shape, self.passes * other.passes
        by_rows, by_matrices = self.kernel_costs(other)
        if by_rows < by_matrices:
            numbers = stack * passes * self.rows * other.rows * other.examples
            return map_in_pieces(lambda x: x._pairwise(other), self, numbers)

        def flat(x: Outer) -> Array:
            return x.matrices().reshape(x.examples * x.passes, -1)

        def part(start: Any, size: int) -> Array:
            x = flat(self.columns(start, size))
            return products(x, x if other is self else flat(other.columns(start, size)))

        count = max(x.examples * x.passes for x in (self, other))
        result = sum_in_pieces(part, inputs, count * stack * outputs)
        return result.reshape(self.examples, self.passes, other.examples, other.passes)

    def dot(self, matrices: Array) -> Array:
        """The inner products with a stack of `matrices`: `(n, k)`."""

        def term(left: Array, right: Array, x: Array) -> Array:
            if _is_lookup(right) or left.shape[1] > right.shape[1]:
                return term(right, left, x.swapaxes(1, 2))
            if _is_lookup(left):
                picked = x[jnp.arange(len(x))[None, None, None], left[..., 0]]
                return jnp.sum(picked * right, (2, 3, 4))
            return jnp.sum(einsum("nkrsi,sio->nkrso", left, x) * right, (2, 3, 4))

        return total(term(left, right, matrices) for left, right in self.terms)

"""Both products with a Jacobian, from whichever derivatives JAX has of the function.

A `custom_vjp` has no forward mode, and a `while_loop` no reverse mode. Reverse mode twice gives the
first, if the backward rule can be differentiated. Otherwise the Jacobian is built from the one mode
that there is, in pieces.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxcurv._core import compat, linalg
from jaxcurv._core.pieces import PIECE, map_in_pieces
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing.graph import Op, Program, build, walk, writes
from jaxcurv._tracing.linearity import check_linear, has_custom_vjp

# The most entries of a Jacobian that is built for want of a mode: 1 GiB in float32.
MAX_SIZE = 2**28
# Up to this many outputs, a backward rule that loops is run for each, and not differentiated.
FEW_ROWS = 256

FORWARD_ONLY = (
    "a `while_loop` leaves the model only forward mode, which takes a pass for each entry"
)


class Linearized(NamedTuple):
    """`f(x)`, which is a value and an aside, and the value's `v ↦ Jv` and `u ↦ Jᵀu`."""

    value: PyTree
    aside: PyTree
    push: Callable
    pull: Callable


def works(f: Callable, *args: Any) -> bool:
    """Whether JAX can trace `f`. A rule that has no derivative fails in any kind of error."""
    try:
        jax.eval_shape(f, *args)
    except Exception:
        return False
    return True


def _loops(op: Op) -> bool:
    return "while" in compat.primitives_within(op.eqn)


def has_loop(ops: list[Op]) -> bool:
    """Whether any of `ops` is or holds a `while_loop` that no `custom_vjp` gives a reverse mode."""

    def is_bare(op: Op) -> bool:
        if op.name == "while" or not op.bodies:
            return _loops(op)
        return any(has_loop(body.ops) for body in op.bodies)

    return any(is_bare(op) for op in ops if op.name != "custom_vjp_call")


def is_forward_only(f: Callable, x: PyTree) -> bool:
    """Whether `f`, which holds a loop, has forward mode and no reverse mode."""

    def reverse(x: PyTree) -> PyTree:
        y, pull = jax.vjp(f, x)
        return pull(y)

    return not works(reverse, x) and works(lambda x: jax.jvp(f, (x,), (x,)), x)


def custom_rules(program: Program) -> str:
    """The names of the functions that have a `custom_vjp`, for a message."""
    calls = [op for op in walk(program.ops) if op.name == "custom_vjp_call"]
    return ", ".join(sorted({f"`{compat.debug_info(op.eqn).func_name}`" for op in calls}))


def refusal(program: Program, need: str) -> ValueError:
    """The error for a rule that lacks the derivative which `need` takes."""
    return ValueError(
        f"The backward rule of a kernel or a solver in this model ({custom_rules(program)}) cannot "
        f'be differentiated, {need}. For fused attention pass implementation="xla", and in '
        "diffrax adjoint=DirectAdjoint()."
    )


def _dense(product: Callable, like: PyTree, results: PyTree, too_large: Callable) -> Array:
    """The matrix with a row `product(unit)` for each entry of a vector that is `like` this one."""
    flat, unravel = ravel_pytree(like)
    width = sum(math.prod(x.shape) for x in jax.tree.leaves(results))
    if len(flat) * width > MAX_SIZE:
        raise too_large(f"{len(flat):,} × {width:,} entries (the limit is {MAX_SIZE:,})")

    def row(index: Array) -> Array:
        unit = jnp.zeros_like(flat) + (jnp.arange(len(flat)) == index).astype(flat.dtype)
        return ravel_pytree(product(unravel(unit)))[0]

    return map_in_pieces(row, jnp.arange(len(flat)), PIECE // 16)


def _times(matrix: Array, v: PyTree, like: PyTree) -> PyTree:
    flat, unravel = ravel_pytree(like)
    found = linalg.einsum("ij,j->i", matrix, ravel_pytree(v)[0].astype(matrix.dtype))
    return unravel(found.astype(flat.dtype))


def _too_large(size: str) -> ValueError:
    return ValueError(
        "A while_loop leaves this model only forward mode, so its Jacobian would be built, with "
        f"{size}. Use smaller batches, or a loop with reverse mode: lax.scan, or diffrax's default "
        "adjoint."
    )


def with_reverse_mode(f: Callable) -> Callable:
    """`f`, which gives a value and an aside, with a reverse mode made of its forward mode."""

    def call(x: PyTree) -> tuple:
        fixed = jax.lax.stop_gradient(x)
        y, aside = f(fixed)
        columns = _dense(lambda v: jax.jvp(lambda x: f(x)[0], (fixed,), (v,))[1], x, y, _too_large)
        return _along(y, columns.T, x), aside

    return call


@jax.custom_jvp
def _along(y: PyTree, jacobian: Array, x: PyTree) -> PyTree:
    return y


@_along.defjvp
def _along_jvp(primals: tuple, tangents: tuple) -> tuple:
    return primals[0], _times(primals[1], tangents[2], primals[0])


def differentiable(f: Callable, x: PyTree) -> Callable:
    """`f`, which gives a value and an aside, with a reverse mode in any case."""
    return with_reverse_mode(f) if _lacks_reverse_mode(lambda x: f(x)[0], x) else f


def transposed(pull: Callable, y: PyTree) -> Callable | None:
    """`v ↦ Jv` by reverse mode through the pullback of `y`, if JAX can do that.

    A pullback that solves an adjoint equation is transposed only to its solver's tolerance.
    """
    few = sum(x.size for x in jax.tree.leaves(y)) <= FEW_ROWS
    if few and any(map(_loops, build(jax.make_jaxpr(pull)(y)).ops)):
        return None

    def transpose() -> Callable:
        twice = jax.vjp(pull, jax.tree.map(jnp.zeros_like, y))[1]
        return lambda v: twice((v,))[0]

    return transpose() if works(lambda: transpose()(pull(y)[0])) else None


def linearize(f: Callable, x: PyTree) -> Linearized:
    """Of an `f` that gives a value and an aside, and has reverse mode."""
    program = build(jax.make_jaxpr(f)(x))
    # `linear_transpose` cannot pass a mutable array.
    if not has_custom_vjp(program.ops) and not writes(program):
        y, push, aside = jax.linearize(f, x, has_aux=True)
        return Linearized(y, aside, push, lambda u: jax.linear_transpose(push, x)(u)[0])
    y, pull, aside = jax.vjp(f, x, has_aux=True)
    check_linear(pull, y)
    if twice := transposed(pull, y):
        return Linearized(y, aside, twice, lambda u: pull(u)[0])

    def too_large(size: str) -> ValueError:
        return refusal(program, f"so the Jacobian would be built, with {size}. Use smaller batches")

    rows = _dense(pull, y, x, too_large)
    return Linearized(y, aside, lambda v: _times(rows, v, y), lambda u: _times(rows.T, u, x))


def _lacks_reverse_mode(f: Callable, x: PyTree) -> bool:
    return has_loop(build(jax.make_jaxpr(f)(x)).ops) and is_forward_only(f, x)


def value_and_grad(f: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """By whichever mode `f` has, in a way that can be differentiated again."""
    return (f(x), jax.jacfwd(f)(x)) if _lacks_reverse_mode(f, x) else jax.value_and_grad(f)(x)


def instantiated(tangent: Any) -> Array:
    """A custom rule's `tangent` as an array."""
    return jnp.zeros(tangent.shape, tangent.dtype) if isinstance(tangent, SymbolicZero) else tangent


def pushforward(f: Callable, primals: tuple, first: PyTree) -> Callable:
    """The tangent of `f(*primals)`, as a function of theirs. `first` is that of the first primal,
    whose leaves are constants where it has a symbolic zero."""
    moves = [not isinstance(x, SymbolicZero) for x in jax.tree.leaves(first)]
    leaves, structure = jax.tree.flatten(primals[0])

    def moving(tree: PyTree) -> list:
        return list(itertools.compress(jax.tree.leaves(tree), moves))

    def of_moving(x: tuple) -> tuple:
        own = iter(x[0])
        whole = jax.tree.unflatten(
            structure, [next(own) if m else y for m, y in zip(moves, leaves, strict=True)]
        )
        return f(whole, *x[1:]), None

    x = moving(primals[0]), *primals[1:]
    program = build(jax.make_jaxpr(of_moving)(x))
    loops = any(map(_loops, program.ops))
    if loops and not has_custom_vjp(program.ops):
        # A loop cannot be transposed, and a product with its Jacobian can.
        push = jax.linearize(lambda x: with_reverse_mode(of_moving)(x)[0], x)[1]
    elif not loops or works(lambda x: linearize(of_moving, x).push(x), x):
        push = linearize(of_moving, x).push
    else:
        raise ValueError(
            "A fit's derivative needs the model's second derivatives, and the backward rule of a "
            f"solver in it ({custom_rules(program)}) has none. In diffrax, pass "
            "adjoint=ForwardMode()."
        )
    return lambda first, *others: push((moving(first), *others))

"""Products with a function's Jacobian."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.sharding import typed_like
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.linearity import calls_custom_vjp


def gradients(f: Callable[[PyTree], PyTree], x: PyTree, grad_ys: PyTree = None) -> PyTree:
    """The gradient of `f` at `x`, with each output weighted by `grad_ys` (by default, ones).

    It is shaped like `x`, with zeros at integer leaves and at those that `f` ignores.

    >>> import jax.numpy as jnp, jaxcurv
    >>> jaxcurv.gradients(lambda x: x**2, jnp.array([1.0, 2.0]))
    Array([2., 4.], dtype=float32)
    """
    return _pull_back(f, x, grad_ys, "grad_ys", ones=grad_ys is None)


def Lop(f: Callable[[PyTree], PyTree], x: PyTree, v: PyTree) -> PyTree:
    """`vᵀJ` for the Jacobian `J` of `f` at `x`. `v` is shaped like `f(x)`, the result like `x`.

    This is `jax.vjp`, the transpose of Pearlmutter's R-operator (1994).

    >>> import jax.numpy as jnp, jaxcurv
    >>> jaxcurv.Lop(jnp.cumsum, jnp.zeros(3), jnp.array([0.0, 1.0, 0.0]))
    Array([1., 1., 0.], dtype=float32)
    """
    return _pull_back(f, x, v, "v", ones=False)


def Rop(f: Callable[[PyTree], PyTree], x: PyTree, v: PyTree) -> PyTree:
    """`Jv` for the Jacobian `J` of `f` at `x`. `v` is shaped like `x`, the result like `f(x)`.

    This is `jax.jvp`. Through a `jax.custom_vjp`, which has no forward mode, it is reverse mode
    twice, or else a backward pass for each output; the rule must be linear in its cotangent. The
    name is that of Pearlmutter's R-operator (1994).

    >>> import jax.numpy as jnp, jaxcurv
    >>> jaxcurv.Rop(jnp.cumsum, jnp.zeros(3), jnp.array([0.0, 1.0, 0.0]))
    Array([0., 1., 1.], dtype=float32)
    """
    flat, primals, results = _flatten(f, x)
    tangents = _like(v, x, "v", "x")
    if calls_custom_vjp(flat, primals):
        products = derivatives.linearize(lambda x: (flat(x), None), primals).push(tangents)
    else:
        _, products = jax.jvp(flat, (primals,), (tangents,))
    return trees.fill(results[-1], products)


def _pull_back(f: Callable, x: PyTree, v: PyTree, what: str, ones: bool) -> PyTree:
    flat, primals, results = _flatten(f, x)
    try:
        y, pullback = jax.vjp(flat, primals)
        jax.eval_shape(pullback, y)
    except (ValueError, RuntimeError):
        reversible = derivatives.differentiable(lambda x: (flat(x), None), primals)
        y, pullback, _ = jax.vjp(reversible, primals, has_aux=True)
    cotangents = jax.tree.map(jnp.ones_like, y) if ones else _like(v, results[-1], what, "f(x)")
    (products,) = pullback(list(map(typed_like, cotangents, y)))
    return trees.fill(x, products)


def _flatten(f: Callable, x: PyTree) -> tuple[Callable, list[Array], list[PyTree]]:
    """`f` between lists of floating-point arrays, its argument, and a record of its results."""
    primals, with_primals = trees.select(x, trees.is_inexact)
    results: list[PyTree] = []

    def outline(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if trees.is_array(leaf) else leaf

    def flat(primals: list[Array]) -> list[Array]:
        y = f(with_primals(primals))
        results.append(jax.tree.map(outline, y))
        return [jnp.asarray(leaf) for leaf in trees.select(y, trees.is_inexact)[0]]

    return flat, [jnp.asarray(leaf) for leaf in primals], results


def _like(v: PyTree, like: PyTree, what: str, like_what: str) -> list[Array]:
    """The leaves of `v` at the floating-point leaves of `like`, in their dtypes."""
    wanted = trees.named_leaves(like)
    given = trees.matching_leaves(v, trees.shapes_of(like), what, like_what)
    floats = {name: jnp.result_type(x) for name, x in wanted.items() if trees.is_inexact(x)}
    for name, dtype in floats.items():
        if jnp.iscomplexobj(given[name]) and not jnp.issubdtype(dtype, jnp.complexfloating):
            raise ValueError(
                f"{what} is complex at {name}, where {like_what} is real. Make it real."
            )
    return [jnp.asarray(given[name], dtype) for name, dtype in floats.items()]

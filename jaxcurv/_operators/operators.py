"""The Hessian, the Gauss-Newton matrix and the Fisher, as matrix-free operators."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import trees
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.trees import Bundle, PyTree, promoting
from jaxcurv._estimation import modes
from jaxcurv._estimation.dataset import Dataset, find_dataset, pool_loss
from jaxcurv._estimation.estimator import as_arrays
from jaxcurv._estimation.options import Options
from jaxcurv._matrices.base import Matrix, Product, Space, check_damping
from jaxcurv._matrices.display import Table
from jaxcurv._operators import centres, matvecs
from jaxcurv._tracing.channels_last import channels_last

_STATIC = {"static": True}


class Operator(Matrix):
    """A matrix known by its products: `op @ v`, `op(v)`, `op.to_dense()`.

    It is a pytree whose leaves are the parameters and the batch, so it passes through `jax.jit`.
    `op + other`, `op - other`, `c * op`, `op / c` and `op.damped(λ)` are operators too; `other` may
    be an operator or factors.
    """

    @abc.abstractmethod
    def _formula(self) -> str:
        """The matrix's name, for display."""

    def _selected(self) -> list[str]:
        """The parameters outside which its rows are known to be zero."""
        return list(self.space.floats)

    def damped(self, damping: ArrayLike) -> "Operator":
        """This matrix plus `damping` times the identity."""
        check_damping(damping)
        return _Sum((self,), (1.0,), damping, self.space)

    def _combine(self, weight: float, other: Any, other_weight: float) -> "Operator":
        if not isinstance(other, Matrix):
            raise TypeError(
                f"Only an operator or factors add to an operator, not a {type(other).__name__}. "
                "For a multiple of the identity, use op.damped(damping)."
            )
        self.space.check_same(other.space, "One term", "the other")
        return _Sum((self, other), (weight, other_weight), None, self.space)

    def __add__(self, other: Matrix) -> "Operator":
        return self._combine(1.0, other, 1.0)

    def __sub__(self, other: Matrix) -> "Operator":
        return self._combine(1.0, other, -1.0)

    def __rsub__(self, other: Matrix) -> "Operator":
        return self._combine(-1.0, other, 1.0)

    def __mul__(self, scalar: ArrayLike) -> "Operator":
        is_number = trees.is_array(scalar) or isinstance(scalar, int | float)
        if not is_number or np.shape(scalar) or jnp.iscomplexobj(scalar):
            raise TypeError("* scales an operator by one real number. For a product, use op @ v.")
        return _Sum((self,), (scalar,), None, self.space)

    def __truediv__(self, scalar: Any) -> "Operator":
        return self * (1 / scalar)

    def __neg__(self) -> "Operator":
        return self * -1.0

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return f"{self._formula()}: a {self.space.size:,} × {self.space.size:,} operator"

    def _repr_html_(self) -> str:
        rows = [
            {"parameter": name, "shape": str(x.shape), "dtype": str(x.dtype)}
            for name, x in self.space.floats.items()
        ]
        return Table(repr(self), rows)._repr_html_()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Sum(Operator):
    terms: tuple[Matrix, ...]
    weights: tuple[Any, ...]
    damping: Any
    space: Space = dataclasses.field(metadata=_STATIC)

    def _combination(self, products: list[Product], v: dict[str, Array]) -> dict[str, Array]:
        terms = [(c, product(v)) for c, product in zip(self.weights, products, strict=True)]
        terms += [] if self.damping is None else [(self.damping, v)]
        return {k: jnp.asarray(sum(c * y[k] for c, y in terms), x.dtype) for k, x in v.items()}

    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        return self._combination([term.multiply for term in self.terms], v)

    def prepare(self) -> Product:
        return functools.partial(self._combination, [term.prepare() for term in self.terms])

    def _formula(self) -> str:
        def times(c: Any, name: str) -> str:
            known = isinstance(c, int | float | np.number)
            return name if known and c == 1 else f"{c:g} {name}" if known else f"{c} {name}"

        names = [x._formula() if isinstance(x, Operator) else type(x).__name__ for x in self.terms]
        damping = [] if self.damping is None else [times(self.damping, "I")]
        return f"({' + '.join([*map(times, self.weights, names), *damping])})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Batch(Operator):
    problem: Bundle
    key: Array | None
    data: Dataset | None = dataclasses.field(metadata=_STATIC)
    name: str = dataclasses.field(metadata=_STATIC)
    space: Space = dataclasses.field(metadata=_STATIC)

    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        if self.data is None:
            return _compiled_product(self.problem, v, key=self.key)
        _, options, params, _ = self.problem.open()
        product, means = pool_loss(
            self.data, options, params, _uncentred_product, self.problem, v, key=self.key
        )
        return centres.shifted(product, v, means, -1)

    def prepare(self) -> Product:
        return self.multiply if self.data else channels_last(_prepare(self.problem, (), self.key))

    def _formula(self) -> str:
        return self.name if self.data is None else f"{self.name} of a data set"

    def _selected(self) -> list[str]:
        _, options, params, _ = self.problem.open()
        return options.selected(params)


def _prepare(problem: Bundle, batch: tuple, key: Array | None) -> Product:
    product, options, params, args = problem.open()
    return product(options, params, args + batch, key)


@promoting
def _product(problem: Bundle, v: dict[str, Array], *batch: Any, key: Array | None = None) -> PyTree:
    return channels_last(lambda v: _prepare(problem, batch, key)(v))(v)


@promoting
def _uncentred_product(problem: Bundle, v: dict[str, Array], *batch: Any, **key: Any) -> tuple:
    product, options, params, _ = problem.open()
    means = centres.centres(options, params, batch) if product is matvecs.fisher_product else []
    return centres.shifted(_product(problem, v, *batch, **key), v, means, 1), means


_compiled_product = jax.jit(_product)


def _operator(
    name: str,
    product: Callable,
    params: PyTree,
    args: tuple,
    options: Options,
    key: Array | None = None,
) -> Operator:
    params = as_arrays(params)
    options.selected(params)
    data = find_dataset(args, options.axis_name)
    problem = Bundle.of((product, options, params, () if data else args))
    # NumPy's arrays go to the device once, and not with each product.
    return _Batch(jax.tree.map(jnp.asarray, problem), key, data, name, Space.of(params))


def hessian(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    has_aux: bool = False,
    axis_name: AxisName = None,
    wrt: PyTree = None,
) -> Operator:
    """The Hessian of `loss_fn(params, *args)`, regularisers included. It needs no marked loss.

    Its products are those of Pearlmutter (1994), "Fast exact multiplication by the Hessian".

    Args:
        loss_fn: A pure function that returns a scalar. A `jax.custom_vjp` in it needs a linear,
            differentiable backward rule.
        params: Where to take the Hessian.
        *args: A batch, or one `Dataset`.
        has_aux: Whether `loss_fn` returns `(scalar, aux)`.
        axis_name: The mapped axis or axes over which to average. Every replica must multiply by the
            same vector.
        wrt: A mask, as `optax.masked` takes one. Other parameters' rows and columns are zero.

    >>> import jax.numpy as jnp, jaxcurv
    >>> op = jaxcurv.hessian(lambda w: w[0] ** 2 * w[1], jnp.array([1.0, 3.0]))
    >>> op.to_dense().tolist(), (op.damped(1.0) @ jnp.array([1.0, 0.0])).tolist()
    ([[6.0, 2.0], [2.0, 0.0]], [7.0, 2.0])
    """
    options = Options(loss_fn, has_aux=has_aux, axis_name=axis_name, wrt=wrt)
    return _operator("Hessian", matvecs.hessian_product, params, args, options)


def ggn(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    has_aux: bool = False,
    axis_name: AxisName = None,
    wrt: PyTree = None,
) -> Operator:
    """The Gauss-Newton matrix `Σ w Jᵀ ∇²ℓ J` of the marked losses, without any regulariser.

    `J` is the Jacobian of the model's outputs. A negative weight `w` counts as zero, so the matrix
    is positive semi-definite. The arguments are those of `hessian`. See Schraudolph (2002), "Fast
    curvature matrix-vector products for second-order gradient descent".

    >>> import jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x):
    ...     return jaxcurv.losses.l2_loss(x @ w).sum()
    >>> jaxcurv.ggn(loss_fn, jnp.zeros(2), jnp.array([[1.0, 2.0]])).to_dense().tolist()
    [[1.0, 2.0], [2.0, 4.0]]
    """
    options = Options(loss_fn, "exact_GGN", has_aux, axis_name, wrt=wrt)
    return _operator("Gauss-Newton", matvecs.fisher_product, params, args, options)


def fisher(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    mode: str = "exact",
    key: Array | None = None,
    num_samples: int = 1,
    has_aux: bool = False,
    axis_name: AxisName = None,
    wrt: PyTree = None,
) -> Operator:
    """The matrix that `fisher_estimator` approximates in `mode`: `Σ ggᵀ` over examples and passes.

    Each `g` is the gradient that one example's `√w · s` gives the parameters. A product takes one
    pass forward and one back in every mode. The random modes need `key`, which fixes their
    `num_samples` draws, so all products are with one matrix. The other arguments are `hessian`'s.

    Martens (2020), "New insights and perspectives on the natural gradient method", relates the
    Fisher, the empirical Fisher and the Gauss-Newton matrix.
    """
    options = Options(loss_fn, mode, has_aux, axis_name, num_samples=num_samples, wrt=wrt)
    modes.check_key(options.kind, key)
    name, key = f"Fisher ({options.kind.name})", key if options.kind.random else None
    return _operator(name, matvecs.fisher_product, params, args, options, key)

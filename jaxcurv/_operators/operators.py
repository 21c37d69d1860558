"""The Hessian, the Gauss-Newton matrix and the Fisher, as matrix-free operators."""

import abc
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import compat, trees
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.trees import Bundle, PyTree, promoting
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.problem import Problem
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices.base import Matrix, Product, Space, check_damping, check_scalar
from jaxcurv._matrices.display import Table
from jaxcurv._matrices.inverses import Inverse
from jaxcurv._matrices.inverses.dense import factorized
from jaxcurv._matrices.inverses.iterative import Iterative
from jaxcurv._matrices.restricted import Restricted
from jaxcurv._operators import centres, matvecs
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv._tracing.graph import build
from jaxcurv._tracing.reading import read_loss

# An operator over no more parameters than this is made dense, and solved exactly.
MAX_DIRECT_SIZE = 1024


class Operator(Matrix):
    """A matrix known by its products: `op @ v`, `op(v)`, `op.to_dense()`.

    It is a pytree whose leaves are the parameters and the batch, so it passes through `jax.jit`.
    `op + other`, `op - other`, `c * op`, `op / c` and `op.damped(λ)` are operators too; `other` may
    be an operator or factors.
    """

    @abc.abstractmethod
    def _formula(self) -> str:
        """The matrix's name, for display."""

    def inverse(self, shift: Any, names: tuple[str, ...], solver: dict | None = None) -> Inverse:
        if solver is None and self.space.size_of(names) <= MAX_DIRECT_SIZE:
            return factorized(Restricted(self, names), shift)
        return Iterative(Restricted(self, names), shift, solver or {})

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
        check_scalar(scalar)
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


@trees.record
class _Sum(Operator):
    terms: tuple[Matrix, ...]
    weights: tuple[Any, ...]
    damping: Any
    space: Space = jax.tree.static()

    @property
    def streams(self) -> bool:
        return any(term.streams for term in self.terms)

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


@trees.record
class _Batch(Operator):
    problem: Problem
    key: Array | None
    product: Callable = jax.tree.static()
    name: str = jax.tree.static()

    @property
    def space(self) -> Space:  # type: ignore[override]
        return self.problem.space

    @property
    def covered(self) -> Collection[str]:
        return self.problem.selected

    @property
    def streams(self) -> bool:
        return self.problem.batches is not None

    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        if not self.streams:
            return _multiply(self, v)
        outline = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.problem.call)
        product, means = self.problem.pool(
            _uncentred_product,
            self.product,
            v,
            key=self.key,
            whole_loss=self.product is matvecs.hessian_product,
            order=functools.partial(_order_matters, outline),
        )
        return centres.shifted(product, v, means, -1)

    def prepare(self) -> Product:
        if self.streams:
            return self.multiply
        return channels_last(self._prepare())

    def _prepare(self) -> Product:
        return self.product(*self.problem.call.open(), self.problem.first().open(), self.key)

    def _formula(self) -> str:
        return f"{self.name} of a data set" if self.streams else self.name


@jax.jit
@promoting
def _multiply(op: _Batch, v: dict[str, Array]) -> dict[str, Array]:
    return channels_last(lambda v: op._prepare()(v))(v)


def _uncentred_product(
    call: Bundle, product: Callable, v: dict, *batch: Any, key: Any = None
) -> tuple:
    options, params = call.open()
    means = centres.centres(options, params, batch) if product is matvecs.fisher_product else []
    found = channels_last(lambda v: product(options, params, batch, key)(v))(v)
    return centres.shifted(found, v, means, 1), means


def _order_matters(call: Bundle, batch: Bundle) -> str:
    """Why the matrix depends on an example's place among the batches, if it is seen to."""
    causes = []

    def look(call: Bundle, batch: Bundle) -> None:
        options, params = call.open()
        program = build(jax.make_jaxpr(lambda: Bundle.of(options(params, *batch.open())))())
        names = {name for op in program.ops for name in compat.primitives_within(op.eqn)}
        if options.kind.random:
            causes.append(f'mode="{options.kind.name}" draws by position')
        elif "random_bits" in names:
            causes.append("loss_fn draws random numbers by position")
        else:
            model = read_loss(options.loss_fn, params, batch.open(), options.has_aux)
            model = model.only(x for x in model.terms if x.loss and not x.penalty)
            if model.marks and Plan(model, list(model.params)).interacting():
                causes.append("batch norm ties the examples of a batch together")

    jax.eval_shape(look, call, batch)
    return "".join(causes)


def hessian(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    has_aux: bool = False,
    axis_name: AxisName = None,
    wrt: PyTree = None,
) -> Operator:
    """The Hessian of `loss_fn(params, *args)`, regularisers included. Any loss will do.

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
    options = Options(loss_fn, mode="exact", has_aux=has_aux, axis_name=axis_name, wrt=wrt)
    return _Batch(Problem.of(options, params, args, wrt), None, matvecs.hessian_product, "Hessian")


def ggn(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    has_aux: bool = False,
    axis_name: AxisName = None,
    wrt: PyTree = None,
) -> Operator:
    """The Gauss-Newton matrix `Σ w Jᵀ ∇²ℓ J` of the loss's marked terms or, if it has none, of
    its recognised ones, without any penalty.

    `J` is the Jacobian of the model's outputs. A negative weight `w` counts as zero, so the matrix
    is positive semi-definite. The arguments are those of `hessian`. See Schraudolph (2002), "Fast
    curvature matrix-vector products for second-order gradient descent".

    >>> import jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x):
    ...     return jaxcurv.losses.l2_loss(x @ w).sum()
    >>> jaxcurv.ggn(loss_fn, jnp.zeros(2), jnp.array([[1.0, 2.0]])).to_dense().tolist()
    [[1.0, 2.0], [2.0, 4.0]]
    """
    options = Options(loss_fn, mode="exact_GGN", has_aux=has_aux, axis_name=axis_name, wrt=wrt)
    return _Batch(
        Problem.of(options, params, args, wrt), None, matvecs.fisher_product, "Gauss-Newton"
    )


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
    options = Options(
        loss_fn, mode=mode, has_aux=has_aux, axis_name=axis_name, num_samples=num_samples, wrt=wrt
    )
    modes.check_key(options.kind, key)
    name, key = f"Fisher ({options.kind.name})", key if options.kind.random else None
    return _Batch(Problem.of(options, params, args, wrt), key, matvecs.fisher_product, name)

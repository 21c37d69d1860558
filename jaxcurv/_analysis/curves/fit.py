"""The result of `curve_fit`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._analysis.curves import profile, table
from jaxcurv._analysis.curves.chi_square import HalfChiSquare
from jaxcurv._analysis.curves.spread import Spread
from jaxcurv._core import checks, kernels, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._core.vectors import Leaves, ravel, unravel
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.closed import Closed
from jaxcurv.optim.minimize.result import Reason


@trees.record
class Origin:
    """What a fit was made from. `leaves` are the parameters `names`, which are not wholly frozen.

    Attributes:
        size: `√χ²`, which stays in range where χ² does not.
        given: `(model, x, y, sigma)`.
    """

    loss: HalfChiSquare
    leaves: Leaves
    box: tuple[Array, Array]
    spread: Spread
    size: Array
    given: Bundle | None
    names: tuple[str, ...] = jax.tree.static()
    max_steps: int = jax.tree.static()

    def traced(self, params: PyTree) -> HalfChiSquare:
        """The loss, from the model as it is now."""
        assert self.given is not None
        start = dict(zip(self.names, self.leaves, strict=True))
        return HalfChiSquare.of(self.loss.kind, params, start, *self.given.open())[0]

    def places(self) -> dict[str, np.ndarray]:
        """Where each leaf's entries are in the vector of them all."""
        starts = np.cumsum([0, *(x.size for x in self.leaves)])
        each = zip(self.names, starts, self.leaves, strict=False)
        return {name: start + np.arange(x.size).reshape(x.shape) for name, start, x in each}


@trees.record
class Fit:
    """What `curve_fit` returns. It prints as a table, and is a pytree.

    Attributes:
        params: The best fit, shaped like the start.
        errors: Their standard errors, which ignore the bounds. That of a frozen parameter is 0,
            and that of one which the data do not determine is infinite.
        covariance: A dense matrix, in the order of `jax.flatten_util.ravel_pytree(params)`.
        correlation: The same, scaled to a diagonal of ones.
        chi_square: For counts, the deviance; for Huber's loss, twice that loss.
        dof: The number of points, less that of the parameters which are not frozen.
        converged: Whether `params` are stationary, to within rounding.
        reason: Why it ended. It prints as a sentence; under `jit`, read `reason.code`.
    """

    params: PyTree
    errors: PyTree
    covariance: Array
    correlation: Array
    chi_square: Array
    dof: Array
    converged: Array
    reason: Reason
    _origin: Origin

    def propagate(self, f: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
        """The value of `f(params)`, which may be any pytree, and its error to the first order.

        For a band around the curve, pass `lambda p: model(p, grid)`.
        """
        if np.ndim(self.chi_square):
            return jax.vmap(lambda fit: fit.propagate(f))(self)
        origin = self._origin

        def call(leaves: Leaves, f: Callable, params: PyTree) -> PyTree:
            found = f(trees.with_leaves(params, dict(zip(origin.names, leaves, strict=True))))
            return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), found)

        with jax.default_matmul_precision("highest"):
            closed = Closed.of(call, origin.leaves, f, self.params)
        return _propagate(closed, origin.leaves, origin.spread)

    def interval(self, name: str, sigmas: float = 1) -> tuple[Array, Array]:
        """`(low, high)`, where the profile of `chi_square` has risen by `sigmas²`.

        `name` is as the table prints it. That of a whole array gives arrays. An end that the
        profile does not reach is the parameter's bound, which may be infinite.
        """
        checks.check("sigmas", sigmas, checks.POSITIVE, optional=False)
        if np.ndim(self.chi_square):
            return jax.vmap(lambda fit: fit.interval(name, sigmas))(self)
        origin, leaves = self._origin, table.floats(self.params)
        wholes = {k: (k, ()) for k in leaves}
        known = {label: (k, index) for label, k, index in table.entries(leaves)} | wholes
        if name not in known:
            raise ValueError(
                f"name={name!r} is not a parameter. Use one of:"
                + trees.listing(list(known)[:20]).rstrip()
            )
        leaf, index = known[name]
        if leaf not in origin.names:
            return (jnp.asarray(leaves[leaf])[index],) * 2
        places = origin.places()[leaf][index]
        low, high = profile.ends(
            loss=origin.traced(self.params) if origin.loss.compare is None else origin.loss,
            leaves=origin.leaves,
            box=origin.box,
            spread=origin.spread,
            size=origin.size,
            indices=places.ravel(),
            sigmas=1.0 * sigmas,
            max_steps=origin.max_steps,
        )
        return low.reshape(places.shape), high.reshape(places.shape)

    def __repr__(self) -> str:
        return repr(table.of(self))

    def _repr_html_(self) -> str:
        return table.of(self)._repr_html_()


@kernels.jit
@jax.default_matmul_precision("highest")
def _propagate(f: Closed, leaves: Leaves, spread: Spread) -> tuple[PyTree, PyTree]:
    of_vector = derivatives.differentiable(lambda x: (f(unravel(x, leaves)), None), ravel(leaves))
    value, _, push, _ = derivatives.linearize(of_vector, ravel(leaves))

    def errors(slopes: Array) -> Array:
        if jnp.iscomplexobj(slopes):
            return errors(slopes.real) + 1j * errors(slopes.imag)
        return spread.errors(slopes.reshape(len(slopes), -1).T).reshape(slopes.shape[1:])

    return value, jax.tree.map(errors, jax.vmap(push)(jnp.diag(spread.units)))

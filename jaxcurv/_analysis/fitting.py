"""What a curvature of `laplace` is fitted from, and what it gives."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._analysis.likelihood import Likelihood, Totals
from jaxcurv._core import linalg, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import Solvable
from jaxcurv._tracing import derivatives


class Fitted(NamedTuple):
    """The curvature, and the least prior at which its inverse is accurate.

    `split(fittings)` gives the shares of it that the parts with these fittings have.
    """

    matrix: Solvable
    rounding: Any
    split: Callable[[list["Fitting"]], Any]


@dataclasses.dataclass(frozen=True)
class Fitting:
    """`laplace`'s arguments. The problem's function is the `Options` of a `Likelihood`.

    Attributes:
        previous: The curvature of the previous posterior.
        ratio: Its observations over the new ones.
        others: Whether the terms that have no loss add their Hessian.
        constrained: Whether a penalty that has one adds curvature.
    """

    problem: Problem
    key: Array | None
    rank: Any
    max_size: Any
    previous: Any = None
    ratio: Any = 0.0
    others: bool = False
    constrained: bool = False

    @property
    def likelihood(self) -> Likelihood:
        return self.problem.call.open()[0].loss_fn

    def having(self, **changes: Any) -> "Fitting":
        """The same, with other options of the estimator."""
        options, params = self.problem.call.open()
        call = Bundle.of((dataclasses.replace(options, **changes), params))
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, call=call))

    def scaled(self, **changes: Any) -> "Fitting":
        """The same, with other weights in the likelihood."""
        return self.having(loss_fn=dataclasses.replace(self.likelihood, **changes))

    def run(self, f: Callable, *args: Any) -> PyTree:
        """`f(call, *args, *batch, key=...)` on all the data."""
        key = self.key if self.problem.call.open()[0].kind.random else None
        if self.likelihood.unit:
            return self.problem.sum(f, *args, key=key)
        return self.problem.pool(f, *args, key=key)

    def totals(self) -> Totals:
        """Those of all the data."""
        return self.run(_totals)

    def slopes(self, count: int) -> dict[str, Array]:
        """The gradients of the first `count` parts of the loss, stacked."""
        return self.run(_slopes, self.problem.names, count)


@trees.jit_arrays
def _totals(call: Bundle, *batch: Any, key: Any = None) -> Totals:
    options, params = call.open()
    return options.loss_fn.totals(params, *batch)


@trees.jit_arrays
def _slopes(call: Bundle, names: tuple, count: int, *batch: Any, key: Any = None) -> dict:
    options, params = call.open()
    x = {name: trees.named_leaves(params)[name] for name in names}

    def losses(x: dict[str, Array]) -> tuple[Array, None]:
        totals = options.loss_fn.totals(trees.with_leaves(params, x), *batch, decay=False)
        return totals.losses[:count], None

    values, pull, _ = jax.vjp(derivatives.differentiable(losses, x), x, has_aux=True)
    found = jax.lax.map(lambda unit: pull(unit)[0], jnp.eye(count, dtype=values.dtype))
    return {name: y.astype(linalg.statistics_dtype(y.dtype)) for name, y in found.items()}

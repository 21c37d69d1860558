"""What a curvature of `laplace` is fitted from, and what it gives."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxcurv._analysis.likelihood import Totals
from jaxcurv._analysis.posterior import Posterior
from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import Solvable


class Fit(NamedTuple):
    """The curvature, and the least prior at which its inverse is accurate."""

    matrix: Solvable
    rounding: Any


@dataclasses.dataclass(frozen=True)
class Fitting:
    """`laplace`'s arguments. The problem's function is the `Options` of a `Likelihood`.

    The first pass over the data leaves its `Totals` in `totals`.
    """

    problem: Problem
    key: Array | None
    rank: Any
    max_size: Any
    previous: Posterior | None
    totals: list[Totals] = dataclasses.field(default_factory=list)

    def having(self, **changes: Any) -> "Fitting":
        """The same, with other options of the estimator."""
        options, params = self.problem.call.open()
        call = Bundle.of((dataclasses.replace(options, **changes), params))
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, call=call))

    def run(self, f: Callable, *args: Any) -> PyTree:
        """`Σ f(call, *args, *batch, key=...)` over the data."""
        key = self.key if self.problem.call.open()[0].kind.random else None
        if self.totals:
            return self.problem.sum(f, *args, key=key)
        totals, result = self.problem.sum(_with_totals, f, args, key=key)
        self.totals.append(totals)
        return result


@trees.jit_arrays
def _with_totals(call: Bundle, f: Callable, args: tuple, *batch: Any, key: Any = None) -> tuple:
    options, params = call.open()
    return options.loss_fn.totals(params, *batch), f(call, *args, *batch, key=key)

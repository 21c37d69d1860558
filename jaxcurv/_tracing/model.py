"""Traces a loss function and splits it at its marks: the model before, the weights after."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import compat, replicas, trees
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import derivatives, graph
from jaxcurv._tracing.evaluate import Evaluator, Scope, private_copies, read
from jaxcurv._tracing.graph import Node, Op, Program, build, lengths, needed, walk, writes
from jaxcurv._tracing.linearity import check_linear, has_custom_vjp
from jaxcurv._tracing.marks import Loss, mark_p


@dataclasses.dataclass(frozen=True)
class Mark:
    """A marked loss on which the total depends. Its examples run along `axis` of ℓ."""

    op: Op
    emit: Op
    axis: int = 0

    @property
    def loss(self) -> Loss:
        return self.op.params["loss"]

    @property
    def examples(self) -> int:
        """The length of that axis; a scalar is one example."""
        return (*self.op.outputs[0].shape, 1)[self.axis]

    @property
    def outputs_per_example(self) -> int:
        return math.prod(lengths(self.op.scans)) * self.emit.inputs[0].size // max(self.examples, 1)

    @property
    def example_axis(self) -> int | None:
        """Where the examples are once ℓ is stacked over the scans around it."""
        return len(self.op.scans) + self.axis if self.op.outputs[0].shape else None


@dataclasses.dataclass(frozen=True)
class Model:
    """A traced loss function.

    Attributes:
        program: The graph. Its first output is the total loss.
        params: The node of each floating-point parameter, by name.
        values: The value of each input node.
        marks: The marked losses that reach the total.
        axis_env: The named axes, with their sizes, that the trace had to assume.
    """

    program: Program
    params: dict[str, Node]
    values: dict[Node, Any]
    marks: list[Mark]
    axis_env: Any = None

    @property
    def live(self) -> set:
        """What the marks' outputs and targets need. Regularisers and `aux` are not among it."""
        return needed([mark.emit.outputs[0] for mark in self.marks] + writes(self.program))

    @property
    def param_values(self) -> dict[str, Array]:
        return {name: jnp.asarray(self.values[node]) for name, node in self.params.items()}

    def _scope(self) -> dict:
        """The inputs, and copies of the user's mutable arrays."""
        return self.values | private_copies(self.program)

    @functools.cached_property
    def forward_only(self) -> bool:
        """Whether JAX has only forward mode from the parameters to the marks."""
        live = self.live
        if not derivatives.has_loop([op for op in self.program.ops if op in live]):
            return False
        return self._asks(derivatives.is_forward_only)

    def transposes(self) -> bool:
        """Whether a product with the Jacobian is to be had without building that."""

        def transposes(f: Callable, x: PyTree) -> bool:
            return derivatives.transposed(*jax.vjp(f, x)[::-1]) is not None

        return self.forward_only or self._asks(transposes)

    def _asks(self, question: Callable[[Callable, PyTree], bool]) -> bool:
        """`question(f, params)` for the function to the marks' outputs, without computing it."""
        found = []

        def look(values: list) -> None:
            scope = dict(zip(self.values, values, strict=True))
            params = {name: scope.pop(node) for name, node in self.params.items()}
            found.append(question(lambda x: self._outputs(x, None, scope)[0], params))

        jax.make_jaxpr(look, axis_env=self.axis_env)([x.aval for x in self.values])
        return found[0]

    def check_rules(self) -> None:
        """Raises if a backward rule between the parameters and the marks is not linear."""

        def check(params: dict) -> None:
            outputs, pullback = jax.vjp(lambda params: self.outputs(params)[0], params)
            check_linear(pullback, outputs)

        live = self.live
        if has_custom_vjp([op for op in self.program.ops if op in live]):
            jax.eval_shape(check, self.param_values)

    def outputs(
        self, params: Mapping[str, Array], evaluator: Evaluator | None = None, extra: Any = ()
    ) -> tuple[list[Array], list[list[Array]]]:
        """Each mark's model outputs and targets at `params`. `extra` joins the scope."""
        f = functools.partial(self._outputs, evaluator=evaluator, extra=dict(extra))
        return (derivatives.with_reverse_mode(f) if params and self.forward_only else f)(params)

    def _outputs(
        self, params: Mapping[str, Array], evaluator: Evaluator | None, extra: dict
    ) -> tuple:
        scope = self._scope() | {self.params[name]: x for name, x in params.items()} | extra
        (evaluator or Evaluator(self.live)).run(self.program, scope)
        emitted = [scope[mark.emit.outputs[0]] for mark in self.marks]
        outputs = [jnp.asarray(x[0]) for x in emitted]
        return outputs, [list(map(jnp.asarray, x[1:])) for x in emitted]

    def total(
        self, params: Mapping[str, Array], kind: Callable[[set], Evaluator] = Evaluator
    ) -> Array:
        """The loss at `params`, by an evaluator of this `kind`."""
        scope = self._scope() | {self.params[name]: x for name, x in params.items()}
        (total,) = self.program.outputs
        return read(kind(needed([total, *writes(self.program)])).run(self.program, scope), total)

    def weights(self, axis_name: replicas.AxisName = None) -> list[Array]:
        """Each mark's `w = ∂(total)/∂ℓ`."""
        total = self.program.outputs[0]
        ops = [mark.op for mark in self.marks]
        evaluator = _Weigher(needed([total, *writes(self.program)]), {op: op.scans for op in ops})

        # What comes before the losses runs outside the differentiation, which would otherwise
        # give every mutable array a tangent, and go back through the model from there.
        every = self.program.ops
        later = graph.downstream(list(walk(every)), [op.outputs[0] for op in ops])
        cut = [any(later.intersection(x.outputs) for x in walk([op])) for op in every].index(True)
        early = evaluator.run(Program([], every[:cut], []), self._scope())

        def evaluate(sinks: list[Array]) -> Array:
            scope: dict[Any, Any] = {**early}
            scope.update(zip(ops, sinks, strict=True))
            return read(evaluator.run(Program([], every[cut:], []), scope), total)

        sinks = [replicas.zeros(axis_name, lengths(op.scans), op.outputs[0].aval) for op in ops]
        return jax.grad(evaluate)(sinks)


class _Weigher(Evaluator):
    """Adds a zero to each marked loss, whose gradient is then that loss's weight."""

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        if op.name == "mark" and op in scope:
            # These zeros give the sink the sharding that its cotangent will have.
            return [_divert(args[0], jnp.zeros_like(args[0]) + scope[op])]
        return super().apply(op, args, scope)


@jax.custom_vjp
def _divert(value: Array, sink: Array) -> Array:
    """`value + sink`, whose cotangent goes to `sink` alone.

    Unlike `stop_gradient`, it hides `value` from one differentiation, and not from those around it.
    """
    return value + sink


_divert.defvjp(lambda value, sink: (value + sink, None), lambda _, g: (None, g))


def check_total(result: Any, has_aux: bool) -> tuple[Array, Any]:
    """Splits what a loss function returned into its scalar and its `aux`."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("has_aux=True, but loss_fn did not return a pair. Return (loss, aux).")
    total, aux = result if has_aux else (result, None)
    if isinstance(total, tuple | list | dict):
        raise TypeError(
            f"loss_fn must return a scalar, but it returned a {type(total).__name__}. "
            "If it returns (loss, aux), pass has_aux=True."
        )
    if not trees.is_inexact(total) or jnp.shape(total) or jnp.iscomplexobj(total):
        found = jax.typeof(total).str_short() if trees.is_array(total) else repr(total)
        raise TypeError(
            f"loss_fn must return a real scalar, but it returned {found}. "
            "Reduce the losses to one floating-point number, with .mean() or .sum()."
        )
    return total, aux


def real_params(params: PyTree) -> dict[str, Any]:
    """The floating-point leaves of `params`, by name."""
    leaves = {k: x for k, x in trees.named_leaves(params).items() if trees.is_inexact(x)}
    if not leaves:
        raise ValueError("params holds no floating-point array. Pass the model's parameters.")
    if names := [
        k for k, x in leaves.items() if jnp.issubdtype(jnp.result_type(x), jnp.complexfloating)
    ]:
        raise TypeError(
            f"These parameters are complex, and jaxcurv's curvature is real:{trees.listing(names)}"
            "Store their real and imaginary parts as two real arrays."
        )
    return leaves


def trace(
    loss_fn: Callable, params: PyTree, args: Sequence, has_aux: bool, unbound: Sequence = ()
) -> Model:
    """Traces `loss_fn(params, *args)` without computing it, as if the `unbound` axes had size 1."""
    floats = real_params(params)
    _, with_floats = trees.select(params, trees.is_inexact)
    others, with_others = trees.select(
        (with_floats([0.0] * len(floats)), tuple(args)), trees.is_array
    )

    def total(floats: list, others: list) -> Array:
        params, args = with_others(others)
        params = trees.select(params, trees.is_inexact)[1](floats)
        return check_total(loss_fn(params, *args), has_aux)[0]

    values = [*floats.values(), *others]
    axes = [(name, 1) for name in unbound] or None
    program = build(jax.make_jaxpr(total, axis_env=axes)(list(floats.values()), others))
    nodes = dict(zip(floats, program.inputs, strict=False))
    inputs = dict(zip(program.inputs, values, strict=True))
    return Model(program, nodes, inputs, _find_marks(program), axes)


def _find_marks(program: Program) -> list[Mark]:
    def outside_marks(node: Node) -> bool:
        # A mark inside another's loss would count twice, so the outer one stands for both.
        return graph.has_derivative(node) and (node.op is None or node.op.name != "mark")

    reached = needed(program.outputs, outside_marks)
    ops = list(walk(program.ops))
    marks = []
    for i, op in enumerate(ops):
        if op.name == "mark" and op.outputs[0] in reached:
            marks.append(Mark(op, ops[i + 1]))
        opaque = op in reached and op.name not in (*graph.CONTROL_FLOW, "mark")
        if opaque and mark_p.name in compat.primitives_within(op.eqn):
            raise ValueError(
                f"A marked loss sits inside `{op.name}`, which jaxcurv cannot enter. Return the "
                "model's outputs from it, and apply the loss outside."
            )
    if not marks:
        raise ValueError(
            "The result of loss_fn depends on no marked loss, so its curvature has nowhere to "
            "start. Use a loss from jaxcurv.losses in place of optax's, or wrap your per-example "
            "losses in jaxcurv.identity_loss."
        )
    for mark in marks:
        if jnp.issubdtype(mark.emit.inputs[0].aval.dtype, jnp.complexfloating):
            raise TypeError(
                f"{mark.loss} was given complex outputs, and jaxcurv's curvature is real. Apply "
                "it to their real and imaginary parts."
            )
        if not mark.emit.inputs[0].size:
            raise ValueError(
                f"{mark.loss} was given an array with no entries, which hides the layers before "
                "it. Skip that batch or loss, or pad it and give the padding a weight of zero."
            )
    return marks

"""What a task is, and one training loop for every task and optimizer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

Params = dict[str, Any]
Batch = tuple[Array, ...]
Build = Callable[..., optax.GradientTransformation]


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A model with its data and its budget.

    Attributes:
      init: gives the parameters for a random key. Tables lie under the keys "embedding" and
        "position", and the output layer under "head".
      loss_fn: `loss_fn(params, *batch)`, marked with `jaxcurv.losses`.
      train: arrays with examples on the leading axis.
      test: the same for evaluation, shaped `(batches, examples, ...)`.
    """

    name: str
    init: Callable[[Array], Params]
    loss_fn: Callable[..., Array]
    train: Batch
    test: Batch
    batch_size: int
    steps: int

    def __post_init__(self) -> None:
        for field in ("train", "test"):
            object.__setattr__(self, field, jax.device_put(tuple(getattr(self, field))))

    @property
    def example_args(self) -> Batch:
        return tuple(a[: self.batch_size] for a in self.train)

    def evaluate(self, params: Params) -> Array:
        """The loss on examples that training never sees."""
        return _mean_loss(self.loss_fn, params, self.test)


@functools.partial(jax.jit, static_argnums=0)
def _mean_loss(loss_fn: Callable[..., Array], params: Params, batches: Batch) -> Array:
    return jax.lax.map(lambda batch: loss_fn(params, *batch), batches).mean()


def in_batches(data: Batch, count: int, size: int) -> Batch:
    """The first `count` batches of `size` examples, or as many as there are."""
    count = max(1, min(count, len(data[0]) // size))
    return tuple(a[: count * size].reshape(count, -1, *a.shape[1:]) for a in data)


def decay(steps: int | Array) -> optax.Schedule:
    """A linear rise to 1 over 5% of the steps, and a linear decay to zero."""
    warmup = steps // 20 + 1
    return lambda step: jnp.minimum((step + 1) / warmup, (steps - step) / (steps - warmup + 1))


@functools.lru_cache(maxsize=8)
def _order(examples: int, seed: int) -> Array:
    """Shuffled epochs, of a length that does not depend on the run's; a longer run wraps around."""
    rng = np.random.default_rng(seed)
    epochs = [rng.permutation(examples) for _ in range(math.ceil(2**20 / examples))]
    return jnp.asarray(np.concatenate(epochs).astype(np.int32))


@functools.partial(jax.jit, static_argnums=0)
def _init_params(init: Callable[[Array], Params], seed: int) -> Params:
    return init(jax.random.key(seed))


@functools.partial(jax.jit, static_argnums=0)
def _init_state(build: Build, numbers: dict[str, Array], steps: Array, params: Params) -> Any:
    return build(**numbers, schedule=decay(steps)).init(params)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="carry")
def _step(
    task: Task,
    build: Build,
    numbers: dict[str, Array],
    steps: Array,
    data: Batch,
    order: Array,
    carry: tuple[Array, Params, Any],
) -> tuple[Array, Params, Any]:
    i, params, state = carry
    size = task.batch_size
    rows = jax.lax.dynamic_slice_in_dim(order, i % (len(order) // size) * size, size)
    batch = tuple(a.at[rows].get(mode="promise_in_bounds") for a in data)
    tx = optax.with_extra_args_support(build(**numbers, schedule=decay(steps)))
    grads = jax.grad(task.loss_fn)(params, *batch)
    updates, state = tx.update(grads, state, params, loss_args=batch)
    return i + 1, optax.apply_updates(params, updates), state


class Run:
    """A run of `build(**numbers, schedule=decay(steps))`, which can be advanced in parts.

    `numbers`, `steps` and `seed` are traced, so the same `task` and `build` objects compile once.
    The seed fixes the initial parameters and the order of the examples.
    """

    def __init__(
        self, task: Task, build: Build, numbers: dict[str, float], steps: int, seed: int = 0
    ) -> None:
        traced = jax.device_put(({name: float(value) for name, value in numbers.items()}, steps))
        order = _order(len(task.train[0]), seed)
        self._step = functools.partial(_step, task, build, *traced, task.train, order)
        self.step = 0
        self.params = _init_params(task.init, seed)
        self.state = _init_state(build, *traced, self.params)

    def program(self) -> str:
        """The text of a step's computation."""
        carry = np.int32(self.step), self.params, self.state
        return _step.lower(*self._step.args, carry).as_text()

    def advance(self, stop: int) -> "Run":
        """Trains until `stop` steps are done, and waits. The earlier `params` are consumed."""
        carry = np.int32(self.step), self.params, self.state
        # Inside a compiled loop, XLA's CPU runs the gradients of convolutions ten times slower.
        for _ in range(self.step, stop):
            carry = self._step(carry)
        _, self.params, self.state = jax.block_until_ready(carry)
        self.step = stop
        return self


def final_loss(
    task: Task, build: Build, numbers: dict[str, float], steps: int, seed: int = 0
) -> float:
    """The held-out loss at the end of a `Run`; infinite if it diverged."""
    loss = float(task.evaluate(Run(task, build, numbers, steps, seed).advance(steps).params))
    return loss if math.isfinite(loss) else math.inf

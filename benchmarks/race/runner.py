"""Trains one task with one optimizer, on a clock that stops for compilation and evaluation."""

import dataclasses
import functools
import itertools
import math
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.race import tasks
from benchmarks.race.tasks import Batch, LossFn, Params, Task

OPTIMIZERS = ("adam", "muon", "kfac-jax", "jaxcurv")


@dataclasses.dataclass
class Curve:
    """The held-out loss after some of a run's steps, and the training time until each."""

    steps: list[int]
    seconds: list[float]
    losses: list[float]
    compile_seconds: float = 0.0
    peak_bytes: int = 0  # Parameters, state and the step's temporaries; not the data set.
    state_bytes: int = 0

    @property
    def best(self) -> float:
        return min(self.losses)

    @property
    def seconds_per_step(self) -> float:
        return self.seconds[-1] / self.steps[-1]

    @property
    def fastest_step(self) -> float:
        """The time of a step in the fastest stretch; the first one also touches new memory."""
        return float(np.min(np.diff(self.seconds) / np.diff(self.steps)))

    def reach(self, target: float) -> tuple[float, float]:
        """The seconds and steps to `target`, interpolated between evaluations; infinite if none."""
        i = next((i for i, loss in enumerate(self.losses) if loss <= target), None)
        if i is None:
            return math.inf, math.inf
        if i == 0:
            return 0.0, 0.0
        early = (target - self.losses[i]) / (self.losses[i - 1] - self.losses[i])
        seconds, steps = (a[i] - early * (a[i] - a[i - 1]) for a in (self.seconds, self.steps))
        return seconds, steps


def multiplier(schedule: str, steps: int) -> optax.Schedule:
    """Either 1, or a linear rise to 1 over 5% of the steps and a linear decay to zero."""
    if schedule == "constant":
        return lambda step: 1.0
    if schedule != "decay":
        raise ValueError(f"Unknown schedule {schedule!r}. The schedules are: constant, decay.")
    warmup = steps // 20 + 1

    def decay(step: Any) -> Any:
        # Python integers stay off the device, for callers that evaluate this outside `jit`.
        minimum = min if isinstance(step, int) else jnp.minimum
        return minimum((step + 1) / warmup, (steps - step) / (steps - warmup + 1))

    return decay


def adam(**options: Any) -> optax.GradientTransformation:
    """AdamW, decaying only matrices and kernels."""
    return optax.adamw(mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params), **options)


def muon(head: str = "adam", **options: Any) -> optax.GradientTransformation:
    """Muon on hidden matrices and flattened kernels; Adam on embeddings, vectors and the head."""
    left_to_adam = {"embedding", "position"} | ({"head"} if head == "adam" else set())

    def as_matrix(path: Any, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        if leaf.ndim < 2 or path[0].key in left_to_adam:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    dimensions = functools.partial(jax.tree.map_with_path, as_matrix)
    return optax.contrib.muon(muon_weight_dimension_numbers=dimensions, **options)


class Feed(NamedTuple):
    """The training set and the order of its examples, both on the device."""

    data: Batch
    order: Array

    def batch(self, step: Array | int, size: int) -> Batch:
        start = step % (len(self.order) // size) * size
        rows = jax.lax.dynamic_slice_in_dim(self.order, start, size)
        return jax.tree.map(lambda a: a.at[rows].get(mode="promise_in_bounds"), self.data)


def _feed(task: Task, examples: int, seed: int) -> Feed:
    """Shuffles anew for each epoch. The order's length has a floor so that shapes rarely vary."""
    rng, size = np.random.default_rng(seed), len(task.train[0])
    epochs = [rng.permutation(size) for _ in range(math.ceil(max(examples, 2**21) / size))]
    return Feed(task.train, jnp.asarray(np.concatenate(epochs), jnp.int32))


class Trainer(NamedTuple):
    """A compiled `step(i, params, state)`, its first state, and a way to analyse its memory."""

    step: Callable[[int, Params, Any], tuple[Params, Any]]
    state: Any
    executable: Callable[[], jax.stages.Compiled]


def working_bytes(compiled: jax.stages.Compiled) -> int:
    """What a step needs beyond its arguments: temporaries, and outputs that reuse no input."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def _optax_trainer(
    loss_fn: LossFn,
    build: Callable[..., optax.GradientTransformation],
    numbers: dict[str, float],
    params: Params,
    feed: Feed,
    batch_size: int,
) -> Trainer:
    """`build(**numbers)` gives the optimizer; a compilation cache serves all `numbers` at once."""

    def step(params: Params, state: Any, feed: Feed, numbers: Any, i: Array) -> tuple[Params, Any]:
        batch = feed.batch(i, batch_size)
        grads = jax.grad(loss_fn)(params, *batch)
        updates, state = build(**numbers).update(grads, state, params, loss_args=batch)
        return optax.apply_updates(params, updates), state

    # Leaves that share a buffer cannot be donated.
    state = jax.tree.map(jnp.copy, jax.jit(build(**numbers).init)(params))
    fixed = feed, jax.device_put(numbers)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, *fixed, 0).compile()
    return Trainer(lambda i, *carry: compiled(*carry, *fixed, i), state, lambda: compiled)


def _builder(
    task: Task, optimizer: str, example: Batch, schedule: str, options: dict[str, Any]
) -> tuple[LossFn, Callable[..., optax.GradientTransformation], dict[str, float]]:
    """The loss, a function that builds the scheduled optimizer, and the numbers that it takes."""
    if optimizer == "jaxcurv":
        import jaxcurv

        marked = task.loss_fn(jaxcurv.losses)

        def kfac(steps: int) -> optax.GradientTransformation:
            scale = None if schedule == "constant" else multiplier(schedule, steps)
            return jaxcurv.kfac(marked, example_args=example, schedule=scale, **options)

        return marked, kfac, {}
    numbers = {name: value for name, value in options.items() if isinstance(value, float)}
    rest = {name: value for name, value in options.items() if name not in numbers}

    def build(steps: int, **numbers: float) -> optax.GradientTransformation:
        tx = (adam if optimizer == "adam" else muon)(**rest, **numbers)
        return optax.chain(tx, optax.scale_by_schedule(multiplier(schedule, steps)))

    return task.loss_fn(optax), build, numbers


@functools.lru_cache(maxsize=4)
def _kfac_jax_optimizer(task: Task, adaptive: bool, **options: Any) -> Any:
    """Cached, since kfac-jax keeps its compiled steps by instance."""
    import kfac_jax

    def sigmoid(logits: Array, targets: Array) -> Array:
        kfac_jax.register_sigmoid_cross_entropy_loss(logits, targets)
        return optax.sigmoid_binary_cross_entropy(logits, targets)

    def softmax(logits: Array, labels: Array) -> Array:
        # kfac-jax divides by the batch size itself, but not by the length.
        weight = len(labels) / labels.size
        kfac_jax.register_softmax_cross_entropy_loss(logits, labels, weight=weight)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    class Convolution(kfac_jax.Conv2DTwoKroneckerFactored):
        """The stock block's input factor as one matrix product, which a CPU runs much faster."""

        def compute_inputs_stats(self, inputs: Array, weighting_array: None = None) -> Array:
            layer = self._layer_tag_eq.params
            patches = jax.lax.conv_general_dilated_patches(
                inputs,
                self.weights_spatial_shape,
                layer["window_strides"],
                layer["padding"],
                dimension_numbers=layer["dimension_numbers"],
            )
            # Patches list the channel first, and kernels list it last.
            rows = patches.reshape(-1, inputs.shape[-1], self.weights_spatial_size).mT
            rows = rows.reshape(len(rows), -1)
            return rows.T @ rows / len(rows)

    loss_fn = task.loss_fn(
        types.SimpleNamespace(
            sigmoid_binary_cross_entropy=sigmoid, softmax_cross_entropy_with_integer_labels=softmax
        )
    )
    return kfac_jax.Optimizer(
        jax.value_and_grad(lambda params, batch: loss_fn(params, *batch)),
        l2_reg=0.0,
        layer_tag_to_block_ctor={"conv2d": Convolution},
        use_adaptive_learning_rate=adaptive,
        use_adaptive_momentum=adaptive,
        use_adaptive_damping=adaptive,
        **options,
    )


@functools.partial(jax.jit, static_argnums=3)
def _batch_and_key(feed: Feed, seed: int, i: int, size: int) -> tuple[Batch, Array]:
    return feed.batch(i, size), jax.random.fold_in(jax.random.PRNGKey(seed), i)


def _kfac_jax_trainer(
    task: Task,
    params: Params,
    feed: Feed,
    batch_size: int,
    scale: optax.Schedule,
    seed: int,
    *,
    damping: float,
    learning_rate: float = 1.0,
    momentum: float = 0.9,
    periods: tuple[int, int] = (5, 20),
    adaptive: bool = False,
    **options: Any,
) -> Trainer:
    """kfac-jax compiles its own step and donates its buffers; it asks not to be put in `jit`.

    `periods` are those of the curvature and of the inverses. With `adaptive`, kfac-jax chooses
    learning rate, momentum and damping, starting from `damping`.
    """
    if adaptive:
        options |= {"initial_damping": damping, "norm_constraint": None}
    options |= {"curvature_update_period": periods[0], "inverse_update_period": periods[1]}
    optimizer = _kfac_jax_optimizer(task, adaptive, **options)

    def step(i: int, params: Params, state: Any) -> tuple[Params, Any]:
        batch, key = _batch_and_key(feed, seed, i, batch_size)
        # The first step draws further batches to burn the curvature in.
        burn_in = (_batch_and_key(feed, seed, j, batch_size)[0] for j in range(100))
        source = {"batch": batch} if i else {"data_iterator": burn_in}
        rates = {"learning_rate": learning_rate * scale(i), "momentum": momentum}
        fixed = {} if adaptive else {**rates, "damping": damping}
        return optimizer.step(params, state, key, global_step_int=i, **source, **fixed)[:2]

    batch, key = _batch_and_key(feed, seed, 0, batch_size)
    state, spare = (optimizer.init(params, key, batch) for _ in range(2))
    # Six throwaway steps compile every variant: with and without curvature and damping updates.
    carry = jax.tree.map(jnp.copy, params), spare
    for i in range(6):
        carry = jax.block_until_ready(step(i, *carry))
    largest = jax.jit(functools.partial(step, periods[1]), donate_argnums=(0, 1))
    return Trainer(step, state, lambda: largest.lower(*carry).compile())


@functools.partial(jax.jit, static_argnums=0)
def _held_out_loss(task: Task, params: Params, batches: Batch) -> Array:
    return jax.lax.map(lambda batch: task.loss_fn(optax)(params, *batch), batches).mean()


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def stretches(
    task: Task | str,
    optimizer: str,
    batch_size: int,
    steps: int,
    schedule: str = "decay",
    seed: int = 0,
    *,
    evaluations: int = 12,
    memory: bool = False,
    **options: Any,
) -> Iterator[Curve]:
    """Trains for `steps` steps or until it diverges, and yields the curve at each evaluation.

    Args:
      task: a task or its name.
      optimizer: one of `OPTIMIZERS`.
      schedule: "constant" or "decay"; see `multiplier`. It scales the optimizer's updates.
      seed: fixes the initial parameters and the order of the examples.
      evaluations: how many to make. They grow denser towards the end, where a run whose horizon
        fits its target crosses it.
      memory: whether to find the peak memory, which costs kfac-jax another compilation.
      options: passed to the optimizer.
    """
    task = tasks.load(task) if isinstance(task, str) else task
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"Unknown optimizer {optimizer!r}. Choose from: {', '.join(OPTIMIZERS)}.")
    if optimizer == "kfac-jax":
        task = task.without_jaxcurv or task
    params = task.init(jax.random.key(seed))
    feed = _feed(task, steps * batch_size, seed)

    start = time.perf_counter()
    if optimizer == "kfac-jax":
        scale = multiplier(schedule, steps)
        trainer = _kfac_jax_trainer(task, params, feed, batch_size, scale, seed, **options)
    else:
        example = feed.batch(0, batch_size)
        loss_fn, build, numbers = _builder(task, optimizer, example, schedule, options)
        numbers |= {"steps": steps}
        trainer = _optax_trainer(loss_fn, build, numbers, params, feed, batch_size)
    compile_seconds = time.perf_counter() - start

    state = trainer.state
    peak_bytes = _bytes((params, state)) + working_bytes(trainer.executable()) if memory else 0
    first = float(_held_out_loss(task, params, task.held_out))
    curve = Curve([0], [0.0], [first], compile_seconds, peak_bytes, _bytes(state))
    fractions = 1 - np.linspace(1, 0, evaluations + 1)[1:] ** 1.5
    for stop in sorted({math.ceil(steps * fraction) for fraction in fractions}):
        start = time.perf_counter()
        for i in range(curve.steps[-1], stop):
            params, state = trainer.step(i, params, state)
        jax.block_until_ready((params, state))
        curve.seconds.append(curve.seconds[-1] + time.perf_counter() - start)
        curve.steps.append(stop)
        loss = float(_held_out_loss(task, params, task.held_out))
        curve.losses.append(loss if math.isfinite(loss) else math.inf)
        yield curve
        if not loss < 2 * first:
            break


def in_turns(*runs: Iterator[Curve]) -> tuple[Curve, ...]:
    """The whole curves of `stretches` that take turns, so that a slow minute slows them all."""
    # A run yields the same curve each time, as it grows.
    first, *_ = itertools.zip_longest(*runs)
    return first


def run(*args: Any, **kwargs: Any) -> Curve:
    """The whole curve of `stretches`."""
    return list(stretches(*args, **kwargs))[-1]

"""The optimizers of the race, each as a function of its numbers and a schedule."""

import dataclasses
import functools
from typing import Any

import jax
import optax
from jax import Array

import jaxcurv
from benchmarks.race import soap as soap_direction
from benchmarks.race.tasks import Task
from benchmarks.race.tasks.training import Build

Settings = dict[str, Any]
PEERS = ("adamw", "muon", "soap")
KFACS = ("kfac", "kfac-unscheduled")
# In the task's steps AdamW ends far above the others on the autoencoder, so it also gets a long
# run there, at the batch size that serves it best by the clock.
LONG = {"autoencoder": {"batch_size": 32, "steps": 20_000}}


def peers(task: str) -> tuple[str, ...]:
    if task == "million":  # A trial takes a minute there.
        return ("muon",)
    if task == "clicks":  # SOAP would decompose a matrix as wide as each table is long.
        return "adamw", "muon"
    return (*PEERS, "adamw-long") if task in LONG else PEERS


@functools.cache  # Compiled steps are kept by the task's identity.
def as_run_by(task: Task, optimizer: str) -> Task:
    """The task with the batch size and the steps that this optimizer gets."""
    return dataclasses.replace(task, **LONG[task.name]) if optimizer == "adamw-long" else task


def _descend(
    direction: optax.GradientTransformation,
    learning_rate: float,
    weight_decay: float,
    schedule: optax.Schedule,
) -> optax.GradientTransformation:
    """Weight decay is decoupled, and spares vectors."""
    matrices = functools.partial(jax.tree.map, lambda p: p.ndim > 1)
    return optax.chain(
        direction,
        optax.add_decayed_weights(weight_decay, matrices),
        optax.scale_by_learning_rate(lambda step: learning_rate * schedule(step)),
    )


def adamw(b2: float, **rest: Any) -> optax.GradientTransformation:
    return _descend(optax.scale_by_adam(b2=b2), **rest)


def soap(b1: float, b2: float, **rest: Any) -> optax.GradientTransformation:
    return _descend(soap_direction.soap(b1, b2), **rest)


def muon(
    schedule: optax.Schedule, head: str = "adam", **numbers: float
) -> optax.GradientTransformation:
    """Muon on matrices and flattened kernels; Adam on tables, vectors and perhaps the head."""
    left_to_adam = {"embedding", "position"} | ({"head"} if head == "adam" else set())

    def as_matrix(path: Any, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        if leaf.ndim < 2 or path[0].key in left_to_adam:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    dimensions = functools.partial(jax.tree.map_with_path, as_matrix)
    tx = optax.contrib.muon(muon_weight_dimension_numbers=dimensions, adam_b2=0.99, **numbers)
    return optax.chain(tx, optax.scale_by_schedule(schedule))


def floor(**settings: Any) -> optax.GradientTransformation:
    """AdamW and a product on each side of every matrix: the least that a K-FAC step can cost.

    A table has one on its outputs' side only. The factors are identities that the compiler cannot
    see, so this trains as AdamW does.
    """

    def factors(path: Any, p: Array) -> tuple[Array | None, Array]:
        inputs = None if path[0].key == "embedding" else jax.numpy.eye(p.size // p.shape[-1])
        return inputs, jax.numpy.eye(p.shape[-1])

    def init(params: Any) -> list[tuple]:
        return [factors(*x) for x in jax.tree.leaves_with_path(params)]

    def product(g: Array, a: Array | None, b: Array) -> Array:
        right = g.reshape(-1, len(b)) @ b
        return (right if a is None else a @ right).reshape(g.shape)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(grads)
        pairs = zip(leaves, state, strict=True)
        return tree.unflatten([product(g, *x) if g.ndim > 1 else g for g, x in pairs]), state

    return optax.chain(optax.GradientTransformation(init, update), adamw(**settings))


@functools.cache
def _build(task: Task, optimizer: str, **choices: str) -> Build:
    kfac = functools.partial(jaxcurv.kfac, task.loss_fn, example_args=task.example_args)
    builds = {"adamw": adamw, "muon": muon, "soap": soap, "floor": floor, "kfac": kfac}
    builds |= {"adamw-long": adamw, "kfac-unscheduled": lambda schedule: kfac()}
    return functools.partial(builds[optimizer], **choices)


def prepare(task: Task, optimizer: str, settings: Settings) -> tuple[Build, dict[str, float]]:
    """The `build` and `numbers` of a run. Settings that differ only in numbers share a `build`."""
    choices = {name: value for name, value in settings.items() if isinstance(value, str)}
    numbers = {name: value for name, value in settings.items() if name not in choices}
    return _build(task, optimizer, **choices), numbers

"""The cotangents that each mode sends back from the model's outputs."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg
from jaxcurv._tracing.families import random_signs
from jaxcurv._tracing.marks import Noise
from jaxcurv._tracing.terms import Mark

MAX_EXACT_PASSES = 100_000


@dataclasses.dataclass(frozen=True)
class Mode:
    """A mode: the attribute of a `Loss` that it needs, and how it makes passes from it."""

    name: str
    needs: str
    random: bool = False
    exact: bool = False


MODES = (
    Mode("gradients", "sample", random=True),
    Mode("empirical", "gradient"),
    Mode("curvature_prop", "fisher_root", random=True),
    Mode("curvature_prop_GGN", "hessian_root", random=True),
    Mode("exact", "fisher_root", exact=True),
    Mode("exact_GGN", "hessian_root", exact=True),
)


def find_mode(name: str) -> Mode:
    """The mode of this name, in any letter case."""
    for mode in MODES:
        if isinstance(name, str) and mode.name.lower() == name.lower():
            return mode
    raise ValueError(f"mode={name!r} is not known. Use one of {_names(MODES)}.")


def _names(modes: Sequence[Mode]) -> str:
    return ", ".join(f'"{mode.name}"' for mode in modes)


def check_marks(mode: Mode, marks: Sequence[Mark]) -> None:
    """Raises unless every marked loss can serve `mode`."""
    for loss in (mark.loss for mark in marks):
        if getattr(loss, mode.needs) is None:
            served = [other for other in MODES if getattr(loss, other.needs)]
            lack = "has no closed form for its Fisher" if loss.sample else "has no distribution"
            raise ValueError(
                f'{loss.name} {lack}, which mode="{mode.name}" needs. Pass mode= one '
                f"of {_names(served)}, or use a loss with a distribution from jaxcurv.losses."
            )


def for_marks(mode: Mode, marks: Sequence[Mark], for_steps: bool) -> Mode:
    """`mode`, or one with the same mean and less noise.

    For scores that is the exact one, if it takes two passes or one. `for_steps`, random signs take
    the place of drawn targets, by which a confident classifier has curvature only in rare draws.
    """
    few = sum(mark.outputs_per_example for mark in marks) <= 2
    if all(mark.loss.scored for mark in marks):
        return find_mode("exact") if few else mode
    rooted = all(mark.loss.fisher_root for mark in marks)
    return find_mode("curvature_prop") if for_steps and rooted and mode.needs == "sample" else mode


def check_key(mode: Mode, key: Array | None) -> None:
    """Raises if `mode` draws random numbers and has no key."""
    if mode.random and key is None:
        raise ValueError(
            f'mode="{mode.name}" is random, but key is missing. Pass key=jax.random.key(seed), or '
            'use a deterministic mode such as "exact" or "empirical".'
        )


def count_passes(mode: Mode, marks: Sequence[Mark], num_samples: int) -> int:
    """How many backward passes `mode` makes."""
    if not mode.exact:
        return num_samples if mode.random else 1
    count = sum(mark.outputs_per_example for mark in marks)
    if count > MAX_EXACT_PASSES:
        raise ValueError(
            f'mode="{mode.name}" makes a backward pass for each output of an example, and here '
            f"there are {count:,} (the limit is {MAX_EXACT_PASSES:,}). Use the unbiased "
            'mode="curvature_prop" or "curvature_prop_GGN", with num_samples as large as you like.'
        )
    return count


def along_examples(mark: Mark, values: Array, ndim: int) -> Array:
    """Shapes one value for each example so that it broadcasts against the mark's outputs."""
    return values.reshape([-1 if axis == mark.example_axis else 1 for axis in range(ndim)])


def signs(examples: Array) -> Array:
    """A fixed pseudo-random sign for each of `examples`.

    It is the same for every mark, so that the losses of one example keep their cross terms.
    """
    key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), 0)
    return jax.vmap(lambda i: jax.random.rademacher(jax.random.fold_in(key, i), ()))(examples)


def directions(
    mode: Mode,
    marks: Sequence[Mark],
    outputs: Sequence[Array],
    targets: Sequence[Sequence[Array]],
    key: Array | None,
    replica: Array | int = 0,
) -> Callable[[Array | int], list[Array]]:
    """The function from a pass's number to each mark's `s`, in float32 at least."""
    outputs = [x.astype(linalg.statistics_dtype(x.dtype)) for x in outputs]
    starts = itertools.accumulate((mark.outputs_per_example for mark in marks), initial=0)

    def for_mark(number: int, start: int) -> Callable[[Array | int], Array]:
        mark, x = marks[number], outputs[number]
        rule, operands = getattr(mark.loss, mode.needs), (x, *targets[number])

        def noise(index: Array | int) -> Noise:
            assert key is not None
            folded = jax.random.fold_in(key, index * len(marks) + number)
            return Noise(folded, replica, mark.example_axis)

        if mode.needs == "gradient":
            return lambda index: rule(*operands)
        if mode.needs == "sample":
            return lambda index: rule(noise(index), *operands)
        root = rule(*operands)
        if mode.random:
            return lambda index: root(noise(index).draw(random_signs, x))
        shape = [1 if axis == mark.example_axis else n for axis, n in enumerate(x.shape)]
        columns = start + jnp.arange(math.prod(shape)).reshape(shape)
        return lambda index: root(jnp.zeros_like(x) + (columns == index).astype(x.dtype))

    rules = [
        for_mark(number, start) for number, start in zip(range(len(marks)), starts, strict=False)
    ]
    return lambda index: [rule(index) for rule in rules]


def weigh(weight: Array, s: Array) -> Array:
    """`weight · s`, which is zero where the weight is, whatever `s` holds there."""
    return jnp.where(weight[..., None] != 0, weight[..., None].astype(s.dtype) * s, 0)


def root_weight(weight: Array) -> Array:
    """`√w`, a negative `w` counting as zero."""
    weight = weight.astype(linalg.statistics_dtype(weight.dtype))
    # The root has no derivative at zero, where padding puts it.
    return jnp.where(weight <= 0, 0, jnp.sqrt(jnp.where(weight <= 0, 1, weight)))

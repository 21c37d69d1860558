"""Names of leaves, and functions of pytrees that hold more than floating-point arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import kernels

PyTree = Any
_P = ParamSpec("_P")
_R = TypeVar("_R")


def promoting(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, free to mix dtypes even where the user has made their promotion strict."""

    @functools.wraps(f)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with jax.numpy_dtype_promotion("standard"):
            return f(*args, **kwargs)

    return call


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(jax.tree.static,))
def record(cls: type[_R]) -> type[_R]:
    """Makes `cls` a frozen dataclass and a pytree, whose `jax.tree.static` fields are no leaves."""
    made = dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)  # type: ignore[call-overload]
    return jax.tree_util.register_dataclass(made)


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf has no value yet."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """Maps each leaf's slash-joined path to the leaf, in flattening order."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # Flax NNX wraps arrays in variables at `init`, and passes them bare at `update`.
        if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
            path = path[:-1]
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "params"
        if name in named:
            raise ValueError(f"Two leaves share the name {name!r}. Rename one of them.")
        named[name] = leaf
    return named


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array or stands for one."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_number(leaf: Any) -> bool:
    """Whether `leaf` is an array, or a real number of Python's."""
    return is_array(leaf) or isinstance(leaf, int | float)


def is_inexact(leaf: Any) -> bool:
    """Whether JAX can differentiate with respect to `leaf`."""
    if is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def copied(tree: PyTree) -> PyTree:
    """`tree`, with copies of NumPy's arrays, which their owner may go on to change."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def leaves_like(like: PyTree, tree: PyTree) -> list:
    """What `tree` holds where `like` has its leaves, be that `None` or a list."""
    found: list = []
    jax.tree.map(lambda _, x: found.append(x), like, tree)
    return found


def with_leaves(tree: PyTree, leaves: dict[str, Any]) -> PyTree:
    """`tree`, with `leaves` in place of those of their names."""
    return jax.tree.unflatten(jax.tree.structure(tree), (named_leaves(tree) | leaves).values())


def ravel(leaves: dict[str, jax.Array], names: Iterable[str]) -> jax.Array:
    """The entries of the leaves `names`, in that order, as one vector."""
    return jnp.concatenate([leaves[name].ravel() for name in names])


def unravel(x: jax.Array, shapes: Mapping[str, tuple]) -> dict[str, jax.Array]:
    """The inverse of `ravel` along the last axis, for leaves of these `shapes`."""
    stops = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])[:-1].tolist()
    parts = zip(shapes, jnp.split(x, stops, -1), strict=True)
    return {k: y.reshape(x.shape[:-1] + shapes[k]) for k, y in parts}


def is_function(mask: Any) -> bool:
    """As in optax, a model that is its own pytree may be callable and still be a mask."""
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))


def is_typed_key(leaf: Any) -> bool:
    """Whether `leaf` is what `jax.random.key` gives."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_key(leaf: Any) -> bool:
    """Whether `leaf` holds random keys, typed ones or those of `jax.random.PRNGKey`."""
    raw = is_array(leaf) and not is_typed_key(leaf) and leaf.dtype == np.uint32
    return is_typed_key(leaf) or (raw and leaf.shape[-1:] == (2,))


def batch_arrays(batch: PyTree) -> list:
    """The arrays of a batch that may hold examples: no scalars, and keys only if all are."""
    arrays = [x for x in jax.tree.leaves(batch) if np.ndim(x)]
    return [x for x in arrays if not is_key(x)] or arrays


def batch_length(batch: PyTree) -> int:
    """The leading dimension of the first of `batch_arrays` that has the most axes."""
    if not (arrays := batch_arrays(batch)):
        raise ValueError(
            "A batch has no leading dimension to give its size. Pass batch_size=, a function from "
            "a batch to its number of examples."
        )
    return np.shape(max(arrays, key=np.ndim))[0]


def select(tree: PyTree, keep: Callable[[Any], bool]) -> tuple[list, Callable[[Sequence], PyTree]]:
    """Returns the leaves that `keep` accepts, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if keep(leaf)]

    def replace(values: Sequence) -> PyTree:
        new = dict(zip(places, values, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], replace


def fill(like: PyTree, values: Sequence[Array]) -> PyTree:
    """Puts `values` at the floating-point leaves of `like`, and zeros at its other arrays."""
    blank = jax.tree.map(
        lambda x: x if is_inexact(x) or not is_number(x) else jnp.zeros_like(x), like
    )
    return select(blank, is_inexact)[1](values)


def keep_unless(condition: Array, new: PyTree, old: PyTree) -> PyTree:
    """`new`, in the dtypes of `old`, if `condition` holds, and otherwise `old`."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y).astype(y.dtype), new, old)


def check_shapes(leaves: Mapping, shapes: Mapping[str, tuple], cause: str, remedy: str) -> None:
    """Raises unless `leaves` has these names and `shapes`, with a line for each that differs."""
    faults = [f"{name} is missing" for name in shapes if name not in leaves]
    for name, leaf in leaves.items():
        if name not in shapes:
            faults.append(f"{name} is not expected")
        elif (shape := tuple(np.shape(leaf))) != shapes[name]:
            faults.append(f"{name} has shape {shape}, not {shapes[name]}")
    if faults:
        raise ValueError(f"{cause}:{listing(faults)}{remedy}")


def matching_leaves(tree: PyTree, shapes: dict[str, tuple], what: str, like: str) -> dict[str, Any]:
    """Returns the named leaves of `tree`, called `what`, once they prove to have `shapes`."""
    remedy = f"Pass a pytree with the structure and shapes of {like}."
    check_shapes(leaves := named_leaves(tree), shapes, f"{what} does not match {like}", remedy)
    return {name: leaves[name] for name in shapes}


def shapes_of(tree: PyTree) -> dict[str, tuple]:
    """Maps each leaf's name to its shape."""
    return {name: np.shape(leaf) for name, leaf in named_leaves(tree).items()}


def listing(lines: Sequence[str]) -> str:
    """Indents `lines`, to stand between the cause and the remedy of an error."""
    return "\n" + "".join(f"  {line}\n" for line in lines)


@dataclasses.dataclass(frozen=True)
class Static:
    """A `value` that is compared by its `key`."""

    key: Any
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "Static":
        try:
            hash(value)
        except TypeError:
            # It may have changed since it was last seen, so it must match no compiled program.
            return cls(object(), value)
        return cls((type(value).__qualname__, value), value)


@record
class Bundle:
    """A pytree's arrays, with its other leaves (functions, flags) made static, to cross `jit`."""

    arrays: list
    structure: Any = jax.tree.static()
    others: tuple[Static | None, ...] = jax.tree.static()

    @classmethod
    def of(cls, tree: PyTree) -> "Bundle":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if is_array(x) else Static.of(x) for x in leaves)
        return cls([x for x in leaves if is_array(x)], structure, others)

    def open(self) -> PyTree:
        """The pytree again."""
        arrays = iter(self.arrays)
        return self.structure.unflatten([x.value if x else next(arrays) for x in self.others])


def jit_arrays(f: Callable) -> Callable:
    """Like `jax.jit`, but leaves that are not arrays, such as flags, stay Python values."""

    def compiled(bundle: Bundle) -> Any:
        args, kwargs = bundle.open()
        return f(*args, **kwargs)

    jitted = kernels.jit(compiled)
    return functools.wraps(f)(lambda *args, **kwargs: jitted(Bundle.of((args, kwargs))))

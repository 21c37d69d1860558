"""Finds the batch-norm layers in a framework's running statistics, without importing it.

All the layers' means and variances are packed side by side into one `(2, features)` array, so the
arithmetic on them costs the same few operations however deep the model is.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec, reshard

from jaxcurv._core.trees import PyTree, is_inexact, listing, named_leaves

Leaves = dict[str, Array]

# After this many steps `1 - momentum**count` is 1, so debiasing leaves an average as it is.
# An int32 has room for as many steps again.
SETTLED = 2**30


class Layer(NamedTuple):
    """Where one layer keeps its statistics, as names of leaves.

    Attributes:
      moments: the mean and the variance.
      rows: the count of rows, if the variance is unbiased.
      restart: leaves and values that make the layer store the next batch's own statistics.
      settle: leaves and values that make the layer take `moments` as a mature average.
      copies: leaves that must end up equal to `moments`.
      cumulative: whether `rows` may count batches, and so must be zero before each pass.
    """

    moments: tuple[str, str]
    rows: str | None = None
    restart: tuple[tuple[str, int], ...] = ()
    settle: tuple[tuple[str, int], ...] = ()
    copies: tuple[str, ...] = ()
    cumulative: bool = False

    def names(self) -> set[str]:
        """Every leaf that belongs to the layer."""
        others = (name for name, _ in self.restart + self.settle)
        return {*self.moments, *self.copies, *others, *([self.rows] if self.rows else [])}


def find_layers(stats: PyTree, described: Sequence[Sequence[str]]) -> tuple[Layer, ...]:
    """The layers that the caller described, and those of jaxcurv, Flax, Haiku and Equinox."""
    leaves = named_leaves(stats)
    layers = []
    for names in described:
        layer = Layer((names[0], names[1]), (*names, None)[2]) if len(names) in (2, 3) else None
        if isinstance(names, str) or layer is None or not _fits(layer, leaves):
            raise ValueError(
                f"layers holds {names!r}, which does not name a mean and a variance of one shape "
                f"among the leaves of stats:{listing(list(leaves))}"
                "Pass a list of (mean, variance) or (mean, variance, rows) tuples of these names."
            )
        layers.append(layer)
    taken = {name for layer in layers for name in layer.names()}
    for layer in (*_named_layers(leaves), *_equinox_layers(stats)):
        if _fits(layer, leaves) and not layer.names() & taken:
            layers.append(layer)
    if not layers:
        raise ValueError(
            "stats holds no batch-norm statistics of jaxcurv, Flax, Haiku or Equinox. Its leaves "
            f"are:{listing(list(leaves) or ['(none)'])}"
            "Pass the model's running statistics, or describe them with "
            "layers=[(name of a mean, name of its variance), ...]."
        )
    return tuple(layers)


def _fits(layer: Layer, leaves: dict[str, Any]) -> bool:
    if not layer.names() <= leaves.keys() or len(set(layer.moments)) < 2:
        return False
    mean, var = (leaves[name] for name in layer.moments)
    return is_inexact(mean) and is_inexact(var) and np.shape(mean) == np.shape(var)


def _named_layers(leaves: dict[str, Any]) -> Iterator[Layer]:
    for name in leaves:
        if f"/{name}".endswith("/mean"):  # Flax, or with `rows`, jaxcurv.
            at = name.removesuffix("mean")
            rows = f"{at}rows" if f"{at}rows" in leaves else None
            yield Layer((name, f"{at}var"), rows, cumulative=rows is not None)
        elif name.endswith("/mean_ema/average"):  # Haiku.
            at = name.removesuffix("mean_ema/average")
            hidden = f"{at}mean_ema/hidden", f"{at}var_ema/hidden"
            counters = f"{at}mean_ema/counter", f"{at}var_ema/counter"
            yield Layer(
                (name, f"{at}var_ema/average"),
                restart=tuple((leaf, 0) for leaf in hidden + counters),
                settle=tuple((leaf, SETTLED) for leaf in counters),
                copies=hidden,
            )


def _equinox_layers(stats: PyTree) -> Iterator[Layer]:
    """A layer is two entries of a `State`: a flag or a counter, then a mean and a variance."""

    def is_state(node: Any) -> bool:
        return type(node).__name__ == "State" and type(node).__module__.startswith("equinox.")

    for path, state in jax.tree.leaves_with_path(stats, is_leaf=is_state):
        if not is_state(state):
            continue
        at = jax.tree_util.keystr(path, simple=True, separator="/") + "/" if path else ""
        values, markers = state.tree_flatten()
        for i in range(1, len(values)):
            # Markers are the paths of the layers' fields, if `make_with_state` built the state.
            if isinstance(markers[i], str) and not markers[i].endswith(
                (".ema_state_index", ".batch_state_index")
            ):
                continue
            moments, before = (f"{at}{i}/0", f"{at}{i}/1"), f"{at}{i - 1}"
            dtype = getattr(values[i - 1], "dtype", float)
            if jnp.issubdtype(dtype, jnp.bool_):
                # On its first batch the "ema" mode also normalises by the batch's statistics.
                yield Layer(moments, restart=((before, True),), settle=((before, False),))
            elif jnp.issubdtype(dtype, jnp.integer):
                yield Layer(moments, settle=((before, SETTLED),))


def pack(layers: Sequence[Layer], leaves: Leaves) -> Array:
    """The means and variances, `(2, features)`, in at least float32."""
    return jnp.stack([_join([leaves[layer.moments[i]] for layer in layers]) for i in (0, 1)])


def pack_rows(layers: Sequence[Layer], leaves: Leaves) -> Array:
    """Each feature's count of rows, or -1 where the layer stores a biased variance."""
    counts = []
    for layer in layers:
        var, rows = leaves[layer.moments[1]], leaves[layer.rows] if layer.rows else jnp.array(-1)
        # The statistics may be stacked over layers or devices.
        counts.append(jnp.expand_dims(rows, range(rows.ndim, var.ndim)) + jnp.zeros_like(var))
    return _join(counts)


def restarted(layers: Sequence[Layer], old: Leaves, moments: Array) -> Leaves:
    """`old` with these packed moments, made ready for a batch's statistics to be read off."""
    new = dict(old)
    for layer, values in _split(layers, old, moments):
        new |= {name: jnp.full_like(old[name], value) for name, value in layer.restart}
        if layer.cumulative and layer.rows:
            new[layer.rows] = jnp.zeros_like(old[layer.rows])
        for name, value in zip(layer.moments, values, strict=True):
            new[name] = value.astype(working_dtype(layer, old[name]))
    return new


def settled(layers: Sequence[Layer], old: Leaves, moments: Array, live: Array) -> Leaves:
    """The leaves that change when these packed moments are stored at the `live` features."""
    new = {}
    for layer, (mean, var, keep) in _split(layers, old, jnp.concatenate([moments, ~live[None]])):
        for name, value in zip(layer.moments + layer.copies, (mean, var) * 2, strict=False):
            new[name] = jnp.where(keep, old[name], value.astype(old[name].dtype))
        for name, setting in layer.settle:
            idle = keep.all(range(old[name].ndim, keep.ndim))
            new[name] = jnp.where(idle, old[name], jnp.full_like(old[name], setting))
    return new


def working_dtype(layer: Layer, leaf: Array) -> np.dtype:
    """Widens a moving average that must be undone: in half precision, 0.999 rounds to 1."""
    dtype = jnp.result_type(leaf)
    return dtype if layer.restart else jnp.promote_types(dtype, jnp.float32)


def _join(arrays: Sequence[Array]) -> Array:
    flat = [_sharded_like(x, None).ravel() for x in arrays]
    return jnp.concatenate([x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in flat])


def _split(layers: Sequence[Layer], old: Leaves, packed: Array) -> Iterator[tuple[Layer, list]]:
    end = 0
    for layer in layers:
        like = old[layer.moments[0]]
        start, end = end, end + np.size(like)
        parts = [lax.slice(packed, (i, start), (i + 1, end)) for i in range(len(packed))]
        yield layer, [_sharded_like(part.reshape(np.shape(like)), like) for part in parts]


def _sharded_like(x: Array, like: Array | None) -> Array:
    """On an explicit mesh, shards `x` as `like` is, or replicates it."""
    sharding = jax.typeof(x if like is None else like).sharding
    if not any(sharding.spec):
        return x
    return reshard(x, sharding.update(spec=PartitionSpec()) if like is None else sharding)

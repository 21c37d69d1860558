"""The GRU's parameters: their layout, their initial values, and their names in PyTorch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcurv._core.trees import check_shapes, listing

Cell = dict[str, Array]
Params = list[dict[str, Cell]]

DIRECTIONS = ("forward", "reverse")
_TORCH_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}


def init(
    key: Array,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    *,
    dtype: DTypeLike = float,
) -> Params:
    """Draws every weight and bias uniformly from `±1/√hidden_size`, as PyTorch does.

    Returns `params[layer][direction]`, a dict of `w_ih` `(input, 3·hidden)`, `w_hh`
    `(hidden, 3·hidden)`, `b_ih` and `b_hh` `(3·hidden,)`. The last axis holds the reset, update
    and candidate gates in that order. `dtype` defaults to JAX's default float.

    >>> params = init(jax.random.key(0), 3, 5, num_layers=2, bidirectional=True)
    >>> params[1]["reverse"]["w_ih"].shape
    (10, 15)
    """
    sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name}={size!r} is not a size. Pass a positive Python integer.")
    shapes = _shapes(input_size, hidden_size, num_layers, bidirectional)
    leaves, structure = jax.tree.flatten(shapes, is_leaf=lambda x: isinstance(x, tuple))
    bound = float(hidden_size) ** -0.5
    keys = zip(jax.random.split(key, len(leaves)), leaves, strict=True)
    arrays = [jax.random.uniform(k, shape, dtype, -bound, bound) for k, shape in keys]
    return jax.tree.unflatten(structure, arrays)


def from_torch(arrays: Mapping[str, Any]) -> Params:
    """Converts the `state_dict` of a `torch.nn.GRU`, whose values are CPU tensors or arrays.

    >>> arrays = to_torch(init(jax.random.key(0), 3, 5))
    >>> from_torch(arrays)[0]["forward"]["w_ih"].shape
    (3, 15)
    """
    remedy = (
        "Pass the state_dict of one torch.nn.GRU with bias=True, with no prefix on its names; "
        "for bias=False, add biases of zeros."
    )
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays is a {type(arrays).__name__}, not a mapping. {remedy}")
    first = _sizes(*(np.shape(arrays.get(f"weight_{k}_l0", 0))[::-1] for k in ("ih", "hh")))
    if first is None:
        raise ValueError(
            "arrays needs the matrices weight_ih_l0 and weight_hh_l0, and holds:"
            f"{listing([f'{k} of shape {tuple(np.shape(v))}' for k, v in arrays.items()])}{remedy}"
        )
    found = [m for name in arrays if (m := re.fullmatch(r"\w+_l(\d+)(_reverse)?", str(name)))]
    shapes = _shapes(*first, len({m[1] for m in found}), any(m[2] for m in found))
    expected = {_torch_name(*path): shape[::-1] for path, shape in _flatten(shapes).items()}
    check_shapes(arrays, expected, "arrays is not the state_dict of a GRU", remedy)
    return [
        {
            d: {k: _from_tensor(arrays[_torch_name(i, d, k)]).T for k in weights}
            for d, weights in layer.items()
        }
        for i, layer in enumerate(shapes)
    ]


def to_torch(params: Params) -> dict[str, np.ndarray]:
    """Returns `params`, or their gradients, as NumPy arrays under a `state_dict`'s names.

    >>> {name: x.shape for name, x in to_torch(init(jax.random.key(0), 3, 5)).items()}
    {'weight_ih_l0': (15, 3), 'weight_hh_l0': (15, 5), 'bias_ih_l0': (15,), 'bias_hh_l0': (15,)}
    """
    check_params(params)
    return {
        _torch_name(i, d, k): np.asarray(layer[d][k]).T.copy()
        for i, layer in enumerate(params)
        for d in DIRECTIONS[: len(layer)]
        for k in _TORCH_NAMES
    }


def check_params(params: Params) -> tuple[int, int]:
    """Returns the input and hidden sizes, once every array proves to agree with them."""
    remedy = "Pass what gru.init or gru.from_torch returns."
    try:
        arrays, first = _flatten(params), params[0]["forward"]
        sizes = _sizes(np.shape(first["w_ih"]), np.shape(first["w_hh"]))
    except (AttributeError, IndexError, KeyError, TypeError):
        sizes = None
    if sizes is None:
        raise ValueError(
            "params is not a list of layers that starts with the matrices "
            f"params[0]['forward']['w_ih'] and ['w_hh']. {remedy}"
        )
    expected = _flatten(_shapes(*sizes, len(params), "reverse" in params[0]))
    named = ({"/".join(map(str, p)): x for p, x in tree.items()} for tree in (arrays, expected))
    check_shapes(next(named), next(named), "params does not hold a GRU's arrays", remedy)
    return sizes


def check_cell(weights: Cell) -> tuple[int, int]:
    """Like `check_params`, for one layer and direction."""
    remedy = "Pass one layer and direction, such as params[0]['forward']."
    arrays = weights if isinstance(weights, Mapping) else {}
    sizes = _sizes(np.shape(arrays.get("w_ih", 0)), np.shape(arrays.get("w_hh", 0)))
    if sizes is None:
        raise ValueError(f"weights is not a dict with the matrices w_ih and w_hh. {remedy}")
    expected = _shapes(*sizes, 1, False)[0]["forward"]
    check_shapes(arrays, expected, "weights does not hold a cell's arrays", remedy)
    return sizes


def _sizes(w_ih: tuple, w_hh: tuple) -> tuple[int, int] | None:
    return (w_ih[0], w_hh[0]) if len(w_ih) == len(w_hh) == 2 else None


def _shapes(inputs: int, hidden: int, num_layers: int, bidirectional: bool) -> list[dict]:
    directions, gates = DIRECTIONS[: 2 if bidirectional else 1], 3 * hidden
    return [
        {
            d: {"w_ih": (rows, gates), "w_hh": (hidden, gates), "b_ih": (gates,), "b_hh": (gates,)}
            for d in directions
        }
        for rows in [inputs] + [hidden * len(directions)] * (num_layers - 1)
    ]


def _flatten(params: Sequence[Mapping]) -> dict[tuple[int, str, str], Any]:
    layers = enumerate(params)
    return {(i, d, k): x for i, layer in layers for d in layer for k, x in layer[d].items()}


def _torch_name(layer: int, direction: str, name: str) -> str:
    return f"{_TORCH_NAMES[name]}_l{layer}{'_reverse' if direction == 'reverse' else ''}"


def _from_tensor(x: Any) -> Array:
    """Copies `x`, so that later training in PyTorch leaves the result alone."""
    if not hasattr(x, "detach"):
        return jnp.array(x)
    # NumPy has no bfloat16 of its own, so PyTorch refuses to hand one over.
    dtype = str(x.dtype).removeprefix("torch.")
    return jnp.array(x.detach().cpu().double().numpy(), jax.dtypes.canonicalize_dtype(dtype))

"""Small random programs, whose sizes often coincide. `program(seed)` is always the same one.

Every stage maps an array of shape `(examples, length, width)` to one of that shape, so any stage
may follow, or be wrapped in, any other. Nothing here imports jaxcurv.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass
class Program:
    """`model(params, x)` gives a list of outputs, each for a loss of its own."""

    model: Callable
    params: dict
    x: np.ndarray
    parts: list[str]


def with_jvp(f, gain=1.0):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda x, t: (f(*x), gain * jax.jvp(f, x, t)[1]))
    return wrapped


def with_vjp(f, alter=lambda g: g):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda *x: (f(*x), x), lambda x, g: jax.vjp(f, *x)[1](alter(g)))
    return wrapped


def through_ref(h):
    buffer = jax.new_ref(jnp.zeros_like(h))
    buffer[...] = h
    return buffer[...]


def frozen(w, trainable):
    return jnp.where(trainable, w, lax.stop_gradient(w))


def first(n):
    return np.arange(n) == 0


def cycle(n):
    return np.roll(np.arange(n), 1)


def on_axis(f):
    return lambda h, axis: jnp.moveaxis(f(jnp.moveaxis(h, axis, 0)), 0, axis)


def over_time(f, p, h):
    def step(state, x):
        state = jnp.tanh(f(p, (state + x)[:, None])[:, 0])
        return state, state

    return lax.scan(step, jnp.zeros_like(h[:, 0]), h.swapaxes(0, 1))[1].swapaxes(0, 1)


# From `n`, the shape of a parameter; and from that parameter, an `n × n` weight.
def square(n):
    return n, n


WEIGHTS = {
    "plain": (square, lambda w: w),
    "transposed": (square, lambda w: w.T),
    "reversed": (square, lambda w: w[::-1]),
    "scaled": (square, lambda w: 0.7 * w / 2),
    "shifted": (square, lambda w: w + np.eye(len(w))),
    "reshaped": (lambda n: (n * n,), lambda w: w.reshape(int(len(w) ** 0.5), -1)),
    "sliced": (lambda n: (n + 1, n), lambda w: w[1:]),
    "indexed": (lambda n: (2, n, n), lambda w: w[1]),
    "rejoined": (square, lambda w: jnp.concatenate([w[1:], w[:1]])),
    "straight through": (square, lambda w: w + lax.stop_gradient(jnp.round(w) - w)),
    "frozen by a flag": (square, lambda w: frozen(w, lax.stop_gradient(w).sum() > 0)),
}
ODD_WEIGHTS = {
    "frozen in part": (square, lambda w: frozen(w, first(len(w))[:, None])),
    "masked": (square, lambda w: w * np.tri(len(w))),
    "negated": (square, lambda w: 1 - w),
    "symmetric": (square, lambda w: w + w.T),
    "cubed": (square, lambda w: w @ w @ w),
    "gram": (square, lambda w: w @ w.T),
    "permuted": (square, lambda w: w[cycle(len(w))]),
    "overwritten": (square, lambda w: w.at[0].set(1.0)),
    "repeated": (lambda n: (1, n), lambda w: jnp.tile(w, (w.shape[1], 1))),
    "doubled gradient": (square, with_jvp(lambda w: w, 2.0)),
    "in a ref": (square, through_ref),
}
PRODUCTS = {
    "matmul": lambda h, w: h @ w,
    "einsum": lambda h, w: jnp.einsum("io,nti->nto", w, h),
    "flat matmul": lambda h, w: (h.reshape(-1, len(w)) @ w).reshape(h.shape),
    "mapped matmul": lambda h, w: jax.vmap(jax.vmap(lambda x: w.T @ x))(h),
    "conv": lambda h, w: lax.conv_general_dilated(
        h, w[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "lookup": lambda h, w: h + w[h.argmax(-1)],
}
EXPERTS = {
    "an expert for each token": lambda h, w: jnp.einsum("nti,ntio->nto", h, w[(h[..., 0] > 0) * 1]),
    "an expert for each example": lambda h, w: h @ w[(h[:, 0, 0] > 0) * 1],
    "all experts": lambda h, w: jnp.tanh(jnp.einsum("nti,eio->ento", h, w)).sum(0),
    "scan over layers": lambda h, w: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, w)[0],
}
BIASES = {
    "no bias": None,
    "bias": lambda y, b: y + b,
    "bias first": lambda y, b: b + y,
    "bias after a flip": lambda y, b: y[..., ::-1] + b,
    "bias and a skip": lambda y, b: jnp.sin(y + b) + y,
}
# From `(length, width)`, a parameter's shape; and its use.
ENTRYWISE = {
    "scale": (lambda t, d: (d,), lambda h, s: h * s),
    "shift": (lambda t, d: (d,), lambda h, s: h - s),
    "temperature": (lambda t, d: (), lambda h, s: h / jnp.exp(s)),
    "slope": (lambda t, d: (d,), lambda h, s: jnp.where(h > 0, h, s * h)),
    "gate over time": (lambda t, d: (t,), lambda h, s: h * jnp.tanh(s)[:, None]),
    "fill": (lambda t, d: (d,), lambda h, s: jnp.where(h > 0, h, s)),
    "token": (lambda t, d: (d,), lambda h, s: h + h.at[:, 0].set(s)),
    "positions": (lambda t, d: (t + 1, d), lambda h, s: h + s[: h.shape[1]]),
    "rejoined positions": (lambda t, d: (t, d), lambda h, s: h + jnp.vstack([s[1:], s[:1]])),
    "looked-up positions": (lambda t, d: (t, d), lambda h, s: h + s[cycle(len(s))]),
}
# These move or mix entries along one axis, which may be the examples'.
MIXERS = {
    "flip": jnp.flip,
    "roll": lambda h, axis: jnp.roll(h, 1, axis),
    "cumsum": jnp.cumsum,
    "sort": jnp.sort,
    "softmax": jax.nn.softmax,
    "centre": lambda h, axis: h - h.mean(axis, keepdims=True) / 2,
    "standardize": lambda h, axis: jax.nn.standardize(h, axis, epsilon=0.5),
    "take": lambda h, axis: jnp.take(h, cycle(h.shape[axis]), axis),
    "take along": lambda h, axis: jnp.take_along_axis(h, h.argsort(axis), axis),
    "swap": lambda h, axis: h.swapaxes(axis, 1) if h.shape[axis] == h.shape[1] else h,
    "regroup": lambda h, axis: jnp.moveaxis(h, axis, 1).reshape(h.shape),
    "scatter": on_axis(lambda h: jnp.zeros_like(h).at[cycle(len(h))].set(h)),
    "scatter add": on_axis(lambda h: h.at[np.zeros(len(h), int)].add(h)),
    "pick": on_axis(lambda h: h + h[jnp.arange(len(h)), h[..., 0].argmax(1)][:, None]),
    "pick elsewhere": on_axis(lambda h: h + h[cycle(len(h)), h[..., 0].argmax(1)][:, None]),
    "put": on_axis(lambda h: h.at[jnp.arange(len(h)), h[..., 0].argmax(1)].add(h[:, 0])),
    "shift by padding": on_axis(lambda h: h + lax.pad(h, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)])),
    "update": on_axis(lambda h: lax.dynamic_update_slice_in_dim(h, 2 * h[-1:], 0, 0)),
    "window": on_axis(lambda h: lax.reduce_window(h, 0.0, lax.add, (2, 1, 1), (1, 1, 1), "SAME")),
    "attend": on_axis(lambda h: h + jnp.einsum("iab,jab,jac->iac", h, h, h) / 4),
    "recur": on_axis(lambda h: lax.scan(lambda c, x: (jnp.sin(c + x),) * 2, 0 * h[0], h)[1]),
    "flip in the rule": lambda h, axis: with_vjp(jnp.sin, lambda g: jnp.flip(g, axis))(h),
}
# The shape at which a wrapper calls its stage, in terms of its own `(n, t, d)`; and the wrapper.
WRAPPERS = {
    "jit": ("ntd", lambda f, p, h: jax.jit(f)(p, h)),
    "remat": ("ntd", lambda f, p, h: jax.checkpoint(f)(p, h)),
    "residual": ("ntd", lambda f, p, h: h + f(p, h)),
    "twice": ("ntd", lambda f, p, h: f(p, jnp.tanh(f(p, h)))),
    "cond": ("ntd", lambda f, p, h: lax.cond(h.sum() < 99, f, lambda p, h: h, p, h)),
    "loop": ("ntd", lambda f, p, h: lax.fori_loop(0, 2, lambda _, h: jnp.tanh(f(p, h)), h)),
    "scan over time": ("n1d", over_time),
    "map over examples": ("1td", lambda f, p, h: lax.map(lambda x: f(p, x[None])[0], h)),
    "vmap": ("1td", lambda f, p, h: jax.vmap(lambda x: f(p, x[None])[0])(h)),
    "vmap over time": ("n1d", lambda f, p, h: jax.vmap(lambda x: f(p, x[:, None])[:, 0], 1, 1)(h)),
    "vmap of cond": (
        "1td",
        lambda f, p, h: jax.vmap(lambda x: lax.cond(x.sum() > 0, f, lambda p, h: h, p, x[None])[0])(
            h
        ),
    ),
    "time major": ("tnd", lambda f, p, h: f(p, h.swapaxes(0, 1)).swapaxes(0, 1)),
    "mix tokens": ("ndt", lambda f, p, h: f(p, h.mT).mT),
    "dispatch": (
        "ntd",
        lambda f, p, h: jnp.zeros_like(h).at[cycle(len(h))].set(f(p, h[cycle(len(h))])),
    ),
    "custom_jvp": ("ntd", lambda f, p, h: with_jvp(f)(p, h)),
    "custom_vjp": ("ntd", lambda f, p, h: with_vjp(f)(p, h)),
    "halving rule": ("ntd", lambda f, p, h: with_jvp(f, 0.5)(p, h)),
    "ref": ("ntd", lambda f, p, h: through_ref(f(p, h))),
}
HEADS = {
    "every token": lambda h: h,
    "first token": lambda h: h[:, 0],
    "pooled": lambda h: h.sum(1),
    "flat example": lambda h: h.reshape(len(h), -1),
}
ODD_HEADS = {
    "flat tokens": lambda h: h.reshape(-1, h.shape[-1]),
    "batch mean": lambda h: h.mean(0),
    "scalar": lambda h: h.mean(),
    "time first": lambda h: h.swapaxes(0, 1),
    "all but the first": lambda h: h[len(h) > 1 :],
}


class Builder:
    """Draws a program. No choice depends on a size, so that `examples` can be varied alone."""

    def __init__(self, seed):
        self.rng, self.params, self.parts = np.random.default_rng(seed), {}, []

    def chance(self, p):
        return self.rng.random() < p

    def choose(self, table):
        self.parts.append(list(table)[self.rng.integers(len(table))])
        return table[self.parts[-1]]

    def parameter(self, shape):
        """The name of a new parameter, or now and then of an old one, which is then tied."""
        alike = [name for name, x in self.params.items() if x.shape == shape]
        if self.chance(0.15) and alike:
            self.parts.append(f"tied to {alike[-1]}")
            return alike[-1]
        name = f"p{len(self.params)}"
        self.params[name] = np.random.default_rng(len(self.params)).normal(0, 0.7, shape)
        self.parts.append(name)
        return name

    def layer(self, shape):
        width = shape[-1]
        outline, prepare = self.choose(ODD_WEIGHTS if self.chance(0.15) else WEIGHTS)
        if self.chance(0.1):
            w, product = self.parameter((2, *outline(width))), self.choose(EXPERTS)
            prepare = jax.vmap(prepare)
        else:
            w, product = self.parameter(outline(width)), self.choose(PRODUCTS)
        add = self.choose(BIASES)
        if add is None:
            return lambda p, h: product(h, prepare(p[w]))
        b = self.parameter((width,))
        return lambda p, h: add(product(h, prepare(p[w])), p[b])

    def entrywise(self, shape):
        outline, use = self.choose(ENTRYWISE)
        s = self.parameter(outline(*shape[1:]))
        return lambda p, h: use(h, p[s])

    def mixer(self):
        mix, axis = self.choose(MIXERS), int(self.rng.choice(3, p=[0.3, 0.35, 0.35]))
        self.parts.append(f"along {axis}")
        return lambda p, h: mix(h, axis)

    def stage(self, shape, depth=0):
        if depth < 2 and self.chance(0.4 - 0.15 * depth):
            layout, wrap = self.choose(WRAPPERS)
            sizes = dict(zip("ntd1", (*shape, 1), strict=True))
            return functools.partial(wrap, self.stage([sizes[x] for x in layout], depth + 1))
        f = self.layer(shape) if self.chance(0.55) else self.entrywise(shape)
        mix = self.mixer() if self.chance(0.45) else lambda p, h: h
        return jax.numpy_rank_promotion("allow")(lambda p, h: mix(p, f(p, h)))


def program(seed, examples=None):
    """The program with this number, on its own batch or one of another size."""
    builder = Builder(seed)
    rng = builder.rng
    shape = [int(rng.integers(2, 4))] * 3 if builder.chance(0.6) else rng.integers(1, 4, 3).tolist()
    shape[0] = examples or shape[0]
    stages = [builder.stage(shape) for _ in range(rng.choice([1, 2, 3], p=[0.5, 0.4, 0.1]))]
    heads = [builder.choose(ODD_HEADS if builder.chance(0.1) else HEADS)]
    if builder.chance(0.25):
        heads.append(builder.choose(ODD_HEADS if builder.chance(0.5) else HEADS))

    def model(params, h):
        for stage in stages:
            h = jnp.tanh(stage(params, h))
        return [head(h) for head in heads]

    x = np.random.default_rng(seed).normal(size=shape)
    return Program(model, builder.params, x, builder.parts)

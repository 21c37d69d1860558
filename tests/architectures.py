"""Models as people write them. Each gives `(model, params, args)`."""

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np

from tests.dense_answers import arrays, normal

X = normal(4, 3)


def graph_network():
    def model(p, x, senders, graph):
        h = jnp.tanh(x @ p["w"]) * p["scale"][None]
        return jax.ops.segment_sum(h + h[senders], graph, 2) @ p["head"]

    return (
        model,
        arrays(w=(3, 2), scale=(2,), head=(2, 1)),
        (X, np.array([1, 0, 3, 2]), np.arange(4) // 2),
    )


def deeponet():
    def model(p, u, points):
        return jnp.tanh(u @ p["branch"]) @ jnp.tanh(points @ p["trunk"]).T

    return model, arrays(branch=(3, 2), trunk=(1, 2)), (X, normal(3, 1))


def contrastive():
    return lambda p, x: (h := jnp.tanh(x @ p["w"])) @ h[::-1].T, arrays(w=(3, 2)), (X,)


def spectral_norm():
    def model(p, x):
        v = jax.lax.stop_gradient(p["w"].T @ X[0])
        return jnp.tanh(x @ (p["w"] / (X[0] @ p["w"] @ v))) @ p["head"]

    return model, arrays(w=(3, 2), head=(2, 1)), (X,)


def centred_batch():
    def model(p, x):
        h = jnp.tanh(x @ p["w"])
        return (h - h.mean(0, keepdims=True)) @ p["head"]

    return model, arrays(w=(3, 2), head=(2, 1)), (X,)


def flattened_logits():
    def model(p, tokens):
        return (jnp.tanh(p["table"][tokens].cumsum(1)) @ p["head"]).reshape(-1, 3)

    return model, arrays(table=(3, 2), head=(2, 3)), (np.array([[0, 1], [2, 1]]),)


def ragged_experts():
    def model(p, x, ids):
        order, sizes = jnp.argsort(ids), jnp.bincount(ids, length=2).astype("int32")
        h = jax.lax.ragged_dot((x @ p["w"])[order], p["experts"], sizes)
        return jnp.tanh(h[jnp.argsort(order)])

    return model, arrays(w=(3, 2), experts=(2, 2, 2)), (X, np.array([1, 0, 1, 1]))


def weight_norm(inputs=3, width=2, outputs=2):
    def layer(v, g, x):
        return x @ (g[None] * v / jnp.linalg.norm(v, axis=0, keepdims=True))

    def model(p, x):
        return layer(p["v2"], p["g2"], jnp.tanh(layer(p["v1"], p["g1"], x)))

    return model, arrays(v1=(inputs, width), g1=(width,), v2=(width, outputs), g2=(outputs,)), (X,)


def fourier_operator(inputs=1, width=2, outputs=1, modes=2):
    def model(p, x):
        h = x @ p["lift"]
        low = jnp.einsum("bki,iok->bko", jnp.fft.rfft(h, axis=1)[:, :modes], p["re"] + 1j * p["im"])
        return jnp.tanh(jnp.fft.irfft(low, x.shape[1], axis=1) / width) @ p["head"]

    shapes = dict.fromkeys(["re", "im"], (width, width, modes))
    return model, arrays(lift=(inputs, width), head=(width, outputs), **shapes), (normal(2, 4, 1),)


def linear_recurrent_unit(inputs=2, width=2, outputs=2):
    def model(p, x):
        rates = jnp.exp(-jnp.exp(p["nu"]) + 1j * p["theta"])[None]
        driven = x.swapaxes(0, 1) @ (p["b_re"] + 1j * p["b_im"]).T
        states = jax.lax.scan(lambda h, u: (rates * h + u,) * 2, 0 * driven[0], driven)[1]
        return (states.swapaxes(0, 1) @ (p["c_re"] + 1j * p["c_im"]).T).real / width

    b, c = (width, inputs), (outputs, width)
    return (
        model,
        arrays(nu=(width,), theta=(width,), b_re=b, b_im=b, c_re=c, c_im=c),
        (normal(2, 3, 2),),
    )


def _loop(loop):
    def model(p, x):
        def advance(state):
            return state[0] + 1, state[1] + 0.3 * jnp.tanh(state[1] @ p["w"])

        return loop(lambda state: state[0] < 3, advance, (0, x @ p["in"]))[1]

    return model, arrays(w=(2, 2), **{"in": (3, 2)}), (X,)


def _ode(adjoint):
    term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w))

    def solve(w, start):
        return diffrax.diffeqsolve(
            term, diffrax.Heun(), 0, 1, 0.5, start, w, adjoint=adjoint, max_steps=4
        ).ys[0]

    return lambda p, x: jax.vmap(solve, (None, 0))(p["w"], x), arrays(w=(2, 2)), (X[:, :2],)


def kernel():
    """A stand-in for a fused kernel: its backward rule runs on the host, and has no derivative."""

    def backward(x, g):
        return (
            jax.pure_callback(lambda x, g: g * np.cos(x), g, x, g, vmap_method="broadcast_all"),
        )

    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), backward)

    def model(p, x):
        return sine((x @ p["w"]).astype("float32")).astype(x.dtype) @ p["head"]

    return model, arrays(w=(3, 2), head=(2, 1)), (X,)


ARCHITECTURES = {
    "a graph network, with `segment_sum`": graph_network,
    "a DeepONet": deeponet,
    "a contrastive model": contrastive,
    "spectral norm": spectral_norm,
    "weight norm": weight_norm,
    "a layer before `h - h.mean(0)`": centred_batch,
    "`logits.reshape(-1, V)`": flattened_logits,
    "experts by `ragged_dot`": ragged_experts,
    "a Fourier neural operator": fourier_operator,
    "a linear recurrent unit": linear_recurrent_unit,
    "a `custom_vjp` kernel": kernel,
    "`lax.while_loop`": lambda: _loop(jax.lax.while_loop),
    "Equinox's checkpointed loop": lambda: _loop(
        lambda *x: eqxi.while_loop(*x, max_steps=4, kind="checkpointed")
    ),
    "diffrax, by default": lambda: _ode(diffrax.RecursiveCheckpointAdjoint()),
    "diffrax, `DirectAdjoint`": lambda: _ode(diffrax.DirectAdjoint()),
    "diffrax, `BacksolveAdjoint`": lambda: _ode(diffrax.BacksolveAdjoint()),
    "diffrax, `ForwardMode`": lambda: _ode(diffrax.ForwardMode()),
}

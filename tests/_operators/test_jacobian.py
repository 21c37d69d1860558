import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxcurv
from jaxcurv._core import pieces
from jaxcurv._core.trees import Bundle
from jaxcurv._estimation.rows import jacobian_source
from jaxcurv._matrices import outer
from jaxcurv._tracing.reading import real_params
from tests import dense_answers
from tests.dense_answers import arrays, assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
NET = arrays(w=(2, 4), b=(4,), u=(4, 4), c=(4,), v=(4,))


def net(p, x):
    return jnp.tanh(jnp.tanh(x @ p["w"] + p["b"]) @ p["u"] + p["c"]) @ p["v"]


def by_hessian(p, x):
    return jax.vmap(lambda x: jnp.trace(jax.hessian(net, 1)(p, x)))(x)


def by_forward_mode(p, x):
    return jax.vmap(lambda x: jnp.trace(jax.jacfwd(jax.jacfwd(net, 1), 1)(p, x)))(x)


def by_sums(p, x):
    def slope(x):
        return jax.grad(lambda x: net(p, x).sum())(x)

    return jax.grad(lambda x: slope(x)[:, 0].sum())(x)[:, 0] + slope(x)[:, 1]


def tied(p, tokens):
    return jnp.tanh(p["table"][tokens] * p["scale"]).mean(1) @ p["table"].T + p["bias"]


def recurrent(p, x):
    def step(h, x):
        return jnp.tanh(h @ p["u"] + x @ p["w"] + p["b"]), None

    return jax.lax.scan(step, jnp.zeros((len(x), 4)), x.swapaxes(0, 1))[0][:, :2]


def convolutional(p, x):
    return jnp.tanh(jax.lax.conv(x, p["filter"], (1,), "SAME")).mean(2)


def mixing(mix):
    return lambda p, x: jnp.tanh(mix(x @ p["w"] + p["b"])) @ p["u"], arrays(
        w=(2, 4), b=(4,), u=(4, 2)
    )


def normalised(p, x):
    return x @ (p["w"] / jnp.linalg.norm(p["w"], axis=0, keepdims=True))


# A function, its parameters, a batch, and the parameters that must take the slow way.
CASES = {
    "mlp": (net, NET, normal(4, 2), ""),
    "one example": (net, NET, normal(1, 2), ""),
    "laplacian by hessian": (by_hessian, NET, normal(4, 2), ""),
    "laplacian by forward mode": (by_forward_mode, NET, normal(4, 2), ""),
    "derivatives of sums": (by_sums, NET, normal(4, 2), ""),
    "tied": (
        tied,
        arrays(table=(5, 3), scale=(3,), bias=(5,)),
        np.array([[0, 4], [4, 4], [1, 2]]),
        "",
    ),
    "recurrent": (recurrent, arrays(u=(4, 4), w=(2, 4), b=(4,)), normal(4, 4, 2), ""),
    "convolutional": (convolutional, arrays(filter=(2, 2, 3)), normal(3, 2, 5), ""),
    "centred": (*mixing(lambda h: h - h.mean(0)), normal(4, 2), "b w"),
    "running sum": (*mixing(lambda h: h.cumsum(0)), normal(7, 2), "b w"),
    "transposed square": (*mixing(lambda h: h + h.T), normal(4, 2), "b w"),
    "normalised weight": (normalised, arrays(w=(2, 3)), normal(4, 2), "w"),
}


def flat(rows, shape):
    return np.concatenate([np.reshape(x, (*shape, -1)) for x in jax.tree.leaves(rows)], -1)


def check(f, params, *args):
    @jax.jit
    def compute(params):
        J = jaxcurv.jacobian(f, params, *args)
        return J.rows(), J.squared_norms(), J.kernel()

    rows, norms, kernel = compute(params)
    expected = dense_answers.jacobian(lambda p: f(p, *args), params)
    assert_close(flat(rows, norms.shape), expected)
    np.testing.assert_allclose(norms, (expected**2).sum(-1), 1e-9)
    assert kernel.shape == 2 * norms.shape
    assert_close(kernel, np.tensordot(expected, expected, (-1, -1)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", CASES)
def test_rows_norms_and_kernel_equal_dense_autodiff(name):
    f, params, x, slow = CASES[name]
    check(f, params, x)
    found = []

    def look(p):
        found.extend(jacobian_source(Bundle.of((f, p)), Bundle.of((x,)), real_params(p)).slow)

    jax.eval_shape(look, params)
    assert sorted(found) == slow.split()


def test_products_and_wrt():
    x, v, u = normal(4, 2), jax.tree.map(np.cos, NET), normal(4)
    mask = {name: name in "wc" for name in NET}
    J = jaxcurv.jacobian(net, NET, x, wrt=mask)
    kept = ravel_pytree({name: np.full(x.shape, float(mask[name])) for name, x in NET.items()})[0]
    expected = dense_answers.jacobian(lambda p: net(p, x), NET) * np.asarray(kept)
    assert_close(jax.jit(lambda J, v: J @ v)(J, v), expected @ ravel_pytree(v)[0])
    assert_close(J.T @ u.tolist(), u @ expected)
    assert_close(flat(J.rows(), (4,)), expected)


def test_kernel_between_functions_whose_blocks_differ():
    x, z = normal(4, 2), normal(3, 2)
    left = dense_answers.jacobian(lambda p: by_hessian(p, x), NET)
    right = dense_answers.jacobian(lambda p: net(p, z), NET)
    kernel = jaxcurv.jacobian(by_hessian, NET, x) @ jaxcurv.jacobian(net, NET, z).T
    assert_close(kernel, left @ right.T)


def test_ragged_batches_are_one_batch():
    x, u = normal(5, 2), normal(5)
    J = jaxcurv.jacobian(net, NET, jaxcurv.Dataset([x[:2], x[2:4], x[4:]]))
    expected = dense_answers.jacobian(lambda p: net(p, x), NET)
    assert_close(J.kernel(), expected @ expected.T)
    assert_close(J.squared_norms(), (expected**2).sum(1))
    assert_close(J.T @ u, u @ expected)


def test_a_loader_that_reshuffles_is_refused():
    class Loader:
        rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(np.split(self.rng.permutation(normal(4, 2)), 2))

    with pytest.raises(ValueError, match="changed its order"):
        jaxcurv.jacobian(net, NET, jaxcurv.Dataset(Loader())).kernel()


@pytest.mark.parametrize("seed", [0, 3])
def test_outer_products_in_pieces_equal_their_matrices(seed, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 300)
    rng = np.random.default_rng(seed)
    n, k, rows, size = 5, 1 + seed // 2, 1 + 3 * (seed % 2), (20, 3)[seed % 2]
    inputs, outputs = size + 9 * (seed % 2) + 10, size * 10
    ids, g = (
        rng.integers(inputs, size=(n, 1, rows, 1, 1)),
        rng.normal(size=(n, k, rows, 1, outputs)),
    )
    h, a = rng.normal(size=(n, k, 1, 1, inputs)), rng.normal(size=(n, 1, 1, 1, outputs))
    v = jnp.asarray(rng.normal(size=(1, inputs, outputs)))
    dense = np.einsum("nkrsi,nkrso->nksio", np.eye(inputs)[ids[..., 0]].repeat(k, 1), g)
    dense = (dense + h[:, :, 0, ..., None] * a[:, :, 0, :, None]).reshape(n * k, -1)
    x = outer.Outer.of([(ids, g), (h, a)], v.shape)
    found = jax.jit(lambda x: (x.kernel(x), x.squared_norms(), x.dot(v), x.matrices()))(x)
    for actual, expected in zip(
        found, (dense @ dense.T, (dense**2).sum(1), dense @ v.ravel(), dense), strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda p, x: net(p, x).mean(), ValueError, "examples on the leading axis"),
        (lambda p, x: (net(p, x), x), TypeError, "returned a tuple"),
        (lambda p, x: 1j * net(p, x), TypeError, "real and imaginary"),
        (lambda p, x: net(p, x)[:, None] * jnp.ones((1, 10**4)), ValueError, "Take it in parts"),
    ],
)
def test_unfit_results_are_refused(f, error, message):
    with pytest.raises(error, match=message):
        jaxcurv.jacobian(f, NET, normal(4, 2)).kernel()

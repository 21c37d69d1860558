"""The problems' networks in JAX."""

import jax

import jaxcurv


def logits(layers, x):
    for i, layer in enumerate(layers):
        x, w = jax.nn.relu(x) if i else x, layer["w"]
        if w.ndim == 4:
            stride, layout = [2 if i else 1] * 2, ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w, stride, [(1, 1)] * 2, None, None, layout)
        else:
            x = (x.mean((1, 2)) if x.ndim == 4 else x) @ w
        x = x + layer["b"].reshape(*[1] * (x.ndim - 1), -1) if "b" in layer else x
    return x


def losses(layers, x, y):
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits(layers, x), y)


def loss_fn(layers, x, y):
    return losses(layers, x, y).mean()

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxcurv
from jaxcurv._tracing.channels_last import channels_last
from tests.dense_answers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")


def loss_fn(w, x):
    y = lax.conv_general_dilated(x, w, [2, 1], "SAME", None, [1, 2], feature_group_count=2)
    return jnp.sin(y).sum()


def layouts(f, *args):
    return set(re.findall(r"dim_numbers = (.*?), window", jax.jit(f).lower(*args).as_text()))


def test_rewritten_convolutions_keep_their_results_inside_a_scan():
    def f(w, xs):
        return lax.map(lambda x: jax.value_and_grad(loss_fn, (0, 1))(w, x), xs)

    args = normal(6, 2, 3, 2), normal(2, 3, 4, 5, 7)
    assert_close(jax.jit(channels_last(f))(*args), jax.jit(f)(*args))
    assert len(layouts(f, *args)) == 3
    assert layouts(channels_last(f), *args) == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}


def test_an_operators_convolutions_are_all_channels_last():
    w = normal(6, 2, 3, 2)
    assert len(layouts(lambda op: op @ w, jaxcurv.hessian(loss_fn, w, normal(3, 4, 5, 7)))) == 1


def test_few_channels_are_convolved_by_shifts_to_the_same_result():
    def f(x, w):
        return lax.conv_general_dilated(x, w, [2, 1], [(1, 2), (-1, 3)], [1, 2], [2, 1])

    args = normal(2, 2, 6, 5), normal(3, 2, 3, 2)
    assert_close(jax.jit(channels_last(f))(*args), jax.jit(f)(*args))
    assert not layouts(channels_last(f), *args)

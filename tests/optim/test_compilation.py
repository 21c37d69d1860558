"""What a step costs the compiler and an accelerator's host, counted and not timed."""

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxcurv
from benchmarks import compile_time
from jaxcurv._core import kernels
from jaxcurv._tracing.graph import build
from tests.optim.problems import PARAMS, X, Y, loss_fn, stepper


@pytest.mark.cpu
@pytest.mark.slow
def test_another_shape_of_layer_adds_few_kernels():
    def count(depth):
        def loss(params, x):
            for layer in params:
                x = jnp.tanh(x @ layer["w"] + layer["b"])
            return jaxcurv.losses.l2_loss(x).mean()

        shapes = [{"w": (n, n + 1), "b": (n + 1,)} for n in range(70, 70 + depth)]
        params = jax.tree.map(jnp.ones, shapes, is_leaf=lambda x: isinstance(x, tuple))
        args = (jnp.ones((64, 70)),)
        step, *example = compile_time.training(jaxcurv.kfac(loss, args), loss, params, args)
        return compile_time.count_kernels(jax.jit(step).lower(*example).compile().as_text())

    few, many = count(2), count(6)
    assert few < 220
    assert 0 < (many - few) / 4 < 32


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("optimizer", [jaxcurv.kfac, jaxcurv.scale_by_kfac])
@pytest.mark.parametrize("ready", [False, True])
def test_a_step_between_refreshes_takes_one_branch(optimizer, ready):
    tx = optimizer(loss_fn, (X, Y), statistics_period=2, inverse_period=4)

    def update(state):
        estimate = jaxcurv.fisher_estimator(loss_fn, "empirical")
        factors = estimate(PARAMS, X, Y).factors if ready else None
        return tx.update(PARAMS, state, PARAMS, loss_args=(X, Y), factors=factors)

    def control(program):
        return [op for op in program.ops if op.name in ("cond", "while", "scan")]

    (branch,) = control(build(jax.make_jaxpr(update)(tx.init(PARAMS))))
    assert branch.name == "cond"
    assert control(branch.bodies[0]) == []


@pytest.mark.slow
def test_a_restored_state_does_not_compile_the_step_again(tmp_path, caplog):
    tx = jaxcurv.kfac(loss_fn, (X, Y))
    step = jax.jit(stepper(tx))

    def compilations(carry):
        caplog.clear()
        with jax.log_compiles():
            step(step(carry, (X, Y))[0], (X, Y))
        return caplog.text.count("Compiling jit(step)")

    start = PARAMS, tx.init(PARAMS)
    assert compilations(start) == 1
    assert compilations(serialization.from_bytes(start, serialization.to_bytes(start))) == 0
    compilations(committed := jax.device_put(start, jax.devices()[0]))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", step(committed, (X, Y))[0])
        checkpointer.wait_until_finished()
        assert compilations(checkpointer.restore(tmp_path / "run", committed)) == 0


@pytest.mark.cpu
def test_a_step_between_refreshes_copies_no_large_factor():
    def loss(params, x):
        return jaxcurv.losses.l2_loss(jnp.tanh(x @ params[0]) @ params[1]).mean()

    params, args = (jnp.ones((300, 4)), jnp.ones((4, 2))), (jnp.ones((8, 300)),)
    step, *example = compile_time.training(jaxcurv.kfac(loss, args), loss, params, args)
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*example).compile().as_text()
    entry = program[program.index("\nENTRY") :].splitlines()
    large = [line for line in entry if "= f32[1,300,300]" in line]
    assert large
    assert [line for line in large if "copy" in line.split(", metadata")[0]] == []


@pytest.mark.parametrize("transform", [jax.grad, jax.jit, jax.vmap, jax.checkpoint])
def test_the_compilers_options_leave_a_function_free_to_be_transformed(transform):
    def closing_over(jit):
        return lambda x: jit(lambda y: jnp.sum(jnp.sin(x) * y))(2.0)

    x = jnp.arange(3.0)
    found, expected = (transform(closing_over(jit))(x) for jit in (kernels.jit, jax.jit))
    assert jnp.allclose(found, expected)

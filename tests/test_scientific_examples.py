"""The examples of `natural_gradient`: their physics against known answers, and the demo whole."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxcurv
from examples import cartpole, demo, helium, ising
from examples.equations import EQUATIONS

pytestmark = pytest.mark.slow


def test_the_demo_beats_adamw_and_saves_its_plot(tmp_path, capsys, monkeypatch):
    small = dataclasses.replace(EQUATIONS["poisson2"], widths=(16,), points=(48, 16))
    monkeypatch.setitem(EQUATIONS, "poisson2", small)
    steps = iter([500, 50])
    monkeypatch.setattr(demo.Solver, "steps_in", lambda *_, **__: next(steps))
    demo.main(["--equation", "poisson2", "--plot", str(tmp_path / "demo.png")])
    *adamw, natural = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines()[2:-1])
    assert natural < min(adamw) / 3
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("equation", EQUATIONS.values(), ids=EQUATIONS)
def test_the_stated_solutions_solve_their_equations(equation, x64):
    x = np.linspace(0.2113, 0.43, equation.dimensions)
    assert abs(jax.jit(lambda x: equation.residual(equation.solution, x))(x)).max() < 1e-5
    if equation.given:
        edge = equation.sample(jax.random.key(0))[1]
        found, given = (jax.jit(jax.vmap(f))(edge) for f in (equation.solution, equation.given))
        np.testing.assert_allclose(found, given, atol=1e-6)


def test_the_ring_has_the_energy_of_free_fermions_and_its_local_energies():
    spins, matrix, exact = ising.hamiltonian()
    assert exact == pytest.approx(-2 / np.sin(np.pi / (2 * ising.SPINS)))
    params = {"w": np.cos(np.arange(200.0)).reshape(10, 20) / 9, "b": np.zeros(20)}
    psi = np.cosh(spins @ params["w"]).prod(1)
    np.testing.assert_allclose(jax.jit(ising.local_energy)(params, spins), matrix @ psi / psi, 1e-4)


def test_heliums_local_energy_is_that_of_two_orbitals(monkeypatch):
    monkeypatch.setattr(helium, "log_psi", lambda _, x: -2 * helium.distances(x)[:2].sum())
    x = np.array([0.3, 0.1, 0.2, 0.3, 0.1, -0.3])
    assert jax.jit(helium.local_energy)(None, x) == pytest.approx(-4 + 1 / 0.5, abs=1e-4)


def test_the_pole_stands_although_no_reward_is_positive():
    tx = jaxcurv.natural_gradient(cartpole.loss_fn, cartpole.example_args())
    run = jax.jit(lambda key: cartpole.train(tx, 25, key, cartpole.REWARDS["negative"]))
    # Rounding can send one run another way.
    lengths = np.array([run(jax.random.key(seed)) for seed in range(5)])
    assert np.median(lengths[:, 0]) < 50 and np.median(lengths.max(1)) > 190

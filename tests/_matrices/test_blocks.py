import jax
import numpy as np
import pytest

from jaxcurv._matrices import blocks, sums
from jaxcurv._matrices.blocks import Diagonal, Eigen, Kronecker
from tests.dense_answers import assert_close, normal

A, G = (x @ x.mT for x in (normal(1, 3, 5), normal(1, 2, 5)))
Q_A, Q_G = np.linalg.qr(A)[0], np.linalg.qr(G)[0]
Q, VALUES = np.kron(Q_A[0], Q_G[0]), normal(1, 3, 2) ** 2
CASES = {
    "dense factors": (Kronecker(A, G), np.kron(A[0], G[0])),
    "a diagonal factor": (Kronecker(A[:, 0] ** 2, G), np.kron(np.diag(A[0, 0] ** 2), G[0])),
    "eigenbasis": (Eigen(Q_A, Q_G, VALUES), Q * VALUES.ravel() @ Q.T),
    "diagonal": (Diagonal(VALUES), np.diag(VALUES.ravel())),
}


def to_dense(block):
    return jax.vmap(block.multiply)(np.eye(6).reshape(6, 1, 3, 2))


@pytest.mark.parametrize("name", CASES)
def test_a_blocks_algebra_is_that_of_its_dense_matrix(name, x64):
    (block, matrix), x = CASES[name], normal(1, 3, 2)
    damped = matrix + 0.3 * np.eye(6)

    def algebra(b):
        basis = b.eigenbasis()
        solved, values = basis.apply(lambda v: 1 / (v + 0.3), x), basis.eigenvalues.ravel().sort()
        return to_dense(b), b.entries(), solved, b.trace(), values

    expected = (
        matrix,
        np.diag(matrix),
        np.linalg.solve(damped, x.ravel()),
        np.trace(matrix),
        np.linalg.eigvalsh(matrix),
    )
    assert_close(jax.jit(algebra)(block), expected)


def test_stored_forms_load_as_their_own_kind(x64):
    for block in Eigen(Q_A, Q_G, VALUES), Diagonal(VALUES):
        assert_close(to_dense(blocks.load(block.store())), to_dense(block))
    stored = sums.store(sums.Sums(4 * A, np.array([4.0]), G))
    assert sorted(stored) == ["a", "g", "rows"]
    assert_close(to_dense(blocks.load(stored)), np.kron(A[0], G[0]))

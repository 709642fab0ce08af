"""The linear algebra of Muon, SOAP and Bayes against plain versions, beyond the oracles' small problem."""

import array_api_compat.numpy as xp
import numpy as np
import pytest

from trackopt.rules import _covariance, _linalg
from trackopt.rules._layouts import Matrices, axes_in_format


def test_several_steps_on_the_gram_matrix_are_plain_steps():
    coefficients, matrix = (3.4445, -4.775, 2.0315), np.random.default_rng(0).normal(size=(3, 12))
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = coefficients[0] * values + coefficients[1] * values**3 + coefficients[2] * values**5
    for turn in (np.asarray, np.transpose):
        found = _linalg.orthogonalised(xp, turn(matrix)[None], coefficients, 5, 1e-7, 1.0)[0]
        np.testing.assert_allclose(found, turn(left * values @ right), atol=1e-12)


def test_where_a_weights_outputs_are():
    assert Matrices((2, 3, 5, 7), axes_in_format(4, "channels_first")).sides == (2, 105)
    assert Matrices((2, 3, 5, 7), axes_in_format(4, "channels_last")).sides == (30, 7)


def test_a_basis_is_completed_by_the_rule_and_not_by_rounding():
    """The rest is the eigenvectors of diag(1, ..., n) within the null space, the least first. Signs are fixed too."""
    spanned = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    gram = spanned * [1e6, 1e-2, 1e-8, 1e-9, 0, 0] @ spanned.T  # two eigenvalues are too small to be told from 0
    null, ranks = spanned[:, 2:], np.arange(1.0, 7)
    expected = np.hstack([spanned[:, :2], null @ np.linalg.eigh(null.T * ranks @ null)[1]])
    expected *= np.sign(np.sqrt(ranks) @ expected)
    np.testing.assert_allclose(_linalg.eigenbasis(xp, gram[None])[0], expected, atol=1e-6)


def test_a_step_of_power_iteration_is_gram_schmidt_on_the_images():
    random = np.random.default_rng(0)
    root, basis = random.normal(size=(4, 4)), np.linalg.qr(random.normal(size=(4, 4)))[0]
    gram, columns = root @ root.T, []
    order = np.argsort(-np.diag(basis.T @ gram @ basis))
    for image in (gram @ basis).T[order]:
        rest = image - sum((image @ column) * column for column in columns)
        columns.append(rest / np.linalg.norm(rest))
    (found,), ((found_order,),) = _linalg.improved_basis(xp, gram[None], basis[None])
    np.testing.assert_allclose(found, np.transpose(columns), atol=1e-10)
    assert found_order.tolist() == order.tolist()


def test_a_covariance_may_be_off_by_the_rounding_of_its_dtype_and_no_more():
    singular = np.float32([[1, 1], [1 + 2e-7, 1 - 2e-7]])
    assert _covariance.initial_arrays(singular, [(2,)])["variance"][0] == pytest.approx([0, 2], abs=1e-6)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        _covariance.initial_arrays(np.float32([[1, 1], [1, 0.999]]), [(2,)])

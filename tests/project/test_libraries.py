"""The manual's table of libraries is true. `tests/devices` runs the row for torch's other devices."""

import pytest

from tests.support.features import FEATURES, assert_as_in_the_table, table
from trackopt.testing._libraries import KNOWN, probe, require_library

LIBRARIES = {
    "NumPy": "numpy",
    "torch, CPU": "torch",
    "torch, CUDA": "torch-cuda",
    "CuPy": "cupy",
    "JAX, CPU": "jax",
    "JAX, CUDA": "jax-cuda",
    "MLX": "mlx.core",
    "dask": "dask.array",
    "array-api-strict": "array-api-strict",
}


def test_every_row_and_column_is_tested():
    assert table().keys() == {*LIBRARIES, "torch, other devices"}
    assert list(table()["NumPy"]) == ["Path", *FEATURES]
    assert KNOWN.keys() <= set(LIBRARIES.values())


@pytest.mark.parametrize("row", LIBRARIES)
def test_a_row(row):
    name = LIBRARIES[row]
    library = probe(name) if name in KNOWN else require_library(name)
    if isinstance(library, str):
        pytest.skip(f"{name}: {library}")
    assert_as_in_the_table(row, library.like)

import pytest


def import_nnx():
    """Flax 0.12.12's NNX uses a private name that JAX 0.12 has dropped. The rest of Flax works there."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)

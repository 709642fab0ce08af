import jax
import pytest
from hypothesis import settings

from tests.backend import Backend
from trackopt.testing._libraries import KNOWN, PATHS, probe

jax.config.update("jax_num_cpu_devices", 4)  # for sharding
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

OTHER_PATHS = {"jax": ("step", "jit"), "array-api-strict": ("step", "step_inplace")}


def _backend(name, path):
    library = probe(name)
    if isinstance(library, str):
        pytest.skip(f"{name}: {library}")
    with library.precision("float64"):
        yield Backend(library, path)


@pytest.fixture(params=[(name, path) for name in KNOWN for path in OTHER_PATHS.get(name, PATHS)], ids="-".join)
def xp(request):
    """Every library, on each of its paths."""
    yield from _backend(*request.param)


@pytest.fixture(params=[(name, path) for name in KNOWN if name not in OTHER_PATHS for path in PATHS[:2]], ids="-".join)
def fused(request):
    """The libraries and paths that run kernels."""
    yield from _backend(*request.param)

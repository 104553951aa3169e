import os

import numpy as np
import own_conversions
import pytest
import threadpoolctl
from hypothesis import HealthCheck, Phase, settings

import autocast
from autocast._numerics.kernels import threads
from autocast._numerics.kernels.backend import native

# Seeded and quick by default. HYPOTHESIS_PROFILE=deep searches further, from a fresh seed.
_shared = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", max_examples=60, derandomize=True, **_shared)
settings.register_profile("deep", max_examples=1500, derandomize=False, **_shared)
settings.register_profile(
    "unshrunk", settings.get_profile("quick"), phases=[Phase.explicit, Phase.generate]
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
os.environ.setdefault("MPLBACKEND", "agg")

# Tests run in a process for each core, where BLAS's spinning workers would starve one another.
# The kernels would follow that limit, but are to be tested on several threads.
threads.configure(autocast.get_num_threads(), True, blas_threads=1)
threadpoolctl.threadpool_limits(1, "blas")
own_conversions.watch()


def pytest_collection_modifyitems(config, items):
    if os.environ.get("AUTOCAST_KERNELS") == "numpy":
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("native")])
        items[:] = [x for x in items if not x.get_closest_marker("native")]


@pytest.fixture
def thread_count():
    yield
    native.set_threads(autocast.get_num_threads(), True)


@pytest.fixture(autouse=True)
def no_state_leaks():
    errstate = np.geterr()
    yield
    assert autocast.current_dtype() is None
    assert autocast.global_policy().name == "float32"
    assert np.geterr() == errstate


@pytest.fixture(autouse=True)
def no_conversions_of_our_own():
    yield
    found, own_conversions.found[:] = sorted(set(own_conversions.found)), []
    assert not found, found

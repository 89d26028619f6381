import os

import pytest
from hypothesis import HealthCheck, settings
from support import Twins

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["torch", "keras"])
def twin(request):
    """One small CNN with the same weights in either framework."""
    return Twins(request.param)


@pytest.fixture
def subject(twin):
    return twin.subject


@pytest.fixture
def pytester(pytester):
    """pytester forgets what was imported during a test, and a second import of a framework crashes."""
    for snapshot in (pytester._sys_modules_snapshot, pytester._sys_path_snapshot):
        snapshot.restore = lambda: None
    return pytester

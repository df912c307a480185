import pytest

from tests.puppets import eventually, hosting
from tests.training.remains import WORKERS, remains_everywhere


@pytest.fixture(scope="module")
def _group():
    with hosting(WORKERS[1:]):
        yield


@pytest.fixture
def group(_group):
    """Three workers and this one. No backward or context may outlive the test."""
    yield
    eventually(lambda: not any(r.parts or r.contexts for r in remains_everywhere()), "the clean-up")

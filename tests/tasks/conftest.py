import pytest

import cudarpc
from tests import handlers
from tests.puppets import hosting

WORKERS = ("a", "b", "c")


@pytest.fixture(scope="package", autouse=True)
def _group():
    with hosting(WORKERS, rpc_timeout=30):
        yield


@pytest.fixture(autouse=True)
def _gates_open_afterwards(_group):
    yield
    for name in ("main", *WORKERS):
        cudarpc.rpc_sync(name, handlers.reset)
